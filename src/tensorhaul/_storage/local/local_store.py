"""A file on a mounted file system, held by one descriptor so that all reads see one version."""

import contextlib
import errno
import os
import sys
import threading
import time
from collections.abc import Sequence

import numpy as np

from tensorhaul._common.runtime import host_memory, process, recycling
from tensorhaul._common.runtime.host_memory import BLOCK
from tensorhaul._common.runtime.interrupts import Finalizer
from tensorhaul._common.runtime.threads import cores
from tensorhaul._common.text.errors import FormatError
from tensorhaul._common.text.messages import printable
from tensorhaul._common.values.tensors import Bytes
from tensorhaul._storage import depth
from tensorhaul._storage.base import ReadTuning, Store, with_filename
from tensorhaul._storage.local import mounts

_POSITIONAL = hasattr(os, "preadv")
_ADVISES = hasattr(os, "posix_fadvise")
_O_DIRECT = getattr(os, "O_DIRECT", 0)
O_BINARY = getattr(os, "O_BINARY", 0)

_SAMPLED_PAGES = 8
_CACHED_READ_SECONDS = 100e-6


class Descriptor:
    """An open file. It closes when its last user lets go, so no read meets a reused number."""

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


def reopen_directly(descriptor: Descriptor, access: int) -> Descriptor | None:
    """The same file opened with `O_DIRECT`, where that can be done."""
    if not (_O_DIRECT and _POSITIONAL):
        return None
    # The file's own path may name another file by now; the descriptor cannot.
    path = f"/proc/self/fd/{descriptor.number}"
    try:
        return Descriptor(os.open(path, access | _O_DIRECT))
    except OSError:
        return None


def _most_open_files() -> int:
    """How many files one checkpoint may keep open."""
    if sys.platform == "win32":
        return 128
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit < 0:  # there is none
        return 1 << 20
    return limit // 4


class LocalStore(Store):
    """A regular file, read through the page cache."""

    size: int

    def __init__(
        self, descriptor: Descriptor, name: str, status: os.stat_result, has_path: bool = True
    ) -> None:
        self.name = name
        self.size = status.st_size
        self._has_path = has_path  # whether `name` is a path to the file
        self._descriptor: Descriptor | None = descriptor
        self._status = status
        self._is_local: bool | None = None
        self._gains_by_direct_reads: bool | None = None
        self._path_to_reopen: str | None = None  # set once the descriptor is given up
        self._is_read_ahead_off = False

    def hold_back_read_ahead(self) -> None:
        """Turn the kernel's read-ahead off, until data is read or mapped.

        Read-ahead that a header sets off runs on through the whole file in small steps, and
        keeps a mapping from ever getting huge pages.
        """
        self._set_read_ahead(on=False)

    def _set_read_ahead(self, on: bool) -> None:
        self._is_read_ahead_off = not on
        if _ADVISES:
            advice = os.POSIX_FADV_SEQUENTIAL if on else os.POSIX_FADV_RANDOM
            descriptor = self.descriptor()
            with contextlib.suppress(OSError):
                os.posix_fadvise(descriptor.number, 0, 0, advice)

    def descriptor(self) -> Descriptor:
        """The open file, which the caller has to hold while it uses the number."""
        descriptor = self._descriptor
        if descriptor is not None:
            return descriptor
        path = self._path_to_reopen
        if path is None:
            raise self._closed()
        descriptor = open_descriptor(path)
        if not self._is_same_version(os.fstat(descriptor.number)):
            raise FormatError(f"{printable(self.name)} was replaced while open; open it again")
        return descriptor

    def share_descriptors(self, files: int) -> None:
        """If the files are too many, give up the descriptor and reopen the file for each read."""
        if files > _most_open_files() and self._has_path and self.is_current():
            self._path_to_reopen = anchored(self.name)
            self._descriptor = None

    def is_current(self) -> bool:
        try:
            return not self._has_path or self._is_same_version(os.stat(self.name))
        except OSError:
            return False

    def _is_same_version(self, status: os.stat_result) -> bool:
        """Whether a status is that of this very file, unchanged since it was opened."""
        return (
            status.st_size == self.size
            and status.st_mtime_ns == self._status.st_mtime_ns
            and os.path.samestat(status, self._status)
        )

    def is_local(self) -> bool:
        if self._is_local is None:
            descriptor = self.descriptor()
            self._is_local = not mounts.is_networked(descriptor.number)
        return self._is_local

    def tuning(self) -> ReadTuning:
        if self.is_local():
            return ReadTuning(threads=min(max(cores(), 2), 16))
        return ReadTuning(threads=16, batch=8 << 20, gap=256 << 10, turn=0)

    def depth_tuner(self, start: int, end: int) -> depth.DepthTuner | None:
        if self.is_local() or self.is_cached(start, end):
            return None
        return depth.tuner_of(self._status.st_dev)

    def is_cached(self, start: int, end: int) -> bool:
        """Whether the range is in the page cache, judging by a few of its pages."""
        descriptor = self.descriptor()
        first = start - start % host_memory.PAGE
        pages = host_memory.map_file(descriptor.number, self._status, first, end - first)
        if pages is None:
            return True
        # Away from the ends, which a header or a neighbour may have brought in.
        places = [len(pages) * (2 * n + 1) // (2 * _SAMPLED_PAGES) for n in range(_SAMPLED_PAGES)]
        absent = sum(not host_memory.is_resident(pages[place:]) for place in places)
        if absent > 1:
            return False
        if os.geteuid() in (0, self._status.st_uid):
            return True
        # Linux may call every page of another user's file resident, so a read is timed instead.
        for _ in range(2):
            random_offset = start + (end - start) * os.urandom(1)[0] // 256
            if self._reads_quickly(random_offset):
                return True
        return False

    def _reads_quickly(self, offset: int) -> bool:
        began = time.perf_counter()
        self.read(offset, 1)
        return time.perf_counter() - began < _CACHED_READ_SECONDS

    def read(self, offset: int, length: int) -> bytes:
        descriptor = self.descriptor()
        length = max(0, min(length, self.size - offset))
        try:
            data = descriptor.read(offset, length)
            while len(data) < length:
                more = descriptor.read(offset + len(data), length - len(data))
                if not more:
                    break
                data += more
        except OSError as error:
            raise with_filename(error, self.name) from None
        return data

    def read_into(self, offset: int, out: Bytes) -> None:
        descriptor = self.descriptor()
        if self._is_read_ahead_off:
            self._set_read_ahead(on=True)
        try:
            while len(out):
                count = descriptor.read_into(offset, (out,))
                if count == len(out):
                    return
                if not count:
                    raise self._cut_short(offset)
                offset += count
                out = out[count:]
        except OSError as error:
            raise with_filename(error, self.name) from None

    def map(self, start: int, end: int) -> Bytes | None:
        descriptor = self.descriptor()
        if self._is_read_ahead_off:
            self._set_read_ahead(on=True)
        size = os.fstat(descriptor.number).st_size
        if size < end:  # touching a page past the end would kill the process
            raise self._cut_short(size)
        # Whole huge pages, so that the kernel can map each with one fault.
        is_large = end - start >= host_memory.HUGE_PAGE // 4
        unit = host_memory.HUGE_PAGE if is_large else host_memory.PAGE
        first = start - start % unit
        last = min(end + -end % unit, size)
        pages = host_memory.map_file(descriptor.number, self._status, first, last - first)
        if pages is None:
            return None
        return pages[start - first : end - first]

    def direct(self) -> Store:
        if self._path_to_reopen:  # no descriptor can be spared
            return self
        descriptor = self.direct_descriptor()
        if descriptor is None:
            return self
        return DirectStore(self, descriptor)

    def direct_descriptor(self) -> Descriptor | None:
        """The same file opened with `O_DIRECT`, where that can be done."""
        return reopen_directly(self.descriptor(), os.O_RDONLY)

    def gains_by_direct_reads(self) -> bool:
        if self._gains_by_direct_reads is None:
            descriptor = self.descriptor()
            self._gains_by_direct_reads = mounts.gains_by_direct_io(descriptor.number)
        return self._gains_by_direct_reads

    def close(self) -> None:
        self._descriptor = None
        self._path_to_reopen = None


class DirectStore(Store):
    """Reads with `O_DIRECT`, straight into `out` when its address lines up with the offset."""

    block = BLOCK

    def __init__(self, cached: LocalStore, descriptor: Descriptor) -> None:
        self.name = cached.name
        self.size = cached.size
        self._cached = cached
        self._descriptor = descriptor

    def tuning(self) -> ReadTuning:
        # These threads wait on the disk, not the processor.
        if not self._cached.is_local():
            return ReadTuning(
                threads=depth.DEEPEST, piece=depth.PIECE, batch=depth.PIECE, gap=128 << 10, turn=0
            )
        return ReadTuning(threads=8, piece=4 << 20, gap=64 << 10, turn=0)

    def read(self, offset: int, length: int) -> bytes:
        return self._cached.read(offset, length)

    def direct_descriptor(self) -> Descriptor:
        return self._descriptor

    def close(self) -> None:
        self._cached.close()

    def read_into(self, offset: int, out: Bytes) -> None:
        self._cached.descriptor()  # raises once closed
        forks_before = process.forks()
        lines_up = (host_memory.address_of(out) - offset) % BLOCK == 0
        if lines_up and len(out) >= 4 * BLOCK:
            is_read = self._read_in_place(offset, out)
        else:
            is_read = self._read_and_copy(offset, out)
        # After a fork, an older kernel may move a page away while the disk is still filling it.
        if not is_read or process.forks() != forks_before:
            self._cached.read_into(offset, out)

    def _read_in_place(self, offset: int, out: Bytes) -> bool:
        """Read the whole blocks into `out`, and copy only the partial ones at its two ends."""
        head = -offset % BLOCK  # the bytes before the first whole block
        tail = (offset + len(out)) % BLOCK  # and those after the last
        scratch = host_memory.allocate(2 * BLOCK, BLOCK)
        buffers = [out[head : len(out) - tail]]
        if head:
            buffers.insert(0, scratch[:BLOCK])
        if tail:
            buffers.append(scratch[BLOCK:])
        if not self._read_blocks(offset, len(out), buffers):
            return False
        out[:head] = scratch[BLOCK - head : BLOCK]
        out[len(out) - tail :] = scratch[BLOCK : BLOCK + tail]
        return True

    def _read_and_copy(self, offset: int, out: Bytes) -> bool:
        """Read all the blocks into memory that lines up, and copy from there."""
        start = offset % BLOCK
        end = start + len(out)
        scratch = recycling.lined_up(0, end + -end % BLOCK)
        if not self._read_blocks(offset, len(out), [scratch]):
            return False
        np.copyto(out, scratch[start:end])
        return True

    def _read_blocks(self, offset: int, length: int, buffers: list[Bytes]) -> bool:
        """Read the blocks that hold a range. False if not all of the range came."""
        lead = offset % BLOCK
        try:
            count = self._descriptor.read_into(offset - lead, buffers)
        except OSError as error:
            if error.errno != errno.EINVAL:  # which means: not on this file system
                raise with_filename(error, self.name) from None
            count = 0
        return count >= lead + length
