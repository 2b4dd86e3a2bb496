"""Copies of tensors for a save to work from, in memory that is kept from one save to the next."""

import contextlib
from collections.abc import Generator, Sequence

import numpy as np

from tensorhaul._common import host_memory
from tensorhaul._common.errors import Error
from tensorhaul._common.messages import quote
from tensorhaul._common.tensors import Bytes
from tensorhaul._common.threads import for_each
from tensorhaul._frameworks.base import GpuMemory
from tensorhaul._gpu import pinned_pool
from tensorhaul._storage.base import cores
from tensorhaul._write.tensor_source import PIECE, TensorSource

_WORTH_A_THREAD, _MOST_THREADS = 16 << 20, 8
_ALIGNMENT = 64


class Buffers:
    """For one save at a time. It only grows: fresh memory is slow to touch, and slower to pin."""

    def __init__(self, pins: bool = True) -> None:
        """Pinned memory is never given back, so it is only for buffers that last."""
        self._pins = pins
        self._blocks: dict[bool, list[Bytes]] = {
            False: [],
            True: [],
        }  # by whether they are for a GPU
        self._free: dict[bool, list[Bytes]] = {False: [], True: []}

    def release(self) -> None:
        """What was copied before is no longer needed."""
        self._free = {for_gpu: list(blocks) for for_gpu, blocks in self._blocks.items()}

    def copy(self, tensors: Sequence[TensorSource]) -> list[TensorSource]:
        """Tensors that only the caller's thread may read are read there, in this order."""
        on_gpus = [tensor.on_gpu() if tensor.nbytes and self._pins else None for tensor in tensors]
        rooms = self._rooms([t.nbytes for t in tensors], on_gpus)
        shared = []
        for tensor, memory, room in zip(tensors, on_gpus, rooms, strict=True):
            if memory is not None:
                _download(memory, room)
            elif tensor.any_thread():
                shared.append((tensor, room))
            else:
                _fill(tensor, room)
        threads = min(
            cores(), _MOST_THREADS, sum(len(room) for _, room in shared) // _WORTH_A_THREAD
        )
        for_each(shared, lambda: lambda pair: _fill(*pair), threads)
        return [_held(tensor, room) for tensor, room in zip(tensors, rooms, strict=True)]

    def _rooms(self, sizes: list[int], on_gpus: list[GpuMemory | None]) -> list[Bytes]:
        padded = [size + -size % _ALIGNMENT for size in sizes]
        rooms = []
        for number, (size, memory) in enumerate(zip(padded, on_gpus, strict=True)):
            free = self._free[for_gpu := memory is not None]
            place = next((place for place, block in enumerate(free) if len(block) >= size), None)
            if place is None:
                rest = zip(padded[number:], on_gpus[number:], strict=True)
                block = _allocate(sum(n for n, m in rest if (m is not None) == for_gpu), memory)
                self._blocks[for_gpu].append(block)
                place = len(free)
                free.append(block)
            rooms.append(free[place][: sizes[number]])
            free[place] = free[place][size:]
        return rooms


def _allocate(nbytes: int, source: GpuMemory | None) -> Bytes:
    block = host_memory.allocate(max(nbytes, host_memory.HUGE_PAGE), host_memory.BLOCK)
    if source is not None and (pool := pinned_pool.current_pool()) is not None:
        # Where the system refuses to pin so much, copies are only slower.
        with contextlib.suppress(Error, MemoryError), pool.driver.device(source.index):
            pool.driver.pin(host_memory.address_of(block), len(block))
    # A forked worker of a data loader would make every later write copy its page first.
    host_memory.keep_from_children(block)
    return block


def _download(source: GpuMemory, room: Bytes) -> None:
    pool = pinned_pool.current_pool()
    assert pool is not None
    with pool.driver.device(source.index):
        pool.driver.copy(host_memory.address_of(room), source.address, len(room))


def _fill(tensor: TensorSource, room: Bytes) -> None:
    done = 0
    with contextlib.closing(tensor.pieces()) as pieces:
        for piece in pieces:
            if (done := done + len(piece)) <= len(room):
                np.copyto(room[done - len(piece) : done], piece)
    if done != len(room):
        raise Error(f"tensor {quote(tensor.name)} changed size during the save; save it again")


def _held(tensor: TensorSource, room: Bytes) -> TensorSource:
    def pieces() -> Generator[Bytes, None, None]:
        yield from (room[start : start + PIECE] for start in range(0, len(room), PIECE))

    return TensorSource(
        tensor.name, tensor.dtype, tensor.shape, tensor.nbytes, pieces, False, lambda: True
    )
