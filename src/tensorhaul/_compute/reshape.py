"""A reshape merges runs of axes, and splits each again. Either half narrows to what is needed."""

import math
from typing import Any

import numpy as np

from tensorhaul._common.expression import (
    TILE,
    Expression,
    Grid,
    Positions,
    Step,
    Values,
    Workspace,
    as_array,
    compact,
    shape_of,
    size_of,
)
from tensorhaul._common.values.tensors import Shape, row_major
from tensorhaul._compute.moves import joining, moved

_WASTE = 4096  # values that cost less to make in vain than another step


def reshape(source: Expression, shape: Shape) -> Expression:
    def move(source: Expression) -> Expression:
        if (simpler := source.reshaped(shape)) is not None:
            return simpler
        old, new = _runs(source.shape, shape)
        return _Split(_Merged(source, old), new)

    return source if shape == source.shape else moved(source, move)


def _runs(old: Shape, new: Shape) -> tuple[list[Shape], list[Shape]]:
    """Both shapes cut into as many runs as can be, of pairwise equal size."""
    if 0 in old or not (old and new):
        return [old], [new]
    old_runs = []
    new_runs = []
    while old and new:
        old_axes = new_axes = 1
        while True:
            old_size = math.prod(old[:old_axes])
            new_size = math.prod(new[:new_axes])
            if old_size == new_size:
                break
            if old_size < new_size:
                old_axes += 1
            else:
                new_axes += 1
        if old_size == math.prod(old):  # only axes of 1 are left
            old_axes = len(old)
            new_axes = len(new)
        old_runs.append(old[:old_axes])
        new_runs.append(new[:new_axes])
        old = old[old_axes:]
        new = new[new_axes:]
    return old_runs, new_runs


class _Split(Expression):
    """The source, with each axis split into a run of axes."""

    def __init__(self, source: Expression, runs: list[Shape]) -> None:
        super().__init__(source.dtype, sum(runs, ()), [source])
        self._source = source
        self._runs = runs

    def step(self, grid: Grid) -> Step:
        parts = []
        rest = grid
        for run in self._runs:
            parts.append((rest[: len(run)], run))
            rest = rest[len(run) :]
        # Most large grids are only surveyed, and listing their positions would take long.
        held = [
            _span(part, run) if size_of(part) > TILE else _flattened(part, run)
            for part, run in parts
        ]

        def combine(values: list[Values], _: Workspace) -> Values:
            result = values[0]
            for axis, (part, run) in enumerate(parts):
                if len(held[axis]) > size_of(part):
                    result = result.take(as_array(_flattened(part, run)) - held[axis][0], axis)
            return result.reshape(shape_of(grid))

        return Step([(self._source, tuple(held))], combine)


def _span(grid: Grid, sizes: Shape) -> range:
    """From the grid's first position in a row-major tensor to its last."""
    axes = list(zip(grid, row_major(sizes), strict=True))
    first = sum(int(axis[0]) * stride for axis, stride in axes)
    last = sum(int(axis[-1]) * stride for axis, stride in axes)
    return range(first, last + 1)


def _flattened(grid: Grid, sizes: Shape) -> Positions:
    """The grid's positions in a row-major tensor."""
    span = _span(grid, sizes)
    if len(span) == size_of(grid):
        return span
    flat = np.zeros(1, np.int64)
    for axis, stride in zip(grid, row_major(sizes), strict=True):
        flat = np.add.outer(flat, as_array(axis) * stride).ravel()
    return compact(flat)


class _Merged(Expression):
    """The source, with each run of axes merged into one."""

    def __init__(self, source: Expression, runs: list[Shape]) -> None:
        super().__init__(source.dtype, tuple(map(math.prod, runs)), [source])
        self._source = source
        self._runs = runs

    def step(self, grid: Grid) -> Step:
        covers = list(map(_cover, grid, self._runs))
        for axis, (flat, cover) in enumerate(zip(grid, covers, strict=True)):
            waste = size_of(cover) - len(flat)
            is_wasteful = waste > len(flat) and waste * size_of(grid) // len(flat) > _WASTE
            if is_wasteful and len(flat) <= TILE:
                halves = flat[: len(flat) // 2], flat[len(flat) // 2 :]
                parts = [(*grid[:axis], half, *grid[axis + 1 :]) for half in halves]
                return joining([(self, part) for part in parts], axis, grid, self.dtype)

        def combine(values: list[Values], _: Workspace) -> Values:
            result = values[0].reshape(tuple(map(size_of, covers)))
            for axis, (flat, cover, run) in enumerate(zip(grid, covers, self._runs, strict=True)):
                if size_of(cover) > len(flat):
                    result = result[(slice(None),) * axis + (_within(flat, cover, run),)]
            return result

        return Step([(self._source, sum(covers, ()))], combine)


def _cover(flat: Positions, sizes: Shape) -> Grid:
    """The least grid that holds these row-major positions; for very many, some grid."""
    if math.prod(sizes) == max(sizes, default=1):
        return tuple(flat if size > 1 else range(1) for size in sizes)
    first = int(flat[0])
    last = int(flat[-1])
    inner = math.prod(sizes[1:])
    rows = range(first // inner, last // inner + 1)
    if len(rows) == 1:
        return rows, *_cover(_shifted(flat, -rows[0] * inner), sizes[1:])
    if last - first + 1 == len(flat) or len(flat) > TILE:
        return rows, *map(range, sizes[1:])
    return tuple(compact(np.unique(axis)) for axis in np.unravel_index(as_array(flat), sizes))


def _shifted(flat: Positions, by: int) -> Positions:
    if isinstance(flat, range):
        return range(flat.start + by, flat.stop + by, flat.step)
    return flat + by


def _within(flat: Positions, cover: Grid, sizes: Shape) -> Any:
    """The index of the positions in their cover's values, laid flat."""
    held = _flattened(cover, sizes)
    if isinstance(flat, range) and isinstance(held, range) and held.step == 1:
        return slice(flat[0] - held[0], flat[-1] - held[0] + 1, flat.step)
    return np.searchsorted(as_array(held), as_array(flat))
