"""Stays ahead of a caller that asks for whole tensors one by one, from any threads."""

import abc
import collections
import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence

import msgspec

from tensorhaul._catalog.catalog import Catalog, OpenFile
from tensorhaul._common.runtime import cancellation, host_memory
from tensorhaul._common.runtime.interrupts import Thread
from tensorhaul._common.runtime.process import OneProcess
from tensorhaul._common.runtime.progress import Meter
from tensorhaul._common.values.tensors import Bytes, Tensor
from tensorhaul._formats.base import Table
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._read.batch import ReadBatch
from tensorhaul._read.executor import in_batches
from tensorhaul._read.options import ReadOptions
from tensorhaul._read.prediction import Key, Predictor, key_of
from tensorhaul._read.session import LoadSession

WINDOW = 512 << 20
_BATCH, _BATCHES_AT_ONCE = 96 << 20, 2  # the second fills the queue while the first drains
_WARMERS, _WARMED_AT_ONCE = 4, 16 << 20


class ReadAhead(abc.ABC):
    """For the files of one checkpoint. It stops for good when the caller takes a slice."""

    def __init__(self, files: Sequence[OpenFile]) -> None:
        tables = [file.table for file in files]
        self._predictor = Predictor(
            lambda: [t for table in tables for t in table.tensors.values()], WINDOW
        )
        self._lock, self._process = threading.RLock(), OneProcess()
        self._stopped = False

    def take(self, tensor: StoredTensor) -> Tensor | None:
        """The tensor, if it was read ahead. Otherwise the caller reads it."""
        return None if self._stopped or not self._process.is_current() else self._take(tensor)

    def stop(self) -> None:
        self._stopped = True

    @abc.abstractmethod
    def _take(self, tensor: StoredTensor) -> Tensor | None: ...


class _Running:
    """A batch on a thread of its own. If it fails, callers meet the failure in their own reads."""

    def __init__(self, batch: ReadBatch, keys: list[Key], owner: "weakref.ref[ReadAhead]") -> None:
        self.done = threading.Event()
        self._batch: ReadBatch | None = None
        self._keys, self._tensors = keys, dict[Key, Tensor]()
        self.has_started = Thread(lambda: self._run(batch, owner)).try_to_start()

    def _run(self, batch: ReadBatch, owner: "weakref.ref[ReadAhead]") -> None:
        with contextlib.suppress(BaseException), cancellation.when(lambda: owner() is None):
            batch.run(Meter(), cancellation.check)
            self._batch = batch
        self.done.set()

    def pop(self, key: Key) -> Tensor | None:
        """Once it is done, and on one of the caller's threads, since it calls the framework."""
        batch, self._batch = self._batch, None
        if batch is not None:
            with contextlib.suppress(Exception):
                self._tensors = dict(zip(self._keys, batch.tensors(), strict=True))
        return self._tensors.pop(key, None)


class TensorsAhead(ReadAhead):
    """Reads tensors into their own memory, on the host or a GPU."""

    def __init__(self, files: Sequence[OpenFile], options: ReadOptions) -> None:
        super().__init__(files)
        # Only the stores are needed, and joining the tables would take long.
        stores = [msgspec.structs.replace(file, table=Table({}, None, 0)) for file in files]
        self._session = LoadSession(Catalog("", stores), options.preferring_reads())
        self._ahead: dict[Key, tuple[StoredTensor, _Running]] = {}
        self._running: list[_Running] = []
        self._nbytes = self._refill_at = 0

    def stop(self) -> None:
        super().stop()
        self._ahead = {}

    def _take(self, tensor: StoredTensor) -> Tensor | None:
        with self._lock:
            self._predictor.asked(tensor)
            _, running = self._ahead.pop(key_of(tensor), (tensor, None))
            self._nbytes -= 0 if running is None else tensor.nbytes
            self._refill(missed=running is None)
        if running is None:
            return None
        cancellation.wait(running.done)
        with self._lock:
            self._refill(missed=False)
            result = running.pop(key_of(tensor))
        if result is not None:
            self._session.options.framework.hand_over(result)
        return result

    def _refill(self, missed: bool) -> None:
        self._running = [running for running in self._running if not running.done.is_set()]
        if len(self._running) >= _BATCHES_AT_ONCE or not (
            missed or self._nbytes <= self._refill_at
        ):
            return
        upcoming, worth_keeping = self._predictor.expected()
        unused = [key for key in self._ahead if key not in worth_keeping] if missed else []
        self._predictor.wasted(sum(self._ahead[key][0].nbytes for key in unused))
        for key in unused:
            tensor, running = self._ahead.pop(key)
            self._nbytes -= tensor.nbytes
            if running.done.is_set():
                running.pop(key)
        session, window = self._session, self._predictor.window
        requests = session.requests(t for t in upcoming if key_of(t) not in self._ahead)
        self._refill_at = min(self._nbytes // 2, window)
        for part, nbytes in in_batches(requests, _BATCH):
            if len(self._running) >= _BATCHES_AT_ONCE:
                self._refill_at = window  # as soon as one of them is done
                break
            if self._nbytes + nbytes > window:
                self._refill_at = window - nbytes
                break
            try:
                batch = ReadBatch(session.catalog, session.options, part)
                running = _Running(batch, [key_of(r.tensor) for r in part], weakref.ref(self))
            except Exception:  # no memory for it, or a tensor that nobody may want
                return self.stop()
            if not running.has_started:
                return self.stop()
            self._running.append(running)
            self._ahead.update({key_of(r.tensor): (r.tensor, running) for r in part})
            self._nbytes += nbytes
            self._refill_at = max(self._nbytes - _BATCH, self._nbytes // 2)
        return None


class PagesAhead(ReadAhead):
    """For tensors that are views of a mapping: brings their pages in before they are touched."""

    def __init__(
        self, files: Sequence[OpenFile], mapping_of: Callable[[str], Bytes | None]
    ) -> None:
        super().__init__(files)
        self._mapping_of = mapping_of
        self._queued: set[Key] = set()
        self._due: list[StoredTensor] = []  # not queued yet
        self._until_refill = 0
        # Views cost nothing, so a caller may be far ahead of its own use of them.
        self._allowance = os.sysconf("SC_PHYS_PAGES") * host_memory.PAGE // 4
        self._pieces = collections.deque[tuple[weakref.ref[Bytes], int, int]]()
        self._threads: list[threading.Thread] = []

    def stop(self) -> None:
        super().stop()
        self._pieces.clear()

    def _take(self, tensor: StoredTensor) -> None:
        with self._lock:
            self._predictor.asked(tensor)
            self._due.append(tensor)
            if self._predictor.window <= 0:
                return
            self._until_refill -= tensor.nbytes
            if key_of(tensor) not in self._queued or self._until_refill < 0:
                self._due += self._predictor.expected()[0]
                self._until_refill = self._predictor.window // 4
            for wanted in self._due:
                self._queue(wanted)
            self._due.clear()
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            while len(self._threads) < min(_WARMERS, len(self._pieces)):
                thread = Thread(functools.partial(_warm, self._pieces), daemon=True)
                if not thread.try_to_start():
                    break
                self._threads.append(thread)

    def _queue(self, tensor: StoredTensor) -> None:
        if key_of(tensor) in self._queued:
            return
        self._queued.add(key_of(tensor))
        self._allowance -= tensor.nbytes
        if self._allowance > 0 and (pages := self._mapping_of(tensor.file)) is not None:
            end = tensor.offset + tensor.nbytes
            for start in range(tensor.offset, end, _WARMED_AT_ONCE):
                self._pieces.append((weakref.ref(pages), start, min(end, start + _WARMED_AT_ONCE)))


def _warm(pieces: "collections.deque[tuple[weakref.ref[Bytes], int, int]]") -> None:
    """It outlives the handles, and ends with the last tensor of a mapping."""
    with contextlib.suppress(IndexError):
        while True:
            mapping, start, end = pieces.popleft()
            if (pages := mapping()) is not None:
                host_memory.populate(pages[start:end])
