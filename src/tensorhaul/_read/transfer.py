"""Runs a plan: threads move its byte ranges from the stores to their destinations."""

import functools
import math
import time
from collections.abc import Callable, Container, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tensorhaul._common.runtime import host_memory, recycling
from tensorhaul._common.runtime.host_memory import BLOCK
from tensorhaul._common.runtime.progress import Meter
from tensorhaul._common.runtime.threads import for_each
from tensorhaul._common.values.tensors import Bytes, flat_bytes
from tensorhaul._kernels.cast import cast
from tensorhaul._read.planner import Picks, RangeRequest, ReadJob, plan
from tensorhaul._read.request import Ranges
from tensorhaul._storage import depth
from tensorhaul._storage.base import ReadTuning, Store

# Two more kinds of `io`, for data that will not be asked for again. Such data is read past the page
# cache, where that is known to be a gain, unless it is already in there.
ONE_PASS = "one pass"
COLD = "cold"  # the same, once it is known not to be in there
_WORTH_A_DIRECT_READ = 128 << 10
_WORTH_A_THREAD = 2 << 20
_WORTH_A_MAPPING = 256 << 10

# Makes what one thread runs its turns with. A turn is some neighbouring jobs.
_Worker = Callable[[], Callable[[list[ReadJob]], None]]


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
        self._mapped: set[Store] = set()  # the stores that are read through a mapping
        self._jobs: list[ReadJob] = []  # of the stores that take many reads at a time
        self._serial_jobs: list[ReadJob] = []  # of those that take one
        self._tuned_jobs: dict[depth.DepthTuner, list[ReadJob]] = {}  # of network mounts
        self._threads = 1
        self._turn_bytes = 0
        self._ranges = ranges
        for store, requests in ranges.items():
            may_be_mount = io in ("auto", "read", ONE_PASS, COLD) and not store.is_local()
            if may_be_mount and self._plan_for_tuner(store, requests):
                continue
            if io == "direct":
                store = store.direct()
            elif io in (ONE_PASS, COLD):
                store = _for_one_pass(store, requests, is_cold=io == COLD)
            elif io == "map":
                self._mapped.add(store)
            elif io == "auto" and store in mappable:
                # Picking strided values out of a mapping leaves the bytes between them unread.
                is_strided = any(request.repeats for request in requests)
                if is_strided and store.is_local():
                    self._mapped.add(store)
            tuning = self._tuning(store, requests, files=len(ranges))
            self._threads = max(self._threads, tuning.threads)
            self._turn_bytes = max(self._turn_bytes, tuning.turn)
            jobs = self._jobs if tuning.threads > 1 else self._serial_jobs
            jobs.extend(plan(store, requests, tuning))

    @functools.cached_property
    def _total(self) -> int:
        return sum(request.span for requests in self._ranges.values() for request in requests)

    def _plan_for_tuner(self, store: Store, requests: list[RangeRequest]) -> bool:
        """Plan for a store whose best depth has to be found out. Returns whether this is one."""
        start, end = _extent(requests)
        tuner = store.depth_tuner(start, end) if end > start else None
        if tuner is None:
            return False
        share = sum(request.span for request in requests) // depth.DEEPEST
        piece = depth.PIECE if share > depth.SMALLEST_PIECE else depth.SMALLEST_PIECE
        tuning = ReadTuning(threads=depth.DEEPEST, piece=piece, batch=piece, gap=128 << 10)
        self._tuned_jobs.setdefault(tuner, []).extend(plan(store, requests, tuning))
        return True

    def _tuning(self, store: Store, requests: list[RangeRequest], files: int) -> ReadTuning:
        """The store's own tuning, fitted to these requests."""
        tuning = store.tuning()
        if store in self._mapped:
            # A gap in a mapping is never touched, so it costs nothing.
            tuning = msgspec.structs.replace(tuning, batch=tuning.piece, gap=1 << 20)
        if tuning.longest_piece:
            share = self._total // (2 * tuning.threads)
            piece = min(tuning.longest_piece, share - share % _WORTH_A_THREAD)
            tuning = msgspec.structs.replace(tuning, piece=max(tuning.piece, piece))
        if len(requests) > tuning.threads * 4 or files > 1:
            return tuning
        # Few requests: cut them finer, so that there is work for more than one thread.
        share = sum(request.span for request in requests) // tuning.threads
        piece = min(tuning.piece, max(1, share // _WORTH_A_THREAD) * _WORTH_A_THREAD)
        return msgspec.structs.replace(tuning, piece=piece, batch=min(tuning.batch, piece))

    def run(self, meter: Meter, between: Callable[[], None] | None = None) -> None:
        """Do all the reads. The calling thread calls `between` after each of its turns."""

        def worker() -> Callable[[list[ReadJob]], None]:
            scratch = Scratch()

            def work(jobs: list[ReadJob]) -> None:
                for job in jobs:
                    self._run_job(job, scratch, meter)
                    meter.add(sum(part.wanted for part in job.parts))

            return work

        if self._serial_jobs:
            for_each([[job] for job in self._serial_jobs], worker, threads=1, between=between)
        for tuner, jobs in self._tuned_jobs.items():
            _run_in_stages(tuner, jobs, worker, between)

        total = sum(job.end - job.start for job in self._jobs)
        threads = self._threads
        if len(self._jobs) < 8:
            threads = min(threads, total >> 20)  # a MiB for each at least
        turn_bytes = min(self._turn_bytes, total // (4 * max(1, threads)))
        turns = _turns(self._jobs, turn_bytes)
        if turns:
            for_each(turns, worker, threads, between)

    def _run_job(self, job: ReadJob, scratch: "Scratch", meter: Meter) -> None:
        store = job.store
        first = job.parts[0]
        if len(job.parts) == 1 and first.is_plain:
            out = self._targets[first.target][first.position : first.position + first.run]
            # A direct read lands in place only if the memory lines up with the file's blocks.
            if store.block == 1 or (host_memory.address_of(out) - job.start) % store.block == 0:
                store.read_into(job.start, out)
                return
        data = self._source(job, scratch)
        for part in job.parts:
            out = self._targets[part.target][part.position :]
            place(part, data[part.offset - job.start :], out, meter)

    def _source(self, job: ReadJob, scratch: "Scratch") -> Bytes:
        """The job's bytes: where they already are if that can be, else read into `scratch`."""
        store = job.store
        length = job.end - job.start
        data = store.peek(job.start, job.end)
        if data is None and store in self._mapped and length >= _WORTH_A_MAPPING:
            data = store.map(job.start, job.end)
            if data is not None and 4 * sum(part.wanted for part in job.parts) >= length:
                host_memory.populate(data)  # a quarter or more of it is wanted
        if data is None:
            data = scratch.take(job.start, length)
            store.read_into(job.start, data)
        return data


def route(store: Store, io: str, nbytes: int) -> Store:
    """The store through which to read so many bytes in a row."""
    if io == "direct":
        return store.direct()
    if io == COLD and nbytes >= _WORTH_A_DIRECT_READ and store.gains_by_direct_reads():
        return store.direct()
    return store


def _extent(requests: list[RangeRequest]) -> tuple[int, int]:
    start = min(request.offset for request in requests)
    end = max(request.offset + request.span for request in requests)
    return start, end


def _for_one_pass(store: Store, requests: list[RangeRequest], is_cold: bool) -> Store:
    """Values that lie among others go through the cache, since those may be asked for next."""
    wanted = sum(request.wanted for request in requests)
    if 2 * wanted <= sum(request.span for request in requests):
        return store
    if not is_cold and (wanted < _WORTH_A_DIRECT_READ or store.is_cached(*_extent(requests))):
        return store
    return route(store, COLD, wanted)


def _run_in_stages(
    tuner: depth.DepthTuner,
    jobs: list[ReadJob],
    worker: _Worker,
    between: Callable[[], None] | None,
) -> None:
    """Run jobs for as long, and as many at once, as the tuner says, and tell it how that went."""
    direct = functools.cache(lambda store: store.direct())
    while jobs:
        mode, seconds = tuner.next_stage()
        began = time.monotonic()
        if mode.direct:
            turns = [[ReadJob(direct(job.store), job.start, job.end, job.parts)] for job in jobs]
        else:
            turns = [[job] for job in jobs]
        left = for_each(turns, worker, threads=mode.depth, between=between, seconds=seconds)
        done = len(jobs) - len(left)
        nbytes = sum(job.end - job.start for job in jobs[:done])
        tuner.record(mode, nbytes, time.monotonic() - began)
        jobs = jobs[done:]


def place(part: RangeRequest, data: Bytes, out: Bytes, meter: Meter) -> None:
    """Gather, cast and scatter one part. `data` and `out` both begin with its first byte."""
    values = _gathered(part, data) if part.repeats else data[: part.run]
    if part.cast is not None:
        stored, delivered = part.cast
        result = np.empty(part.produced, np.uint8) if part.scatter else out[: part.produced]
        if cast(flat_bytes(values), stored, result, delivered):
            meter.overflowed.add(part.name)
        if not part.scatter:
            return
        item = _widest_item(part.after_cast(part.run))
        values = result.view(item).reshape(*values.shape[:-1], -1)
    strides = None
    if part.scatter:
        strides = [*map(part.after_cast, part.scatter), values.itemsize]
    np.copyto(np.ndarray(values.shape, values.dtype, out, 0, strides), values)


def _widest_item(run: int) -> np.dtype[Any]:
    """The widest integers that make up a run, since those are the fastest to copy."""
    return np.dtype(f"u{math.gcd(run, 8)}")


def _gathered(part: RangeRequest, data: Bytes) -> NDArray[Any]:
    """A part's bytes, with an axis for each of its repeats and one for the run.

    It is a view of `data`, unless there are picks.
    """
    item = _widest_item(part.run)
    shape = []
    strides = []
    for count, step in part.repeats:
        if isinstance(step, Picks):  # all up to the last one; they are picked below
            shape.append(int(step.indices[-1]) + 1)
            strides.append(step.stride)
        else:
            shape.append(count)
            strides.append(step)
    shape.append(part.run // item.itemsize)
    strides.append(item.itemsize)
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
            power_of_two = 1 << (length - 1).bit_length()
            self._room = recycling.lined_up(0, BLOCK + power_of_two)
        return self._room[lead : lead + length]
