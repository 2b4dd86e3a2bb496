"""Reads for a process group: each byte is read by one rank, and sent to those that need it."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tensorhaul import _frameworks, _memory
from tensorhaul._dtypes import ALIGNMENT
from tensorhaul._engine import staging
from tensorhaul._engine.catalog import Catalog
from tensorhaul._engine.plan import Request
from tensorhaul._engine.progress import Meter
from tensorhaul._engine.read import Reading, Want
from tensorhaul._engine.rounds import WIDEST_ROW, Block, Round, Shared, plan_rounds
from tensorhaul._engine.team import Team
from tensorhaul._engine.threads import Background
from tensorhaul._engine.transfer import Transfer
from tensorhaul._frameworks.base import GpuMemory
from tensorhaul._frameworks.groups import Memory
from tensorhaul._tensors import Bytes


def as_shared(number: int, want: Want, dim: int | None, size: int) -> Shared | None:
    """None if each rank does best to read its own part, as when that lies in long runs."""
    info = want.info
    if not info.nbytes or (want.device is not None and want.device.kind == "meta"):
        return None
    width = ALIGNMENT[want.dtype]
    if dim is None:
        count = info.nbytes // ALIGNMENT[info.dtype]
        return Shared(number, count, width, 0) if want.selection is None else None
    rows, inner = math.prod(info.shape[:dim]), math.prod(info.shape[dim + 1 :]) * width
    chunk = -(-info.shape[dim] // size) * inner
    if rows == 1 or info.dtype.bits < 8 or chunk * size > WIDEST_ROW:
        return None
    return Shared(number, rows, info.shape[dim] * inner, chunk)


class Exchange:
    """One batch. While a round travels, the next is being read."""

    def __init__(
        self, team: Team, catalog: Catalog, wants: Sequence[Want], shared: list[Shared], io: str
    ) -> None:
        self.overflowed: set[str] = set()
        self._team, self._group, self._catalog, self._wants = team, team.group, catalog, wants
        self._io = io
        self._rounds = plan_rounds(shared, self._group.size)
        self._rooms: dict[int, Bytes] = {}

    def run(self, reading: Reading, meter: Meter) -> None:
        """Collective. `reading` has the destinations, and reads what is this rank's alone."""
        team, rounds = self._team, self._rounds
        packed: list[Bytes] = []
        stopped = False

        def check() -> None:
            if stopped:
                raise InterruptedError

        behind: Background[Callable[[], None]] = Background(lambda work: work(), depth=1)

        def begin(number: int) -> None:
            if number < len(rounds):
                behind.submit(lambda: packed.append(self._pack(number, check)))
            else:
                behind.submit(lambda: reading.run(meter, check))

        try:
            arrived = None
            for number in range(len(rounds) + 1):
                with team.together():
                    if arrived is None:
                        begin(0)
                    else:
                        self._unpack(rounds[number - 1], arrived, reading, meter)
                    behind.wait()
                    meter.report()
                    if number < len(rounds):
                        send = self._prepare(rounds[number], packed.pop())
                        begin(number + 1)
                if number < len(rounds):
                    with team.talking():
                        arrived = send()
        finally:
            stopped = True
            behind.abandon()

    def _room(self, key: int, nbytes: int) -> Bytes:
        if len(self._rooms.get(key, ())) < nbytes or key not in self._rooms:
            self._rooms[key] = _memory.allocate(nbytes + nbytes // 8)
        return self._rooms[key][:nbytes]

    def _pack(self, number: int, check: Callable[[], None]) -> Bytes:
        """Read this rank's blocks of a round, and sort their bytes by the rank that gets them."""
        blocks, ranks = self._rounds[number][self._group.index], range(self._group.size)
        requests: dict[str, list[Request]] = {}
        position = 0
        for block in blocks:
            want = self._wants[block.tensor.number]
            info, row = want.info, block.tensor.row * want.info.dtype.bits // want.dtype.bits
            cast = None if want.dtype is info.dtype else (info.dtype, want.dtype)
            offset = info.offset + block.first * row
            request = Request(info.name, offset, block.rows * row, 0, position, cast)
            requests.setdefault(info.file, []).append(request)
            position += request.produced
        read = self._room(2, position)
        transfer = Transfer(self._catalog.stores, requests, [read], self._io)
        transfer.run(Meter(0), check)
        self.overflowed |= transfer.overflowed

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
        self, blocks: Round, arrived: list[tuple[Memory, int]], reading: Reading, meter: Meter
    ) -> None:
        sources = {id(source): source for source, _ in arrived}
        sources = {key: _reachable(source) for key, source in sources.items()}
        for theirs, (memory, start) in zip(blocks, arrived, strict=True):
            source = sources[id(memory)]
            for block in theirs:
                low, high = block.tensor.columns(self._group.index)
                if nbytes := block.rows * (high - low):
                    want = self._wants[block.tensor.number]
                    target, position = reading.destinations[id(want)]
                    _copy(target, position + block.first * (high - low), source, start, nbytes)
                    start += nbytes
                    meter.add(nbytes * want.info.dtype.bits // want.dtype.bits)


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
        framework = _frameworks.of(source.owner)
        if framework is not None and staging.checked_ring(framework, source.index) is None:
            return framework.fetch(source.owner, ())
    return source


def _copy(target: Memory, position: int, source: Memory, start: int, nbytes: int) -> None:
    if not isinstance(target, GpuMemory) and not isinstance(source, GpuMemory):
        np.copyto(target[position : position + nbytes], source[start : start + nbytes])
        return
    ring = staging.ring()
    assert ring is not None
    ends = [
        m.address if isinstance(m, GpuMemory) else _memory.address_of(m) for m in (target, source)
    ]
    index = next(m.index for m in (target, source) if isinstance(m, GpuMemory))
    with ring.driver.device(index):
        ring.driver.copy(ends[0] + position, ends[1] + start, nbytes)
