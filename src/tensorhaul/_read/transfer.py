"""Runs a plan: threads move its byte ranges from the stores to their destinations."""

import functools
import math
import time
from collections.abc import Callable, Container, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tensorhaul._common.runtime import host_memory
from tensorhaul._common.runtime.host_memory import BLOCK
from tensorhaul._common.runtime.progress import Meter
from tensorhaul._common.runtime.threads import for_each
from tensorhaul._common.values.tensors import Bytes, flat_bytes
from tensorhaul._kernels.cast import cast
from tensorhaul._read.planner import Picks, RangeRequest, ReadJob, plan
from tensorhaul._read.request import Ranges
from tensorhaul._storage import depth
from tensorhaul._storage.base import ReadTuning, Store

_WORTH_A_THREAD = 2 << 20
_WORTH_A_MAPPING = 256 << 10


class Transfer:
    """Requests against stores, planned on creation."""

    def __init__(
        self,
        ranges: Ranges,
        targets: Sequence[Any],
        io: str = "read",
        mappable: Container[Store] = (),
    ) -> None:
        self._targets = targets
        self._mapped: set[Store] = set()
        self._jobs: list[ReadJob] = []
        self._in_order: list[ReadJob] = []  # of the stores that take one read at a time
        self._tuned: dict[depth.DepthTuner, list[ReadJob]] = {}
        self._threads, self._turn = 1, 0
        for store, wanted in ranges.items():
            if io in ("auto", "read") and not store.is_local() and self._tune(store, wanted):
                continue
            # Picking strided values out of a mapping leaves the bytes between them unread.
            may_map = io == "auto" and store in mappable
            if io == "map" or (may_map and any(r.repeats for r in wanted) and store.is_local()):
                self._mapped.add(store)
            store = store.direct() if io == "direct" else store
            tuning = self._tuning(store, wanted, len(ranges))
            self._threads, self._turn = (
                max(self._threads, tuning.threads),
                max(self._turn, tuning.turn),
            )
            (self._jobs if tuning.threads > 1 else self._in_order).extend(
                plan(store, wanted, tuning)
            )

    def _tune(self, store: Store, requests: list[RangeRequest]) -> bool:
        """Plan for a store whose depth has to be found out, if this is one."""
        start, end = min(r.offset for r in requests), max(r.offset + r.span for r in requests)
        tuner = store.depth_tuner(start, end) if end > start else None
        if tuner is not None:
            share = sum(request.span for request in requests) // depth.DEEPEST
            piece = depth.PIECE if share > depth.SMALLEST_PIECE else depth.SMALLEST_PIECE
            tuning = ReadTuning(depth.DEEPEST, piece, piece, gap=128 << 10)
            self._tuned.setdefault(tuner, []).extend(plan(store, requests, tuning))
        return tuner is not None

    def _tuning(self, store: Store, requests: list[RangeRequest], files: int) -> ReadTuning:
        tuning = store.tuning()
        if store in self._mapped:
            # A gap in a mapping is never touched, so it costs nothing.
            tuning = msgspec.structs.replace(tuning, batch=tuning.piece, gap=1 << 20)
        if len(requests) > tuning.threads * 4 or files > 1:
            return tuning
        # Few requests: cut them finer, so that there is work for more than one thread.
        share = sum(request.span for request in requests) // tuning.threads
        piece = min(tuning.piece, max(1, share // _WORTH_A_THREAD) * _WORTH_A_THREAD)
        return msgspec.structs.replace(tuning, piece=piece, batch=min(tuning.batch, piece))

    def run(self, meter: Meter, between: Callable[[], None] | None = None) -> None:
        def worker() -> Callable[[list[ReadJob]], None]:
            scratch = Scratch()

            def work(jobs: list[ReadJob]) -> None:
                for job in jobs:
                    self._run_job(job, scratch, meter)
                    meter.add(sum(part.wanted for part in job.parts))

            return work

        if self._in_order:
            for_each([[job] for job in self._in_order], worker, 1, between)
        for tuner, jobs in self._tuned.items():
            _run_in_stages(tuner, jobs, worker, between)
        threads, total = self._threads, sum(job.end - job.start for job in self._jobs)
        if len(self._jobs) < 8:
            threads = min(threads, total >> 20)
        turns = _turns(self._jobs, min(self._turn, total // (4 * max(1, threads))))
        if turns:
            for_each(turns, worker, threads, between)

    def _run_job(self, job: ReadJob, scratch: "Scratch", meter: Meter) -> None:
        first = job.parts[0]
        if len(job.parts) == 1 and first.is_plain:
            out = self._targets[first.target][first.position : first.position + first.run]
            if (
                job.store.block == 1
                or (host_memory.address_of(out) - job.start) % job.store.block == 0
            ):
                job.store.read_into(job.start, out)
                return
        data = self._source(job, scratch)
        for part in job.parts:
            out = self._targets[part.target][part.position :]
            place(part, data[part.offset - job.start :], out, meter)

    def _source(self, job: ReadJob, scratch: "Scratch") -> Bytes:
        """The job's bytes: where they already are if that can be, else read into `scratch`."""
        store, length = job.store, job.end - job.start
        data = store.peek(job.start, job.end)
        if data is None and store in self._mapped and length >= _WORTH_A_MAPPING:
            data = store.map(job.start, job.end)
            if data is not None and 4 * sum(part.wanted for part in job.parts) >= length:
                host_memory.populate(data)
        if data is None:
            data = scratch.take(job.start, length)
            store.read_into(job.start, data)
        return data


def _run_in_stages(
    tuner: depth.DepthTuner,
    jobs: list[ReadJob],
    worker: Callable[[], Callable[[list[ReadJob]], None]],
    between: Callable[[], None] | None,
) -> None:
    direct = functools.cache(lambda store: store.direct())
    while jobs:
        (mode, seconds), began = tuner.next_stage(), time.monotonic()
        turns = [
            [ReadJob(direct(j.store), j.start, j.end, j.parts) if mode.direct else j] for j in jobs
        ]
        count = len(jobs) - len(for_each(turns, worker, mode.depth, between, seconds))
        tuner.record(
            mode, sum(job.end - job.start for job in jobs[:count]), time.monotonic() - began
        )
        jobs = jobs[count:]


def place(part: RangeRequest, data: Bytes, out: Bytes, meter: Meter) -> None:
    """Gather, cast and scatter one part. `data` and `out` both begin with its first byte."""
    values = _gathered(part, data) if part.repeats else data[: part.run]
    if part.cast is not None:
        result = np.empty(part.produced, np.uint8) if part.scatter else out[: part.produced]
        if cast(flat_bytes(values), part.cast[0], result, part.cast[1]):
            meter.overflowed.add(part.name)
        if not part.scatter:
            return
        values = result.view(_widest(part.after_cast(part.run))).reshape(*values.shape[:-1], -1)
    strides = [*map(part.after_cast, part.scatter), values.itemsize] if part.scatter else None
    np.copyto(np.ndarray(values.shape, values.dtype, out, 0, strides), values)


def _widest(run: int) -> np.dtype[Any]:
    return np.dtype(f"u{math.gcd(run, 8)}")


def _gathered(part: RangeRequest, data: Bytes) -> NDArray[Any]:
    """An axis for each of the repeats, and one for the run. It is a view unless there are picks."""
    item = _widest(part.run)
    axes = [
        (int(step.indices[-1]) + 1, step.stride) if isinstance(step, Picks) else (count, step)
        for count, step in (*part.repeats, (part.run // item.itemsize, item.itemsize))
    ]
    shape, strides = zip(*axes, strict=True)
    values: NDArray[Any] = np.ndarray(shape, item, data, 0, strides)
    for axis, (_, step) in enumerate(part.repeats):
        if isinstance(step, Picks):
            values = values[(slice(None),) * axis + (step.indices,)]
    return values


def _turns(jobs: list[ReadJob], limit: int) -> list[list[ReadJob]]:
    """Runs of jobs for one thread each. Threads that meet in a fresh huge page all clear it."""
    turns: list[list[ReadJob]] = []
    size = limit
    for job in jobs:
        if size >= limit:
            turns.append([])
            size = 0
        turns[-1].append(job)
        size += job.end - job.start
    return turns


class Scratch:
    """One thread's buffer, reused from job to job."""

    def __init__(self) -> None:
        self._room: Bytes | None = None

    def take(self, offset: int, length: int) -> Bytes:
        """Room whose address lines up with `offset`, so that a direct read lands in place."""
        lead = offset % BLOCK
        if self._room is None or len(self._room) < lead + length:
            self._room = host_memory.allocate(BLOCK + (1 << (length - 1).bit_length()), BLOCK)
        return self._room[lead : lead + length]
