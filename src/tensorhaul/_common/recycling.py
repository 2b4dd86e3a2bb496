"""Buffers that are used again, since faulting in fresh pages costs more than filling them."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorhaul._common.host_memory import address_of, view
from tensorhaul._common.tensors import Bytes, Shape

_SMALLEST, _MOST_IDLE = 256 << 10, 40 << 20


class _Pool:
    """It lives for as long as one of its buffers is in use. Single list operations need no lock."""

    def __init__(self) -> None:
        self.idle: dict[int, list[Bytes]] = {1 << power: [] for power in range(18, 26)}


class _Loan:
    def __init__(self, pool: _Pool, block: Bytes) -> None:
        self._pool, self._block = pool, block

    def __del__(self) -> None:
        idle, size = self._pool.idle, len(self._block)
        if size + sum(nbytes * len(blocks) for nbytes, blocks in idle.items()) <= _MOST_IDLE:
            idle[size].append(self._block)


_current: Callable[[], _Pool | None] = type(None)


def scratch(shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    """As `np.empty`, for values that no caller gets to keep."""
    global _current
    nbytes = math.prod(shape) * dtype.itemsize
    if not _SMALLEST <= nbytes <= 1 << 25:
        return np.empty(shape, dtype)
    pool, size = _current() or _Pool(), 1 << (nbytes - 1).bit_length()
    _current = weakref.ref(pool)
    try:
        block = pool.idle[size].pop()
    except IndexError:
        block = np.empty(size, np.uint8)
    return view(address_of(block), nbytes, _Loan(pool, block)).view(dtype).reshape(shape)
