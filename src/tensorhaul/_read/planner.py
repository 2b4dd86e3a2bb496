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
    if isinstance(step, Picks):
        return int(step.indices[-1]) * step.stride
    return (count - 1) * step


class RangeRequest(msgspec.Struct, gc=False):
    """Bytes that are wanted from a store, and where they go.

    They are `run` bytes at `offset`, and again at each step of `repeats`. After an optional cast,
    they are put end to end at `position` of destination number `target`. With `scatter`, the runs
    go that many bytes apart instead, for each of `repeats`.
    """

    name: str
    offset: int
    run: int
    target: int
    position: int
    cast: tuple[DType, DType] | None = None  # from, to
    repeats: Repeats = ()
    scatter: tuple[int, ...] = ()  # before the cast

    @property
    def span(self) -> int:
        """Bytes in the file from the first to the last that is wanted."""
        return self.run + sum(reach_of(count, step) for count, step in self.repeats)

    @property
    def wanted(self) -> int:
        """Bytes of the file that are used."""
        return self.run * math.prod(count for count, _ in self.repeats)

    @property
    def produced(self) -> int:
        """Bytes that arrive in the destination."""
        return self.after_cast(self.wanted)

    @property
    def is_plain(self) -> bool:
        return self.cast is None and not self.repeats

    def after_cast(self, nbytes: int) -> int:
        if self.cast is None:
            return nbytes
        stored, delivered = self.cast
        return nbytes * delivered.bits // stored.bits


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
    job = None
    job_produces = 0
    parts = [part for request in _joined(requests) for part in _cut(request, tuning)]
    # Sorted again, so that requests which interleave, such as a matrix's columns, share reads.
    for part in sorted(parts, key=operator.attrgetter("offset")):
        if part.is_plain:
            end = part.offset + part.run
            produces = part.run
        else:
            end = part.offset + part.span
            produces = part.produced
        if (
            job is not None
            and part.offset <= job.end + tuning.gap
            and max(end, job.end) - job.start <= tuning.batch
            and job_produces + produces <= tuning.batch
        ):
            job.parts.append(part)
            job.end = max(job.end, end)
            job_produces += produces
        else:
            job = ReadJob(store, part.offset, end, [part])
            job_produces = produces
            jobs.append(job)
    return jobs


def _joined(requests: Iterable[RangeRequest]) -> Iterator[RangeRequest]:
    """The requests in file order. Plain neighbours, in the file and in memory, become one."""
    first = None  # of the neighbours so far
    run = 0  # their length
    for request in sorted(requests, key=operator.attrgetter("offset")):
        if not request.run:
            continue
        is_plain = request.cast is None and not request.repeats  # inline: this runs per tensor
        if first is not None:
            if (
                is_plain
                and request.offset == first.offset + run
                and request.position == first.position + run
                and request.target == first.target
            ):
                run += request.run
                continue
            yield msgspec.structs.replace(first, run=run)
        if is_plain:
            first = request
            run = request.run
        else:
            first = None
            yield request
    if first is not None:
        yield msgspec.structs.replace(first, run=run)


def _cut(request: RangeRequest, tuning: ReadTuning) -> Iterator[RangeRequest]:
    """Cut a request into parts that each fit one read."""
    limit = tuning.piece
    if not request.is_plain:
        # A cast to a wider dtype produces more than it reads.
        limit = min(tuning.batch, tuning.batch * 8 // request.after_cast(8))
    if not request.repeats:
        yield from _cut_run(request, limit)
        return

    # A row is one step of the outermost repeat.
    count, step = request.repeats[0]
    row = msgspec.structs.replace(request, repeats=request.repeats[1:], scatter=request.scatter[1:])
    row_span = row.span
    row_pitch = row.after_cast(request.scatter[0] if request.scatter else row.wanted)
    # Rows share a read if they fit in one and no long gap lies in or between them.
    most_rows = 1
    if row_span <= limit and _widest_gap(row) <= tuning.gap:
        most_rows = limit // row.wanted
    groups = _row_groups(
        count, step, most_rows=most_rows, reach=limit - row_span, longest_step=row_span + tuning.gap
    )
    for first, rows in groups:
        if isinstance(step, Picks):
            offset = request.offset + int(step.indices[first]) * step.stride
        else:
            offset = request.offset + first * step
        position = request.position + first * row_pitch
        if rows == 1:  # which may still be too large
            yield from _cut(msgspec.structs.replace(row, offset=offset, position=position), tuning)
            continue
        group_step = step
        if isinstance(step, Picks):
            indices = step.indices[first : first + rows]
            group_step = Picks(indices - indices[0], step.stride)
        repeats = ((rows, group_step), *row.repeats)
        yield msgspec.structs.replace(request, offset=offset, position=position, repeats=repeats)


def _row_groups(
    count: int, step: int | Picks, *, most_rows: int, reach: int, longest_step: int
) -> Iterator[tuple[int, int]]:
    """The first row and the count of rows of each group that shares a read.

    A group has up to `most_rows` rows, which start within `reach` bytes of its first, and none
    more than `longest_step` after the one before.
    """
    if not isinstance(step, Picks):
        rows = 1
        if step <= longest_step:
            within_reach = reach // max(step, 1) + 1
            rows = max(1, min(most_rows, within_reach))
        for first in range(0, count, rows):
            yield first, min(rows, count - first)
        return

    starts = step.indices * step.stride
    after_long_steps = np.flatnonzero(np.diff(starts) > longest_step) + 1
    first = 0
    for end in (*after_long_steps.tolist(), count):
        while first < end:
            rows = min(most_rows, end - first)
            if rows > 1:
                within_reach = int(starts.searchsorted(starts[first] + reach, "right")) - first
                rows = min(rows, within_reach)
            rows = max(1, rows)
            yield first, rows
            first += rows


def _cut_run(request: RangeRequest, limit: int) -> Iterator[RangeRequest]:
    """Cut a request without repeats into parts of at most `limit` bytes."""
    if request.run <= limit:
        yield request
        return
    size = limit
    if request.cast is None:
        # Plain runs are cut at multiples of the limit in the file, as suits disks and huge pages.
        size -= request.offset % limit
    done = 0
    while done < request.run:
        size = min(size, request.run - done)
        yield RangeRequest(
            request.name,
            offset=request.offset + done,
            run=size,
            target=request.target,
            position=request.position + request.after_cast(done),
            cast=request.cast,
        )
        done += size
        size = limit


def _widest_gap(request: RangeRequest) -> int:
    """The most unwanted bytes between two of a request's runs."""
    widest = 0
    span = request.run
    for count, step in reversed(request.repeats):
        if isinstance(step, Picks):
            longest_step = int(np.diff(step.indices).max()) * step.stride
        else:
            longest_step = step
        widest = max(widest, longest_step - span)
        span += reach_of(count, step)
    return widest
