"""Runs a plan whose destinations are on one GPU: read into a pinned slot, copy, move on."""

import contextlib
from collections.abc import Callable, Container, Sequence
from typing import Any

import msgspec

from tensorhaul._common.runtime.host_memory import BLOCK
from tensorhaul._common.runtime.progress import Meter
from tensorhaul._common.values.tensors import Bytes
from tensorhaul._gpu import pinned_pool
from tensorhaul._gpu.gds import GdsSession
from tensorhaul._read.planner import RangeRequest, ReadJob
from tensorhaul._read.request import Ranges
from tensorhaul._read.transfer import Scratch, Transfer, place
from tensorhaul._storage.base import ReadTuning, Store

_WORTH_CUFILE = 256 << 10


class Upload(Transfer):
    """A transfer whose targets are memory of the GPU with this `index`."""

    def __init__(
        self,
        ranges: Ranges,
        targets: Sequence[Any],
        io: str,
        mappable: Container[Store],
        index: int,
        gds: GdsSession | None,
    ) -> None:
        super().__init__(ranges, targets, io, mappable)
        pool = pinned_pool.current_pool()
        assert pool is not None
        self._pool = pool
        self._index = index
        self._gds = gds
        self._used: set[pinned_pool.Slot] = set()

    def _tuning(self, store: Store, requests: list[RangeRequest], files: int) -> ReadTuning:
        tuning = super()._tuning(store, requests, files)
        piece = min(tuning.piece, pinned_pool.SLOT)
        # Small tensors are read into the slot in bulk, and copied from there one by one.
        batch = piece if all(request.is_plain for request in requests) else min(tuning.batch, piece)
        return msgspec.structs.replace(tuning, piece=piece, batch=batch)

    def run(self, meter: Meter, between: Callable[[], None] | None = None) -> None:
        try:
            with self._gds or contextlib.nullcontext():
                super().run(meter, between)
        finally:
            # On errors too: the destinations are freed next, and copies may be in flight.
            with contextlib.ExitStack() as drains:
                for slot in self._used:
                    drains.callback(slot.drain, self._index)

    def _run_job(self, job: ReadJob, scratch: Scratch, meter: Meter) -> None:
        plain = all(part.is_plain for part in job.parts)
        with self._pool.driver.device(self._index):
            if plain and self._through_cufile(job):
                return
            # A slow mount has more reads under way than there are slots.
            data = None
            if not plain or self._tuned_jobs:
                data = self._source(job, scratch)
            slot = self._pool.take(2 * min(self._threads, len(self._jobs) or 1))
            assert slot is not None
            try:
                self._used.add(slot)
                if data is None:
                    self._stage_plain(job, slot)
                else:
                    self._stage_from(data, job, slot, meter)
            finally:
                self._pool.give(slot)

    def _stage_plain(self, job: ReadJob, slot: pinned_pool.Slot) -> None:
        lead = job.start % BLOCK
        job.store.read_into(job.start, slot.memory[lead : lead + job.end - job.start])
        for part in job.parts:
            start = lead + part.offset - job.start
            slot.upload(start, self._targets[part.target], part.position, part.run)

    def _stage_from(self, data: Bytes, job: ReadJob, slot: pinned_pool.Slot, meter: Meter) -> None:
        start = 0
        for part in job.parts:
            size = part.produced
            place(part, data[part.offset - job.start :], slot.memory[start:], meter)
            slot.upload(start, self._targets[part.target], part.position, size)
            start += size

    def _through_cufile(self, job: ReadJob) -> bool:
        """Read a job straight to the GPU, if that is possible and pays. Returns whether it did."""
        session = self._gds
        store = job.store
        if session is None or len(job.parts) > 1 + (job.end - job.start) // _WORTH_CUFILE:
            return False
        return all(
            session.read(store, part.offset, self._targets[part.target], part.position, part.run)
            for part in job.parts
        )
