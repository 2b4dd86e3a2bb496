"""Runs a plan: threads move its byte ranges from the stores to their destinations."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tensorhaul import _memory
from tensorhaul._engine.cast import cast
from tensorhaul._engine.plan import Job, Picks, Request, plan
from tensorhaul._engine.progress import Meter
from tensorhaul._engine.threads import for_each
from tensorhaul._memory import BLOCK
from tensorhaul._storage.base import Pace, Store
from tensorhaul._tensors import Bytes

_WORTH_A_THREAD = 2 << 20
_WORTH_A_MAPPING = 256 << 10


class Transfer:
    """Requests against stores, planned on creation."""

    def __init__(
        self,
        stores: Mapping[str, Store],
        requests: Mapping[str, list[Request]],
        targets: Sequence[Any],
        io: str,
    ) -> None:
        self.overflowed: set[str] = set()
        self._targets = targets
        self._stores: dict[str, Store] = {}
        self._mapped: set[str] = set()
        self._jobs: list[Job] = []
        self._in_order: list[Job] = []  # of the stores that take one read at a time
        self._threads, self._turn = 1, 0
        for file, wanted in requests.items():
            store = self._stores[file] = stores[file].direct() if io == "direct" else stores[file]
            # Picking strided values out of a mapping leaves the bytes between them unread.
            if io == "map" or (
                io == "auto" and any(r.repeats for r in wanted) and store.is_local()
            ):
                self._mapped.add(file)
            pace = self._pace(file, wanted, len(requests))
            self._threads = max(self._threads, pace.threads)
            self._turn = max(self._turn, pace.turn)
            (self._jobs if pace.threads > 1 else self._in_order).extend(plan(file, wanted, pace))

    def _pace(self, file: str, requests: list[Request], files: int) -> Pace:
        pace = self._stores[file].pace()
        if file in self._mapped:
            # A gap in a mapping is never touched, so it costs nothing.
            pace = msgspec.structs.replace(pace, batch=pace.piece, gap=1 << 20)
        if len(requests) > pace.threads * 4 or files > 1:
            return pace
        # Few requests: cut them finer, so that there is work for more than one thread.
        share = sum(request.span for request in requests) // pace.threads
        piece = min(pace.piece, max(1, share // _WORTH_A_THREAD) * _WORTH_A_THREAD)
        return msgspec.structs.replace(pace, piece=piece, batch=min(pace.batch, piece))

    def run(self, meter: Meter, between: Callable[[], None] | None) -> None:
        def worker() -> Callable[[list[Job]], None]:
            scratch = Scratch()

            def work(jobs: list[Job]) -> None:
                for job in jobs:
                    self._run_job(job, scratch)
                    meter.add(sum(part.wanted for part in job.parts))

            return work

        if self._in_order:
            for_each([[job] for job in self._in_order], worker, 1, between)
        threads, total = self._threads, sum(job.end - job.start for job in self._jobs)
        if len(self._jobs) < 8:
            threads = min(threads, total >> 20)
        turns = _turns(self._jobs, min(self._turn, total // (4 * max(1, threads))))
        for_each(turns, worker, threads, between)

    def _run_job(self, job: Job, scratch: "Scratch") -> None:
        first = job.parts[0]
        if len(job.parts) == 1 and first.is_plain:
            store, out = self._stores[job.file], self._destination(first)
            if store.block == 1 or (_memory.address_of(out) - job.start) % store.block == 0:
                store.read_into(job.start, out)
                return
        data = self._source(job, scratch)
        for part in job.parts:
            self._place(part, data, part.offset - job.start, self._destination(part))

    def _destination(self, part: Request) -> Bytes:
        target: Bytes = self._targets[part.target]
        return target[part.position : part.position + part.produced]

    def _source(self, job: Job, scratch: "Scratch") -> Bytes:
        """The job's bytes: where they already are if that can be, else read into `scratch`."""
        store, length = self._stores[job.file], job.end - job.start
        data = store.peek(job.start, job.end)
        if data is None and job.file in self._mapped and length >= _WORTH_A_MAPPING:
            data = store.map(job.start, job.end)
            if data is not None and 4 * sum(part.wanted for part in job.parts) >= length:
                _memory.populate(data)
        if data is None:
            data = scratch.take(job.start, length)
            store.read_into(job.start, data)
        return data

    def _place(self, part: Request, data: Bytes, offset: int, out: Bytes) -> None:
        if part.repeats:
            gathered = out if part.cast is None else np.empty(part.wanted, np.uint8)
            _gather(part, data, offset, gathered)
        else:
            gathered = data[offset : offset + part.run]
            if part.cast is None:
                np.copyto(out, gathered)
        if part.cast is not None and cast(gathered, part.cast[0], out, part.cast[1]):
            self.overflowed.add(part.name)


def _turns(jobs: list[Job], limit: int) -> list[list[Job]]:
    """Runs of jobs for one thread each. Threads that meet in a fresh huge page all clear it."""
    turns: list[list[Job]] = []
    size = limit
    for job in jobs:
        if size >= limit:
            turns.append([])
            size = 0
        turns[-1].append(job)
        size += job.end - job.start
    return turns


def read_range(store: Store, offset: int, nbytes: int, direct: bool = False) -> Bytes:
    """Bytes that are no tensor, or only a piece of one."""
    out, request = np.empty(nbytes, np.uint8), Request("", offset, nbytes, 0, 0)
    Transfer({"": store}, {"": [request]}, [out], "direct" if direct else "read").run(
        Meter(0), None
    )
    return out


class Scratch:
    """One thread's buffer, reused from job to job."""

    def __init__(self) -> None:
        self._room: Bytes | None = None

    def take(self, offset: int, length: int) -> Bytes:
        """Room whose address lines up with `offset`, so that a direct read lands in place."""
        lead = offset % BLOCK
        if self._room is None or len(self._room) < lead + length:
            self._room = _memory.allocate(BLOCK + (1 << (length - 1).bit_length()), BLOCK)
        return self._room[lead : lead + length]


def _gather(part: Request, data: Bytes, offset: int, out: Bytes) -> None:
    width = next(width for width in (8, 4, 2, 1) if part.run % width == 0)
    axes = [
        (int(step.indices[-1]) + 1, step.stride) if isinstance(step, Picks) else (count, step)
        for count, step in (*part.repeats, (part.run // width, width))
    ]
    shape, strides = zip(*axes, strict=True)
    source: NDArray[Any] = np.ndarray(shape, f"u{width}", data, offset, strides)
    for axis, (_, step) in enumerate(part.repeats):
        if isinstance(step, Picks):
            source = source[(slice(None),) * axis + (step.indices,)]
    np.copyto(np.ndarray(source.shape, source.dtype, out), source)
