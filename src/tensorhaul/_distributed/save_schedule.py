"""Which rank writes which file, and in which round its pieces get there. The same on all ranks."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from tensorhaul._common.values.tensors import Box, Shape, blocks, box_of
from tensorhaul._write.plan import Item

Numbers = NDArray[np.int64]
BUDGET = 32 << 20  # the most that a rank sends, and the most that it writes, in one round
_LARGEST_SHARD = 5_000_000_000


class Holdings(msgspec.Struct, frozen=True):
    """Who has which box of a tensor: a row for each. A whole tensor is a box of its bytes."""

    shape: Shape
    width: int  # of an element
    ranks: Numbers
    lows: Numbers
    highs: Numbers

    def rows(self, chosen: NDArray[np.intp]) -> "Holdings":
        # Column by column in memory, which makes sums over a row many times faster.
        lows, highs = (np.take(side.T, chosen, axis=1).T for side in (self.lows, self.highs))
        return Holdings(self.shape, self.width, self.ranks[chosen], lows, highs)

    def sizes(self) -> Numbers:
        sizes: Numbers = (self.highs - self.lows).prod(axis=1) * self.width
        return sizes


class Delivery(msgspec.Struct, frozen=True):
    """One block of a tensor, on its way to the rank that writes it."""

    writer: int
    tensor: int
    box: Box
    origins: Numbers  # of the boxes that its parts are cut from
    parts: Holdings
    sizes: Numbers


def deal_evenly(items: Sequence[Item], ranks: int) -> list[list[Item]]:
    """Files of about one size, and as many for each rank, as far as there are tensors."""
    starts = [number for number, item in enumerate(items) if item.nbytes]
    before = [0, *itertools.accumulate(items[number].nbytes for number in starts)]
    count = min(len(starts), ranks * max(1, math.ceil(before[-1] / ranks / _LARGEST_SHARD)))
    cuts = [0]
    for left in range(count, 1, -1):
        ideal = before[cuts[-1]] + (before[-1] - before[cuts[-1]]) / left
        cut = bisect.bisect_left(before, ideal)
        if ideal - before[cut - 1] < before[cut] - ideal:  # the cut before it is nearer
            cut -= 1
        cuts.append(min(max(cut, cuts[-1] + 1), len(starts) - left + 1))
    edges = [0, *(starts[cut] for cut in cuts[1:]), len(items)]
    return [list(items[start:end]) for start, end in itertools.pairwise(edges)]


def choose_writers(files: Sequence[Sequence[Holdings]], ranks: int) -> list[int]:
    """The rank that writes each file.

    The largest file goes first: to whichever holds most of it, among the ranks that have about the
    least to write.
    """
    if len(files) == 1:
        return [0]  # the first rank publishes, and in a bucket a lone file's upload does that
    totals = [sum(math.prod(tensor.shape) * tensor.width for tensor in file) for file in files]
    loads = np.zeros(ranks, np.int64)
    writers = [0] * len(files)
    for number in sorted(range(len(files)), key=lambda number: -totals[number]):
        held = np.zeros(ranks)
        for tensor in files[number]:
            held += np.bincount(tensor.ranks, tensor.sizes(), ranks)
        is_free = loads <= loads.min() + totals[number] // 8
        writer = int(np.argmax(np.where(is_free, held, -1)))
        writers[number] = writer
        loads[writer] += totals[number] + 1
    return writers


def without_replicas(tensor: Holdings, writer: int, turn: int) -> Holdings:
    """Keep one holder of each box: the writer if it is one; else they take turns by tensor."""
    if len(tensor.ranks) < 2:
        return tensor
    ranks = tensor.ranks
    preference = np.where(ranks == writer, -1, (ranks + turn) % (ranks.max() + 1))
    corners = np.concatenate([tensor.lows, tensor.highs], axis=1)
    order = np.lexsort([preference, *corners.T[::-1]])
    is_first = np.concatenate([[True], (np.diff(corners[order], axis=0) != 0).any(axis=1)])
    return tensor.rows(order[is_first])


def rounds(
    queues: Sequence[Sequence[int]], tensors: Sequence[Holdings], budget: int
) -> Iterator[list[Delivery]]:
    """The blocks of each round. `queues` has each rank's tensors, in its order of writing.

    Each writer takes its next blocks until it, or one of their senders, has had enough.
    """
    streams = [_deliveries(rank, queue, tensors, budget // 2) for rank, queue in enumerate(queues)]
    # Each writer's next block. A writer that gets one moves to the end, so those that had to wait
    # come first in the next round.
    waiting: dict[int, Delivery] = {}

    def advance(writer: int) -> None:
        waiting.pop(writer, None)
        block = next(streams[writer], None)
        if block is not None:
            waiting[writer] = block

    for writer in range(len(queues)):
        advance(writer)
    while waiting:
        sent = np.zeros(len(queues), np.int64)  # by rank
        chosen = []
        for writer in list(waiting):
            taken = 0
            while writer in waiting:
                block = waiting[writer]
                size = block.sizes.sum()
                if taken + size > budget:
                    break
                senders = block.parts.ranks
                is_other_rank = senders != writer
                if (sent[senders] + block.sizes > budget)[is_other_rank].any():
                    break
                np.add.at(sent, senders, block.sizes * is_other_rank)
                chosen.append(block)
                taken += size
                advance(writer)
        yield sorted(chosen, key=lambda block: block.writer)


def _deliveries(
    writer: int, queue: Sequence[int], tensors: Sequence[Holdings], limit: int
) -> Iterator[Delivery]:
    """A writer's tensors, cut into blocks of at most `limit` bytes."""
    for number in queue:
        held = tensors[number]
        if not len(held.ranks):
            continue
        for index in blocks(held.shape, limit // held.width):
            box = box_of(index, held.shape)
            lows = np.maximum(held.lows, np.array([axis.start for axis in box], np.int64))
            highs = np.minimum(held.highs, np.array([axis.stop for axis in box], np.int64))
            touched = np.flatnonzero((lows < highs).all(axis=1))
            parts = Holdings(held.shape, held.width, held.ranks, lows, highs).rows(touched)
            origins = np.take(held.lows.T, touched, axis=1).T
            yield Delivery(writer, number, box, origins, parts, parts.sizes())
