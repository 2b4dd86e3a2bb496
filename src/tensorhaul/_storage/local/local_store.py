"""A file on a mounted file system, held by one descriptor so that all reads see one version."""

import contextlib
import errno
import os
import sys
import threading
import time
from collections.abc import Sequence

import numpy as np

from tensorhaul._common.runtime import host_memory
from tensorhaul._common.runtime.host_memory import BLOCK
from tensorhaul._common.runtime.interrupts import Finalizer
from tensorhaul._common.text.errors import FormatError
from tensorhaul._common.text.messages import printable
from tensorhaul._common.values.tensors import Bytes
from tensorhaul._storage import depth
from tensorhaul._storage.base import ReadTuning, Store, cores, with_filename
from tensorhaul._storage.local import mounts

_POSITIONAL = hasattr(os, "preadv")
_ADVISES = hasattr(os, "posix_fadvise")
_O_DIRECT = getattr(os, "O_DIRECT", 0)
O_BINARY = getattr(os, "O_BINARY", 0)

_SAMPLED_PAGES = 8
_CACHED_READ_SECONDS = 100e-6


class Descriptor:
    """Closes when its last user lets go, so that no read meets a number that was reused."""

    __slots__ = ("_closer", "_lock", "number")

    def __init__(self, number: int) -> None:
        # `closerange` ignores errors. What was written has been checked before, by `AtomicFile`.
        self._closer = Finalizer(os.closerange, number, number + 1)
        self._lock = threading.Lock()
        self.number = number

    def read(self, offset: int, length: int) -> bytes:
        if _POSITIONAL:
            return os.pread(self.number, length, offset)
        with self._lock:
            os.lseek(self.number, offset, os.SEEK_SET)
            return os.read(self.number, length)

    def read_into(self, offset: int, buffers: Sequence[Bytes]) -> int:
        if _POSITIONAL:
            return os.preadv(self.number, buffers, offset)  # type: ignore[arg-type]
        data = self.read(offset, len(buffers[0]))
        buffers[0][: len(data)] = np.frombuffer(data, np.uint8)
        return len(data)


def anchored(path: str) -> str:
    """A path that means the same after a `chdir`. Not `abspath`, which misreads `link/..`."""
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def open_descriptor(path: str) -> Descriptor:
    return Descriptor(os.open(path, os.O_RDONLY | O_BINARY))


def _descriptors_to_spare() -> int:
    """How many files one checkpoint may keep open."""
    if sys.platform == "win32":
        return 128
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 1 << 20 if limit < 0 else limit // 4


class LocalStore(Store):
    size: int

    def __init__(
        self, descriptor: Descriptor, name: str, status: os.stat_result, has_path: bool = True
    ) -> None:
        self._has_path = has_path
        self.name, self.size = name, status.st_size
        self._descriptor: Descriptor | None = descriptor
        self._status = status
        self._local: bool | None = None
        self._parked: str | None = None
        self._holds_back = False

    def hold_back_read_ahead(self) -> None:
        """Until data is read or mapped.

        Read-ahead that a header sets off runs on through the whole file in small steps, and
        keeps a mapping from ever getting huge pages.
        """
        self._advise(holds_back=True)

    def _advise(self, holds_back: bool) -> None:
        self._holds_back = holds_back
        if _ADVISES:
            advice = os.POSIX_FADV_RANDOM if holds_back else os.POSIX_FADV_SEQUENTIAL
            descriptor = self.descriptor()
            with contextlib.suppress(OSError):
                os.posix_fadvise(descriptor.number, 0, 0, advice)

    def descriptor(self) -> Descriptor:
        descriptor, parked = self._descriptor, self._parked
        if descriptor is not None:
            return descriptor
        if parked is None:
            raise self._closed()
        descriptor = open_descriptor(parked)
        if not self._is(os.fstat(descriptor.number)):
            raise FormatError(f"{printable(self.name)} was replaced while open; open it again")
        return descriptor

    def share_descriptors(self, files: int) -> None:
        """With too many, give up the descriptor and open the file anew for each read."""
        if files > _descriptors_to_spare() and self._has_path and self.is_current():
            self._parked, self._descriptor = anchored(self.name), None

    def is_current(self) -> bool:
        try:
            return not self._has_path or self._is(os.stat(self.name))
        except OSError:
            return False

    def _is(self, status: os.stat_result) -> bool:
        unchanged = (status.st_size, status.st_mtime_ns) == (self.size, self._status.st_mtime_ns)
        return unchanged and os.path.samestat(status, self._status)

    def is_local(self) -> bool:
        if self._local is None:
            descriptor = self.descriptor()
            self._local = not mounts.is_networked(descriptor.number)
        return self._local

    def tuning(self) -> ReadTuning:
        if self.is_local():
            return ReadTuning(min(max(cores(), 2), 16))
        return ReadTuning(16, batch=8 << 20, gap=256 << 10, turn=0)

    def depth_tuner(self, start: int, end: int) -> depth.DepthTuner | None:
        is_slow = not self.is_local() and not self.is_cached(start, end)
        return depth.tuner_of(self._status.st_dev) if is_slow else None

    def is_cached(self, start: int, end: int) -> bool:
        """Judged by a few pages."""
        descriptor, first = self.descriptor(), start - start % host_memory.PAGE
        pages = host_memory.map_file(descriptor.number, self._status, first, end - first)
        if pages is None:
            return True
        # Away from the ends, which a header or a neighbour may have brought in.
        places = [len(pages) * (2 * n + 1) // (2 * _SAMPLED_PAGES) for n in range(_SAMPLED_PAGES)]
        if sum(not host_memory.is_resident(pages[place:]) for place in places) > 1:
            return False
        if os.geteuid() in (0, self._status.st_uid):
            return True
        # Linux may call every page of another user's file resident, so a read is timed instead.
        return any(
            self._is_quick(start + (end - start) * os.urandom(1)[0] // 256) for _ in range(2)
        )

    def _is_quick(self, offset: int) -> bool:
        began = time.perf_counter()
        self.read(offset, 1)
        return time.perf_counter() - began < _CACHED_READ_SECONDS

    def read(self, offset: int, length: int) -> bytes:
        descriptor, length = self.descriptor(), max(0, min(length, self.size - offset))
        try:
            data = descriptor.read(offset, length)
            while len(data) < length and (
                more := descriptor.read(offset + len(data), length - len(data))
            ):
                data += more
        except OSError as error:
            raise with_filename(error, self.name) from None
        return data

    def read_into(self, offset: int, out: Bytes) -> None:
        descriptor = self.descriptor()
        if self._holds_back:
            self._advise(holds_back=False)
        try:
            while len(out):
                count = descriptor.read_into(offset, (out,))
                if count == len(out):
                    return
                if not count:
                    raise self._cut_short(offset)
                offset, out = offset + count, out[count:]
        except OSError as error:
            raise with_filename(error, self.name) from None

    def map(self, start: int, end: int) -> Bytes | None:
        descriptor = self.descriptor()
        if self._holds_back:
            self._advise(holds_back=False)
        size = os.fstat(descriptor.number).st_size
        if size < end:  # touching a page past the end would kill the process
            raise self._cut_short(size)
        # Whole huge pages, so that the kernel can map each with one fault.
        unit = (
            host_memory.HUGE_PAGE if end - start >= host_memory.HUGE_PAGE // 4 else host_memory.PAGE
        )
        first, last = start - start % unit, min(end + -end % unit, size)
        pages = host_memory.map_file(descriptor.number, self._status, first, last - first)
        return None if pages is None else pages[start - first : end - first]

    def direct(self) -> Store:
        descriptor = None if self._parked else self.direct_descriptor()
        return self if descriptor is None else DirectStore(self, descriptor)

    def direct_descriptor(self) -> Descriptor | None:
        descriptor = self.descriptor()
        if not (_O_DIRECT and _POSITIONAL):
            return None
        try:
            # The path may name another file by now; the descriptor cannot.
            return Descriptor(
                os.open(f"/proc/self/fd/{descriptor.number}", os.O_RDONLY | _O_DIRECT)
            )
        except OSError:
            return None

    def close(self) -> None:
        self._descriptor = self._parked = None


class DirectStore(Store):
    """Reads with `O_DIRECT`, straight into `out` when its address lines up with the offset."""

    block = BLOCK

    def __init__(self, cached: LocalStore, descriptor: Descriptor) -> None:
        self.name, self.size = cached.name, cached.size
        self._cached, self._descriptor = cached, descriptor

    def tuning(self) -> ReadTuning:
        # These threads wait on the disk, not the processor.
        if not self._cached.is_local():
            return ReadTuning(depth.DEEPEST, depth.PIECE, depth.PIECE, gap=128 << 10, turn=0)
        return ReadTuning(8, piece=4 << 20, gap=64 << 10, turn=0)

    def read(self, offset: int, length: int) -> bytes:
        return self._cached.read(offset, length)

    def direct_descriptor(self) -> Descriptor:
        return self._descriptor

    def close(self) -> None:
        self._cached.close()

    def read_into(self, offset: int, out: Bytes) -> None:
        self._cached.descriptor()  # raises once closed
        lead, length = offset % BLOCK, len(out)
        head, tail = -offset % BLOCK, (offset + length) % BLOCK
        in_place = length >= 4 * BLOCK and (host_memory.address_of(out) - offset) % BLOCK == 0
        scratch = host_memory.allocate(
            2 * BLOCK if in_place else lead + length + -tail % BLOCK, BLOCK
        )
        buffers = [scratch]
        if in_place:
            first, last = scratch[: BLOCK if head else 0], scratch[BLOCK:][: BLOCK if tail else 0]
            buffers = [part for part in (first, out[head : length - tail], last) if len(part)]
        try:
            count = self._descriptor.read_into(offset - lead, buffers)
        except OSError as error:
            if error.errno != errno.EINVAL:  # which means: not on this file system
                raise with_filename(error, self.name) from None
            count = 0
        if count < lead + length:
            self._cached.read_into(offset, out)
        elif in_place:
            out[:head] = scratch[BLOCK - head : BLOCK]
            out[length - tail :] = scratch[BLOCK : BLOCK + tail]
        else:
            np.copyto(out, scratch[lead : lead + length])
