"""Runs a plan whose destinations are on one GPU: read into a pinned slot, copy, move on."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from tensorhaul._engine import gds, staging
from tensorhaul._engine.plan import Job, Request
from tensorhaul._engine.progress import Meter
from tensorhaul._engine.transfer import Scratch, Transfer
from tensorhaul._memory import BLOCK
from tensorhaul._storage.base import Pace, Store

_WORTH_CUFILE = 256 << 10


class Upload(Transfer):
    def __init__(
        self,
        stores: Mapping[str, Store],
        requests: Mapping[str, list[Request]],
        targets: Sequence[Any],
        io: str,
        ring: staging.Ring,
        index: int,
        session: gds.Session | None,
    ) -> None:
        super().__init__(stores, requests, targets, io)
        self._ring, self._index, self._session, self._files = ring, index, session, stores
        self._used: set[staging.Slot] = set()

    def _pace(self, file: str, requests: list[Request], files: int) -> Pace:
        pace = super()._pace(file, requests, files)
        piece = min(pace.piece, staging.SLOT)
        # Small tensors are read into the slot in bulk, and copied from there one by one.
        batch = piece if all(request.is_plain for request in requests) else min(pace.batch, piece)
        return msgspec.structs.replace(pace, piece=piece, batch=batch)

    def run(self, meter: Meter, between: Callable[[], None] | None) -> None:
        try:
            with self._session or contextlib.nullcontext():
                super().run(meter, between)
        finally:
            # On errors too: the destinations are freed next, and copies may be in flight.
            with contextlib.ExitStack() as drains:
                for slot in self._used:
                    drains.callback(slot.drain, self._index)

    def _run_job(self, job: Job, scratch: Scratch) -> None:
        plain = all(part.is_plain for part in job.parts)
        with self._ring.driver.device(self._index):
            if plain and self._through_cufile(job):
                return
            slot = self._ring.take(2 * min(self._threads, len(self._jobs) or 1))
            assert slot is not None
            try:
                self._used.add(slot)
                if plain:
                    self._stage_plain(job, slot)
                else:
                    self._stage_converted(job, slot, scratch)
            finally:
                self._ring.give(slot)

    def _stage_plain(self, job: Job, slot: staging.Slot) -> None:
        lead = job.start % BLOCK
        self._stores[job.file].read_into(job.start, slot.memory[lead : lead + job.end - job.start])
        for part in job.parts:
            start = lead + part.offset - job.start
            slot.upload(start, self._targets[part.target], part.position, part.run)

    def _stage_converted(self, job: Job, slot: staging.Slot, scratch: Scratch) -> None:
        data, start = self._source(job, scratch), 0
        for part in job.parts:
            size = part.produced
            self._place(part, data, part.offset - job.start, slot.memory[start : start + size])
            slot.upload(start, self._targets[part.target], part.position, size)
            start += size

    def _through_cufile(self, job: Job) -> bool:
        session, store = self._session, self._files[job.file]
        if session is None or len(job.parts) > 1 + (job.end - job.start) // _WORTH_CUFILE:
            return False
        return all(
            session.read(store, part.offset, self._targets[part.target], part.position, part.run)
            for part in job.parts
        )
