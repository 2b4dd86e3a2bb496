"""From requests to framework tensors: map what can be mapped, and read the rest."""

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.runtime import host_memory
from tensorhaul._common.runtime.host_memory import BLOCK
from tensorhaul._common.runtime.progress import Meter
from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.values.dtypes import ALIGNMENT
from tensorhaul._common.values.tensors import Bytes, Tensor
from tensorhaul._frameworks.base import GpuFramework, GpuMemory, Sharding
from tensorhaul._read.computing import Computed, compute
from tensorhaul._read.options import ReadOptions
from tensorhaul._read.request import Ranges, TensorRequest, about
from tensorhaul._read.selection import select
from tensorhaul._read.transfer import Transfer

if TYPE_CHECKING:
    from tensorhaul._gpu.gds import GdsSession

_LARGE = 64 << 10  # from here on, a tensor's pages are worth freeing on their own
_NOTHING: Bytes = np.empty(0, np.uint8)


class ReadBatch:
    """Requests with their memory and their plan. Each is known by its number in `requests`.

    `run` may be called on another thread if `any_thread`; it touches no framework.
    """

    def __init__(
        self,
        catalog: Catalog,
        options: ReadOptions,
        requests: Sequence[TensorRequest],
        gds: "GdsSession | None" = None,
        delivered: Container[int] = (),
    ) -> None:
        """Other ranks bring the bytes of the `delivered` requests, to their `destinations`."""
        self._catalog, self._framework, self._delivered = catalog, options.framework, delivered
        self._io = "direct" if options.io == "gds" else options.io
        self._requests, self._count = list(requests), len(requests)
        self._sharded: dict[int, tuple[Sharding, range]] = {}
        self._ranges: dict[int | None, Ranges] = defaultdict(dict)  # by GPU; None is the host
        self._targets: list[Any] = []
        self._computed: list[Computed] = []
        self._made: dict[int, Tensor] = {}
        self._unmoved = 0  # bytes that need no transfer
        self.destinations: dict[int, tuple[Any, int]] = {}

        on_host, elsewhere = self._sort()
        self._memories, self._positions = (
            [_NOTHING] * len(self._requests),
            [0] * len(self._requests),
        )
        self._aim(elsewhere)
        alignment = 0 if options.misaligned else self._framework.alignment
        owned = [n for file, group in on_host.items() for n in self._share(file, group, alignment)]
        if owned:
            self._allocate(owned)

        self.any_thread = all(s.any_thread for ranges in self._ranges.values() for s in ranges)
        self.any_thread &= all(expression.any_thread for _, expression, _ in self._computed)
        self._transfers: list[Transfer] = []
        for gpu, ranges in self._ranges.items():
            plan = ranges, self._targets, self._io, catalog.mappable
            if gpu is None:
                self._transfers.append(Transfer(*plan))
            else:
                from tensorhaul._read.upload import Upload

                self._transfers.append(Upload(*plan, gpu, gds))
        if gds is not None and list(self._ranges) == [None]:
            gds.give_up("it needs a CUDA device of torch or Paddle")

    def run(self, meter: Meter, between: Callable[[], None] | None = None) -> None:
        meter.add(self._unmoved)
        for transfer in self._transfers:
            transfer.run(meter, between or meter.report)
        if self._computed:
            compute(self._computed, meter, between or meter.report)

    def tensors(self) -> list[Tensor]:
        """One for each request; None for those that were read `into` something."""
        wrap, memories, positions = self._framework.wrap, self._memories, self._positions
        tensors = []
        self._targets.clear()
        self._computed.clear()
        self.destinations.clear()
        try:
            with host_memory.paused_collector(self._count > 5000):
                for number, request in enumerate(self._requests):
                    if (
                        request.device is None
                        and request.selection is None
                        and request.into is None
                    ):
                        shape = request.tensor.shape
                        tensors.append(
                            wrap(memories[number], positions[number], request.dtype, shape)
                        )
                    else:
                        tensors.append(self._deliver(number, request))
                    memories[number] = _NOTHING
        except UnsupportedError as error:
            raise about(request.tensor, error) from None
        for number, (sharding, shards) in self._sharded.items():
            request, values = self._requests[number], tensors[shards.start : shards.stop]
            tensors[number] = sharding.assemble(values, request.dtype, request.shape)
        del tensors[self._count :]
        return tensors

    def _deliver(self, number: int, request: TensorRequest) -> Tensor:
        if request.into is not None or number in self._made or number in self._sharded:
            return self._made.pop(number, None)
        memory, position = self._memories[number], self._positions[number]
        if request.selection is not None and request.selection.finish is not None:
            read = memory[position : position + request.produced]
            memory, position = request.selection.finish(read, ALIGNMENT[request.dtype]), 0
        if request.device is None:
            return self._framework.wrap(memory, position, request.dtype, request.shape)
        return self._framework.move(memory, position, request.dtype, request.shape, request.device)

    def _sort(self) -> tuple[dict[str, list[int]], list[int]]:
        """The requests that need host memory of ours, by file, and those that have other memory."""
        framework = self._framework
        dtypes, max_rank = framework.dtypes, framework.max_rank
        on_host: dict[str, list[int]] = defaultdict(list)
        elsewhere = []
        for number, request in enumerate(self._requests):  # which grows by the local shards
            device, tensor = request.device, request.tensor
            if request.dtype not in dtypes or len((request.selection or tensor).shape) > max_rank:
                request.check(framework)
            if device is not None and device.sharding is not None and not request.is_part:
                self._add_shards(number, request, device.sharding)
            elif request.into is None and (device is None or request.is_moved(framework)):
                on_host[tensor.file].append(number)
            else:
                elsewhere.append(number)
        return on_host, elsewhere

    def _add_shards(self, number: int, request: TensorRequest, sharding: Sharding) -> None:
        tensor, first = request.tensor, len(self._requests)
        try:
            shards = sharding.local_shards(tensor.shape)
        except UnsupportedError as error:
            raise about(tensor, error) from None
        for shard in shards:
            selection = select(tensor, shard.index)
            self._requests.append(
                TensorRequest(tensor, request.dtype, shard.device, selection, True)
            )
        self._sharded[number] = sharding, range(first, len(self._requests))

    def _aim(self, numbers: list[int]) -> None:
        """Plan for the requests whose memory is the caller's or the framework's."""
        framework, gpus = self._framework, set()
        for number in numbers:
            request = self._requests[number]
            target = request.into
            if (
                target is None
                and request.device is not None
                and isinstance(framework, GpuFramework)
            ):
                self._made[number] = framework.empty(request.dtype, request.shape, request.device)
                target = framework.gpu_memory(self._made[number])
            if target is None:
                self._unmoved += request.stored
                continue
            self._targets.append(target)
            gpus.add(gpu := target.index if isinstance(target, GpuMemory) else None)
            self._ask(number, 0, gpu)
        for gpu in gpus:
            if gpu is not None and isinstance(framework, GpuFramework):
                # The allocator hands out memory that queued kernels may still be using.
                framework.synchronize(gpu)

    def _share(self, file: str, numbers: list[int], alignment: int) -> list[int]:
        """Point requests at a mapping, or at the caller's buffer; return those that need a copy."""
        store, io, requests = self._catalog.stores.get(file), self._io, self._requests
        if store is None:  # they are computed
            return numbers
        views = self._framework.views_buffers and store.peek(0, 0) is not None
        suits = io == "auto" and (views or (store in self._catalog.mappable and store.is_local()))
        if not (suits or io == "map"):
            return numbers
        offsets, delivered, rest = self._positions, self._delivered, []
        candidates = []
        for number in numbers:
            offset, dtype = requests[number].plain_offset, requests[number].dtype
            if (
                offset is None
                or number in delivered
                or (alignment and (offset % alignment or offset % ALIGNMENT[dtype]))
            ):
                rest.append(number)
            else:
                offsets[number] = offset
                candidates.append(number)
        shared, end, total = [], 0, 0
        for number in sorted(candidates, key=offsets.__getitem__):
            nbytes = requests[number].stored
            # Separate results must not share memory, so bytes are mapped for one request only.
            if nbytes and offsets[number] >= end:
                shared.append(number)
                end, total = offsets[number] + nbytes, total + nbytes
            else:
                rest.append(number)
        start = offsets[shared[0]] if shared else 0
        memory = (store.peek if views else store.map)(start, end) if shared else None
        if memory is None:
            return numbers
        for number in shared:
            self._memories[number] = memory
            offsets[number] -= start
        self._unmoved += total
        return rest

    def _allocate(self, numbers: list[int]) -> None:
        """Lay requests out in one block that mirrors the file, so that neighbours share a read."""
        requests, positions = self._requests, self._positions
        first_store = self._catalog.stores.get(requests[numbers[0]].tensor.file)
        is_remote = first_store is not None and not first_store.is_local()
        direct = self._io == "direct" or is_remote  # whose reads may be direct
        alignment = max(1, self._framework.alignment)
        numbers.sort(key=lambda n: (requests[n].tensor.file, requests[n].tensor.offset))
        cursor, follows, large = 0, -1, []
        for number in numbers:
            request = requests[number]
            offset, size = request.plain_offset, request.produced
            needed = max(alignment, ALIGNMENT[request.dtype])
            if offset != follows or cursor % needed:
                cursor += -cursor % 64
                if direct and offset is not None and size >= _LARGE and not offset % needed:
                    cursor += (offset - cursor) % BLOCK  # lets the disk write in place
            positions[number] = cursor
            cursor += size
            follows = -1 if offset is None else offset + size
            if size >= _LARGE:
                large.append(number)
        block = host_memory.allocate(cursor, BLOCK if direct else 64)
        self._targets.append(block)
        for number in numbers:
            self._ask(number, positions[number], None)
            self._memories[number] = block
        for number in large if len(numbers) > 1 and cursor >= host_memory.HUGE_PAGE else ():
            lease = host_memory.lease(block, positions[number], requests[number].produced)
            self._memories[number], positions[number] = lease, 0

    def _ask(self, number: int, position: int, gpu: int | None) -> None:
        """Ask for a request's bytes at `position` of the newest target."""
        request = self._requests[number]
        if number in self._delivered:
            self.destinations[number] = self._targets[-1], position
        elif request.selection is not None and request.selection.expression is not None:
            out = self._targets[-1][position : position + request.produced]
            self._computed.append((request, request.selection.expression, out))
        else:
            request.add_ranges(self._ranges[gpu], self._catalog, len(self._targets) - 1, position)
