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

# One round is packed while the one before is being sent.
_SEND_BUFFERS = ("even rounds", "odd rounds")


def as_shared(number: int, request: TensorRequest, size: int) -> SharedTensor | None:
    """A request as rows for a group of this size to share out.

    None if each rank does best to read its own part, as when that lies in long runs.
    """
    tensor = request.tensor
    device = request.device
    dim = request.dim
    if not (tensor.nbytes and tensor.is_row_major):
        return None
    if device is not None and (device.kind == "meta" or device.sharding is not None):
        return None
    width = ALIGNMENT[request.dtype]
    if dim is None:
        if request.is_part:
            return None
        count = tensor.nbytes // ALIGNMENT[tensor.dtype]
        return SharedTensor(number, rows=count, row=width, chunk=0)
    rows = math.prod(tensor.shape[:dim])
    step = math.prod(tensor.shape[dim + 1 :]) * width  # bytes from one index of `dim` to the next
    indices_per_rank = -(-tensor.shape[dim] // size)
    chunk = indices_per_rank * step
    if rows == 1 or tensor.dtype.bits < 8 or chunk * size > WIDEST_ROW:
        return None
    return SharedTensor(number, rows=rows, row=tensor.shape[dim] * step, chunk=chunk)


def run_of(tensor: StoredTensor, dtype: DType, start: int, nbytes: int) -> TensorRequest:
    """A request for some bytes of a row-major tensor, counted after its cast to `dtype`."""
    flat = tensor.flattened()
    width = ALIGNMENT[dtype]
    selection = select(flat, slice(start // width, (start + nbytes) // width))
    return TensorRequest(flat, flat.dtype if dtype is tensor.dtype else dtype, selection=selection)


class Exchange:
    """Moves the shared tensors of one batch. While a round travels, the next is being read."""

    def __init__(
        self,
        ranks: Coordinator,
        catalog: Catalog,
        requests: Requests,
        shared: list[SharedTensor],
        io: str,
    ) -> None:
        self.packing = Meter()  # of what this rank reads for the group
        self._ranks = ranks
        self._group = ranks.group
        self._catalog = catalog
        self._requests = requests
        self._io = "direct" if io == "gds" else io
        self._rounds = plan_rounds(shared, self._group.size)
        self._buffers: dict[str, Bytes] = {}

    def run(self, batch: ReadBatch, meter: Meter) -> None:
        """Run all rounds. This is collective.

        `batch` has the destinations, and reads what is this rank's alone during the last round.
        """
        rounds = self._rounds
        outgoing: list[Memory] = []  # of the round that is being read
        reader = Background[Callable[[], None]](operator.call, depth=1)
        any_thread = all(store.any_thread for store in self._catalog.stores.values())
        submit = reader.submit if any_thread else operator.call

        def start_reading(number: int) -> None:
            if number < len(rounds):
                out = self._send_buffer(number)
                outgoing.append(out)
                submit(lambda: self._pack(rounds[number], out))
            else:
                submit(lambda: batch.run(meter, cancellation.check))

        try:
            arrived: Sequence[Tensor] = ()
            # One pass more than there are rounds, to unpack the last.
            for number in range(len(rounds) + 1):
                send = None
                with self._ranks.together():
                    if number == 0:
                        start_reading(0)
                    else:
                        self._unpack(rounds[number - 1], arrived, batch, meter)
                    reader.wait()
                    meter.report()
                    if number < len(rounds):
                        send = self._collective(rounds[number], outgoing.pop())
                        start_reading(number + 1)
                if send is not None:
                    with self._ranks.talking():
                        arrived = send()
        finally:
            reader.abandon()

    def _buffer(self, use: str, nbytes: int) -> Bytes:
        """Host memory that is reused from round to round."""
        if use not in self._buffers or len(self._buffers[use]) < nbytes:
            self._buffers[use] = host_memory.allocate(nbytes + nbytes // 8)
        return self._buffers[use][:nbytes]

    def _send_buffer(self, number: int) -> Memory:
        """Memory for a round's messages: on the group's GPU if the pinned pool reaches it."""
        blocks = self._rounds[number]
        group = self._group
        if _is_all_gather(blocks):
            nbytes = max(_bytes_for(theirs, rank=0) for theirs in blocks)
        else:
            sent = [_bytes_for(blocks[group.index], rank) for rank in range(group.size)]
            nbytes = sum(sent[:-1]) + sent[0]  # the last message may be padded to the longest
        framework = group.framework
        device = group.device
        if device is not None and device.kind == "cuda" and isinstance(framework, GpuFramework):
            on_gpu = framework.empty(DType.U8, (nbytes,), device)
            memory = pinned_pool.reachable_memory(framework, on_gpu)
            if memory is not None:
                return memory
        return self._buffer(_SEND_BUFFERS[number % 2], nbytes)

    def _pack(self, blocks: Round, out: Memory) -> None:
        """Read this rank's blocks of a round, and sort their bytes by the rank that gets them."""
        my_blocks = blocks[self._group.index]
        ranges: Ranges = {}
        size = 0
        for block in my_blocks:
            request = self._requests[block.tensor.number]
            start = block.first * block.tensor.row
            nbytes = block.rows * block.tensor.row
            run = run_of(request.tensor, request.dtype, start, nbytes)
            run.add_ranges(ranges, self._catalog, target=0, position=size)
            size += nbytes
        if _is_all_gather(blocks):  # every rank gets them as they are
            self._read_into(out, ranges)
            return

        rows = self._buffer("rows as read", size)
        self._read_into(rows, ranges)
        if isinstance(out, GpuMemory):
            on_host = self._buffer("rows by rank", size)
            _sort_by_rank(my_blocks, rows, on_host, ranks=self._group.size)
            whole = RangeRequest(name="", offset=0, run=size, target=0, position=0)
            self._read_into(out, {BufferStore(on_host, ""): [whole]})
        else:
            _sort_by_rank(my_blocks, rows, out, ranks=self._group.size)

    def _read_into(self, out: Memory, ranges: Ranges) -> None:
        transfer: Transfer
        if isinstance(out, GpuMemory):
            transfer = Upload(ranges, [out], self._io, mappable=(), index=out.index, gds=None)
        else:
            transfer = Transfer(ranges, [out], self._io)
        transfer.run(self.packing, cancellation.check)

    def _collective(self, blocks: Round, out: Memory) -> Collective:
        """The call that sends a packed round. Making it does not communicate."""
        group = self._group
        packed = out.owner if isinstance(out, GpuMemory) else group.placed(out, group.device)
        if _is_all_gather(blocks):
            return group.all_gather(packed)
        sent = [_bytes_for(blocks[group.index], rank) for rank in range(group.size)]
        received = [_bytes_for(theirs, group.index) for theirs in blocks]
        longest_messages = [_bytes_for(theirs, rank=0) for theirs in blocks]
        return group.all_to_all(packed, sent, received, longest_messages)

    def _unpack(
        self, blocks: Round, arrived: Sequence[Tensor], batch: ReadBatch, meter: Meter
    ) -> None:
        """Copy what each rank sent in a round to its place in the results."""
        group = self._group
        for theirs, message in zip(blocks, arrived, strict=True):
            on_gpu = pinned_pool.reachable_memory(group.framework, message)
            source = group.on_host(message) if on_gpu is None else on_gpu
            start = 0
            for block in theirs:
                low, high = block.tensor.columns(group.index)
                nbytes = block.rows * (high - low)
                if not nbytes:
                    continue
                target, position = batch.destinations[block.tensor.number]
                _copy(target, position + block.first * (high - low), source, start, nbytes)
                start += nbytes
                request = self._requests[block.tensor.number]
                meter.add(nbytes * request.tensor.dtype.bits // request.dtype.bits)  # as stored


def _is_all_gather(blocks: Round) -> bool:
    """Whether the round is of tensors that every rank gets whole."""
    return not any(theirs[0].tensor.chunk for theirs in blocks if theirs)


def _bytes_for(blocks: Sequence[Block], rank: int) -> int:
    """The bytes of these blocks that go to a rank. No rank gets more than the first."""
    total = 0
    for block in blocks:
        low, high = block.tensor.columns(rank)
        total += block.rows * (high - low)
    return total


def _sort_by_rank(blocks: Sequence[Block], data: Bytes, out: Bytes, ranks: int) -> None:
    """Copy the blocks' rows, which lie end to end in `data`: first rank 0's columns, and so on."""
    position = 0
    for rank in range(ranks):
        start = 0
        for block in blocks:
            rows = data[start : start + block.rows * block.tensor.row].reshape(block.rows, -1)
            low, high = block.tensor.columns(rank)
            piece = out[position : position + block.rows * (high - low)]
            np.copyto(piece.reshape(block.rows, high - low), rows[:, low:high])
            start += rows.size
            position += len(piece)


def _copy(target: Memory, position: int, source: Memory, start: int, nbytes: int) -> None:
    if isinstance(target, GpuMemory):
        gpu = target.index
    elif isinstance(source, GpuMemory):
        gpu = source.index
    else:
        np.copyto(target[position : position + nbytes], source[start : start + nbytes])
        return
    pool = pinned_pool.current_pool()
    assert pool is not None
    with pool.driver.device(gpu):
        pool.driver.copy(_address(target) + position, _address(source) + start, nbytes)


def _address(memory: Memory) -> int:
    return memory.address if isinstance(memory, GpuMemory) else host_memory.address_of(memory)
