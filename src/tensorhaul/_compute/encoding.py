"""Expressions for the tensors that quantising makes."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tensorhaul._common.expression import (
    Expression,
    Grid,
    Step,
    Values,
    Workspace,
    index_of,
    positions_within,
)
from tensorhaul._common.values.dtypes import CARRIERS, DType
from tensorhaul._common.values.tensors import Box, Shape


class Made(Expression):
    """Values that a function makes, a box at a time. It reads what it needs of `sources` itself."""

    bounds_its_memory = True

    def __init__(
        self,
        dtype: DType,
        shape: Shape,
        make: Callable[[Box], Values],
        sources: Sequence[Expression],
    ) -> None:
        super().__init__(dtype, shape, sources)
        self._make = make

    def step(self, grid: Grid) -> Step:
        box = tuple(range(int(axis[0]), int(axis[-1]) + 1) for axis in grid)
        within = index_of(tuple(map(positions_within, box, grid)))
        return Step([], lambda *_: np.asarray(self._make(box)[within]))

    def makes_wait(self) -> bool:
        waiting = list(self.inputs)
        seen = set(waiting)
        while waiting:
            source = waiting.pop()
            if not source.inputs and source.makes_wait():
                return True
            waiting += [inner for inner in source.inputs if inner not in seen]
            seen.update(source.inputs)
        return False


class Mapped(Expression):
    """A function of each value, whose results have the bits of `dtype`."""

    def __init__(
        self, source: Expression, dtype: DType, function: Callable[[Values], Values]
    ) -> None:
        super().__init__(dtype, source.shape, [source])
        self._source = source
        self._function = function

    def step(self, grid: Grid) -> Step:
        def combine(values: list[Values], _: Workspace) -> Values:
            return np.asarray(self._function(values[0])).view(CARRIERS[self.dtype])

        return Step([(self._source, grid)], combine)


class Packed(Expression):
    """Bytes as fields that follow on from the lowest bit of each row's first word."""

    def __init__(self, fields: Expression, bits: int, dtype: DType) -> None:
        words = -(-fields.shape[-1] * bits // dtype.bits)
        super().__init__(dtype, (*fields.shape[:-1], words), [fields])
        self._fields = fields
        self._bits = bits

    def step(self, grid: Grid) -> Step:
        unit = math.lcm(self._bits, self.dtype.bits)  # whole words that are whole fields
        words = unit // self.dtype.bits
        fields = unit // self._bits
        units = range(int(grid[-1][0]) // words, int(grid[-1][-1]) // words + 1)
        wanted = range(units.start * fields, min(units.stop * fields, self._fields.shape[-1]))

        def combine(values: list[Values], _: Workspace) -> Values:
            data = np.ascontiguousarray(values[0])
            if lacking := -len(wanted) % fields:
                data = np.pad(data, [(0, 0)] * (data.ndim - 1) + [(0, lacking)])
            packed = _packed(data, self._bits).view(CARRIERS[self.dtype])
            own = positions_within(range(units.start * words, units.stop * words), grid[-1])
            return packed[(..., *index_of((own,)))]

        return Step([(self._fields, (*grid[:-1], wanted))], combine)


def _packed(fields: Values, bits: int) -> Values:
    if bits == 8:
        return fields
    if bits == 4:
        pairs = fields.view("<u2")
        return np.asarray(pairs | pairs >> 4).astype(np.uint8)
    single_bits = np.unpackbits(fields[..., None], axis=-1, count=bits, bitorder="little")
    return np.packbits(single_bits.reshape(*fields.shape[:-1], -1), axis=-1, bitorder="little")
