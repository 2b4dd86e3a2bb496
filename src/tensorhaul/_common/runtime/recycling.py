"""Buffers that are used again, since faulting in fresh pages costs more than filling them."""

import contextlib
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorhaul._common.runtime.host_memory import address_of, view
from tensorhaul._common.runtime.interrupts import Finalizer
from tensorhaul._common.values.tensors import Bytes, Shape

_SMALLEST = 256 << 10
_MOST_IDLE = 40 << 20


class _Pool:
    """It lives for as long as one of its buffers is in use. Single list operations need no lock."""

    def __init__(self) -> None:
        self.idle: dict[int, list[Bytes]] = {1 << power: [] for power in range(18, 26)}

    def take(self, size: int) -> Bytes:
        """An idle block or a new one. What is idle beyond the limit is freed first."""
        found = None
        with contextlib.suppress(IndexError):
            found = self.idle[size].pop()
        room = _MOST_IDLE
        for nbytes, blocks in self.idle.items():
            del blocks[max(0, room) // nbytes :]
            room -= nbytes * len(blocks)
        return np.empty(size, np.uint8) if found is None else found


_current: Callable[[], _Pool | None] = type(None)


def scratch(shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    """As `np.empty`, for values that no caller gets to keep."""
    global _current
    nbytes = math.prod(shape) * dtype.itemsize
    if not _SMALLEST <= nbytes <= 1 << 25:
        return np.empty(shape, dtype)
    pool = _current() or _Pool()
    _current = weakref.ref(pool)
    size = 1 << (nbytes - 1).bit_length()
    block = pool.take(size)
    give_back = Finalizer(pool.idle[size].append, block, keeps=pool)
    return view(address_of(block), nbytes, give_back).view(dtype).reshape(shape)
