"""Cuts a weight into bands of rows, and keeps the latest results of work on them."""

import collections
import threading
from collections.abc import Callable, Generator, Hashable, Iterator
from typing import Generic, NamedTuple, TypeVar

from tensorhaul._common.expression import Expression, Values
from tensorhaul._common.runtime.pipeline import Pace, Task, results_of
from tensorhaul._common.values.tensors import Box, Shape

T = TypeVar("T")
_VALUES = 4 << 20  # in a band, unless one row of tiles has more
_MOST_VALUES = 8 << 20  # in a row of tiles that is still made in one go


class Band(NamedTuple):
    stack: int
    rows: range


class Bands:
    """Of a stack of matrices, `shape`, in which one scale covers a `tile`."""

    def __init__(self, shape: Shape, tile: Shape) -> None:
        self.shape = shape
        columns = shape[2]
        # Otherwise no band has a whole tile, and the scales take a pass of their own.
        self.hold_whole_tiles = tile[0] == 1 and tile[1] * columns <= _MOST_VALUES
        unit = tile[1] if self.hold_whole_tiles else 1
        self._height = unit << max(0, (_VALUES // columns // unit).bit_length() - 1)

    def of(self, stacks: range, rows: range) -> Iterator[Band]:
        """Those that have any of these rows."""
        first = rows.start - rows.start % self._height
        for stack in stacks:
            for start in range(first, rows.stop, self._height):
                yield Band(stack, range(start, min(start + self._height, self.shape[1])))

    def box(self, band: Band) -> Box:
        return range(band.stack, band.stack + 1), band.rows, range(self.shape[2])

    def each(self, work: Callable[[Band], T], source: Expression) -> Generator[T, None, None]:
        """The results in order. The first is made alone, as it may be the only one asked for."""
        first, *others = self.of(range(self.shape[0]), range(self.shape[1]))
        yield work(first)
        is_free = source.any_thread and source.threads != 1 and not source.is_live
        pace = Pace.WAITS if is_free else Pace.IN_TURN
        nbytes = 4 * self._height * self.shape[2]

        def task(band: Band) -> Task[T]:
            return Task.of(lambda: work(band), pace, nbytes)

        if others:
            yield from results_of(map(task, others))


class Once(Generic[T]):
    """A function's result, which only the first thread to ask for it computes."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._results: list[T] = []
        self._lock = threading.Lock()

    def __call__(self) -> T:
        with self._lock:
            if not self._results:
                self._results.append(self._make())
            return self._results[0]


class Latest:
    """Arrays by key, as many of the latest as there is room for."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._used = 0
        self._arrays: collections.OrderedDict[Hashable, Values] = collections.OrderedDict()
        self._lock = threading.Lock()

    def make_room(self, room: int) -> None:
        self._room = max(self._room, room)

    def get(self, key: Hashable) -> Values | None:
        with self._lock:
            return self._arrays.get(key)

    def put(self, key: Hashable, array: Values) -> None:
        with self._lock:
            if key in self._arrays:
                return
            self._arrays[key] = array
            self._used += array.nbytes
            while self._used > self._room and len(self._arrays) > 1:
                self._used -= self._arrays.popitem(last=False)[1].nbytes
