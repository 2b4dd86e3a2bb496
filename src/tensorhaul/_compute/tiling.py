"""Cuts a part of an expression into tiles that bound its memory, and are cheap to make."""

import collections
import itertools
import math
from collections.abc import Hashable
from typing import NamedTuple

from tensorhaul._common.expression import Expression, size_of
from tensorhaul._common.values.tensors import Box
from tensorhaul._compute.unfolding import (
    Node,
    Nodes,
    StepOf,
    joint_reads,
    unfold,
    with_joint_reads,
)

# Work is counted in bytes read. These make the rest of it comparable.
_BYTES_FOR_A_STEP = 8 << 10
_VALUES_FOR_A_BYTE = 8
_TILES_HELD = 16  # results that wait for later steps may add up to this many tiles


class _Survey(NamedTuple):
    """What making a box in one go would take."""

    box: Box
    cost: int
    largest: int  # the most values in one step
    excess: int  # zero if all steps fit, and less whenever one that does not fit is cut
    joint_read: int  # the most values in a read that would replace many, were there room for it


def cost_of(node: Node) -> int:
    return node.step.cost + _BYTES_FOR_A_STEP + size_of(node.grid) // _VALUES_FOR_A_BYTE


class Tiler:
    """Plans the tiles of one box. No step of a tile holds over `limit` values, if it can be cut."""

    def __init__(self, expression: Expression, box: Box, step_of: StepOf, limit: int) -> None:
        self._expression = expression
        self._step_of = step_of
        self._limit = limit
        self._made_once: set[Hashable] = set()
        self.nodes = unfold(expression, box, step_of)
        self._whole = self._measure(box, self.nodes)
        if self._whole.excess:
            self._made_once = _small_throughout(self.nodes, limit)

    @property
    def least_cost(self) -> int:
        """The cost of the box if memory had no bound."""
        return self._whole.cost

    def cost(self, box: Box) -> int:
        return self._survey(box).cost

    def exceeds(self, boxes: list[Box], budget: float) -> bool:
        """Whether the boxes cost more. It stops at the first that shows so."""
        return any(total > budget for total in itertools.accumulate(map(self.cost, boxes)))

    def tiles(self, budget: float = math.inf) -> list[Box]:
        """The tiles. With a budget, none if they would cost more, or would not fit the limit."""
        tiles = []
        total: float = self._whole.cost
        pending = [self._whole]
        while pending:
            survey = pending.pop()
            parts = self._cut(survey)
            if parts:
                total += sum(part.cost for part in parts) - survey.cost
                pending += reversed(parts)
            else:
                tiles.append(survey.box)
            if total > budget or (survey.excess and not parts and budget < math.inf):
                return []
        return tiles

    def _cut(self, survey: _Survey) -> list[_Survey]:
        """The box's parts, or none if it is best left whole."""
        axes = [axis for axis, positions in enumerate(survey.box) if len(positions) > 1]
        if survey.joint_read > self._limit:
            for axis in axes:
                if bands := self._bands(survey, axis, survey.joint_read, survey.cost / 2):
                    return bands
        if not survey.excess:
            return []
        # Most tensors cost no more in bands along one axis, which spares the search.
        for axis in axes:
            if bands := self._bands(survey, axis, survey.largest, survey.cost * 1.25):
                return bands
        return self._best_halves(survey, axes)

    def _bands(self, survey: _Survey, axis: int, size: int, budget: float) -> list[_Survey]:
        """Bands that shrink a step of `size` values to the limit, if they fit and are in budget."""
        positions = survey.box[axis]
        most = len(positions) * self._limit // size
        if most == 0:
            return []
        height = 1 << (most.bit_length() - 1)
        bands: list[_Survey] = []
        for start in range(0, len(positions), height):
            box = _with_axis(survey.box, axis, positions[start : start + height])
            if bands and self._expression.is_uniform:
                cost = bands[0].cost * len(box[axis]) // height
                band = bands[0]._replace(box=box, cost=cost)
            else:
                band = self._survey(box)
            if band.excess or band.cost * len(positions) / height > budget:
                return []
            bands.append(band)
        return bands

    def _best_halves(self, survey: _Survey, axes: list[int]) -> list[_Survey]:
        must_be_cut = size_of(survey.box) > self._limit
        best: list[_Survey] = []
        least = math.inf
        for axis in axes:
            positions = survey.box[axis]
            middle = len(positions) // 2
            halves = [
                self._survey(_with_axis(survey.box, axis, half))
                for half in (positions[:middle], positions[middle:])
            ]
            # Cutting an axis that the large steps lack would only repeat them.
            helps = all(half.excess < survey.excess for half in halves)
            cost = sum(half.cost for half in halves)
            # An earlier axis keeps the result in one piece, so a later has to be better.
            if (helps or must_be_cut) and cost < 0.97 * least:
                best = halves
                least = cost
        return best

    def _survey(self, box: Box) -> _Survey:
        return self._measure(box, unfold(self._expression, box, self._step_of))

    def _measure(self, box: Box, nodes: Nodes) -> _Survey:
        reads = joint_reads(nodes)
        nodes = with_joint_reads(nodes, reads, self._limit)
        sizes = [size_of(node.grid) for node in nodes.values()]
        if len(nodes) > _TILES_HELD:
            sizes.append(_most_held(nodes) // _TILES_HELD)
        return _Survey(
            box=box,
            cost=self._cost_of_tile(nodes),
            largest=max(sizes),
            # Squared, since a cut may turn one step into two of half its size.
            excess=sum(size**2 for size in sizes if size > self._limit),
            joint_read=max((size_of(read.grid) for read in reads), default=0),
        )

    def _cost_of_tile(self, nodes: Nodes) -> int:
        """Without the operands that all tiles share, which the evaluation makes once and keeps."""
        cost = 0
        needed = {next(reversed(nodes))}
        for key, node in reversed(nodes.items()):
            if key in needed:
                cost += cost_of(node)
                for position, source in enumerate(node.inputs):
                    if not (source in self._made_once and position in node.step.shared):
                        needed.add(source)
        return cost


def _with_axis(box: Box, axis: int, positions: range) -> Box:
    return *box[:axis], positions, *box[axis + 1 :]


def _small_throughout(nodes: Nodes, limit: int) -> set[Hashable]:
    """The keys of the results that are made without any step over the limit."""
    small: set[Hashable] = set()
    for key, node in nodes.items():
        if size_of(node.grid) <= limit and small.issuperset(node.inputs):
            small.add(key)
    return small


def _most_held(nodes: Nodes) -> int:
    """The most values that are in memory at once while the steps run."""
    uses = collections.Counter(key for node in nodes.values() for key in node.inputs)
    held = most = 0
    for node in nodes.values():
        held += size_of(node.grid)
        most = max(most, held)
        for source in node.inputs:
            uses[source] -= 1
            if not uses[source]:
                held -= size_of(nodes[source].grid)
    return most
