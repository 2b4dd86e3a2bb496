"""Runs an expression in tiles, on threads."""

import collections
import functools
import itertools
import math
import operator
import threading
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tensorhaul._common.expression import TILE, Expression, Values, Workspace, shape_of, size_of
from tensorhaul._common.runtime.pipeline import Pace, Task
from tensorhaul._common.runtime.recycling import scratch
from tensorhaul._common.runtime.threads import cores, for_each
from tensorhaul._common.values import packing
from tensorhaul._common.values.dtypes import CARRIERS
from tensorhaul._common.values.tensors import Box, Bytes, blocks, box_of, flat_bytes, index_in
from tensorhaul._compute.reordering import Reordering
from tensorhaul._compute.staging import Staged, Staging
from tensorhaul._compute.tiling import Tiler
from tensorhaul._compute.unfolding import Nodes, joint_reads, key_of, unfold, with_joint_reads
from tensorhaul._kernels.copying import contiguous, copy_values

_BAND = 16 << 20  # bytes of a piece
_LARGE_TILE = 4 * TILE  # for work whose planning would take longer than its kernels
_WORTH_TASKS = 1 << 15  # values
_EVEN_HEIGHT = 64
_KEPT_BYTES = 48 << 20
_KEPT_OPERANDS = 256
_TILES_IN_A_BLOCK = 4  # of a staged product
_TOLERATED = 2  # times the necessary work, before a plan that takes another pass is better
_TOLERATED_FROM_A_DISK = 1.2
Job = Callable[[], None]


class Evaluation:
    def __init__(
        self, expression: Expression, staged: Staged | None = None, *, is_one_pass: bool = False
    ) -> None:
        """With `is_one_pass`, its `jobs` read as its `tasks` do: for data that is needed once."""
        self._is_one_pass = is_one_pass
        self._cold: set[Expression] = set()
        self._knows_cold_sources = False
        self._expression = expression
        self._item = CARRIERS[expression.dtype]
        self._whole: Box = tuple(map(range, expression.shape))
        self._staged = staged or Staged()
        self._kept = _KeptOperands()
        self.overflowed = False

    def jobs(self, out: Bytes, done: Callable[[int], None]) -> list[Job]:
        """Together they fill `out`. Each tells `done` how many values it made."""
        if 0 in self._expression.shape:
            return []
        if self._expression.dtype.bits < 8:
            return [functools.partial(self._fill_packed, out, done)]
        values = np.ndarray(self._expression.shape, self._item, out)
        if self._is_one_pass:
            self._find_cold_sources(unfold(self._expression, self._whole, self._staged.step_of))
        limit = TILE * self._expression.stretch
        return [*self._jobs(self._whole, values, done, limit), self._kept.clear]

    def tasks(self) -> Iterator[Task[Bytes]]:
        """Its row-major bytes, for a job that passes through once."""
        expression = self._expression
        is_free = expression.any_thread and expression.threads != 1 and not expression.is_live
        if not is_free or expression.dtype.bits < 8 or size_of(self._whole) < _WORTH_TASKS:
            yield Task(self.pieces)
            return
        nodes = unfold(expression, self._whole, self._staged.step_of)
        if self._staged.lacks_any(nodes):  # staged products take memory, so none is made ahead
            yield Task(self.pieces)
            return
        self._find_cold_sources(nodes)
        pace = Pace.WAITS if self._cold else Pace.COMPUTES
        yield from self._band_tasks(self._bands(), self._values_alone, pace)

    def pieces(self) -> Generator[Bytes, None, None]:
        """Its row-major bytes."""
        if 0 in self._expression.shape:
            return
        bands = self._bands()
        if len(bands) > 1:
            self._stage_for(bands)
        tasks = self._band_tasks(bands, self.values, Pace.IN_TURN)
        data = (piece for task in tasks for piece in task.run())
        bits = self._expression.dtype.bits
        yield from data if bits >= 8 else packing.pack_all(data, bits)

    def values(self, box: Box) -> Values:
        out = scratch(shape_of(box), self._item)
        run(self._jobs(box, out, lambda count: None, TILE), [self._expression])
        return out

    def values_once(self, box: Box) -> Values:
        """On this thread only, for a job that passes through once. They must not be changed."""
        if not self._knows_cold_sources:
            self._find_cold_sources(unfold(self._expression, self._whole, self._staged.step_of))
        tiles, staged = self._plan(box, _LARGE_TILE)
        if len(tiles) > 1:
            values = self._values_alone(box)
        else:
            values = contiguous(self._make(box, None, staged, _LARGE_TILE))
        self._kept.clear()  # the caller may hold an evaluation for each weight of a model
        return values

    def _find_cold_sources(self, nodes: Nodes) -> None:
        sources = {node.expression for node in nodes.values()}
        self._cold = {source for source in sources if source.makes_wait()}
        self._knows_cold_sources = True

    def _values_alone(self, box: Box) -> Values:
        """On this thread only, as others are making other boxes."""
        out = scratch(shape_of(box), self._item)
        limit = _LARGE_TILE if self._expression.bounds_its_memory else TILE
        for job in self._jobs(box, out, lambda count: None, limit):
            job()
        return out

    def _bands(self) -> list[Box]:
        shape = self._expression.shape
        limit = _BAND // self._item.itemsize
        # Products and quantised blocks are quickest in tiles of an even height.
        even_rows = _EVEN_HEIGHT * math.prod(shape[-1:])
        if even_rows <= limit:
            limit -= limit % even_rows
        return [box_of(index, shape) for index in blocks(shape, limit)]

    def _band_tasks(
        self, bands: list[Box], values: Callable[[Box], Values], pace: Pace
    ) -> Iterator[Task[Bytes]]:
        def band_bytes(band: Box) -> Bytes:
            return flat_bytes(values(band))

        width = self._item.itemsize
        make_band = band_bytes
        if tiles := self._tiles_to_reorder(bands):
            reordering = Reordering(values, tiles, self._expression.dtype, is_cold=bool(self._cold))
            make_band = reordering.take
            for tile in tiles:
                yield Task(functools.partial(reordering.put, tile), pace, size_of(tile) * width)
        for band in bands:
            yield Task.of(functools.partial(make_band, band), pace, size_of(band) * width)

    def _tiles_to_reorder(self, bands: list[Box]) -> list[Box]:
        """Tiles that are much cheaper to make than the bands, if there are such."""
        tolerated = _TOLERATED_FROM_A_DISK if self._cold else _TOLERATED
        if len(bands) <= tolerated:
            return []
        tiler = self._tiler(self._whole, self._staged, _BAND // self._item.itemsize)
        if not tiler.exceeds(bands, tolerated * tiler.least_cost):
            return []
        tiles = tiler.tiles()
        return tiles if tiler.exceeds(bands, tolerated * sum(map(tiler.cost, tiles))) else []

    def _stage_for(self, bands: list[Box]) -> None:
        """Make the costly products once for all bands, unless the bands share them out well."""
        tiler = self._tiler(self._whole, self._staged, TILE)
        if not self._staged.lacks_any(tiler.nodes):
            return
        budget = _TOLERATED * tiler.least_cost
        if tiler.exceeds(bands, budget) or not tiler.tiles(budget):
            self._staged = self._stage(self._whole)

    def _plan(self, box: Box, limit: int) -> tuple[list[Box], Staged]:
        """The box's tiles, and the products that were made ahead for them."""
        staged = self._staged
        tiler = self._tiler(box, staged, limit)
        if staged.lacks_any(tiler.nodes):
            if tiles := tiler.tiles(budget=_TOLERATED * tiler.least_cost):
                return tiles, staged
            staged = self._stage(box)
            tiler = self._tiler(box, staged, limit)
        return tiler.tiles(), staged

    def _tiler(self, box: Box, staged: Staged, limit: int) -> Tiler:
        return Tiler(self._expression, box, staged.step_of, limit)

    def _stage(self, box: Box) -> Staged:
        block = _TILES_IN_A_BLOCK * TILE
        return Staging(self._expression, box, self._staged, self._operand_values, block).run()

    def _operand_values(self, operand: Expression, staged: Staged) -> Values:
        evaluation = Evaluation(operand, staged)
        values = evaluation.values(evaluation._whole)
        self.overflowed |= evaluation.overflowed
        return values

    def _fill_packed(self, out: Bytes, done: Callable[[int], None]) -> None:
        for piece in self.pieces():
            out[: len(piece)] = piece
            out = out[len(piece) :]
        done(math.prod(self._expression.shape))

    def _jobs(self, box: Box, out: Values, done: Callable[[int], None], limit: int) -> list[Job]:
        tiles, staged = self._plan(box, limit)

        def job(tile: Box) -> None:
            index: Any = (*index_in(box, tile), ...)
            place = out[index]
            values = self._make(tile, place, staged, limit)
            if values is not place:
                copy_values(place, values)
            done(size_of(tile))

        return [functools.partial(job, tile) for tile in tiles]

    def _make(self, tile: Box, out: Values | None, staged: Staged, limit: int) -> Values:
        """A tile's values, which are in `out` if its last step could put them there."""
        results = self._kept.copy()
        nodes = unfold(self._expression, tile, staged.step_of, known=results)
        nodes = with_joint_reads(nodes, joint_reads(nodes), limit)
        uses = collections.Counter(key for node in nodes.values() for key in node.inputs)
        root = key_of(self._expression, tile)
        made_in_out = [root]
        if nodes[root].step.in_place and uses[nodes[root].inputs[0]] == 1:
            made_in_out.append(nodes[root].inputs[0])
        workspace = Workspace(self._cold)
        with np.errstate(all="ignore"):
            for key, (_, _, step, inputs) in nodes.items():
                workspace.offered = out if key in made_in_out else None
                results[key] = step.combine([results[source] for source in inputs], workspace)
                for position in step.shared:
                    self._kept.add(inputs[position], results[inputs[position]])
                for source in inputs:
                    uses[source] -= 1
                    if not uses[source]:
                        del results[source]
        if workspace.overflowed:
            self.overflowed = True
        return results[root]


class _KeptOperands:
    """The operands that several tiles need, as many of the latest as there is room for."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Values] = {}
        self._nbytes = 0
        self._lock = threading.Lock()

    def copy(self) -> dict[Hashable, Values]:
        with self._lock:
            return self._values.copy()

    def add(self, key: Hashable, values: Values) -> None:
        with self._lock:
            if key in self._values:
                self._remove(key)
            self._values[key] = values
            self._nbytes += values.nbytes
            while len(self._values) > _KEPT_OPERANDS or self._nbytes > _KEPT_BYTES:
                self._remove(next(iter(self._values)))

    def clear(self) -> None:
        with self._lock:
            self._values = {}
            self._nbytes = 0

    def _remove(self, key: Hashable) -> None:
        self._nbytes -= self._values.pop(key).nbytes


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
