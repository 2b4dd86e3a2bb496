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
        cut -= ideal - before[cut - 1] < before[cut] - ideal
        cuts.append(min(max(cut, cuts[-1] + 1), len(starts) - left + 1))
    edges = [0, *(starts[cut] for cut in cuts[1:]), len(items)]
    return [list(items[start:end]) for start, end in itertools.pairwise(edges)]


def choose_writers(files: Sequence[Sequence[Holdings]], ranks: int) -> list[int]:
    """The largest file first, to a rank with about the least to write that holds most of it."""
    if len(files) == 1:
        return [0]  # the first rank publishes, and in a bucket a lone file's upload does that
    totals = [sum(math.prod(tensor.shape) * tensor.width for tensor in file) for file in files]
    loads, writers = np.zeros(ranks, np.int64), [0] * len(files)
    for number in sorted(range(len(files)), key=lambda number: -totals[number]):
        held = np.zeros(ranks)
        for tensor in files[number]:
            held += np.bincount(tensor.ranks, tensor.sizes(), ranks)
        is_free = loads <= loads.min() + totals[number] // 8
        writers[number] = writer = int(np.argmax(np.where(is_free, held, -1)))
        loads[writer] += totals[number] + 1
    return writers


def without_replicas(tensor: Holdings, writer: int, turn: int) -> Holdings:
    """Of the ranks that hold one box, the writer; else they take turns, from tensor to tensor."""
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
    """`queues` has each rank's tensors, in the order in which it writes them.

    Each writer takes its next blocks until it, or one of their senders, has had enough.
    """
    streams = [_deliveries(rank, queue, tensors, budget // 2) for rank, queue in enumerate(queues)]
    due = {rank: first for rank, stream in enumerate(streams) if (first := next(stream, None))}
    while due:
        sent, chosen = np.zeros(len(queues), np.int64), []
        for writer in list(due):
            taken = 0
            while (block := due.get(writer)) and taken + (size := block.sizes.sum()) <= budget:
                senders = block.parts.ranks
                if (sent[senders] + block.sizes > budget)[senders != writer].any():
                    break
                np.add.at(sent, senders, block.sizes * (senders != writer))
                chosen.append(due.pop(writer))  # so those that had to wait come first next time
                taken += size
                if following := next(streams[writer], None):
                    due[writer] = following
        yield sorted(chosen, key=lambda block: block.writer)


def _deliveries(
    writer: int, queue: Sequence[int], tensors: Sequence[Holdings], limit: int
) -> Iterator[Delivery]:
    for number in queue:
        held = tensors[number]
        for index in blocks(held.shape, limit // held.width) if len(held.ranks) else ():
            box = box_of(index, held.shape)
            lows = np.maximum(held.lows, np.array([axis.start for axis in box], np.int64))
            highs = np.minimum(held.highs, np.array([axis.stop for axis in box], np.int64))
            touched = np.flatnonzero((lows < highs).all(axis=1))
            parts = Holdings(held.shape, held.width, held.ranks, lows, highs).rows(touched)
            yield Delivery(
                writer, number, box, np.take(held.lows.T, touched, axis=1).T, parts, parts.sizes()
            )
