"""Expressions that make values from quantised codes. Codes are packed along the last axis."""

import copy
import math
from collections.abc import Callable, Sequence

import numpy as np

from tensorhaul._common.expression import (
    Expression,
    Grid,
    Positions,
    Step,
    Values,
    Workspace,
    as_array,
    compact,
    index_of,
    shape_of,
)
from tensorhaul._common.runtime.recycling import scratch
from tensorhaul._common.values.block_types import BlockType
from tensorhaul._common.values.dtypes import CARRIERS, DType
from tensorhaul._common.values.tensors import Shape, flat_bytes
from tensorhaul._kernels.blocks import decode_blocks
from tensorhaul._kernels.copying import contiguous
from tensorhaul._kernels.scaled import Packing, ScaledRows, decode_scaled

_NONE = np.empty(0, np.uint8)
_STRETCH = 4  # a plain tile is decoded in about the time that Python takes to plan it


def _span(positions: Positions, unit: int) -> range:
    """The units that hold the positions, and those between them."""
    return range(int(positions[0]) // unit, int(positions[-1]) // unit + 1)


def _cropped(values: Values, positions: Positions, first: int) -> Values:
    if len(positions) == values.shape[-1]:
        return values
    if isinstance(positions, range):
        return values[..., positions[0] - first : positions[-1] - first + 1 : positions.step]
    return values[..., positions - first]


class _Decoding(Expression):
    def to(self, dtype: DType) -> Expression | None:
        if self.dtype is not DType.F32:  # it has been rounded
            return None
        other = copy.copy(self)
        other.dtype = dtype
        return other

    def _room(self, grid: Grid, columns: int, workspace: Workspace) -> Values:
        if columns == len(grid[-1]):
            return workspace.room(shape_of(grid), self.dtype)
        return scratch((*shape_of(grid[:-1]), columns), CARRIERS[self.dtype])


class Blocks(_Decoding):
    """The values of GGUF's quantised blocks, from rows of their bytes."""

    def __init__(self, data: Expression, kind: BlockType) -> None:
        shape = (*data.shape[:-1], data.shape[-1] // kind.nbytes * kind.values)
        super().__init__(DType.F32, shape, [data])
        self._data = data
        self._kind = kind
        self.stretch = _STRETCH

    def step(self, grid: Grid) -> Step:
        kind = self._kind
        blocks = _span(grid[-1], kind.values)

        def combine(values: list[Values], workspace: Workspace) -> Values:
            out = self._room(grid, len(blocks) * kind.values, workspace)
            data = flat_bytes(values[0])
            workspace.overflowed |= decode_blocks(data, kind, flat_bytes(out), self.dtype)
            return _cropped(out, grid[-1], blocks.start * kind.values)

        stored = range(blocks.start * kind.nbytes, blocks.stop * kind.nbytes)
        return Step([(self._data, (*grid[:-1], stored))], combine)


class Scaled(_Decoding):
    """`(table[code] - zero) * scale`, with a float32 scale and zero for each tile."""

    def __init__(
        self,
        shape: Shape,
        codes: Expression,
        packing: Packing,
        table: Expression,
        tile: Shape,
        factors: Sequence[Expression],
    ) -> None:
        """`factors` has the scales, and then the zeros if there are any."""
        super().__init__(DType.F32, shape, [codes, table, *factors])
        self._codes = codes
        self._packing = packing
        self._table = table
        self._factors = factors
        self.tile = tile
        # Only if the codes are read as they lie, and the factors stay within a plain tile.
        self.stretch = _STRETCH if codes.depth == 1 and min(tile[-1], shape[-1]) >= 16 else 1

    def step(self, grid: Grid) -> Step:
        per_item = self._codes.dtype.bits // self._packing.bits
        items = _span(grid[-1], per_item)
        group = self.tile[-1]
        columns = range(items.start * per_item, int(grid[-1][-1]) + 1)
        tiles = (*map(_tiles_of, grid[:-1], self.tile), _span(columns, group))

        def for_each_row(factor: Values) -> Values:
            for axis, (wanted, size) in enumerate(zip(grid[:-1], self.tile, strict=False)):
                if len(tiles[axis]) < len(wanted):
                    rows = np.searchsorted(as_array(tiles[axis]), as_array(wanted) // size)
                    factor = factor.take(rows, axis)
            return flat_bytes(factor)

        def combine(values: list[Values], workspace: Workspace) -> Values:
            out = self._room(grid, len(columns), workspace)
            codes, table, *factors = values
            source = ScaledRows(
                codes=flat_bytes(contiguous(codes)),
                packing=self._packing,
                table=flat_bytes(table),
                scales=for_each_row(factors[0]),
                zeros=for_each_row(factors[1]) if len(factors) > 1 else _NONE,
                rows=math.prod(out.shape[:-1]),
                group=group,
                lead=columns.start % group,
            )
            workspace.overflowed |= decode_scaled(source, flat_bytes(out), self.dtype)
            return _cropped(out, grid[-1], columns.start)

        inputs = [(self._codes, (*grid[:-1], items)), (self._table, (range(*self._table.shape),))]
        factor_inputs = [(factor, tiles) for factor in self._factors]
        return Step([*inputs, *factor_inputs], combine, shared=[1])  # every tile needs the table


def _tiles_of(positions: Positions, size: int) -> Positions:
    if size == 1:
        return positions
    if isinstance(positions, range) and positions.step <= size:
        return _span(positions, size)
    return compact(np.unique(as_array(positions) // size))


class Unpacked(Expression):
    """Fields of up to 8 bits, which follow on from the lowest bit of each row's first word."""

    def __init__(self, words: Expression, bits: int, count: int, order: Sequence[int] = ()) -> None:
        """`order` has the field of each of a word's values, if they are not in turn."""
        super().__init__(DType.U8, (*words.shape[:-1], count), [words])
        self._words = words
        self._bits = bits
        self._order = list(order)

    def step(self, grid: Grid) -> Step:
        bits = self._bits
        width = self._words.dtype.bits
        unit = math.lcm(bits, width)  # the fewest bits that are whole words and whole fields
        units = _span(grid[-1], unit // bits)
        end = min(units.stop * unit // width, self._words.shape[-1])

        def combine(values: list[Values], _: Workspace) -> Values:
            data = np.ascontiguousarray(values[0]).view(np.uint8)
            data = np.pad(data, [(0, 0)] * (data.ndim - 1) + [(0, -data.shape[-1] % (unit // 8))])
            data = data.reshape(*data.shape[:-1], -1, unit // 8)
            out = np.empty((*data.shape[:-1], unit // bits), np.uint8)
            for place, field in enumerate(self._order or range(unit // bits)):
                byte, shift = divmod(field * bits, 8)
                value = data[..., byte] >> shift
                if shift + bits > 8:  # it goes on in the next byte
                    value |= data[..., byte + 1] << (8 - shift)
                out[..., place] = value & ((1 << bits) - 1)
            flat = out.reshape(*out.shape[:-2], -1)
            return _cropped(flat, grid[-1], units.start * unit // bits)

        return Step([(self._words, (*grid[:-1], range(units.start * unit // width, end)))], combine)


class Given(Expression):
    """A few float32 values of our own."""

    def __init__(self, values: Values) -> None:
        super().__init__(DType.F32, values.shape)
        self._values = values.astype(np.float32)

    def step(self, grid: Grid) -> Step:
        return Step([], lambda *_: self._values[index_of(grid)])


class LookedUp(Expression):
    """What a table of 256 float32 values has for each byte."""

    def __init__(self, codes: Expression, table: Values) -> None:
        super().__init__(DType.F32, codes.shape, [codes])
        self._codes = codes
        self._table = table.astype(np.float32)

    def step(self, grid: Grid) -> Step:
        return Step([(self._codes, grid)], lambda v, _: self._table.take(v[0].view(np.uint8)))


class ByGroup(Expression):
    """A matrix with a column for each group, spread over the columns that belong to them."""

    def __init__(self, source: Expression, groups: Values) -> None:
        super().__init__(source.dtype, (source.shape[0], len(groups)), [source])
        self._source = source
        self._groups = groups

    def step(self, grid: Grid) -> Step:
        inputs = [(self._source, (grid[0], range(self._source.shape[1])))]
        return Step(inputs, lambda v, _: v[0].take(self._groups[index_of(grid[1:])], 1))


class WordsPlus(Expression):
    """32-bit words with a number added to each, wrapping round."""

    def __init__(self, words: Expression, added: int) -> None:
        super().__init__(DType.U32, words.shape, [words])
        self._words = words
        self._added = np.uint32(added)

    def step(self, grid: Grid) -> Step:
        return Step([(self._words, grid)], lambda v, _: v[0].view(np.uint32) + self._added)


class Observed(Expression):
    """Another expression's values, which a function sees as they pass."""

    def __init__(self, source: Expression, observe: Callable[[Values], None]) -> None:
        super().__init__(source.dtype, source.shape, [source])
        self._source = source
        self._observe = observe

    def step(self, grid: Grid) -> Step:
        def combine(values: list[Values], _: Workspace) -> Values:
            self._observe(values[0])
            return values[0]

        return Step([(self._source, grid)], combine)
