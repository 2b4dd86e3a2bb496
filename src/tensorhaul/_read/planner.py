"""The one planner: a pure function from requests to merged, bounded byte ranges."""

import math
import operator
from collections.abc import Iterable, Iterator

import msgspec
import numpy as np
from numpy.typing import NDArray

from tensorhaul._common.values.dtypes import DType
from tensorhaul._storage.base import ReadTuning, Store


class Picks(msgspec.Struct, frozen=True, eq=False):
    """Uneven steps: ascending multiples of `stride`, of which the first is 0."""

    indices: NDArray[np.int64]
    stride: int


# (count, stride in bytes or picks), the longest stride first.
Repeats = tuple[tuple[int, int | Picks], ...]


def reach_of(count: int, step: int | Picks) -> int:
    """Bytes from the start of the first repeat to that of the last."""
    return int(step.indices[-1]) * step.stride if isinstance(step, Picks) else (count - 1) * step


class RangeRequest(msgspec.Struct, gc=False):
    """`run` bytes at `offset`, and again at each step of `repeats`, to be put end to end
    at `position` of destination number `target`, after an optional cast.

    With `scatter`, the runs go that many bytes apart instead, for each of `repeats`.
    """

    name: str
    offset: int
    run: int
    target: int
    position: int
    cast: tuple[DType, DType] | None = None
    repeats: Repeats = ()
    scatter: tuple[int, ...] = ()  # before the cast

    @property
    def span(self) -> int:
        """Bytes in the file from the first to the last that is wanted."""
        return self.run + sum(reach_of(count, step) for count, step in self.repeats)

    @property
    def wanted(self) -> int:
        return self.run * math.prod(count for count, _ in self.repeats)

    @property
    def produced(self) -> int:
        return self.after_cast(self.wanted)

    @property
    def is_plain(self) -> bool:
        return self.cast is None and not self.repeats

    def after_cast(self, nbytes: int) -> int:
        return nbytes if self.cast is None else nbytes * self.cast[1].bits // self.cast[0].bits


class ReadJob(msgspec.Struct, gc=False):
    """One read, and the parts of requests that it serves."""

    store: Store
    start: int
    end: int
    parts: list[RangeRequest]


def plan(store: Store, requests: Iterable[RangeRequest], tuning: ReadTuning) -> list[ReadJob]:
    """The reads of one store, in its order.

    A job reads at most `tuning.piece` bytes. If it has several parts, or one that is cast or
    strided, it reads and produces at most `tuning.batch`.
    """
    jobs: list[ReadJob] = []
    job, produced = None, 0
    parts = [part for request in _joined(requests) for part in _cut(request, tuning)]
    # Sorted again, so that requests which interleave, such as a matrix's columns, share reads.
    for part in sorted(parts, key=operator.attrgetter("offset")):
        plain = part.is_plain
        end = part.offset + (part.run if plain else part.span)
        size = part.run if plain else part.produced
        if (
            job is not None
            and part.offset <= job.end + tuning.gap
            and max(max(end, job.end) - job.start, produced + size) <= tuning.batch
        ):
            job.parts.append(part)
            job.end, produced = max(job.end, end), produced + size
        else:
            job, produced = ReadJob(store, part.offset, end, [part]), size
            jobs.append(job)
    return jobs


def _joined(requests: Iterable[RangeRequest]) -> Iterator[RangeRequest]:
    """Requests in file order, those that are neighbours at both ends as one."""
    first, run = None, 0
    for request in sorted(requests, key=operator.attrgetter("offset")):
        if not request.run:
            continue
        plain = request.cast is None and not request.repeats
        if first is not None:
            if (
                plain
                and request.offset == first.offset + run
                and request.position == first.position + run
                and request.target == first.target
            ):
                run += request.run
                continue
            yield msgspec.structs.replace(first, run=run)
        first, run = (request, request.run) if plain else (None, 0)
        if not plain:
            yield request
    if first is not None:
        yield msgspec.structs.replace(first, run=run)


def _cut(request: RangeRequest, tuning: ReadTuning) -> Iterator[RangeRequest]:
    limit = tuning.piece
    if not request.is_plain:
        limit = min(tuning.batch, tuning.batch * 8 // request.after_cast(8))
    if not request.repeats:
        yield from _cut_run(request, limit)
        return
    (count, step), inner = request.repeats[0], request.repeats[1:]
    row = msgspec.structs.replace(request, repeats=inner, scatter=request.scatter[1:])
    span, produced = row.span, row.after_cast(request.scatter[0] if request.scatter else row.wanted)
    # Rows share a read if they fit in one and no long gap lies in or between them.
    most = limit // row.wanted if span <= limit and _widest_gap(row) <= tuning.gap else 1
    for first, taken in _row_groups(count, step, most, limit - span, span + tuning.gap):
        if isinstance(step, Picks):
            indices = step.indices[first : first + taken]
            offset = int(indices[0]) * step.stride
            rest: int | Picks = Picks(indices - indices[0], step.stride) if taken > 1 else 0
        else:
            offset, rest = first * step, step
        part = msgspec.structs.replace(
            request,
            offset=request.offset + offset,
            position=request.position + first * produced,
            repeats=((taken, rest), *inner) if taken > 1 else inner,
            scatter=request.scatter if taken > 1 else row.scatter,
        )
        if taken > 1:
            yield part
        else:
            yield from _cut(part, tuning)


def _row_groups(
    count: int, step: int | Picks, most: int, reach: int, longest_step: int
) -> Iterator[tuple[int, int]]:
    """The first row and the count of each group: up to `most` rows that start within `reach`."""
    if not isinstance(step, Picks):
        rows = max(1, min(most, reach // max(step, 1) + 1)) if step <= longest_step else 1
        yield from ((first, min(rows, count - first)) for first in range(0, count, rows))
        return
    starts, first = step.indices * step.stride, 0
    for end in (*(np.flatnonzero(np.diff(starts) > longest_step) + 1).tolist(), count):
        while first < end:
            rows = min(most, end - first)
            if rows > 1:
                rows = min(rows, int(starts.searchsorted(starts[first] + reach, "right")) - first)
            yield first, (rows := max(1, rows))
            first += rows


def _cut_run(request: RangeRequest, limit: int) -> Iterator[RangeRequest]:
    if request.run <= limit:
        yield request
        return
    # Plain runs are cut at multiples of the limit in the file, which suits disks and huge pages.
    done, size = 0, limit - request.offset % limit if request.cast is None else limit
    while done < request.run:
        size = min(size, request.run - done)
        position = request.position + request.after_cast(done)
        yield RangeRequest(
            request.name, request.offset + done, size, request.target, position, request.cast
        )
        done, size = done + size, limit


def _widest_gap(request: RangeRequest) -> int:
    widest, span = 0, request.run
    for count, step in reversed(request.repeats):
        longest = (
            int(np.diff(step.indices).max()) * step.stride if isinstance(step, Picks) else step
        )
        widest = max(widest, longest - span)
        span += reach_of(count, step)
    return widest
