"""Brings each tensor's pieces to the rank that writes it, as that rank's writer asks for them."""

import collections
import math
from collections.abc import Generator, Iterator, Mapping

import msgspec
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


class _PartReader:
    """Reads one of this rank's parts from front to back.

    That is enough, since blocks in row-major order take each box that they cut in that order too.
    """

    def __init__(self, part: TensorSource) -> None:
        self._name = part.name
        self._pieces = part.pieces()
        self._bytes_left = part.nbytes
        self._unused: Bytes = np.empty(0, np.uint8)  # of the latest piece

    def take(self, nbytes: int) -> Iterator[Bytes]:
        """The next bytes, in pieces."""
        self._bytes_left -= nbytes
        while nbytes:
            if not len(self._unused):
                self._unused = self._next_piece()
            piece = self._unused[:nbytes]
            self._unused = self._unused[nbytes:]
            nbytes -= len(piece)
            yield piece
        if not self._bytes_left:
            self._unused = np.empty(0, np.uint8)
            for _ in self._pieces:  # its last checks come after its last piece
                pass

    def read_into(self, out: Bytes) -> None:
        done = 0
        for piece in self.take(len(out)):
            np.copyto(out[done : done + len(piece)], piece)
            done += len(piece)

    def _next_piece(self) -> Bytes:
        piece = next(self._pieces, None)
        if piece is None:
            raise Error(f"tensor {quote(self._name)} changed size during the save")
        return piece


class _Arrival(msgspec.Struct):
    """A block that this rank writes, with the bytes that other ranks have sent for it."""

    block: Delivery
    parts: list[Bytes | None]  # None for each part that this rank holds itself


class Gathering:
    """Runs the rounds in which ranks send their parts of tensors to those tensors' writers.

    The rounds are collective, and run inside `together`. Each begins with a vote, which a rank
    that has failed meets on its way out.
    """

    def __init__(
        self,
        ranks: Coordinator,
        group: Group,
        rounds: Iterator[list[Delivery]],
        local_parts: Mapping[PartKey, TensorSource],
    ) -> None:
        """The ranks vote through `ranks`, and send their data through `group`."""
        self._ranks = ranks
        self._group = group
        self._rounds = rounds
        self._readers = {key: _PartReader(part) for key, part in local_parts.items()}
        self._arrivals = collections.deque[_Arrival]()
        self._buffers: dict[str, Bytes] = {}

    def source(self, outline: TensorSource) -> TensorSource:
        """A tensor that this rank writes. They have to be read in the order of its queue."""

        def pieces() -> Generator[Bytes, None, None]:
            bytes_left = outline.nbytes
            while bytes_left:
                while not self._arrivals:
                    self._run_round(next(self._rounds))
                arrival = self._arrivals.popleft()
                yield from self._row_major_pieces(arrival)
                bytes_left -= int(arrival.block.sizes.sum())

        return TensorSource(outline.name, outline.dtype, outline.shape, outline.nbytes, pieces)

    def finish(self) -> None:
        """Serve the ranks that have more to write."""
        for blocks in self._rounds:
            self._run_round(blocks)

    def _run_round(self, blocks: list[Delivery]) -> None:
        me = self._group.index
        messages = self._exchange(blocks)
        for block in blocks:
            if block.writer != me:
                continue
            parts: list[Bytes | None] = []
            for rank, nbytes in zip(block.parts.ranks.tolist(), block.sizes.tolist(), strict=True):
                if rank == me:
                    parts.append(None)
                else:
                    parts.append(messages[rank][:nbytes])
                    messages[rank] = messages[rank][nbytes:]
            self._arrivals.append(_Arrival(block, parts))

    def _exchange(self, blocks: list[Delivery]) -> list[Bytes]:
        """Vote, and send this rank's parts of the blocks. Returns what each rank sent here."""
        group = self._group
        me = group.index
        # For each writer, the bytes that it gets from each other rank.
        incoming = {block.writer: np.zeros(group.size, np.int64) for block in blocks}
        for block in blocks:
            np.add.at(incoming[block.writer], block.parts.ranks, block.sizes)
            incoming[block.writer][block.writer] = 0
        longest_messages = np.maximum.reduce(list(incoming.values())).tolist()  # by sender
        if not any(longest_messages):
            self._ranks.check(None)  # so that a failure stops all soon, and none waits for long
            return []

        sent = [0] * group.size
        for writer, sizes in incoming.items():
            sent[writer] = int(sizes[me])
        received = incoming[me].tolist() if me in incoming else [0] * group.size
        out = self._buffer("outgoing", sum(sent) + longest_messages[me])
        self._pack(blocks, out)
        send = group.all_to_all(group.placed(out, group.device), sent, received, longest_messages)
        self._ranks.check(None)
        with self._ranks.talking():
            arrived = send()

        messages = []
        for message, nbytes in zip(arrived, received, strict=True):
            messages.append(group.on_host(message) if nbytes else out[:0])
        return messages

    def _pack(self, blocks: list[Delivery], out: Bytes) -> None:
        """Put this rank's parts of other writers' blocks end to end."""
        me = self._group.index
        for block in blocks:
            if block.writer == me:
                continue
            for row in np.flatnonzero(block.parts.ranks == me):
                nbytes = block.sizes[row]
                self._reader(block, row).read_into(out[:nbytes])
                out = out[nbytes:]

    def _row_major_pieces(self, arrival: _Arrival) -> Iterator[Bytes]:
        block = arrival.block
        if not _parts_follow_each_other(block):
            yield self._assembled(arrival)
            return
        for row, data in enumerate(arrival.parts):
            if data is None:
                yield from self._reader(block, row).take(int(block.sizes[row]))
            else:
                yield data

    def _assembled(self, arrival: _Arrival) -> Bytes:
        """Copy each part to its box in the block."""
        block = arrival.block
        boxes = block.parts
        shape = tuple(map(len, block.box))
        item = f"u{boxes.width}"
        buffer = self._buffer("block", math.prod(shape) * boxes.width)
        values = buffer.view(item).reshape(shape)
        for row, data in enumerate(arrival.parts):
            if data is None:
                data = self._buffer("local part", int(block.sizes[row]))
                self._reader(block, row).read_into(data)
            edges = zip(block.box, boxes.lows[row], boxes.highs[row], strict=True)
            index = tuple(slice(low - axis.start, high - axis.start) for axis, low, high in edges)
            place = values[index]
            place[...] = data.view(item).reshape(place.shape)
        return buffer

    def _reader(self, block: Delivery, row: int | np.intp) -> _PartReader:
        origin = tuple(block.origins[row].tolist())
        return self._readers[block.tensor, origin]

    def _buffer(self, use: str, nbytes: int) -> Bytes:
        """Memory that is reused from round to round."""
        if use not in self._buffers or len(self._buffers[use]) < nbytes:
            self._buffers[use] = host_memory.allocate(nbytes + nbytes // 8 + 1)
        return self._buffers[use][:nbytes]


def _parts_follow_each_other(block: Delivery) -> bool:
    """Whether a block is cut only along its first long axis, so that its parts lie end to end."""
    shape = tuple(map(len, block.box))
    first_long_axis = next((axis for axis, size in enumerate(shape) if size > 1), 0)
    inner = slice(first_long_axis + 1, None)
    part_shapes = block.parts.highs - block.parts.lows
    return bool((part_shapes[:, inner] == shape[inner]).all())
