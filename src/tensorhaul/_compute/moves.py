"""Expressions that move values, and keep their bits."""

import bisect
import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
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
)
from tensorhaul._common.values.dtypes import DType
from tensorhaul._kernels.copying import copy_values


def moved(source: Expression, move: Callable[[Expression], Expression]) -> Expression:
    """A move does not settle a rounding that is still open."""
    result = move(source)
    if source.exact is not None and result is not source:
        result.exact = move(source.exact)
    return result


class Taken(Expression):
    """Some positions along each axis. Ranges may run backwards."""

    def __init__(self, source: Expression, taken: Grid) -> None:
        super().__init__(source.dtype, shape_of(taken), [source])
        self._source = source
        self._taken = taken

    def step(self, grid: Grid) -> Step:
        axes = list(map(_picked, self._taken, grid))
        flips = tuple(slice(None, None, -1 if axis[0] > axis[-1] else 1) for axis in axes)
        ascending = tuple(axis[flip] for axis, flip in zip(axes, flips, strict=True))
        ascending = tuple(range(a[0], a[0] + 1) if len(a) == 1 else a for a in ascending)
        index: Any = (*flips, ...)
        return Step([(self._source, ascending)], lambda values, _: values[0][index])


def _picked(taken: Positions, positions: Positions) -> Positions:
    if isinstance(positions, range):
        return taken[positions[0] : positions[-1] + 1 : positions.step]
    return taken.start + positions * taken.step if isinstance(taken, range) else taken[positions]


class Transposed(Expression):
    def __init__(self, source: Expression, axes: Sequence[int]) -> None:
        super().__init__(source.dtype, tuple(source.shape[axis] for axis in axes), [source])
        self._source = source
        self._axes = axes

    def step(self, grid: Grid) -> Step:
        theirs = tuple(grid[self._axes.index(axis)] for axis in range(len(grid)))
        return Step([(self._source, theirs)], lambda values, _: values[0].transpose(self._axes))

    def to(self, dtype: DType) -> Expression | None:
        source = self._source.to(dtype)
        return source and Transposed(source, self._axes)

    def identity(self) -> Hashable:
        return self._source.identity(), *self._axes


def transposed(source: Expression, axes: Sequence[int]) -> Expression:
    """Transposes in a row become one."""
    if isinstance(source, Transposed):
        return Transposed(source._source, [source._axes[axis] for axis in axes])
    return Transposed(source, axes)


def swapped(source: Expression) -> Expression:
    """With its last two axes exchanged."""
    *stacks, rows, columns = range(len(source.shape))
    return Transposed(source, (*stacks, columns, rows))


class Joined(Expression):
    def __init__(self, sources: Sequence[Expression], axis: int) -> None:
        shape = list(sources[0].shape)
        shape[axis] = sum(source.shape[axis] for source in sources)
        super().__init__(sources[0].dtype, tuple(shape), sources)
        self.is_uniform = False
        self._sources = sources
        self._axis = axis

    @functools.cached_property
    def _parts(self) -> list[Expression]:
        """The sources, with a chain of joins undone: each would copy all that came before it."""
        before: list[Expression] = []
        after: collections.deque[Expression] = collections.deque()
        link: Expression = self
        while isinstance(link, Joined) and link._axis == self._axis:
            sources = link._sources
            link = max(sources, key=lambda source: source.depth)
            position = sources.index(link)
            before += sources[:position]
            after.extendleft(reversed(sources[position + 1 :]))
        return [*before, link, *after]

    @functools.cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(part.shape[self._axis] for part in self._parts)]

    def step(self, grid: Grid) -> Step:
        axis = self._axis
        starts = self._starts
        inputs = []
        rest = grid[axis]
        while len(rest):
            number = bisect.bisect_right(starts, rest[0]) - 1
            count = bisect.bisect_left(rest, starts[number + 1])
            in_part = _picked(range(-starts[number], starts[-1]), rest[:count])
            inputs.append((self._parts[number], (*grid[:axis], in_part, *grid[axis + 1 :])))
            rest = rest[count:]
        return joining(inputs, axis, grid, self.dtype)


def joining(inputs: list[tuple[Expression, Grid]], axis: int, grid: Grid, dtype: DType) -> Step:
    def combine(parts: list[Values], workspace: Workspace) -> Values:
        if len(parts) == 1:
            return parts[0]
        out = workspace.room(shape_of(grid), dtype)
        cuts = list(itertools.accumulate(part.shape[axis] for part in parts[:-1]))
        for room, part in zip(np.split(out, cuts, axis), parts, strict=True):
            copy_values(room, part)
        return out

    return Step(inputs, combine)


class Reinterpreted(Expression):
    """The same bits as another dtype with the same carrier."""

    def __init__(self, source: Expression, dtype: DType) -> None:
        super().__init__(dtype, source.shape, [source])
        self._source = source

    def step(self, grid: Grid) -> Step:
        return Step([(self._source, grid)], lambda values, _: values[0])
