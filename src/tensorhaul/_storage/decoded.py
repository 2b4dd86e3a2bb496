"""Data that a file holds only in an encoded form, such as a protocol 2 pickle's."""

from collections.abc import Callable

import numpy as np

from tensorhaul._process import ProcessLock
from tensorhaul._storage.base import Store
from tensorhaul._tensors import Bytes
from tensorhaul._text import printable
from tensorhaul.errors import Error, FormatError


class Recent:
    """The last thing decoded from one file. Plans read in order, so one is enough."""

    def __init__(self) -> None:
        self.lock = ProcessLock()
        self.entry = "", b""  # a store's name, and its bytes


class DecodedStore(Store):
    def __init__(self, name: str, size: int, decode: Callable[[], bytes], recent: Recent) -> None:
        self.name, self.size, self._decode, self._recent = name, size, decode, recent

    def read(self, offset: int, length: int) -> bytes:
        return self._data()[offset : offset + length]

    def read_into(self, offset: int, out: Bytes) -> None:
        np.copyto(out, np.frombuffer(self._data(), np.uint8, len(out), offset))

    def close(self) -> None:
        self._recent.entry = "", b""

    def _data(self) -> bytes:
        with self._recent.lock():
            name, data = self._recent.entry
            if name != self.name:
                del data
                self.close()
                try:
                    data = self._decode()
                except Error:
                    raise
                except ValueError as error:
                    raise self._damaged(str(error)) from None
                if len(data) != self.size:
                    raise self._damaged(f"it gives {len(data)} bytes, not {self.size}")
                self._recent.entry = self.name, data
            return data

    def _damaged(self, cause: str) -> FormatError:
        return FormatError(
            f"{printable(self.name)}: a tensor's data cannot be decoded: {printable(cause[:200])}. "
            "Download the file again."
        )
