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

_SAMPLES = 32
_SAMPLE_BYTES = 64


class ProcessGroup(Coordinator):
    """The ranks of a `group=`, as those who take part in a load."""

    def options(
        self, framework: object, device: object, dtype: object, io: IoMode, split: object
    ) -> ReadOptions:
        options = super().options(framework, device, dtype, io, split)
        self.group.prefer(options.device.default)
        return options.preferring_reads()  # or every rank would read the pages that it touches

    def executor(self, catalog: Catalog, options: ReadOptions, gds: GdsSession | None) -> Executor:
        return GroupExecutor(catalog, options, gds, self)


class GroupExecutor(Executor):
    """Runs requests together with the other ranks. Its methods are collective."""

    def __init__(
        self, catalog: Catalog, options: ReadOptions, gds: GdsSession | None, ranks: Coordinator
    ) -> None:
        super().__init__(catalog, options, gds)
        self._ranks = ranks
        self._size = ranks.group.size

    def agree(self, requests: Requests, budget: int | None) -> None:
        with self._ranks.together():
            content = self._content_digest(requests)
            shared = [as_shared(0, request, self._size) is not None for request in requests]
        on_host = self._ranks.group.device is None  # the ranks must use one backend
        dtypes_and_dims = [(request.dtype, request.dim) for request in requests]
        choices = _digest([dtypes_and_dims, shared, budget, on_host])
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
            shared = []
            for number, request in enumerate(requests):
                tensor = as_shared(number, request, self._size)
                if tensor is not None:
                    shared.append(tensor)
            numbers = {tensor.number for tensor in shared}
            batch = ReadBatch(
                self.catalog, self.options, requests, self.gds, from_other_ranks=numbers
            )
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
        # Weighed by the largest of the ranks' parts, so that all ranks cut alike.
        parts = list(in_batches(requests, budget, weigh=self._largest_part))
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
        if request.dim is None:
            return whole
        length = request.tensor.shape[request.dim] or 1
        indices_per_rank = -(-length // self._size)
        return whole // length * indices_per_rank

    def _content_digest(self, requests: Requests) -> str:
        """A hash of the tensors' descriptions, and of a sample of their bytes.

        The sample tells apart two runs' checkpoints, which have the same header.
        """
        tensors = [request.tensor for request in requests]
        metadata = self.catalog.metadata
        sampled = [tensor for tensor in tensors if tensor.nbytes and tensor.is_row_major]
        ranges: Ranges = {}
        for number, tensor in enumerate(sampled[:: len(sampled) // _SAMPLES + 1]):
            middle = tensor.nbytes // 16 * 8
            sample = run_of(tensor, tensor.dtype, start=middle, nbytes=_SAMPLE_BYTES)
            sample.add_ranges(ranges, self.catalog, target=0, position=_SAMPLE_BYTES * number)
        samples = np.zeros(_SAMPLE_BYTES * _SAMPLES, np.uint8)
        Transfer(ranges, [samples]).run(Meter())
        described = [(tensor.name, tensor.dtype, tensor.shape) for tensor in tensors]
        return _digest([described, metadata and sorted(metadata.items()), samples.data])


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode(value))
