"""An object behind a URL, read in ranges through obstore."""

import contextlib
import errno
import os
import socket
import tempfile
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorhaul._common.runtime import cancellation
from tensorhaul._common.text.errors import FormatError
from tensorhaul._common.text.messages import printable, quote, warn
from tensorhaul._common.values.tensors import Bytes
from tensorhaul._storage.base import ReadTuning, Store
from tensorhaul._storage.local.local_store import Descriptor, LocalStore
from tensorhaul._storage.remote import faults
from tensorhaul._storage.remote.plain import PlainReply
from tensorhaul._storage.remote.requesting import Location, request_once, retried

_BLOCK = 64 << 10  # the least that is fetched for a header


class _LentBuffer:
    """The caller's memory, lent to a request that may outlive the caller's wait."""

    def __init__(self, out: Bytes) -> None:
        self._out: Bytes | None = out
        self._lock = threading.Lock()
        self._connection: socket.socket | None = None  # while a read goes straight into it

    def receive(self, reply: Any) -> int:
        """Copy a reply in. Returns the number of bytes that came, or -1 for too many."""
        if isinstance(reply, PlainReply):
            return self._receive_in_place(reply)
        count = 0
        for chunk in reply.stream(min_chunk_size=256 << 10):
            data = np.frombuffer(chunk, np.uint8)
            if not self._put(count, data):
                return -1
            count += len(data)
        return count

    def close(self) -> None:
        """Take the memory back. Once this returns, nothing more is written."""
        self._out = None
        if (connection := self._connection) is not None:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        with self._lock:  # a copy may be under way
            pass

    def _receive_in_place(self, reply: PlainReply) -> int:
        self._connection = reply.connection()
        with self._connection or contextlib.nullcontext(), self._lock:
            out = self._out
            if out is None:
                return -1
            return reply.read_into(out.data)

    def _put(self, position: int, data: Bytes) -> bool:
        with self._lock:
            out = self._out
            if out is None or position + len(data) > len(out):
                return False
            out[position : position + len(data)] = data
            return True


class RemoteStore(Store):
    """An object on a server. Every reply must describe the version that the first one did."""

    size: int

    def __init__(self, name: str, resolve: Callable[[], Location]) -> None:
        """`resolve` gives the object's location, and is called again if that may have expired."""
        self.name = name
        self._resolve = resolve
        self._location: Location | None = resolve()
        self._version: object = None
        self._locks: dict[int, threading.Lock] = {}  # by process, as a fork may find one held
        first = np.empty(_BLOCK, np.uint8)
        count = self._fetch(0, first)
        # The last small read, as its offset and bytes. One value, since threads replace it.
        self._cached = (0, first[:count].tobytes())

    def tuning(self) -> ReadTuning:
        return ReadTuning(threads=16, piece=16 << 20, longest_piece=64 << 20, gap=256 << 10, turn=0)

    def makes_wait(self, start: int, end: int) -> bool:
        return True

    def read(self, offset: int, length: int) -> bytes:
        length = max(0, min(length, self.size - offset))
        start, data = self._cached
        is_cached = start <= offset and offset + length <= start + len(data)
        if length and not is_cached:
            wanted = max(length, _BLOCK // 8)
            out = np.empty(min(wanted, self.size - offset), np.uint8)
            self.read_into(offset, out)
            start = offset
            data = out.tobytes()
            if len(data) <= _BLOCK:
                self._cached = (start, data)
        return data[offset - start : offset - start + length]

    def read_into(self, offset: int, out: Bytes) -> None:
        end = offset + len(out)
        if end > self.size:
            raise self._cut_short(self.size)
        if len(out) and self._fetch(offset, out) < len(out):
            raise self._cut_short(end)

    def close(self) -> None:
        self._location = None

    def _fetch(self, offset: int, out: Bytes) -> int:
        """Fill `out` up to the end of the object, with retries. Returns how many bytes came."""
        renewed = False

        def attempt() -> int:
            nonlocal renewed
            place = self._location
            if place is None:
                raise self._closed()
            try:
                return self._fetch_once(place, offset, out)
            except faults.RangeError:
                if self._version is None:
                    raise
                raise self._changed() from None
            except FileNotFoundError:
                if self._version is None:
                    raise
                cause = "It was removed while it was read (404), as by a newer save; load it again"
                raise FileNotFoundError(errno.ENOENT, cause, self.name) from None
            except faults.PassingError as fault:
                if fault.status == 429:  # obstore hides how long to wait; a resolver will see it
                    self._renew(place)
                raise
            except PermissionError:
                if renewed or self._version is None:
                    raise
            renewed = True
            self._renew(place)  # a signed link may have expired
            return attempt()

        return retried(attempt)

    def _fetch_once(self, place: Location, offset: int, out: Bytes) -> int:
        span = (offset, offset + len(out))
        buffer = _LentBuffer(out)

        def get() -> int:
            reply = place.client.get(place.path, span)
            with _closing(reply):
                self._check(reply)
                return buffer.receive(reply)

        with contextlib.closing(buffer):
            count = request_once(self.name, get, ranged=True)
        if count != min(len(out), self.size - offset):
            cause = f"The server's reply has the wrong length; {faults.TRY_LATER}"
            raise faults.PassingError(OSError(errno.EIO, cause, self.name))
        return count

    def _renew(self, stale: Location) -> None:
        """Resolve the location again, unless another thread already has."""
        lock = self._locks.setdefault(os.getpid(), threading.Lock())
        while not lock.acquire(timeout=cancellation.POLL_SECONDS):
            cancellation.check()
        try:
            if self._location is stale:
                self._location = self._resolve()
        finally:
            lock.release()

    def _check(self, reply: Any) -> None:
        """Note the first reply's version and size, and raise if a later one differs."""
        _check_encoding(reply, self.name)
        meta = reply.meta
        version = (meta["size"], meta["e_tag"] or meta["last_modified"])
        if self._version is None:
            self._version = version
            self.size = meta["size"]
        elif version != self._version:
            raise self._changed()

    def _changed(self) -> Exception:
        return FormatError(
            f"{printable(self.name)}: the file changed on the server while it was read, or the "
            "server stopped honouring ranges; load it again"
        )


def _closing(reply: Any) -> contextlib.AbstractContextManager[Any]:
    """urllib's reply keeps its connection until it is closed. obstore's looks after its own."""
    return contextlib.closing(reply) if isinstance(reply, PlainReply) else contextlib.nullcontext()


def _check_encoding(reply: Any, name: str) -> None:
    encoding = reply.attributes.get("Content-Encoding", "identity")
    if encoding.lower() not in ("identity", ""):
        raise FormatError(
            f"{printable(name)}: the server sends it compressed ({quote(encoding)}), so ranges "
            "cannot be read; download it, or turn the compression off"
        )


def open_remote(name: str, resolve: Callable[[], Location]) -> Store:
    """A store for an object. If its server ignores ranges, it is downloaded whole."""
    try:
        return RemoteStore(name, resolve)
    except faults.RangeError:
        pass
    client, path = resolve()

    def download() -> Store:
        reply = request_once(name, lambda: client.get(path))
        try:
            _check_encoding(reply, name)
        except FormatError:
            with _closing(reply):
                raise
        if reply.meta["size"] > _BLOCK:
            warn(f"{printable(name)}: the server ignores ranges, so all of it is downloaded")
        return request_once(name, lambda: _spooled(reply, name))

    return retried(download)


def _spooled(reply: Any, name: str) -> Store:
    """A reply's whole body, in a temporary file."""
    with _closing(reply), tempfile.TemporaryFile() as spool:
        for chunk in reply.stream(min_chunk_size=1 << 20):
            cancellation.check()
            spool.write(chunk)
        spool.flush()
        descriptor = Descriptor(os.dup(spool.fileno()))
    return LocalStore(descriptor, name, os.fstat(descriptor.number), has_path=False)
