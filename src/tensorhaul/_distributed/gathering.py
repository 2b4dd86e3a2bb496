"""Brings each tensor's pieces to the rank that writes it, as that rank's writer asks for them."""

import collections
import math
from collections.abc import Generator, Iterator, Mapping

import numpy as np

from tensorhaul._common.runtime import host_memory
from tensorhaul._common.text.errors import Error
from tensorhaul._common.text.messages import quote
from tensorhaul._common.values.tensors import Bytes, Shape
from tensorhaul._distributed.coordinator import Coordinator
from tensorhaul._distributed.save_schedule import Delivery
from tensorhaul._frameworks.groups import Group
from tensorhaul._write.tensor_source import TensorSource

PartKey = tuple[int, Shape]  # a tensor's number, and the origin of a box of it


class _Stream:
    """A part's bytes. Blocks in row-major order take each box that they cut in that order too."""

    def __init__(self, part: TensorSource) -> None:
        self._part, self._pieces, self._left = part, part.pieces(), part.nbytes
        self._held: Bytes = np.empty(0, np.uint8)

    def take(self, nbytes: int) -> Iterator[Bytes]:
        self._left -= nbytes
        while nbytes:
            if not len(self._held):
                if (piece := next(self._pieces, None)) is None:
                    raise Error(f"tensor {quote(self._part.name)} changed size during the save")
                self._held = piece
            piece, self._held = self._held[:nbytes], self._held[nbytes:]
            nbytes -= len(piece)
            yield piece
        if not self._left:
            self._held = np.empty(0, np.uint8)
            collections.deque(self._pieces, 0)  # its last checks come after its last piece

    def fill(self, out: Bytes) -> None:
        done = 0
        for piece in self.take(len(out)):
            np.copyto(out[done : done + len(piece)], piece)
            done += len(piece)


class Gathering:
    """Its rounds are collective, and run inside `together`.

    Each begins with a vote, which a rank that has failed meets on its way out.
    """

    def __init__(
        self,
        ranks: Coordinator,
        group: Group,
        rounds: Iterator[list[Delivery]],
        mine: Mapping[PartKey, TensorSource],
    ) -> None:
        """The ranks vote through `ranks`, and send their data through `group`."""
        self._ranks = ranks
        self._group = group
        self._rounds = rounds
        self._streams = {key: _Stream(part) for key, part in mine.items()}
        # Blocks for this rank, with the bytes of each part; None where it holds them itself.
        self._arrived = collections.deque[tuple[Delivery, list[Bytes | None]]]()
        self._rooms: dict[str, Bytes] = {}

    def source(self, outline: TensorSource) -> TensorSource:
        """One of this rank's tensors. They have to be read in the order of its queue."""

        def pieces() -> Generator[Bytes, None, None]:
            left = outline.nbytes
            while left:
                while not self._arrived:
                    self._run(next(self._rounds))
                block, parts = self._arrived.popleft()
                yield from self._assembled(block, parts)
                left -= int(block.sizes.sum())

        return TensorSource(outline.name, outline.dtype, outline.shape, outline.nbytes, pieces)

    def finish(self) -> None:
        """Serve the ranks that have more to write."""
        for blocks in self._rounds:
            self._run(blocks)

    def _run(self, blocks: list[Delivery]) -> None:
        group, me = self._group, self._group.index
        traffic = {block.writer: np.zeros(group.size, np.int64) for block in blocks}
        for block in blocks:
            np.add.at(traffic[block.writer], block.parts.ranks, block.sizes)
            traffic[block.writer][block.writer] = 0
        widest = np.maximum.reduce(list(traffic.values())).tolist()
        messages: list[Bytes] = []
        if any(widest):
            sent = [int(traffic[rank][me]) if rank in traffic else 0 for rank in range(group.size)]
            received = traffic[me].tolist() if me in traffic else [0] * group.size
            self._pack(blocks, out := self._room("out", sum(sent) + widest[me]))
            exchange = group.all_to_all(group.placed(out, group.device), sent, received, widest)
            self._ranks.check(None)
            with self._ranks.talking():
                arrived = exchange()
            messages = [
                group.on_host(message) if nbytes else out[:0]
                for message, nbytes in zip(arrived, received, strict=True)
            ]
        else:
            self._ranks.check(None)  # so that a failure stops all soon, and none waits for long
        for block in (block for block in blocks if block.writer == me):
            parts: list[Bytes | None] = []
            for rank, nbytes in zip(block.parts.ranks.tolist(), block.sizes.tolist(), strict=True):
                parts.append(None if rank == me else messages[rank][:nbytes])
                if rank != me:
                    messages[rank] = messages[rank][nbytes:]
            self._arrived.append((block, parts))

    def _pack(self, blocks: list[Delivery], out: Bytes) -> None:
        me = self._group.index
        for block in blocks:
            for row in np.flatnonzero(block.parts.ranks == me) if block.writer != me else ():
                self._stream(block, row).fill(out[: block.sizes[row]])
                out = out[block.sizes[row] :]

    def _assembled(self, block: Delivery, parts: list[Bytes | None]) -> Iterator[Bytes]:
        shape, held = tuple(map(len, block.box)), block.parts
        first = next((axis for axis, size in enumerate(shape) if size > 1), 0)
        if ((held.highs - held.lows)[:, first + 1 :] == shape[first + 1 :]).all():
            for row, data in enumerate(parts):  # they follow each other as they are
                yield from (
                    self._stream(block, row).take(int(block.sizes[row])) if data is None else [data]
                )
            return
        room = self._room("block", math.prod(shape) * held.width)
        values = room.view(item := f"u{held.width}").reshape(shape)
        for row, data in enumerate(parts):
            if data is None:
                self._stream(block, row).fill(data := self._room("own", int(block.sizes[row])))
            corners = zip(block.box, held.lows[row], held.highs[row], strict=True)
            place = values[tuple(slice(low - a.start, high - a.start) for a, low, high in corners)]
            place[...] = data.view(item).reshape(place.shape)
        yield room

    def _stream(self, block: Delivery, row: int | np.intp) -> _Stream:
        return self._streams[block.tensor, tuple(block.origins[row].tolist())]

    def _room(self, use: str, nbytes: int) -> Bytes:
        if use not in self._rooms or len(self._rooms[use]) < nbytes:
            self._rooms[use] = host_memory.allocate(nbytes + nbytes // 8 + 1)
        return self._rooms[use][:nbytes]
