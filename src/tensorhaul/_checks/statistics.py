"""Each tensor's range, mean and histogram, in bounded memory."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Iterator

import msgspec
import numpy as np

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._checks.values import BLOCK, Doubles, in_blocks, sum_of_squares, values_of, widen
from tensorhaul._common.runtime.pipeline import Pace, Pipeline, Task, results_of
from tensorhaul._common.runtime.progress import Meter
from tensorhaul._common.values.dtypes import DType
from tensorhaul._common.values.tensors import Bytes
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._read.pieces import tensor_tasks

BINS = 8
_KEPT = 256 << 20  # a histogram takes a second pass, for which a larger tensor is read again


class Summary(msgspec.Struct):
    """Of some values. All but the counts are of the finite ones; complex ones go by magnitude."""

    low: float = math.inf
    high: float = -math.inf
    mean: float = 0.0
    spread: float = 0.0  # the sum of the squared distances from the mean
    finite: int = 0
    nan: int = 0
    inf: int = 0
    histogram: list[int] | None = None

    @property
    def norm(self) -> float:
        return math.hypot(math.sqrt(self.spread), self.mean * math.sqrt(self.finite))

    @property
    def deviation(self) -> float:
        return math.sqrt(self.spread / self.finite) if self.low < self.high else 0.0

    def add(self, other: "Summary") -> None:
        self.low = min(self.low, other.low)
        self.high = max(self.high, other.high)
        if not self.finite:
            self.mean = other.mean
        if other.finite:
            share = other.finite / (self.finite + other.finite)
            distance = other.mean - self.mean
            self.spread += other.spread + distance * distance * self.finite * share
            self.mean += distance * share
        self.finite += other.finite
        self.nan += other.nan
        self.inf += other.inf


def summaries(
    catalog: Catalog, names: Iterable[str], meter: Meter, *, with_histograms: bool = True
) -> dict[str, Summary]:
    tensors = [catalog.tensors[name] for name in names]

    def tasks_of(tensor: StoredTensor) -> Iterator[Task[tuple[Bytes, Summary]]]:
        for task in tensor_tasks(catalog, tensor):
            yield task.then(lambda piece: (piece, _summary(piece, tensor.dtype)))

    found = {}
    with contextlib.closing(Pipeline(map(tasks_of, tensors))) as pipeline:
        for tensor in tensors:
            whole = Summary()
            kept = []
            for piece, summary in pipeline.next_group():
                whole.add(summary)
                if with_histograms and tensor.nbytes <= _KEPT:
                    kept.append(Task.of(piece.view, Pace.COMPUTES, len(piece)))
                meter.add(len(piece))
                meter.report()
            if with_histograms:
                pieces = kept or tensor_tasks(catalog, tensor)
                whole.histogram = _histogram(pieces, tensor.dtype, whole)
            found[tensor.name] = whole
    return found


def _wide_blocks(piece: Bytes, dtype: DType) -> Iterator[Doubles]:
    """Each is valid until the next."""
    values = values_of(piece, dtype)
    room = np.empty(min(BLOCK, len(values)))
    for block in in_blocks(values):
        yield widen(np.abs(block) if block.dtype.kind == "c" else block, dtype, room)


def _summary(piece: Bytes, dtype: DType) -> Summary:
    summary = Summary()
    with np.errstate(all="ignore"):
        for block in _wide_blocks(piece, dtype):
            summary.add(_summary_of_block(block))
    return summary


def _summary_of_block(block: Doubles) -> Summary:
    """It may overwrite the block."""
    low = float(block.min(initial=math.inf))
    high = float(block.max(initial=-math.inf))
    if not len(block):
        return Summary()
    if math.isfinite(low) and math.isfinite(high):
        mean = float(block.mean())
        block -= mean
        return Summary(
            low=low, high=high, mean=mean, spread=sum_of_squares(block), finite=len(block)
        )
    summary = _summary_of_block(block[np.isfinite(block)])
    summary.nan = int(np.count_nonzero(np.isnan(block)))
    summary.inf = len(block) - summary.finite - summary.nan
    return summary


def _histogram(pieces: Iterable[Task[Bytes]], dtype: DType, summary: Summary) -> list[int]:
    """Counts in bins of one width, from the lowest value to the highest."""
    if not summary.low < summary.high:
        return [summary.finite, *[0] * (BINS - 1)]
    # Weighted, since the range itself may be too wide for a float.
    edges = [summary.low * (1 - n / BINS) + summary.high * (n / BINS) for n in range(1, BINS)]
    # In a very narrow range, rounding may put them out of order.
    edges = sorted(min(max(edge, summary.low), summary.high) for edge in edges)
    if summary.inf:
        edges.append(math.inf)
    count = functools.partial(_count_from, edges, dtype)
    from_each_edge = np.sum(list(results_of(task.then(count) for task in pieces)), axis=0).tolist()
    infinities = from_each_edge.pop() if summary.inf else 0
    from_each_bin = [summary.finite, *(n - infinities for n in from_each_edge), 0]
    return [more - fewer for more, fewer in itertools.pairwise(from_each_bin)]


def _count_from(edges: list[float], dtype: DType, piece: Bytes) -> list[int]:
    """How many values reach each edge."""
    counts = [0] * len(edges)
    with np.errstate(all="ignore"):
        for block in _wide_blocks(piece, dtype):
            for number, edge in enumerate(edges):
                counts[number] += int(np.count_nonzero(block >= edge))
    return counts
