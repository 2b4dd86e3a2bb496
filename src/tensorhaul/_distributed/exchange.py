"""Reads for a process group: each byte is read by one rank, and sent to those that need it."""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.runtime import cancellation, host_memory
from tensorhaul._common.runtime.progress import Meter
from tensorhaul._common.runtime.threads import Background
from tensorhaul._common.values.dtypes import ALIGNMENT, DType
from tensorhaul._common.values.tensors import Bytes, Tensor
from tensorhaul._distributed.coordinator import Coordinator
from tensorhaul._distributed.schedule import WIDEST_ROW, Block, Round, SharedTensor, plan_rounds
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._frameworks.base import GpuFramework, GpuMemory
from tensorhaul._frameworks.groups import Collective
from tensorhaul._gpu import pinned_pool
from tensorhaul._read.batch import ReadBatch
from tensorhaul._read.executor import Requests
from tensorhaul._read.planner import RangeRequest
from tensorhaul._read.request import Ranges, TensorRequest
from tensorhaul._read.selection import select
from tensorhaul._read.transfer import Transfer
from tensorhaul._read.upload import Upload
from tensorhaul._storage.buffer import BufferStore

Memory = Bytes | GpuMemory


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
        outgoing: list[Memory] = []
        behind = Background[Callable[[], None]](lambda work: work(), depth=1)
        any_thread = all(store.any_thread for store in self._catalog.stores.values())
        submit = behind.submit if any_thread else operator.call

        def begin(number: int) -> None:
            if number < len(rounds):
                outgoing.append(out := self._send_room(number))
                submit(lambda: self._pack(rounds[number], out))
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
                        send = self._prepare(rounds[number], outgoing.pop())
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

    def _send_room(self, number: int) -> Memory:
        """On the group's GPU if the pinned pool reaches it; otherwise on the host."""
        blocks, group = self._rounds[number], self._group
        if _is_gathered(blocks):
            nbytes = max(_length(theirs, 0) for theirs in blocks)
        else:
            sent = [_length(blocks[group.index], rank) for rank in range(group.size)]
            nbytes = sum(sent[:-1]) + sent[0]
        framework, device = group.framework, group.device
        if device is not None and device.kind == "cuda" and isinstance(framework, GpuFramework):
            room = framework.empty(DType.U8, (nbytes,), device)
            if (memory := pinned_pool.reachable_memory(framework, room)) is not None:
                return memory
        return self._room(number % 2, nbytes)

    def _pack(self, blocks: Round, out: Memory) -> None:
        """Read this rank's blocks of a round, and sort their bytes by the rank that gets them."""
        ranges: Ranges = {}
        mine, size = blocks[self._group.index], 0
        for block in mine:
            request, row = self._requests[block.tensor.number], block.tensor.row
            run = run_of(request.tensor, request.dtype, block.first * row, block.rows * row)
            run.add_ranges(ranges, self._catalog, 0, size)
            size += block.rows * row
        if _is_gathered(blocks):  # every rank gets them as they are
            self._fill(out, ranges)
            return
        self._fill(read := self._room(2, size), ranges)
        packed, position = self._room(3, size) if isinstance(out, GpuMemory) else out, 0
        for rank in range(self._group.size):
            start = 0
            for block in mine:
                low, high = block.tensor.columns(rank)
                rows = read[start : start + block.rows * block.tensor.row].reshape(block.rows, -1)
                piece = packed[position : position + block.rows * (high - low)]
                np.copyto(piece.reshape(block.rows, high - low), rows[:, low:high])
                start, position = start + rows.size, position + len(piece)
        if isinstance(out, GpuMemory):
            self._fill(out, {BufferStore(packed, ""): [RangeRequest("", 0, size, 0, 0)]})

    def _fill(self, out: Memory, ranges: Ranges) -> None:
        if isinstance(out, GpuMemory):
            transfer: Transfer = Upload(ranges, [out], self._io, (), out.index, None)
        else:
            transfer = Transfer(ranges, [out], self._io)
        transfer.run(self.packing, cancellation.check)

    def _prepare(self, blocks: Round, out: Memory) -> Collective:
        group = self._group
        mine = out.owner if isinstance(out, GpuMemory) else group.placed(out, group.device)
        if _is_gathered(blocks):
            return group.all_gather(mine)
        sent = [_length(blocks[group.index], rank) for rank in range(group.size)]
        received = [_length(theirs, group.index) for theirs in blocks]
        return group.all_to_all(mine, sent, received, [_length(theirs, 0) for theirs in blocks])

    def _unpack(
        self, blocks: Round, arrived: Sequence[Tensor], batch: ReadBatch, meter: Meter
    ) -> None:
        group = self._group
        for theirs, tensor in zip(blocks, arrived, strict=True):
            on_gpu, start = pinned_pool.reachable_memory(group.framework, tensor), 0
            source = group.on_host(tensor) if on_gpu is None else on_gpu
            for block in theirs:
                low, high = block.tensor.columns(group.index)
                if nbytes := block.rows * (high - low):
                    request = self._requests[block.tensor.number]
                    target, position = batch.destinations[block.tensor.number]
                    _copy(target, position + block.first * (high - low), source, start, nbytes)
                    start += nbytes
                    meter.add(nbytes * request.tensor.dtype.bits // request.dtype.bits)


def _is_gathered(blocks: Round) -> bool:
    """Whether the round is of tensors that every rank gets whole."""
    return not any(block.tensor.chunk for theirs in blocks for block in theirs[:1])


def _length(blocks: Sequence[Block], rank: int) -> int:
    """The bytes of these blocks that go to a rank."""
    total = 0
    for block in blocks:
        low, high = block.tensor.columns(rank)
        total += block.rows * (high - low)
    return total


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
