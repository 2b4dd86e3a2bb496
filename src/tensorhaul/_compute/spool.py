"""Holds computed values for later steps: a few in memory, and the rest in a temporary file."""

import functools
import os
import threading
from typing import IO

import numpy as np

from tensorhaul._common.expression import (
    Expression,
    Grid,
    Step,
    Values,
    Workspace,
    index_of,
    shape_of,
    size_of,
)
from tensorhaul._common.runtime.interrupts import Finalizer
from tensorhaul._common.runtime.recycling import scratch
from tensorhaul._common.values.dtypes import CARRIERS, DType
from tensorhaul._common.values.tensors import Bytes, Shape, flat_bytes
from tensorhaul._kernels.copying import copy_values


class Spool:
    """Its file lasts for as long as an expression that it gave."""

    def __init__(self, memory: int) -> None:
        self._memory_left = memory  # in bytes
        self._lock = threading.Lock()

    def hold(self, values: Values, dtype: DType) -> Expression:
        if values.nbytes <= self._memory_left:
            self._memory_left -= values.nbytes
            return _InMemory(values, dtype)
        with self._lock:
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(flat_bytes(values).data)
        return _InFile(self, offset, dtype, values.shape)

    def read_into(self, offset: int, out: Bytes) -> None:
        with self._lock:
            self._file.seek(offset)
            self._file.readinto(out.data)  # type: ignore[attr-defined]

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        import tempfile

        file = tempfile.TemporaryFile()  # noqa: SIM115 (it is closed with the spool)
        self._closer = Finalizer(file.close)
        return file


class _InMemory(Expression):
    def __init__(self, values: Values, dtype: DType) -> None:
        super().__init__(dtype, values.shape)
        self._values = values

    def step(self, grid: Grid) -> Step:
        return Step([], lambda *_: self._values[index_of(grid)], size_of(grid))


class _InFile(Expression):
    def __init__(self, spool: Spool, offset: int, dtype: DType, shape: Shape) -> None:
        super().__init__(dtype, shape)
        self._spool = spool
        self._offset = offset

    def step(self, grid: Grid) -> Step:
        width = CARRIERS[self.dtype].itemsize
        first = int(np.ravel_multi_index([axis[0] for axis in grid], self.shape))
        last = int(np.ravel_multi_index([axis[-1] for axis in grid], self.shape))
        start = first * width
        stop = (last + 1) * width

        def read(_: list[Values], workspace: Workspace) -> Values:
            out = workspace.room(shape_of(grid), self.dtype)
            if stop - start == out.nbytes:  # the grid's values lie end to end
                self._spool.read_into(self._offset + start, flat_bytes(out))
                return out
            block = scratch(self.shape, CARRIERS[self.dtype])  # only the grid's span is filled
            self._spool.read_into(self._offset + start, flat_bytes(block)[start:stop])
            copy_values(out, block[index_of(grid)])
            return out

        return Step([], read, stop - start)
