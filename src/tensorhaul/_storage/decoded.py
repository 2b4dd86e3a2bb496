"""Data that a file holds only in an encoded form, such as a deflated member of an archive."""

from collections.abc import Callable

import numpy as np

from tensorhaul._common.runtime.process import ProcessLock
from tensorhaul._common.text.errors import Error, FormatError
from tensorhaul._common.text.messages import printable
from tensorhaul._common.values.tensors import Bytes
from tensorhaul._storage.base import Store


class LastDecoded:
    """Shared by one checkpoint's decoded stores. Plans read them in order, so one is enough."""

    def __init__(self) -> None:
        self.lock = ProcessLock()
        self.entry: tuple[object, bytes] = None, b""  # what decoded it, and the bytes


class DecodedStore(Store):
    size: int

    def __init__(
        self, source: Store, size: int, decode: Callable[[], bytes], last: LastDecoded
    ) -> None:
        self.name = source.name
        self.size = size
        self._last = last
        self.any_thread = source.any_thread
        self._decode: Callable[[], bytes] | None = decode

    def read(self, offset: int, length: int) -> bytes:
        return self._data()[offset : offset + length]

    def read_into(self, offset: int, out: Bytes) -> None:
        if offset + len(out) > self.size:
            raise self._cut_short(self.size)
        np.copyto(out, np.frombuffer(self._data(), np.uint8, len(out), offset))

    def close(self) -> None:
        self._decode = None
        self._last.entry = (None, b"")

    def _data(self) -> bytes:
        decode = self._decode
        if decode is None:
            raise self._closed()
        with self._last.lock():
            owner, data = self._last.entry
            if owner is not decode:
                # The last bytes are freed before the next are made.
                del data
                self._last.entry = (None, b"")
                try:
                    data = decode()
                except Error:
                    raise
                except ValueError as error:
                    raise self._damaged(str(error)) from None
                if len(data) != self.size:
                    raise self._damaged(f"it gives {len(data)} bytes, not {self.size}")
                self._last.entry = decode, data
            return data

    def _damaged(self, cause: str) -> FormatError:
        return FormatError(
            f"{printable(self.name)}: a tensor's data cannot be decoded: {printable(cause[:200])}. "
            "Download the file again."
        )
