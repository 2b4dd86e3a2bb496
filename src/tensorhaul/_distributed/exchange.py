"""Reads for a process group: each byte is read by one rank, and sent to those that need it."""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common import cancellation, host_memory
from tensorhaul._common.dtypes import ALIGNMENT, DType
from tensorhaul._common.progress import Meter
from tensorhaul._common.tensors import Bytes
from tensorhaul._common.threads import Background
from tensorhaul._distributed.coordinator import Coordinator
from tensorhaul._distributed.schedule import WIDEST_ROW, Block, Round, SharedTensor, plan_rounds
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._frameworks import registry as frameworks
from tensorhaul._frameworks.base import GpuMemory
from tensorhaul._frameworks.groups import Memory
from tensorhaul._gpu import pinned_pool
from tensorhaul._read.batch import ReadBatch
from tensorhaul._read.executor import Requests
from tensorhaul._read.request import Ranges, TensorRequest
from tensorhaul._read.selection import select
from tensorhaul._read.transfer import Transfer


def as_shared(number: int, request: TensorRequest, size: int) -> SharedTensor | None:
    """None if each rank does best to read its own part, as when that lies in long runs."""
    tensor, device, dim = request.tensor, request.device, request.dim
    if not (tensor.nbytes and tensor.is_row_major):
        return None
    if device is not None and (device.kind == "meta" or device.sharding is not None):
        return None
    width = ALIGNMENT[request.dtype]
    if dim is None:
        count = tensor.nbytes // ALIGNMENT[tensor.dtype]
        return None if request.is_part else SharedTensor(number, count, width, 0)
    rows, inner = math.prod(tensor.shape[:dim]), math.prod(tensor.shape[dim + 1 :]) * width
    chunk = -(-tensor.shape[dim] // size) * inner
    if rows == 1 or tensor.dtype.bits < 8 or chunk * size > WIDEST_ROW:
        return None
    return SharedTensor(number, rows, tensor.shape[dim] * inner, chunk)


def run_of(tensor: StoredTensor, dtype: DType, start: int, nbytes: int) -> TensorRequest:
    """A request for some bytes of a row-major tensor, counted after its cast to `dtype`."""
    flat, width = tensor.flattened(), ALIGNMENT[dtype]
    selection = select(flat, slice(start // width, (start + nbytes) // width))
    return TensorRequest(flat, flat.dtype if dtype is tensor.dtype else dtype, None, selection)


class Exchange:
    """One batch. While a round travels, the next is being read."""

    def __init__(
        self,
        ranks: Coordinator,
        catalog: Catalog,
        requests: Requests,
        shared: list[SharedTensor],
        io: str,
    ) -> None:
        self.packing = Meter()  # of what this rank reads for the group
        self._ranks, self._group, self._catalog = ranks, ranks.group, catalog
        self._requests, self._io = requests, "direct" if io == "gds" else io
        self._rounds = plan_rounds(shared, self._group.size)
        self._rooms: dict[int, Bytes] = {}

    def run(self, batch: ReadBatch, meter: Meter) -> None:
        """Collective. `batch` has the destinations, and reads what is this rank's alone."""
        ranks, rounds = self._ranks, self._rounds
        packed: list[Bytes] = []
        behind = Background[Callable[[], None]](lambda work: work(), depth=1)
        any_thread = all(store.any_thread for store in self._catalog.stores.values())
        submit = behind.submit if any_thread else operator.call

        def begin(number: int) -> None:
            if number < len(rounds):
                submit(lambda: packed.append(self._pack(number)))
            else:
                submit(lambda: batch.run(meter, cancellation.check))

        try:
            arrived = None
            for number in range(len(rounds) + 1):
                with ranks.together():
                    if arrived is None:
                        begin(0)
                    else:
                        self._unpack(rounds[number - 1], arrived, batch, meter)
                    behind.wait()
                    meter.report()
                    if number < len(rounds):
                        send = self._prepare(rounds[number], packed.pop())
                        begin(number + 1)
                if number < len(rounds):
                    with ranks.talking():
                        arrived = send()
        finally:
            behind.abandon()

    def _room(self, key: int, nbytes: int) -> Bytes:
        if len(self._rooms.get(key, ())) < nbytes or key not in self._rooms:
            self._rooms[key] = host_memory.allocate(nbytes + nbytes // 8)
        return self._rooms[key][:nbytes]

    def _pack(self, number: int) -> Bytes:
        """Read this rank's blocks of a round, and sort their bytes by the rank that gets them."""
        blocks, ranks = self._rounds[number][self._group.index], range(self._group.size)
        ranges: Ranges = {}
        position = 0
        for block in blocks:
            request, row = self._requests[block.tensor.number], block.tensor.row
            run = run_of(request.tensor, request.dtype, block.first * row, block.rows * row)
            run.add_ranges(ranges, self._catalog, 0, position)
            position += block.rows * row
        read = self._room(2, position)
        Transfer(ranges, [read], self._io).run(self.packing, cancellation.check)

        out, position = self._room(number % 2, sum(_length(blocks, rank) for rank in ranks)), 0
        for rank in ranks:
            start = 0
            for block in blocks:
                low, high = block.tensor.columns(rank)
                rows = read[start : start + block.rows * block.tensor.row]
                piece = out[position : position + block.rows * (high - low)]
                if high - low == block.tensor.row:
                    np.copyto(piece, rows)
                elif high > low:
                    np.copyto(
                        piece.reshape(block.rows, -1), rows.reshape(block.rows, -1)[:, low:high]
                    )
                start, position = start + len(rows), position + len(piece)
        return out

    def _prepare(self, blocks: Round, data: Bytes) -> Callable[[], list[tuple[Memory, int]]]:
        group = self._group
        sent = [_length(blocks[group.index], rank) for rank in range(group.size)]
        received = [_length(theirs, group.index) for theirs in blocks]
        return group.all_to_all(data, sent, received, [_length(theirs, 0) for theirs in blocks])

    def _unpack(
        self, blocks: Round, arrived: list[tuple[Memory, int]], batch: ReadBatch, meter: Meter
    ) -> None:
        sources = {id(source): source for source, _ in arrived}
        sources = {key: _reachable(source) for key, source in sources.items()}
        for theirs, (memory, start) in zip(blocks, arrived, strict=True):
            source = sources[id(memory)]
            for block in theirs:
                low, high = block.tensor.columns(self._group.index)
                if nbytes := block.rows * (high - low):
                    request = self._requests[block.tensor.number]
                    target, position = batch.destinations[block.tensor.number]
                    _copy(target, position + block.first * (high - low), source, start, nbytes)
                    start += nbytes
                    meter.add(nbytes * request.tensor.dtype.bits // request.dtype.bits)


def _length(blocks: Sequence[Block], rank: int) -> int:
    """The bytes of these blocks that go to a rank."""
    total = 0
    for block in blocks:
        low, high = block.tensor.columns(rank)
        total += block.rows * (high - low)
    return total


def _reachable(source: Memory) -> Memory:
    """What arrived on a GPU that our own copies do not work on is fetched by its framework."""
    if isinstance(source, GpuMemory):
        framework = frameworks.of(source.owner)
        if framework is not None and pinned_pool.checked_pool(framework, source.index) is None:
            return framework.fetch(source.owner, ())
    return source


def _copy(target: Memory, position: int, source: Memory, start: int, nbytes: int) -> None:
    if not isinstance(target, GpuMemory) and not isinstance(source, GpuMemory):
        np.copyto(target[position : position + nbytes], source[start : start + nbytes])
        return
    pool = pinned_pool.current_pool()
    assert pool is not None
    ends = [
        m.address if isinstance(m, GpuMemory) else host_memory.address_of(m)
        for m in (target, source)
    ]
    index = next(m.index for m in (target, source) if isinstance(m, GpuMemory))
    with pool.driver.device(index):
        pool.driver.copy(ends[0] + position, ends[1] + start, nbytes)
