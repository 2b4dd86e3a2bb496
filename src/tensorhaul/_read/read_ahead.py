"""Stays ahead of a caller that asks for whole tensors one by one, from any threads."""

import abc
import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence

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
from tensorhaul._read.executor import Requests, in_batches
from tensorhaul._read.options import ReadOptions
from tensorhaul._read.prediction import Key, Predictor, key_of
from tensorhaul._read.session import LoadSession

WINDOW = 512 << 20
_BATCH = 96 << 20
_BATCHES_AT_ONCE = 2  # the second fills the queue while the first drains
_WARMING_THREADS = 4
_WARMED_AT_ONCE = 16 << 20

# A mapping, and the start and the end of the pages to bring in.
_PageRange = tuple[weakref.ref[Bytes], int, int]


class ReadAhead(abc.ABC):
    """Reads ahead in the files of one checkpoint, until the caller takes a slice."""

    def __init__(self, files: Sequence[OpenFile]) -> None:
        tables = [file.table for file in files]

        def all_tensors() -> list[StoredTensor]:
            return [tensor for table in tables for tensor in table.tensors.values()]

        self._predictor = Predictor(all_tensors, WINDOW)
        self._lock = threading.RLock()
        self._process = OneProcess()
        self._stopped = False

    def take(self, tensor: StoredTensor) -> Tensor | None:
        """The tensor, if it was read ahead. Otherwise the caller reads it."""
        if self._stopped or not self._process.is_current():
            return None
        return self._take(tensor)

    def stop(self) -> None:
        self._stopped = True

    @abc.abstractmethod
    def _take(self, tensor: StoredTensor) -> Tensor | None: ...


class _Running:
    """A batch on a thread of its own. If it fails, callers meet the failure in their own reads."""

    def __init__(self, batch: ReadBatch, keys: list[Key], owner: "weakref.ref[ReadAhead]") -> None:
        self.done = threading.Event()
        self._batch: ReadBatch | None = None  # once it has been read
        self._keys = keys
        self._tensors: dict[Key, Tensor] = {}
        self.has_started = Thread(lambda: self._run(batch, owner)).try_to_start()

    def _run(self, batch: ReadBatch, owner: "weakref.ref[ReadAhead]") -> None:
        with contextlib.suppress(BaseException), cancellation.when(lambda: owner() is None):
            batch.run(Meter(), cancellation.check)
            self._batch = batch
        self.done.set()

    def pop(self, key: Key) -> Tensor | None:
        """Take a tensor out of a batch that is done.

        This calls the framework, and so has to run on one of the caller's threads.
        """
        batch = self._batch
        self._batch = None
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
        self._bytes_ahead = 0
        self._refill_at = 0  # more is read once `_bytes_ahead` has sunk to this

    def stop(self) -> None:
        super().stop()
        self._ahead = {}

    def _take(self, tensor: StoredTensor) -> Tensor | None:
        with self._lock:
            self._predictor.asked(tensor)
            _, running = self._ahead.pop(key_of(tensor), (tensor, None))
            if running is not None:
                self._bytes_ahead -= tensor.nbytes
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
        """Read more if little is left, or if the caller wanted a tensor that was not expected."""
        self._running = [running for running in self._running if not running.done.is_set()]
        if len(self._running) >= _BATCHES_AT_ONCE:
            return
        if not missed and self._bytes_ahead > self._refill_at:
            return
        upcoming, worth_keeping = self._predictor.expected()
        unused = []
        if missed:
            unused = [key for key in self._ahead if key not in worth_keeping]
        self._drop(unused)
        self._start_batches(upcoming)

    def _drop(self, keys: list[Key]) -> None:
        """Let go of tensors that were read in vain."""
        self._predictor.wasted(sum(self._ahead[key][0].nbytes for key in keys))
        for key in keys:
            tensor, running = self._ahead.pop(key)
            self._bytes_ahead -= tensor.nbytes
            if running.done.is_set():
                running.pop(key)

    def _start_batches(self, upcoming: Iterable[StoredTensor]) -> None:
        """Begin to read as many of these as the window has room for, and set when to go on."""
        window = self._predictor.window
        new_tensors = (tensor for tensor in upcoming if key_of(tensor) not in self._ahead)
        all_requests = self._session.requests(new_tensors)
        self._refill_at = min(self._bytes_ahead // 2, window)
        for requests, nbytes in in_batches(all_requests, _BATCH):
            if len(self._running) >= _BATCHES_AT_ONCE:
                self._refill_at = window  # as soon as one of them is done
                return
            if self._bytes_ahead + nbytes > window:
                self._refill_at = window - nbytes
                return
            running = self._try_to_start(requests)
            if running is None:
                self.stop()
                return
            self._running.append(running)
            for request in requests:
                self._ahead[key_of(request.tensor)] = (request.tensor, running)
            self._bytes_ahead += nbytes
            self._refill_at = max(self._bytes_ahead - _BATCH, self._bytes_ahead // 2)

    def _try_to_start(self, requests: Requests) -> _Running | None:
        keys = [key_of(request.tensor) for request in requests]
        try:
            batch = ReadBatch(self._session.catalog, self._session.options, requests)
            running = _Running(batch, keys, owner=weakref.ref(self))
        except Exception:  # no memory for it, or a tensor that nobody may want
            return None
        return running if running.has_started else None


class PagesAhead(ReadAhead):
    """Brings in the pages of tensors that are views of a mapping, before they are touched."""

    def __init__(
        self, files: Sequence[OpenFile], mapping_of: Callable[[str], Bytes | None]
    ) -> None:
        super().__init__(files)
        self._mapping_of = mapping_of
        self._queued: set[Key] = set()
        self._to_queue: list[StoredTensor] = []
        self._until_refill = 0
        # Views cost nothing, so a caller may be far ahead of its own use of them. Pages
        # beyond what memory holds would only push out the first ones.
        self._allowance = host_memory.total() * 2 // 3
        self._pieces = collections.deque[_PageRange]()
        self._threads: list[threading.Thread] = []

    def stop(self) -> None:
        super().stop()
        self._pieces.clear()

    def _take(self, tensor: StoredTensor) -> None:
        with self._lock:
            self._predictor.asked(tensor)
            self._to_queue.append(tensor)
            if self._predictor.window <= 0:
                return
            self._until_refill -= tensor.nbytes
            if key_of(tensor) not in self._queued or self._until_refill < 0:
                upcoming, _ = self._predictor.expected()
                self._to_queue += upcoming
                self._until_refill = self._predictor.window // 4
            for wanted in self._to_queue:
                self._queue(wanted)
            self._to_queue.clear()
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            while len(self._threads) < min(_WARMING_THREADS, len(self._pieces)):
                thread = Thread(functools.partial(_warm, self._pieces), daemon=True)
                if not thread.try_to_start():
                    break
                self._threads.append(thread)

    def _queue(self, tensor: StoredTensor) -> None:
        if key_of(tensor) in self._queued:
            return
        self._queued.add(key_of(tensor))
        self._allowance -= tensor.nbytes
        if self._allowance <= 0:
            return
        mapping = self._mapping_of(tensor.file)
        if mapping is None:
            return
        end = tensor.offset + tensor.nbytes
        for start in range(tensor.offset, end, _WARMED_AT_ONCE):
            self._pieces.append((weakref.ref(mapping), start, min(end, start + _WARMED_AT_ONCE)))


def _warm(pieces: collections.deque[_PageRange]) -> None:
    """Bring in pages until none are queued.

    This outlives the handles, and ends with the last tensor of a mapping.
    """
    with contextlib.suppress(IndexError):
        while True:
            reference, start, end = pieces.popleft()
            mapping = reference()
            if mapping is not None:
                host_memory.populate(mapping[start:end])
