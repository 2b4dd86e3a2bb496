"""Runs an expression in tiles that bound its memory, and are shaped to be cheap to read."""

import collections
import functools
import itertools
import math
import operator
import threading
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tensorhaul._common import packing
from tensorhaul._common.dtypes import CARRIERS
from tensorhaul._common.expression import (
    TILE,
    Expression,
    Grid,
    Step,
    Values,
    Workspace,
    shape_of,
    size_of,
)
from tensorhaul._common.recycling import scratch
from tensorhaul._common.tensors import Box, Bytes, blocks, box_of, flat_bytes, index_in
from tensorhaul._common.threads import for_each
from tensorhaul._compute.reordering import in_row_major_order
from tensorhaul._kernels.copying import copy_values
from tensorhaul._storage.base import cores

_BAND = 16 << 20  # bytes of a piece
_KEPT = 48 << 20  # bytes of operands that several tiles need
_Steps = dict[Hashable, tuple[Step, list[Hashable]]]  # with their inputs' keys, which come first
Job = Callable[[], None]


def _key(expression: Expression, grid: Grid) -> Hashable:
    return id(expression), *(axis if isinstance(axis, range) else axis.tobytes() for axis in grid)


def _unfolded(
    root: Expression, grid: Grid, known: Callable[[Hashable], bool] = lambda key: False
) -> tuple[_Steps, int]:
    """Every step once, and the size of the largest. A long sum would overflow a recursion."""
    steps: _Steps = {}
    largest = 0
    pending: list[tuple[Expression, Grid, Hashable, tuple[Step, list[Hashable]] | None]]
    pending = [(root, grid, _key(root, grid), None)]
    while pending:
        expression, part, key, entry = pending.pop()
        if entry is not None:
            steps[key] = entry
        elif key not in steps and not known(key):
            step, largest = expression.step(part), max(largest, size_of(part))
            inputs = [(*source, _key(*source), None) for source in step.inputs]
            pending.append((expression, part, key, (step, [source[2] for source in inputs])))
            # The deepest first, so that few results wait for it.
            inputs.reverse()
            pending += sorted(inputs, key=lambda source: source[0].depth)
    return steps, largest


class Evaluation:
    def __init__(self, expression: Expression) -> None:
        self._expression, self._item = expression, CARRIERS[expression.dtype]
        self._whole: Box = tuple(map(range, expression.shape))
        self.overflowed = False
        self._kept: dict[Hashable, Values] = {}
        self._lock = threading.Lock()

    def jobs(self, out: Bytes, done: Callable[[int], None]) -> list[Job]:
        """Together they fill `out`. Each tells `done` how many values it made."""
        if 0 in self._expression.shape:
            return []
        if self._expression.dtype.bits < 8:
            return [functools.partial(self._fill_packed, out, done)]
        values = np.ndarray(self._expression.shape, self._item, out)
        limit = TILE * self._expression.stretch
        return [*self._jobs(self._whole, values, done, limit), self._forget]

    def pieces(self) -> Generator[Bytes, None, None]:
        """Its row-major bytes."""
        if 0 in self._expression.shape:
            return
        limit, shape = _BAND // self._item.itemsize, self._expression.shape
        bands = [box_of(index, shape) for index in blocks(shape, limit)]
        data: Iterator[Bytes] = map(flat_bytes, map(self.values, bands))
        if len(bands) > 2:
            tiles = list(self._tiles(self._whole, limit))
            if sum(map(self._cost, bands)) > 2 * sum(map(self._cost, tiles)):
                data = in_row_major_order(self.values, tiles, bands, self._item)
        bits = self._expression.dtype.bits
        yield from data if bits >= 8 else packing.pack_all(data, bits)

    def values(self, box: Box) -> Values:
        out = scratch(shape_of(box), self._item)
        run(self._jobs(box, out, lambda count: None, TILE), [self._expression])
        return out

    def _fill_packed(self, out: Bytes, done: Callable[[int], None]) -> None:
        for piece in self.pieces():
            out[: len(piece)], out = piece, out[len(piece) :]
        done(math.prod(self._expression.shape))

    def _jobs(self, box: Box, out: Values, done: Callable[[int], None], limit: int) -> list[Job]:
        def job(tile: Box) -> None:
            index: Any = (*index_in(box, tile), ...)
            self._fill(tile, out[index])
            done(size_of(tile))

        return [functools.partial(job, tile) for tile in self._tiles(box, limit)]

    def _cost(self, box: Box) -> int:
        return sum(step.cost for step, _ in _unfolded(self._expression, box)[0].values())

    def _tiles(self, box: Box, limit: int) -> Iterator[Box]:
        steps, largest = _unfolded(self._expression, box)
        if largest <= limit or size_of(box) == 1:
            yield box
            return
        # Most tensors cost no more in bands of rows, which spares the search.
        axis = next(axis for axis, own in enumerate(box) if len(own) > 1)
        own, cost = box[axis], float(sum(step.cost for step, _ in steps.values()))
        if height := len(own) * limit // largest:
            starts = range(0, len(own), 1 << height.bit_length() - 1)
            bands = [(*box[:axis], own[n : n + starts.step], *box[axis + 1 :]) for n in starts]
            steps, largest = _unfolded(self._expression, bands[0])
            each = sum(step.cost for step, _ in steps.values())
            if largest <= limit and each * len(own) / starts.step <= 1.25 * cost:
                yield from bands
                return
        best: list[Box] = []
        least = math.inf
        for axis, own in enumerate(box):
            if len(own) > 1:
                halves = own[: len(own) // 2], own[len(own) // 2 :]
                parts = [(*box[:axis], half, *box[axis + 1 :]) for half in halves]
                # An earlier axis keeps the result in one piece, so a later has to be better.
                if (cost := sum(map(self._cost, parts))) < 0.97 * least:
                    best, least = parts, cost
        for part in best:
            yield from self._tiles(part, limit)

    def _fill(self, tile: Box, out: Values) -> None:
        results, workspace = self._kept.copy(), Workspace()
        steps, _ = _unfolded(self._expression, tile, results.__contains__)
        uses = collections.Counter(key for _, inputs in steps.values() for key in inputs)
        last, its_inputs = steps[root := _key(self._expression, tile)]
        early = its_inputs[0] if last.in_place and uses[its_inputs[0]] == 1 else None
        with np.errstate(all="ignore"):
            for key, (step, inputs) in steps.items():
                workspace.offered = out if key in (root, early) else None
                results[key] = step.combine([results[source] for source in inputs], workspace)
                for position in step.shared:
                    self._keep(inputs[position], results[inputs[position]])
                for source in inputs:
                    uses[source] -= 1
                    if not uses[source]:
                        del results[source]
        if (values := results[root]) is not out:
            copy_values(out, values)
        if workspace.overflowed:
            self.overflowed = True

    def _forget(self) -> None:
        with self._lock:
            self._kept = {}

    def _keep(self, key: Hashable, values: Values) -> None:
        with self._lock:
            self._kept.pop(key, None)
            self._kept[key] = values
            while len(self._kept) > 256 or sum(v.nbytes for v in self._kept.values()) > _KEPT:
                del self._kept[next(iter(self._kept))]


def run(
    jobs: Iterable[Job],
    expressions: Sequence[Expression],
    between: Callable[[], None] | None = None,
) -> None:
    wishes = [expression.threads if expression.any_thread else 1 for expression in expressions]
    threads = 1 if 1 in wishes else max(min(cores(), 16), *wishes)
    jobs = iter(jobs)
    # In rounds, so that an evaluation and what it keeps are freed soon after its last job.
    while some := list(itertools.islice(jobs, 32 * threads)):
        for_each(some, lambda: operator.call, threads, between)
