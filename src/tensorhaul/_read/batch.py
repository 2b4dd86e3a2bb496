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
from tensorhaul._read.transfer import ONE_PASS, Transfer

if TYPE_CHECKING:
    from tensorhaul._gpu.gds import GdsSession

_LARGE = 64 << 10  # from here on, a tensor's pages are worth freeing on their own
_WORTH_RECLAIMING = 1 << 20
_MOST_MISSES = 4  # in a row, after which malloc is taken to have nothing spare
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
        from_other_ranks: Container[int] = (),
    ) -> None:
        """The bytes of the requests `from_other_ranks` are not read; see `destinations`."""
        self._catalog = catalog
        self._framework = options.framework
        self._io: str = "direct" if options.io == "gds" else options.io
        if options.is_one_pass:
            self._io = ONE_PASS
        self._from_other_ranks = from_other_ranks
        # The caller's requests come first. After them, one for each local shard of a sharded one.
        self._requests = list(requests)
        self._count = len(requests)
        self._sharded: dict[int, tuple[Sharding, range]] = {}  # with the numbers of the shards
        self._targets: list[Any] = []  # the memory that is read into
        self._ranges: dict[int | None, Ranges] = defaultdict(dict)  # by GPU; None is the host
        self._computed: list[Computed] = []
        self._on_gpu: dict[int, Tensor] = {}  # results that the framework has allocated
        self._unread_bytes = 0  # of requests that need no transfer
        # For each request from other ranks: the memory and the position where its bytes belong.
        self.destinations: dict[int, tuple[Any, int]] = {}

        on_host, elsewhere = self._sort_by_memory()
        # For each request on the host: the memory and the position where its result lies.
        self._memories = [_NOTHING] * len(self._requests)
        self._positions = [0] * len(self._requests)
        self._plan_elsewhere(elsewhere)
        alignment = 0 if options.misaligned else self._framework.alignment
        to_copy = []
        for file, numbers in on_host.items():
            to_copy += self._map(file, numbers, alignment)
        if to_copy:
            self._allocate(to_copy)

        stores = [store for ranges in self._ranges.values() for store in ranges]
        self.any_thread = all(store.any_thread for store in stores) and all(
            expression.any_thread for _, expression, _ in self._computed
        )
        self._transfers = [self._transfer(gpu, gds) for gpu in self._ranges]
        if gds is not None and list(self._ranges) == [None]:
            gds.give_up("it needs a CUDA device of torch or Paddle")

    def run(self, meter: Meter, between: Callable[[], None] | None = None) -> None:
        """Read and compute all that is not mapped."""
        between = between or meter.report
        meter.add(self._unread_bytes)
        for transfer in self._transfers:
            transfer.run(meter, between)
        if self._computed:
            compute(self._computed, meter, between, is_one_pass=self._io == ONE_PASS)

    def tensors(self) -> list[Tensor]:
        """The results, one for each request; None for those that were read `into` something."""
        self._targets.clear()
        self._computed.clear()
        self.destinations.clear()
        wrap = self._framework.wrap
        memories = self._memories
        positions = self._positions
        tensors = []
        try:
            with host_memory.paused_collector(self._count > 5000):
                for number, request in enumerate(self._requests):
                    is_whole_on_host = request.device is None and request.selection is None
                    if is_whole_on_host and request.into is None:  # the usual case, kept inline
                        shape = request.tensor.shape
                        result = wrap(memories[number], positions[number], request.dtype, shape)
                    else:
                        result = self._result(number, request)
                    tensors.append(result)
                    memories[number] = _NOTHING
        except UnsupportedError as error:
            raise about(request.tensor, error) from None
        for number, (sharding, shard_numbers) in self._sharded.items():
            request = self._requests[number]
            shards = tensors[shard_numbers.start : shard_numbers.stop]
            tensors[number] = sharding.assemble(shards, request.dtype, request.shape)
        del tensors[self._count :]
        return tensors

    def _result(self, number: int, request: TensorRequest) -> Tensor:
        if request.into is not None or number in self._on_gpu or number in self._sharded:
            return self._on_gpu.pop(number, None)
        memory = self._memories[number]
        position = self._positions[number]
        if request.selection is not None and request.selection.finish is not None:
            read = memory[position : position + request.produced]
            memory = request.selection.finish(read, ALIGNMENT[request.dtype])
            position = 0
        if request.device is None:
            return self._framework.wrap(memory, position, request.dtype, request.shape)
        return self._framework.move(memory, position, request.dtype, request.shape, request.device)

    def _sort_by_memory(self) -> tuple[dict[str, list[int]], list[int]]:
        """The requests that need host memory of ours, by file, and those that have other memory."""
        framework = self._framework
        dtypes = framework.dtypes
        max_rank = framework.max_rank
        on_host: dict[str, list[int]] = defaultdict(list)
        elsewhere = []
        for number, request in enumerate(self._requests):  # which grows by the local shards
            device = request.device
            tensor = request.tensor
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
        tensor = request.tensor
        try:
            shards = sharding.local_shards(tensor.shape)
        except UnsupportedError as error:
            raise about(tensor, error) from None
        first = len(self._requests)
        for shard in shards:
            selection = select(tensor, shard.index)
            part = TensorRequest(tensor, request.dtype, shard.device, selection, is_part=True)
            self._requests.append(part)
        self._sharded[number] = (sharding, range(first, len(self._requests)))

    def _plan_elsewhere(self, numbers: list[int]) -> None:
        """Plan for the requests whose memory is the caller's or the framework's."""
        framework = self._framework
        gpus = set()
        for number in numbers:
            request = self._requests[number]
            target = request.into
            device = request.device
            if target is None and device is not None and isinstance(framework, GpuFramework):
                self._on_gpu[number] = framework.empty(request.dtype, request.shape, device)
                target = framework.gpu_memory(self._on_gpu[number])
            if target is None:  # it holds no values, as on the meta device
                self._unread_bytes += request.stored
                continue
            gpu = target.index if isinstance(target, GpuMemory) else None
            gpus.add(gpu)
            self._targets.append(target)
            self._ask(number, 0, gpu)
        for gpu in gpus:
            if gpu is not None and isinstance(framework, GpuFramework):
                # The allocator hands out memory that queued kernels may still be using.
                framework.synchronize(gpu)

    def _map(self, file: str, numbers: list[int], alignment: int) -> list[int]:
        """Point requests at a mapping, or at the caller's buffer; return those that need a copy."""
        store = self._catalog.stores.get(file)
        if store is None:  # they are computed
            return numbers
        is_viewable = self._framework.views_buffers and store.peek(0, 0) is not None
        if self._io == "auto":
            may_map = is_viewable or (store in self._catalog.mappable and store.is_local())
        else:
            may_map = self._io == "map"
        if not may_map:
            return numbers

        candidates, to_copy = self._find_plain_ranges(numbers, alignment)
        requests = self._requests
        positions = self._positions  # in the file, until the mapping's start is known
        mapped = []
        mapped_bytes = 0
        end = 0
        for number in sorted(candidates, key=positions.__getitem__):
            nbytes = requests[number].stored
            # Separate results must not share memory, so bytes are mapped for one request only.
            if nbytes and positions[number] >= end:
                mapped.append(number)
                mapped_bytes += nbytes
                end = positions[number] + nbytes
            else:
                to_copy.append(number)
        if not mapped:
            return numbers

        start = positions[mapped[0]]
        memory = store.peek(start, end) if is_viewable else store.map(start, end)
        if memory is None:
            return numbers
        for number in mapped:
            self._memories[number] = memory
            positions[number] -= start
        self._unread_bytes += mapped_bytes
        return to_copy

    def _find_plain_ranges(self, numbers: list[int], alignment: int) -> tuple[list[int], list[int]]:
        """The requests whose very bytes lie aligned in their file, and the others.

        The former get their offsets as their positions. An `alignment` of 0 allows any offset.
        """
        requests = self._requests
        positions = self._positions
        from_other_ranks = self._from_other_ranks
        plain = []
        others = []
        for number in numbers:
            request = requests[number]
            offset = request.plain_offset
            if (
                offset is None
                or number in from_other_ranks
                or (alignment and (offset % alignment or offset % ALIGNMENT[request.dtype]))
            ):
                others.append(number)
            else:
                positions[number] = offset
                plain.append(number)
        return plain, others

    def _allocate(self, numbers: list[int]) -> None:
        """Give requests one block of memory, and ask for their bytes there."""
        requests = self._requests
        positions = self._positions
        first_store = self._catalog.stores.get(requests[numbers[0]].tensor.file)
        is_remote = first_store is not None and not first_store.is_local()
        may_read_directly = self._io in ("direct", ONE_PASS) or is_remote

        numbers.sort(key=lambda n: (requests[n].tensor.file, requests[n].tensor.offset))
        if not may_read_directly:
            numbers = self._reclaim_memory(numbers)
        size, large = self._lay_out(numbers, may_read_directly)
        block = host_memory.allocate(size, BLOCK if may_read_directly else 64)
        self._targets.append(block)
        for number in numbers:
            self._ask(number, positions[number], None)
            self._memories[number] = block
        if len(numbers) > 1 and size >= host_memory.HUGE_PAGE:
            # Each large tensor frees its pages when it dies, so keeping one keeps no others.
            for number in large:
                nbytes = requests[number].produced
                self._memories[number] = host_memory.lease(block, positions[number], nbytes)
                positions[number] = 0

    def _reclaim_memory(self, numbers: list[int]) -> list[int]:
        """Give large requests the pages that a long-lived process has spare; return the others."""
        others = []
        misses = 0
        for number in numbers:
            memory = None
            nbytes = self._requests[number].produced
            if nbytes >= _WORTH_RECLAIMING and misses < _MOST_MISSES:
                memory = host_memory.reclaimed(nbytes)
                misses = misses + 1 if memory is None else 0
            if memory is None:
                others.append(number)
            else:
                self._targets.append(memory)
                self._memories[number] = memory
                self._positions[number] = 0
                self._ask(number, 0, None)
        return others

    def _lay_out(self, numbers: list[int], may_read_directly: bool) -> tuple[int, list[int]]:
        """Give requests positions that mirror the file, so that neighbours share a read.

        Returns the size of the block, and the requests that are large.
        """
        requests = self._requests
        positions = self._positions
        least_alignment = max(1, self._framework.alignment)
        large = []
        cursor = 0
        previous_end = -1  # in the file
        for number in numbers:
            request = requests[number]
            offset = request.plain_offset
            size = request.produced
            alignment = max(least_alignment, ALIGNMENT[request.dtype])
            if offset != previous_end or cursor % alignment:
                cursor += -cursor % 64
                is_worth_lining_up = may_read_directly and size >= _LARGE
                if is_worth_lining_up and offset is not None and not offset % alignment:
                    cursor += (offset - cursor) % BLOCK  # lets the disk write in place
            positions[number] = cursor
            cursor += size
            previous_end = -1 if offset is None else offset + size
            if size >= _LARGE:
                large.append(number)
        return cursor, large

    def _ask(self, number: int, position: int, gpu: int | None) -> None:
        """Ask for a request's bytes at `position` of the newest target."""
        request = self._requests[number]
        if number in self._from_other_ranks:
            self.destinations[number] = (self._targets[-1], position)
        elif request.selection is not None and request.selection.expression is not None:
            out = self._targets[-1][position : position + request.produced]
            self._computed.append((request, request.selection.expression, out))
        else:
            request.add_ranges(self._ranges[gpu], self._catalog, len(self._targets) - 1, position)

    def _transfer(self, gpu: int | None, gds: "GdsSession | None") -> Transfer:
        ranges = self._ranges[gpu]
        mappable = self._catalog.mappable
        if gpu is None:
            return Transfer(ranges, self._targets, self._io, mappable)
        from tensorhaul._read.upload import Upload

        return Upload(ranges, self._targets, self._io, mappable, index=gpu, gds=gds)
