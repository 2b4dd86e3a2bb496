"""Copies of tensors for a save to work from, in memory that is kept from one save to the next."""

import collections
import contextlib
from collections.abc import Callable, Generator, Mapping, Sequence

import numpy as np

from tensorhaul._common.runtime import host_memory
from tensorhaul._common.runtime.threads import cores, for_each
from tensorhaul._common.text.errors import Error
from tensorhaul._common.text.messages import quote
from tensorhaul._common.values.tensors import Bytes
from tensorhaul._frameworks.base import GpuMemory
from tensorhaul._gpu import pinned_pool
from tensorhaul._write.tensor_source import PIECE, TensorSource

_WORTH_A_THREAD = 16 << 20
_MOST_THREADS = 8
_ALIGNMENT = 64
_WORTH_LINING_UP = 1 << 20
_LARGEST_BLOCK = 256 << 20

_UNKNOWN: Mapping[str, int] = {}

Room = list[Bytes]  # the stretches of memory that hold one tensor, in order


class _Blocks:
    """Memory that is handed out front to back. A tensor may go on in the next block.

    So it grows and shrinks at its end, and holds at most an eighth more than is used, or 2 MiB.
    """

    def __init__(self) -> None:
        self._blocks: list[Bytes] = []
        self._nbytes = 0
        self._begun = 0  # how many blocks are in use
        self._rest: Bytes = np.empty(0, np.uint8)  # of the last of those

    def rewind(self) -> None:
        self._begun = 0
        self._rest = np.empty(0, np.uint8)

    def take(self, nbytes: int, allocate: Callable[[int], Bytes], offset: int | None) -> Room:
        """Room that lines up with the `offset` in a file, so that it is written with no copy."""
        room = []
        if offset is not None and nbytes >= _WORTH_LINING_UP:
            if len(self._rest) < host_memory.BLOCK:
                self._rest = self._next_block(allocate)
            self._rest = self._rest[
                (offset - host_memory.address_of(self._rest)) % host_memory.BLOCK :
            ]
        while nbytes:
            if not len(self._rest):
                self._rest = self._next_block(allocate)
            stretch = self._rest[:nbytes]
            self._rest = self._rest[len(stretch) + -len(stretch) % _ALIGNMENT :]
            room.append(stretch)
            nbytes -= len(stretch)
        return room

    def trim(self) -> None:
        """Let go of the blocks that are not in use."""
        del self._blocks[self._begun :]
        self._nbytes = sum(map(len, self._blocks))

    def _next_block(self, allocate: Callable[[int], Bytes]) -> Bytes:
        if self._begun == len(self._blocks):
            pages = min(self._nbytes // 8, _LARGEST_BLOCK) // host_memory.HUGE_PAGE
            size = max(1, pages) * host_memory.HUGE_PAGE
            self._blocks.append(allocate(size))
            self._nbytes += size
        self._begun += 1
        return self._blocks[self._begun - 1]


class Buffers:
    """For one save at a time. Fresh memory is slow to touch and slower to pin, so it is reused."""

    def __init__(self, pins: bool = True) -> None:
        """Pinning pays only for buffers that last."""
        self._pins = pins
        self._plain = _Blocks()
        self._pinned = _Blocks()
        self._gpu: int | None = None  # the latest that memory was pinned for
        self._copies = 0  # calls of `copy` in this save
        self._copies_before = 0  # and in the one before

    def release(self) -> None:
        """What was copied before is no longer needed."""
        self._trim()
        self._plain.rewind()
        self._pinned.rewind()
        self._copies_before = self._copies
        self._copies = 0

    def copy(
        self, tensors: Sequence[TensorSource], offsets: Mapping[str, int] = _UNKNOWN
    ) -> list[TensorSource]:
        """Tensors that only the caller's thread may read are read there, in this order.

        `offsets` says where they will lie in their files.
        """
        copies = []
        shared = []
        for tensor in tensors:
            on_gpu = tensor.on_gpu() if tensor.nbytes and self._pins else None
            if on_gpu is not None:
                self._gpu = on_gpu.index
                room = self._pinned.take(
                    tensor.nbytes, self._allocate_pinned, offsets.get(tensor.name)
                )
                _download(on_gpu, room)
            else:
                room = self._plain.take(tensor.nbytes, _allocate, offsets.get(tensor.name))
                if tensor.any_thread():
                    shared.append((tensor, room))
                else:
                    _fill(tensor, room)
            copies.append(_held(tensor, room))
        self._copies += 1
        # An iterator's tensors come one to a call, and will need the rest of the memory again.
        if self._copies >= self._copies_before:
            self._trim()
        nbytes = sum(tensor.nbytes for tensor, _ in shared)
        threads = min(cores(), _MOST_THREADS, nbytes // _WORTH_A_THREAD)
        for_each(shared, lambda: lambda pair: _fill(*pair), threads)
        return copies

    def _trim(self) -> None:
        self._plain.trim()
        self._pinned.trim()
        if self._gpu is not None:
            with _pool().driver.device(self._gpu):
                _pool().unpin_unused()

    def _allocate_pinned(self, nbytes: int) -> Bytes:
        assert self._gpu is not None
        # Where the system refuses to pin so much, copies are only slower.
        with contextlib.suppress(Error, MemoryError), _pool().driver.device(self._gpu):
            return _pool().pin(_allocate(nbytes))
        return _allocate(nbytes)


def _pool() -> pinned_pool.PinnedPool:
    """There is one wherever a tensor says that it is `on_gpu`."""
    pool = pinned_pool.current_pool()
    assert pool is not None
    return pool


def _allocate(nbytes: int) -> Bytes:
    block = host_memory.allocate(nbytes, host_memory.BLOCK)
    # A forked worker of a data loader would make every later write copy its page first.
    host_memory.keep_from_children(block)
    return block


def _download(source: GpuMemory, room: Room) -> None:
    driver = _pool().driver
    address = source.address
    with driver.device(source.index):
        for stretch in room:
            driver.copy(host_memory.address_of(stretch), address, len(stretch))
            address += len(stretch)


def _fill(tensor: TensorSource, room: Room) -> None:
    left = collections.deque(room)
    nbytes = 0
    with contextlib.closing(tensor.pieces()) as pieces:
        for piece in pieces:
            nbytes += len(piece)
            while len(piece) and left:
                stretch = left.popleft()
                count = min(len(piece), len(stretch))
                np.copyto(stretch[:count], piece[:count])
                piece = piece[count:]
                if count < len(stretch):
                    left.appendleft(stretch[count:])
    if nbytes != tensor.nbytes:
        raise Error(f"tensor {quote(tensor.name)} changed size during the save; save it again")


def _held(tensor: TensorSource, room: Room) -> TensorSource:
    def pieces() -> Generator[Bytes, None, None]:
        for stretch in room:
            for start in range(0, len(stretch), PIECE):
                yield stretch[start : start + PIECE]

    return TensorSource(
        tensor.name,
        tensor.dtype,
        tensor.shape,
        tensor.nbytes,
        pieces,
        any_thread=lambda: True,
        is_snapshot=True,
    )
