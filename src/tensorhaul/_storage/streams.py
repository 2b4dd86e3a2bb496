"""Binary file objects, read from their current position on."""

import contextlib
import errno
import io
import os
from typing import Any

import numpy as np

from tensorhaul._common.runtime.process import OneProcess, ProcessLock
from tensorhaul._common.values.tensors import Bytes
from tensorhaul._storage.base import Store
from tensorhaul._storage.local.local_store import Descriptor, LocalStore

_STEP = 1 << 20


def _fill(file: Any, out: Bytes, name: str) -> int:
    """Read until `out` is full or the file ends; return the count."""
    done = 0
    view = out.data
    while done < len(out):
        try:
            count = file.readinto(view[done:])
        except (AttributeError, NotImplementedError):
            data = file.read(min(len(out) - done, _STEP))
            if isinstance(data, str):
                raise TypeError(f"{name} gives text; open it in binary mode, 'rb'") from None
            count = None
            if data is not None:
                count = len(data)
                view[done : done + count] = data
        if count is None:
            raise BlockingIOError(errno.EAGAIN, "no data is ready; use a blocking file", name)
        if not count:
            break
        done += count
    return done


class SeekableStore(Store):
    """A file object that can seek. One read at a time uses its position."""

    size: int

    def __init__(self, file: Any, name: str) -> None:
        self.name = name
        self._file = file
        self._lock = ProcessLock()
        # A child gets its own copy of a BytesIO, but shares any other file's position.
        self._process = None if isinstance(file, io.BytesIO) else OneProcess()
        self._reading = False
        self.any_thread = type(file) is io.BytesIO  # others, such as SQLite's, may be bound to one
        self._base = file.tell()
        file.seek(0, os.SEEK_END)
        self.size = max(0, file.tell() - self._base)

    def read(self, offset: int, length: int) -> bytes:
        out = np.empty(max(0, min(length, self.size - offset)), np.uint8)
        return out[: self._fill(offset, out)].tobytes()

    def read_into(self, offset: int, out: Bytes) -> None:
        count = self._fill(offset, out)
        if count < len(out):
            raise self._cut_short(offset + count)

    def close(self) -> None:
        self._file = None

    def _fill(self, offset: int, out: Bytes) -> int:
        if self._process is not None:
            self._process.check(self.name)
        with self._lock():
            file = self._file
            nested = self._reading
            if file is None:
                raise self._closed()
            interrupted_at = file.tell() if nested else 0  # by a signal handler
            try:
                self._reading = True
                file.seek(self._base + offset)
                return _fill(file, out, self.name)
            finally:
                self._reading = nested
                if nested:
                    file.seek(interrupted_at)


class PipeStore(Store):
    """A stream that is read once, forwards. Its size is what its header says, once that is read."""

    seekable = False
    any_thread = False  # on the caller's, Ctrl-C ends a read that stalls

    def __init__(
        self, file: Any, name: str, owned: bool = False, start: bytes = b"", size: int | None = None
    ) -> None:
        """`start` has been read from `file` already."""
        self.name = name
        self.size = size
        self._file = file
        self._owned = owned
        self._start = start  # all that `read` gave: the header
        self._position = len(start)
        self._process = OneProcess()

    def read(self, offset: int, length: int) -> bytes:
        missing = offset + length - len(self._start)
        if missing > 0 and self._position == len(self._start):
            out = np.empty(missing, np.uint8)
            self._start += out[: self._take(out)].tobytes()
        return self._start[offset : offset + length]

    def read_into(self, offset: int, out: Bytes) -> None:
        if offset < self._position:
            raise OSError(errno.ESPIPE, "a stream cannot be read twice", self.name)
        self._skip_to(offset)
        if self._take(out) < len(out):
            raise self._cut_short(self._position)

    def sized(self, size: int) -> Store:
        return PipeStore(self._file, self.name, owned=self._owned, start=self._start, size=size)

    def ends_in_time(self) -> bool:
        self._skip_to(self.size or 0)
        return not self._take(np.empty(1, np.uint8))

    def spooled(self) -> Store:
        import tempfile

        room = np.empty(_STEP, np.uint8)
        with contextlib.closing(self), tempfile.TemporaryFile() as spool:
            spool.write(self._start)
            while count := self._take(room):
                spool.write(room[:count].data)
                if self.size is not None and self._position > self.size:
                    break  # already too long, and perhaps endless
            spool.flush()
            descriptor = Descriptor(os.dup(spool.fileno()))
        return LocalStore(descriptor, self.name, os.fstat(descriptor.number))

    def close(self) -> None:
        if self._owned and self._file is not None:
            self._file.close()
        self._file = None

    def _take(self, out: Bytes) -> int:
        if self._file is None:
            raise self._closed()
        self._process.check(self.name)
        count = _fill(self._file, out, self.name)
        self._position += count
        return count

    def _skip_to(self, offset: int) -> None:
        while self._position < offset:
            if not self._take(np.empty(min(offset - self._position, _STEP), np.uint8)):
                raise self._cut_short(self._position)
