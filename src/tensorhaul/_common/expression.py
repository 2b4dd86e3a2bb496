"""A tensor whose values are made on demand, any part by itself."""

import abc
import math
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorhaul._common.runtime.recycling import scratch
from tensorhaul._common.values.dtypes import CARRIERS, DType
from tensorhaul._common.values.tensors import Shape

Positions = range | NDArray[np.int64]  # along one axis: ascending, and not empty
Grid = tuple[Positions, ...]  # the part of a tensor that is the product of these
Values = NDArray[Any]  # in their dtype's carrier; those under 8 bits one to a byte

TILE = 1 << 20  # the most values of one tensor that a thread holds at once


class Workspace:
    """What a step may use, and where it reports."""

    def __init__(self, cold: Container["Expression"] = ()) -> None:
        self.cold = cold  # those that are not in the page cache, and need not get there
        self.offered: Values | None = None  # the result's final place, if it is known
        self.overflowed = False

    def room(self, shape: Shape, dtype: DType) -> Values:
        """Contiguous memory for the step's result."""
        if self.offered is not None and self.offered.flags.c_contiguous:
            return self.offered
        return scratch(shape, CARRIERS[dtype])


class Step(NamedTuple):
    """How a part is made from parts of other expressions, whose values it leaves unchanged."""

    inputs: Sequence[tuple["Expression", Grid]]
    combine: Callable[[list[Values], Workspace], Values]
    cost: int = 0  # the bytes that it reads, or that would take as long to read as it does to run
    shared: Sequence[int] = ()  # which of the inputs the steps of other parts need too
    in_place: bool = False  # whether the first input may lie where the result will


class Expression(abc.ABC):
    # The same values before they were rounded to `dtype` without anyone asking for it.
    exact: "Expression | None" = None
    # How many times `TILE` it may make at once, if it needs little besides its result's memory.
    stretch = 1
    # Whether its one step cuts its work up by itself, and so may be given large tiles.
    bounds_its_memory = False

    def __init__(self, dtype: DType, shape: Shape, inputs: Sequence["Expression"] = ()) -> None:
        for source in inputs:
            source.check_as_input()
        self.inputs = inputs
        self.dtype = dtype
        self.shape = shape
        self.depth: int = 1 + max((source.depth for source in inputs), default=0)
        self.any_thread: bool = all(source.any_thread for source in inputs)
        self.is_live: bool = any(source.is_live for source in inputs)  # on a caller's own memory
        # Whether parts of one shape take the same steps, wherever they lie.
        self.is_uniform: bool = all(source.is_uniform for source in inputs)
        # How many reads at once suit its storage: 1 is a limit, and 0 is no wish.
        wishes: list[int] = [source.threads for source in inputs]
        self.threads: int = 1 if 1 in wishes else max(wishes, default=0)

    @abc.abstractmethod
    def step(self, grid: Grid) -> Step:
        """Reads nothing, and is quick for a grid of any size. Only one within a tile is run."""

    def check_as_input(self) -> None:  # noqa: B027 (most have nothing to check)
        """Raise if it cannot be read, and no step would ever find that out."""

    def makes_wait(self) -> bool:
        """Whether it is read, by itself, from a disk or a server and not from memory."""
        return False

    def identity(self) -> Hashable:
        """Equal for tied tensors."""
        return id(self)

    def to(self, dtype: DType) -> "Expression | None":
        """If it can write its values in another wide float, with no step of a cast."""
        return None

    def reshaped(self, shape: Shape) -> "Expression | None":
        """If it can take another shape by itself."""
        return None


def shape_of(grid: Grid) -> Shape:
    return tuple(map(len, grid))


def size_of(grid: Grid) -> int:
    return math.prod(map(len, grid))


def as_array(positions: Positions) -> NDArray[np.int64]:
    if isinstance(positions, range):
        return np.arange(positions.start, positions.stop, positions.step, dtype=np.int64)
    return positions


def compact(positions: NDArray[np.int64]) -> Positions:
    """A range, if the steps are even."""
    first = int(positions[0])
    last = int(positions[-1])
    step = int(positions[1]) - first if len(positions) > 1 else 1
    return range(first, last + 1, step) if (np.diff(positions) == step).all() else positions


def holds(outer: Positions, inner: Positions) -> bool:
    """Whether every position of `inner` is among `outer`."""
    if isinstance(outer, range) and outer.step == 1:
        return bool(outer.start <= inner[0] and inner[-1] < outer.stop)
    return bool(np.isin(as_array(inner), as_array(outer)).all())


def positions_within(outer: Positions, inner: Positions) -> Positions:
    """Where the positions of `inner` are in `outer`, which holds them."""
    if isinstance(outer, range) and outer.step == 1 and isinstance(inner, range):
        return range(inner.start - outer.start, inner.stop - outer.start, inner.step)
    return compact(np.searchsorted(as_array(outer), as_array(inner)))


def index_of(grid: Grid) -> tuple[Any, ...]:
    """By NumPy's rules."""
    if all(isinstance(axis, range) for axis in grid):
        return tuple(slice(a[0], a[-1] + 1, a.step) for a in grid if isinstance(a, range))
    return np.ix_(*map(as_array, grid))
