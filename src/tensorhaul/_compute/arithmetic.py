"""Expressions that make new values: casts, arithmetic and matrix products."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorhaul._common.expression import (
    Expression,
    Grid,
    Positions,
    Step,
    Values,
    Workspace,
    shape_of,
    size_of,
)
from tensorhaul._common.values.dtypes import CARRIERS, CASTABLE, MAY_BE_NAN, NUMPY, DType
from tensorhaul._common.values.tensors import Shape, flat_bytes
from tensorhaul._kernels.cast import cast
from tensorhaul._kernels.copying import contiguous

_BLOCK = 1 << 17  # multiplications
_MULTIPLICATIONS_FOR_A_BYTE = 64
_LOW_RANK = 1024  # up to here, a square tile's operands are no larger than the tile
FLOATS = (MAY_BE_NAN - {DType.C64}) | {dtype for dtype in DType if dtype.bits < 8}


def converted(source: Expression, dtype: DType) -> Expression:
    """In `dtype`, rounded once, from the most exact values that it has."""
    if source.dtype is dtype and source.exact is None:
        return source
    source = source.exact or source
    if source.dtype is dtype:
        return source
    made_in_dtype = source.to(dtype) if dtype in CASTABLE else None
    return made_in_dtype or _Cast(source, dtype)


def rounded(exact: Expression, dtype: DType) -> Expression:
    """In `dtype`, unless it is cast or used in further arithmetic."""
    result = converted(exact, dtype)
    if result is not exact:
        result.exact = exact
    return result


def working_dtype(operands: Sequence[Expression]) -> DType:
    """The dtype in which arithmetic on these runs."""
    if any((operand.exact or operand).dtype is DType.F64 for operand in operands):
        return DType.F64
    return DType.F32


class _Cast(Expression):
    def __init__(self, source: Expression, dtype: DType) -> None:
        super().__init__(dtype, source.shape, [source])
        self._source = source

    def step(self, grid: Grid) -> Step:
        return Step([(self._source, grid)], self._combine)

    def _combine(self, inputs: list[Values], workspace: Workspace) -> Values:
        values = inputs[0]
        old = self._source.dtype
        if old not in CASTABLE and self.dtype in CASTABLE:  # so that it is rounded once
            wide = DType.F32 if old in FLOATS else DType.F64
            values = values.view(NUMPY[old]).astype(NUMPY[wide])
            old = wide
        if old is self.dtype:
            return values
        if {old, self.dtype} <= CASTABLE:
            out = workspace.room(values.shape, self.dtype)
            data = flat_bytes(contiguous(values))
            workspace.overflowed |= cast(data, old, flat_bytes(out), self.dtype)
            return out
        values = values.view(NUMPY[old])
        if old in FLOATS and old is not DType.F64:
            values = values.astype(np.float32)
        elif old not in FLOATS and self.dtype in FLOATS:
            values = values.astype(np.float64)
        result = values.astype(NUMPY[self.dtype])
        if self.dtype in FLOATS:
            lost = np.isfinite(values) & ~np.isfinite(result.astype(np.float32))
            workspace.overflowed |= bool(lost.any())
        return result.view(CARRIERS[self.dtype])


class Constant(Expression):
    def __init__(self, number: float, dtype: DType, shape: Shape = ()) -> None:
        super().__init__(dtype, shape)
        with np.errstate(over="ignore"):
            self._value = np.array(number, NUMPY[dtype])

    def step(self, grid: Grid) -> Step:
        return Step([], lambda *_: np.broadcast_to(self._value, shape_of(grid)))


class Elementwise(Expression):
    """A ufunc of operands that have one dtype, and are broadcast."""

    def __init__(self, function: Callable[..., Any], operands: Sequence[Expression]) -> None:
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        super().__init__(operands[0].dtype, shape, operands)
        self._function = function
        self._operands = operands

    def step(self, grid: Grid) -> Step:
        def combine(values: list[Values], workspace: Workspace) -> Values:
            out = workspace.room(shape_of(grid), self.dtype)
            operands = []
            for operand in values:
                is_broadcast = operand.shape != out.shape
                operands.append(operand if is_broadcast else contiguous(operand))
            self._function(*operands, out=out)
            return out

        inputs = [(operand, _broadcast(grid, operand.shape)) for operand in self._operands]
        shared = []  # other tiles need a broadcast operand too
        for position, operand in enumerate(self._operands):
            if operand.shape not in ((), self.shape):
                shared.append(position)
        return Step(inputs, combine, shared=shared, in_place=self._operands[0].shape == self.shape)


def _broadcast(grid: Grid, shape: Shape) -> Grid:
    """What a grid of the result needs of an operand with this shape."""
    axes = zip(grid[len(grid) - len(shape) :], shape, strict=True)
    return tuple(range(1) if size == 1 else axis for axis, size in axes)


class Product(Expression):
    """Of matrices, or stacks of them, that have one dtype."""

    def __init__(self, left: Expression, right: Expression) -> None:
        stacks = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        super().__init__(left.dtype, (*stacks, left.shape[-2], right.shape[-1]), [left, right])
        self._left = left
        self._right = right
        self.inner = range(left.shape[-1])
        # A low-rank product is larger than its operands, and costs about as much as reading it.
        operand_values = math.prod(left.shape) + math.prod(right.shape)
        is_low_rank = len(self.inner) <= _LOW_RANK and math.prod(self.shape) > operand_values
        self.is_costly = len(self.inner) > 0 and not is_low_rank

    def operands(self, grid: Grid, inner: Positions) -> list[tuple[Expression, Grid]]:
        """The parts whose product is what these inner positions add to the grid."""
        *stacks, rows, columns = grid
        left_stacks = _broadcast(tuple(stacks), self._left.shape[:-2])
        right_stacks = _broadcast(tuple(stacks), self._right.shape[:-2])
        return [
            (self._left, (*left_stacks, rows, inner)),
            (self._right, (*right_stacks, inner, columns)),
        ]

    def step(self, grid: Grid) -> Step:
        if not self.inner:
            return Constant(0, self.dtype).step(grid)

        def combine(values: list[Values], workspace: Workspace) -> Values:
            out = workspace.room(shape_of(grid), self.dtype)
            _multiply(contiguous(values[0]), contiguous(values[1]), out)
            return out

        shared = []
        if len(grid[-1]) < self.shape[-1]:  # other columns need these rows of the left one
            shared.append(0)
        if len(grid[-2]) < self.shape[-2]:
            shared.append(1)
        cost = size_of(grid) * len(self.inner) // _MULTIPLICATIONS_FOR_A_BYTE
        return Step(self.operands(grid, self.inner), combine, cost, shared)


def _multiply(left: Values, right: Values, out: Values) -> None:
    """A low-rank product goes in blocks so small that BLAS starts no threads beside ours."""
    height, rank = left.shape[-2:]
    width = right.shape[-1]
    rows = math.gcd(height, 32)
    most_columns = 1 << (_BLOCK // 32 // rank).bit_length()
    columns = math.gcd(width, most_columns)
    if out.ndim > 2 or rows < 8 or columns < 32:
        np.matmul(left, right, out=out)
        return
    np.matmul(
        left.reshape(-1, 1, rows, rank),
        right.reshape(rank, -1, columns).swapaxes(0, 1),
        out=out.reshape(height // rows, rows, -1, columns).swapaxes(1, 2),
    )
