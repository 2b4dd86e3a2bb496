"""Runs requests: all at once, or in bounded batches, each read while the one before is used."""

import abc
import collections
import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.runtime import cancellation
from tensorhaul._common.runtime.progress import Meter
from tensorhaul._common.runtime.threads import Background
from tensorhaul._common.values.tensors import Tensor
from tensorhaul._read.batch import ReadBatch
from tensorhaul._read.options import IoMode, ReadOptions
from tensorhaul._read.partition import Rank
from tensorhaul._read.request import TensorRequest

if TYPE_CHECKING:
    from tensorhaul._gpu.gds import GdsSession

Requests = Sequence[TensorRequest]
_MOST_BYTES = 256 << 20
_MOST_OVERLAPPED = 64 << 20
_MOST_TENSORS = 4096
_IN_TRANSIT = 256 << 20  # host memory for tensors that the framework moves itself


class Executor(abc.ABC):
    """Turns requests into tensors."""

    def __init__(self, catalog: Catalog, options: ReadOptions, gds: "GdsSession | None") -> None:
        self.catalog = catalog
        self.options = options
        self.gds = gds

    def agree(self, requests: Requests, budget: int | None) -> None:  # noqa: B027
        """Make sure that the other ranks, if there are any, are about to do the same."""

    @abc.abstractmethod
    def read(self, requests: Requests, meter: Meter) -> list[Tensor]: ...

    @abc.abstractmethod
    def stream(
        self, requests: Requests, budget: int, meter: Meter
    ) -> Generator[Tensor, None, None]:
        """The tensors in order. What is read and not yet yielded stays within `budget`."""


class _Begun(NamedTuple):
    batch: ReadBatch
    size: int
    thread: Background[ReadBatch]  # which reads it, if another thread than the caller's may


class LocalExecutor(Executor):
    """Reads everything in this process."""

    def prepare(self, requests: Requests) -> ReadBatch:
        return ReadBatch(self.catalog, self.options, requests, self.gds)

    def read(self, requests: Requests, meter: Meter) -> list[Tensor]:
        framework = self.options.framework
        on_devices = self.options.device.is_set
        if on_devices and len(requests) > 1 and any(r.is_moved(framework) for r in requests):
            return list(self.stream(requests, _IN_TRANSIT, meter))
        batch = self.prepare(requests)
        batch.run(meter)
        return batch.tensors()

    def stream(
        self, requests: Requests, budget: int, meter: Meter
    ) -> Generator[Tensor, None, None]:
        # A disk would idle while one batch ends and the next begins, so two are read at once.
        overlaps = (
            self.options.is_one_pass
            and budget >= 3 * _MOST_OVERLAPPED
            and all(store.gains_by_direct_reads() for store in self.catalog.stores.values())
        )
        most_bytes = _MOST_OVERLAPPED if overlaps else min(budget // 2, _MOST_BYTES)
        parts = collections.deque(in_batches(requests, most_bytes))
        threads = [
            Background[ReadBatch](lambda batch: batch.run(meter, cancellation.check), depth=1)
            for _ in range(2 if overlaps else 1)
        ]
        turns = itertools.cycle(threads)
        begun = collections.deque[_Begun]()

        def begin_more(bytes_in_hand: int) -> None:
            while parts and len(begun) < len(threads):
                part, size = parts[0]
                held = bytes_in_hand + sum(entry.size for entry in begun)
                if held and held + size > budget:
                    return
                parts.popleft()
                entry = _Begun(self.prepare(part), size, next(turns))
                if entry.batch.any_thread:
                    entry.thread.submit(entry.batch)
                begun.append(entry)

        try:
            while parts or begun:
                begin_more(bytes_in_hand=0)
                batch, size, thread = begun.popleft()
                thread.wait()
                if not batch.any_thread:
                    batch.run(meter)
                meter.report()
                begin_more(bytes_in_hand=size)
                tensors = batch.tensors()
                del batch
                yield from handed_over(tensors)
        finally:
            # Not an ExitStack, which would keep a Ctrl-C in a cycle, and so put it off.
            try:
                threads[0].abandon()
            finally:
                threads[-1].abandon()


class Ranks:
    """Who takes part in a load: here, this process alone. A group's steps are collective."""

    def __init__(self, rank: Rank | None = None) -> None:
        self.rank = rank

    def together(self) -> contextlib.AbstractContextManager[None]:
        """Around a step that does not communicate. If it fails on one rank, all raise."""
        return contextlib.nullcontext()

    def busy(self) -> contextlib.AbstractContextManager[None]:
        """Around a step that may take long, inside `together`."""
        return contextlib.nullcontext()

    def for_long_waits(self) -> "Ranks":
        """The same ranks, for a vote that may come late."""
        return self

    def share(self, value: Any) -> list[Any]:
        """Every rank's plain value."""
        return [value]

    def own_share(self, sizes: Sequence[int]) -> Sequence[int]:
        """Which of some jobs, of these sizes, fall to this rank."""
        return range(len(sizes))

    def agree(self, claims: dict[str, str]) -> None:
        """Each claim is a digest, under the words for a rank whose digest differs."""

    def options(
        self, framework: object, device: object, dtype: object, io: IoMode, split: object
    ) -> ReadOptions:
        return ReadOptions.parse(framework, device, dtype, io, split, self.rank)

    def executor(
        self, catalog: Catalog, options: ReadOptions, gds: "GdsSession | None"
    ) -> Executor:
        return LocalExecutor(catalog, options, gds)


def in_batches(
    requests: Requests, limit: int, weigh: Callable[[TensorRequest], int] = attrgetter("footprint")
) -> Iterator[tuple[Requests, int]]:
    """Runs of requests with their size, which is at most `limit` unless one alone is larger."""
    batch: list[TensorRequest] = []
    size = 0
    for request in requests:
        weight = weigh(request)
        if batch and (size + weight > limit or len(batch) >= _MOST_TENSORS):
            yield batch, size
            batch = []
            size = 0
        batch.append(request)
        size += weight
    if batch:
        yield batch, size


def handed_over(tensors: list[Tensor]) -> Generator[Tensor, None, None]:
    """Each in turn, and no longer held here, so that it is freed when the caller drops it."""
    tensors.reverse()
    while tensors:
        yield tensors.pop()
