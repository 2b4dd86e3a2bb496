"""`group=`: runs requests so that each byte is read by one rank."""

from collections.abc import Generator

import msgspec
import numpy as np
import xxhash

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.runtime.progress import Meter
from tensorhaul._common.values.tensors import Tensor
from tensorhaul._distributed.coordinator import Coordinator
from tensorhaul._distributed.exchange import Exchange, as_shared, run_of
from tensorhaul._gpu.gds import GdsSession
from tensorhaul._read.batch import ReadBatch
from tensorhaul._read.executor import Executor, Requests, handed_over, in_batches
from tensorhaul._read.options import IoMode, ReadOptions
from tensorhaul._read.request import Ranges, TensorRequest
from tensorhaul._read.transfer import Transfer

_SAMPLES, _SAMPLE_BYTES = 32, 64


class ProcessGroup(Coordinator):
    def options(
        self, framework: object, device: object, dtype: object, io: IoMode, split: object
    ) -> ReadOptions:
        options = super().options(framework, device, dtype, io, split)
        self.group.prefer(options.device.default)
        return options.preferring_reads()  # or every rank would read the pages that it touches

    def executor(self, catalog: Catalog, options: ReadOptions, gds: GdsSession | None) -> Executor:
        return GroupExecutor(catalog, options, gds, self)


class GroupExecutor(Executor):
    """Its methods are collective."""

    def __init__(
        self, catalog: Catalog, options: ReadOptions, gds: GdsSession | None, ranks: Coordinator
    ) -> None:
        super().__init__(catalog, options, gds)
        self._ranks, self._size = ranks, ranks.group.size

    def agree(self, requests: Requests, budget: int | None) -> None:
        with self._ranks.together():
            content = self._content_digest(requests)
            shared = [as_shared(0, request, self._size) is not None for request in requests]
        on_host = self._ranks.group.device is None  # the ranks must use one backend
        choices = _digest(
            [[(request.dtype, request.dim) for request in requests], shared, budget, on_host]
        )
        names = _digest([request.tensor.name for request in requests])
        self._ranks.agree(
            {
                "asks for other tensors than {other}: its select, target or files differ": names,
                "has a different checkpoint than {other}; give every rank the same files": content,
                "has another split, dtype or max_memory than {other}": choices,
            }
        )

    def read(self, requests: Requests, meter: Meter) -> list[Tensor]:
        ranks = self._ranks
        with ranks.together():
            shared = [
                s for n, request in enumerate(requests) if (s := as_shared(n, request, self._size))
            ]
            delivered = {tensor.number for tensor in shared}
            batch = ReadBatch(self.catalog, self.options, requests, self.gds, delivered)
            exchange = Exchange(ranks, self.catalog, requests, shared, self.options.io)
        exchange.run(batch, meter)
        with ranks.together():
            tensors = batch.tensors()
        if any(request.dtype is not request.tensor.dtype for request in requests):
            meter.overflowed.update(*ranks.share(sorted(exchange.packing.overflowed)))
        return tensors

    def stream(
        self, requests: Requests, budget: int, meter: Meter
    ) -> Generator[Tensor, None, None]:
        parts = list(
            in_batches(requests, budget, self._largest_part)
        )  # so that all ranks cut alike
        for number, (part, _) in enumerate(parts, 1):
            tensors = self.read(part, meter)
            try:
                yield from handed_over(tensors)
            except GeneratorExit as stop:
                if number < len(parts):  # the others will wait for the next batch
                    self._ranks.check(stop)
                raise

    def _largest_part(self, request: TensorRequest) -> int:
        whole = request.after_cast(request.tensor.nbytes)
        length = 1 if request.dim is None else request.tensor.shape[request.dim] or 1
        return whole // length * -(-length // self._size)

    def _content_digest(self, requests: Requests) -> str:
        """Of the tensors' descriptions, and a sample of their bytes: two runs share one header."""
        tensors, metadata = [request.tensor for request in requests], self.catalog.metadata
        sampled = [tensor for tensor in tensors if tensor.nbytes and tensor.is_row_major]
        ranges: Ranges = {}
        for number, tensor in enumerate(sampled[:: len(sampled) // _SAMPLES + 1]):
            sample = run_of(tensor, tensor.dtype, tensor.nbytes // 16 * 8, _SAMPLE_BYTES)
            sample.add_ranges(ranges, self.catalog, 0, _SAMPLE_BYTES * number)
        samples = np.zeros(_SAMPLE_BYTES * _SAMPLES, np.uint8)
        Transfer(ranges, [samples]).run(Meter())
        described = [(tensor.name, tensor.dtype, tensor.shape) for tensor in tensors]
        return _digest([described, metadata and sorted(metadata.items()), samples.data])


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode(value))
