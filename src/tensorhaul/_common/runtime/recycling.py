"""Buffers that are used again, since faulting in fresh pages costs more than filling them."""

import bisect
import contextlib
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorhaul._common.runtime.host_memory import BLOCK, address_of, allocate, view
from tensorhaul._common.runtime.interrupts import Finalizer
from tensorhaul._common.values.tensors import Bytes, Shape

_SIZES = [halves << power for power in range(17, 25) for halves in (2, 3)]  # 256 KiB to 48 MiB
_SMALLEST = _SIZES[0]
_LARGEST = _SIZES[-1]
_MOST_IDLE = 40 << 20
_SLACK = 3 * BLOCK  # to line a buffer up, and to round it to whole blocks


class _Pool:
    """It lives for as long as one of its buffers is in use. Single list operations need no lock."""

    def __init__(self) -> None:
        self.idle: dict[int, list[Bytes]] = {size: [] for size in _SIZES}
        self.limits = [_MOST_IDLE]  # and those that `kept` adds

    def take(self, size: int) -> Bytes:
        """An idle block or a new one. What is idle beyond the limit is freed first."""
        found = None
        with contextlib.suppress(IndexError):
            found = self.idle[size].pop()
        room = max(self.limits)
        for nbytes, blocks in self.idle.items():
            del blocks[max(0, room) // nbytes :]
            room -= nbytes * len(blocks)
        return allocate(size + _SLACK, BLOCK) if found is None else found


_current: Callable[[], _Pool | None] = type(None)


def _pool() -> _Pool:
    global _current
    pool = _current() or _Pool()
    _current = weakref.ref(pool)
    return pool


@contextlib.contextmanager
def kept(most_idle: int = _MOST_IDLE) -> Iterator[None]:
    """Keep idle buffers until the block ends, even at moments when none is in use."""
    pool = _pool()
    pool.limits.append(most_idle)
    try:
        yield
    finally:
        pool.limits.remove(most_idle)


def scratch(shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    """As `np.empty`, for values that no caller gets to keep."""
    nbytes = math.prod(shape) * dtype.itemsize
    if not _SMALLEST <= nbytes <= _LARGEST:
        return np.empty(shape, dtype)
    return lined_up(0, nbytes).view(dtype).reshape(shape)


def lined_up(offset: int, nbytes: int) -> Bytes:
    """Such room for a range of a file, at an address where direct I/O needs no copy."""
    lead = offset % BLOCK
    if not _SMALLEST <= nbytes <= _LARGEST:
        return allocate(lead + nbytes, BLOCK)[lead:]
    pool = _pool()
    size = _SIZES[bisect.bisect_left(_SIZES, nbytes - 2 * BLOCK)]
    block = pool.take(size)
    give_back = Finalizer(pool.idle[size].append, block, keeps=pool)
    address = address_of(block)
    return view(address + (lead - address) % BLOCK, nbytes, give_back)
