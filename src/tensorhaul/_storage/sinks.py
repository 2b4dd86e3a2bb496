"""Where a file's bytes are written, front to back."""

import errno
import io
from collections.abc import Callable
from typing import Any, NamedTuple

from tensorhaul._storage.base import with_filename


class Workload(NamedTuple):
    """The save that a file is part of."""

    nbytes: int  # of all that this process writes, as far as that is known yet
    in_background: bool = False


class Sink:
    any_thread = False  # whether `write` may be called from a thread of ours
    can_rewrite = False  # whether it has `rewrite_start`

    def expect(self, workload: Workload) -> None:
        """Say what the file is part of, before `reserve`, so that it may choose how to write."""

    def allow_restart(self, write_again: Callable[[], None]) -> None:
        """Offer what repeats `reserve` and every `write`, for `commit` to call if it lost them."""

    def reserve(self, nbytes: int) -> None:
        """Say how many bytes are about to be written."""

    def write(self, data: memoryview) -> None:
        raise NotImplementedError

    def lend(self, data: memoryview) -> None:
        """As `write`, for data that stays as it is for as long as the sink refers to it."""
        self.write(data)

    def rewrite_start(self, data: memoryview) -> None:
        """Once all is written: put these in the place of the file's first bytes."""
        raise NotImplementedError

    def defer(self, data: memoryview) -> Callable[[], None] | None:
        """Skip over `data`, and give what writes it on another thread, if that is a gain."""
        return None

    def commit(self) -> None:
        """All is written: make it the target's content."""

    def close(self) -> None:
        """Release everything. Without a commit before, the target stays as it was if it can."""


class StreamSink(Sink):
    """A file object, a pipe or a device: what is written cannot be taken back."""

    def __init__(self, file: Any, name: str, owned: bool = False) -> None:
        self._file = file
        self._name = name
        self._owned = owned

    def write(self, data: memoryview) -> None:
        # The standard classes are done with a buffer on return; others may keep it.
        borrows = type(self._file) in (io.FileIO, io.BufferedWriter, io.BufferedRandom, io.BytesIO)
        try:
            while data:
                count = self._file.write(data if borrows else bytes(data))
                if count is None and not isinstance(self._file, io.RawIOBase):
                    return
                if not count:
                    raise BlockingIOError(errno.EAGAIN, "it takes no data; use a blocking file")
                data = data[count:]
        except OSError as error:
            raise with_filename(error, self._name) from None

    def commit(self) -> None:
        try:
            if hasattr(self._file, "flush"):
                self._file.flush()
        except OSError as error:
            raise with_filename(error, self._name) from None

    def close(self) -> None:
        if self._owned:
            self._file.close()


class BytesSink(Sink):
    """Builds one `bytes` object in place."""

    def __init__(self) -> None:
        self._file = io.BytesIO()

    def reserve(self, nbytes: int) -> None:
        if nbytes:
            self._file.seek(nbytes - 1)
            self._file.write(b"\0")
            self._file.seek(0)

    def write(self, data: memoryview) -> None:
        self._file.write(data)

    def value(self) -> bytes:
        return self._file.getvalue()
