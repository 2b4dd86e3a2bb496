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
from tensorhaul._common.runtime.recycling import scratch
from tensorhaul._common.runtime.threads import for_each
from tensorhaul._common.values import packing
from tensorhaul._common.values.dtypes import CARRIERS
from tensorhaul._common.values.tensors import Box, Bytes, blocks, box_of, flat_bytes, index_in
from tensorhaul._compute.reordering import in_row_major_order
from tensorhaul._compute.staging import Staged, Staging
from tensorhaul._compute.tiling import Tiler
from tensorhaul._compute.unfolding import joint_reads, key_of, unfold, with_joint_reads
from tensorhaul._kernels.copying import copy_values
from tensorhaul._storage.base import cores

_BAND = 16 << 20  # bytes of a piece
_KEPT_BYTES = 48 << 20
_KEPT_OPERANDS = 256
_TILES_IN_A_BLOCK = 4  # of a staged product
_TOLERATED = 2  # times the necessary work, before a plan that takes another pass is better
Job = Callable[[], None]


class Evaluation:
    def __init__(self, expression: Expression, staged: Staged | None = None) -> None:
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
        limit = TILE * self._expression.stretch
        return [*self._jobs(self._whole, values, done, limit), self._kept.clear]

    def pieces(self) -> Generator[Bytes, None, None]:
        """Its row-major bytes."""
        if 0 in self._expression.shape:
            return
        bits = self._expression.dtype.bits
        data = self._row_major_bytes()
        yield from data if bits >= 8 else packing.pack_all(data, bits)

    def values(self, box: Box) -> Values:
        out = scratch(shape_of(box), self._item)
        run(self._jobs(box, out, lambda count: None, TILE), [self._expression])
        return out

    def _row_major_bytes(self) -> Iterator[Bytes]:
        shape = self._expression.shape
        band_size = _BAND // self._item.itemsize
        bands = [box_of(index, shape) for index in blocks(shape, band_size)]
        if len(bands) > 1:
            self._stage_for(bands)
        if len(bands) > 2:
            tiler = self._tiler(self._whole, self._staged, band_size)
            if tiler.exceeds(bands, _TOLERATED * tiler.least_cost):
                tiles = tiler.tiles()
                if tiler.exceeds(bands, _TOLERATED * sum(map(tiler.cost, tiles))):
                    return in_row_major_order(self.values, tiles, bands, self._item)
        return map(flat_bytes, map(self.values, bands))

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
            self._fill(tile, out[index], staged, limit)
            done(size_of(tile))

        return [functools.partial(job, tile) for tile in tiles]

    def _fill(self, tile: Box, out: Values, staged: Staged, limit: int) -> None:
        results = self._kept.copy()
        nodes = unfold(self._expression, tile, staged.step_of, known=results)
        nodes = with_joint_reads(nodes, joint_reads(nodes), limit)
        uses = collections.Counter(key for node in nodes.values() for key in node.inputs)
        root = key_of(self._expression, tile)
        made_in_out = [root]
        if nodes[root].step.in_place and uses[nodes[root].inputs[0]] == 1:
            made_in_out.append(nodes[root].inputs[0])
        workspace = Workspace()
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
        if results[root] is not out:
            copy_values(out, results[root])
        if workspace.overflowed:
            self.overflowed = True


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
