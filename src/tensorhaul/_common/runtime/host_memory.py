"""Pages from the operating system, as NumPy byte arrays.

Python's `mmap` keeps a descriptor open before 3.13, so mappings come from libc.
"""

import contextlib
import ctypes
import functools
import gc
import itertools
import mmap
import os
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorhaul._common.runtime.interrupts import Finalizer, LiveSet
from tensorhaul._common.values.tensors import Bytes, Shape

PAGE = mmap.PAGESIZE
HUGE_PAGE = 2 << 20
BLOCK = 4096  # direct reads need offset, length and address to be multiples of this
LINUX = sys.platform == "linux"

# A process may hold about 65,000 mappings, and malloc needs its share.
_MAX_MAPPINGS = 16_000
_MAP_NORESERVE = 0x4000 if LINUX else 0  # lets a file larger than memory be mapped
_MADV_DONTFORK = 10
_MADV_HUGEPAGE = 14
_MADV_POPULATE_READ = 22
_MADV_POPULATE_WRITE = 23


def _load_libc() -> ctypes.CDLL | None:
    if os.name != "posix" or sys.maxsize < 2**32:
        return None
    libc = ctypes.CDLL(None, use_errno=True)
    pointer = ctypes.c_void_p
    size = ctypes.c_size_t
    int32 = ctypes.c_int
    int64 = ctypes.c_int64
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = [pointer, size, int32, int32, int32, int64]
    libc.munmap.argtypes = [pointer, size]
    libc.mincore.argtypes = [pointer, size, pointer]
    libc.madvise.argtypes = [pointer, size, int32]
    if LINUX:
        libc.fallocate.argtypes = [int32, int32, int64, int64]
        libc.sync_file_range.argtypes = [int32, int64, int64, ctypes.c_uint]
    return libc


libc: Any = _load_libc()
_mappings: "LiveSet[_Mapping]" = LiveSet()


class _Foreign:
    """Shows memory to NumPy, and keeps its owner alive."""

    __slots__ = ("__array_interface__", "owner")

    def __init__(self, address: int, nbytes: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (nbytes,),
            "data": (address, False),
        }


class _Mapping(_Foreign):
    __slots__ = ("__weakref__", "origin")

    def __init__(self, address: int, nbytes: int) -> None:
        super().__init__(address, nbytes, Finalizer(libc.munmap, address, nbytes))
        self.origin: tuple[os.stat_result, int] | None = None  # the file, and the offset in it
        _mappings.add(self)


@functools.cache
def total() -> int:
    """The bytes of memory that the machine has, or this container may use."""
    limits = [os.sysconf("SC_PHYS_PAGES") * PAGE] if hasattr(os, "sysconf") else [sys.maxsize]
    for path in _limit_files():
        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
            limits.append(int(file.read()))
    return min(limits)


def _limit_files() -> list[str]:
    """Where the memory limits of this process's control groups, and their parents', may be."""
    files = []
    with contextlib.suppress(OSError), open("/proc/self/cgroup") as groups:
        for line in groups:
            _, controllers, group = line.strip().split(":", 2)
            if controllers in ("", "memory"):  # of the second version, and of the first
                name = "memory.limit_in_bytes" if controllers else "memory.max"
                steps = itertools.accumulate(f"{step}/" for step in group.split("/"))
                files += [f"/sys/fs/cgroup/{controllers}{step}{name}" for step in steps]
    return files


def address_of(array: NDArray[Any]) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def view(address: int, nbytes: int, owner: object) -> Bytes:
    """The memory at `address`, which stays valid while `owner` lives."""
    return np.asarray(_Foreign(address, nbytes, owner)) if nbytes else np.empty(0, np.uint8)


def strided_view(
    address: int, dtype: np.dtype[Any], shape: Shape, strides: Shape, owner: object
) -> NDArray[Any]:
    """As `view`, for a tensor whose `strides` count elements."""
    if 0 in shape:
        return np.empty(shape, dtype)
    width = dtype.itemsize
    behind = width * sum((1 - n) * s for n, s in zip(shape, strides, strict=True) if s < 0)
    memory = view(address - behind, extent(shape, strides) * width, owner)
    return np.ndarray(shape, dtype, memory, behind, [stride * width for stride in strides])


def extent(shape: Shape, strides: Shape) -> int:
    """Elements from a strided tensor's first to its last, both included."""
    if 0 in shape:
        return 0
    return 1 + sum((n - 1) * abs(stride) for n, stride in zip(shape, strides, strict=True))


def map_file(descriptor: int, status: os.stat_result, offset: int, nbytes: int) -> Bytes | None:
    """A private, writable mapping, or None where the system gives none."""
    if libc is None:
        return None
    mapping = _map(nbytes, mmap.MAP_PRIVATE | _MAP_NORESERVE, descriptor, offset, nbytes)
    if mapping is None:
        return None
    mapping.origin = status, offset
    return np.asarray(mapping)


def store_in_file(descriptor: int, offset: int, data: memoryview) -> bool:
    """Write through a mapping, inside the file's size. False if the system would not."""
    lead = offset % HUGE_PAGE
    size = -(-(lead + len(data)) // HUGE_PAGE) * HUGE_PAGE
    mapping = _map(size, mmap.MAP_SHARED, descriptor, offset - lead, size)
    if mapping is None:
        return False
    pages = np.asarray(mapping)[lead : lead + len(data)]
    # Faulting the pages in first turns what would be SIGBUS into an error.
    if is_ready := _advise(pages, _MADV_POPULATE_WRITE):
        np.copyto(pages, np.frombuffer(data, np.uint8))
    return is_ready


def mappings_of(file: os.stat_result) -> list[tuple[int, Bytes]]:
    """A file's live mappings, each with its offset."""
    return [
        (mapping.origin[1], np.asarray(mapping))
        for mapping in _mappings
        if mapping.origin and os.path.samestat(mapping.origin[0], file)
    ]


def allocate(nbytes: int, alignment: int = 64) -> Bytes:
    """Uninitialised memory, in huge pages when large: their first touch is far cheaper."""
    if nbytes >= HUGE_PAGE and libc is not None:
        size = -(-nbytes // HUGE_PAGE) * HUGE_PAGE
        # A huge page for a short tail would waste most of it.
        huge = (nbytes + HUGE_PAGE // 16) // HUGE_PAGE * HUGE_PAGE
        pages = _map(size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0, huge)
        if pages is not None:
            return np.asarray(pages)[:nbytes]
    if alignment <= 8:
        return np.empty(nbytes, np.uint8)
    spare = np.empty(nbytes + alignment, np.uint8)
    start = -address_of(spare) % alignment
    return spare[start : start + nbytes]


def reclaimed(nbytes: int) -> Bytes | None:
    """Memory that malloc has kept from earlier use, which needs no clearing; or None.

    It goes back to malloc, so the process never holds more than it already did.
    """
    if libc is None or not LINUX:
        return None
    spare = np.empty(nbytes + 64, np.uint8)
    if not (is_resident(spare[nbytes // 2 :]) and is_resident(spare[nbytes - PAGE :])):
        return None
    start = -address_of(spare) % 64
    return spare[start : start + nbytes]


def lease(block: Bytes, start: int, nbytes: int) -> Bytes:
    """Part of an allocated block, whose pages are given back as soon as the part dies."""
    if libc is None or not LINUX:
        return block[start : start + nbytes]
    address = address_of(block) + start
    # Only whole pages, since the first and the last may be shared with a neighbour.
    first = -(-address // PAGE) * PAGE
    length = max(0, (address + nbytes) // PAGE * PAGE - first)
    give_back = Finalizer(libc.madvise, first, length, mmap.MADV_DONTNEED, keeps=block)
    return view(address, nbytes, give_back)


def is_resident(mapped: Bytes) -> bool:
    """Whether its first page is in memory, or in the page cache, as far as can be told."""
    flags = ctypes.c_ubyte(1)
    libc.mincore(address_of(mapped) // PAGE * PAGE, 1, ctypes.byref(flags))
    return bool(flags.value & 1)


def populate(mapped: Bytes) -> None:
    """Fault in a file's mapping with one call, where the system can."""
    _advise(mapped, _MADV_POPULATE_READ)


def prefault(fresh: Bytes) -> None:
    """The same for memory that another allocator gave, in huge pages."""
    _advise(fresh, _MADV_HUGEPAGE)
    _advise(fresh, _MADV_POPULATE_WRITE)


def keep_from_children(memory: Bytes) -> None:
    """After a fork, copy-on-write could move the pages away from under a device that uses them."""
    _advise(memory, _MADV_DONTFORK)


def _advise(memory: Bytes, advice: int) -> bool:
    if libc is None or not LINUX:
        return False
    address = address_of(memory)
    return not libc.madvise(address - address % PAGE, len(memory) + address % PAGE, advice)


def _map(nbytes: int, flags: int, descriptor: int, offset: int, huge: int) -> _Mapping | None:
    if len(_mappings) >= _MAX_MAPPINGS:
        return None
    address = libc.mmap(None, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, offset)
    if address == -1:
        return None
    pages = _Mapping(address, nbytes)
    if LINUX and huge >= HUGE_PAGE:
        libc.madvise(address, huge, _MADV_HUGEPAGE)
    return pages


class paused_collector:
    """Holds off Python's cycle collector, whose passes double the cost of making many objects."""

    __slots__ = ("_paused",)

    def __init__(self, worthwhile: bool) -> None:
        self._paused = worthwhile and gc.isenabled()

    def __enter__(self) -> None:
        if self._paused:
            gc.disable()

    def __exit__(self, *_: object) -> None:
        if self._paused:
            gc.enable()
