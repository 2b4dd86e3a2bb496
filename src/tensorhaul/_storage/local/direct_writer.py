"""Writes a large file past the page cache, several pieces at a time."""

import collections
import contextlib
import errno
import functools
import os

import numpy as np

from tensorhaul._common.runtime import host_memory, recycling
from tensorhaul._common.runtime.threads import Background
from tensorhaul._common.values.tensors import Bytes
from tensorhaul._storage.local import mounts
from tensorhaul._storage.local.disk import write_at
from tensorhaul._storage.local.local_store import Descriptor, reopen_directly
from tensorhaul._storage.sinks import Workload

# A multiple of every usual block and page size, so that none has to be asked for.
_BLOCK = 64 << 10
_PIECE = 4 << 20
_AT_ONCE = 4
_WORTH_NO_COPY = 1 << 20
_NOTHING: Bytes = np.empty(0, np.uint8)
_LARGE = 256 << 20
# Linux holds a writer to the disk's pace once about this share of memory waits to be written.
_SHARE_THAT_THE_CACHE_TAKES = 1 / 8


def suits(workload: Workload, is_durable: bool) -> bool:
    """Whether a save is better off without the page cache.

    A caller who waits only until the cache has the data is served sooner by it, as long as it fits.
    """
    if workload.nbytes < _LARGE:
        return False
    if is_durable or workload.in_background:
        return True
    return workload.nbytes > host_memory.total() * _SHARE_THAT_THE_CACHE_TAKES


class DirectWriter:
    """Gathers what it is given into pieces, and writes their whole blocks on threads of its own.

    The partial blocks at the ends of a run of writes go through the page cache, once nothing else
    is under way. An error may come from a later call than the one that gave the data.
    """

    def __init__(self, cached: Descriptor, direct: Descriptor) -> None:
        self._cached = cached
        # Not a method: that would be a cycle, which keeps the file and its room on the disk.
        write = functools.partial(_write_blocks, cached, direct)
        self._threads = collections.deque(Background(write, depth=0) for _ in range(_AT_ONCE))
        self._piece: Bytes | None = None  # the room for the piece that is being gathered
        self._start = 0  # where that lies in the file
        self._end = 0  # and how far it is filled
        self._partial_blocks: list[tuple[int, bytes]] = []

    @classmethod
    def of(cls, cached: Descriptor) -> "DirectWriter | None":
        """None where the file system refuses direct writes, or is not known to gain by them."""
        if not mounts.gains_by_direct_io(cached.number):
            return None
        direct = reopen_directly(cached, os.O_WRONLY)
        return None if direct is None else cls(cached, direct)

    def write(self, position: int, data: memoryview, *, is_lent: bool = False) -> None:
        """The data is copied, unless it `is_lent` until `finish` and lines up with the file."""
        if position != self._end:
            self.finish()
            self._start = position
            self._end = position
        rest = np.frombuffer(data, np.uint8)
        lines_up = (host_memory.address_of(rest) - position) % host_memory.BLOCK == 0
        if is_lent and lines_up and len(rest) >= _WORTH_NO_COPY:
            head = -position % _BLOCK
            self._gather(rest[:head])
            rest = rest[head:]
            while len(rest) >= _BLOCK:
                count = min(len(rest) // _BLOCK * _BLOCK, 4 * _PIECE)
                self._send(then=rest[:count])
                rest = rest[count:]
        self._gather(rest)

    def finish(self) -> None:
        """Return once the file has all that was given. More may follow."""
        self._send()
        for thread in self._threads:
            thread.finish()
        while self._partial_blocks:
            position, data = self._partial_blocks.pop()
            write_at(self._cached.number, position, memoryview(data))

    def close(self) -> None:
        with contextlib.ExitStack() as threads:
            for thread in self._threads:
                threads.callback(thread.abandon)

    def _gather(self, data: Bytes) -> None:
        while len(data):
            if self._piece is None:
                self._piece = recycling.lined_up(self._start, _PIECE - self._start % _PIECE)
            room = self._piece[self._end - self._start :]
            count = min(len(room), len(data))
            np.copyto(room[:count], data[:count])
            data = data[count:]
            self._end += count
            if count == len(room):
                self._send()

    def _send(self, then: Bytes = _NOTHING) -> None:
        """Hand what was gathered to a thread, and `then` the whole blocks that follow it."""
        start = self._start
        gathered = _NOTHING if self._piece is None else self._piece[: self._end - start]
        self._piece = None
        self._end += len(then)
        self._start = self._end
        head = min(-start % _BLOCK, len(gathered))
        tail = head + (len(gathered) - head) // _BLOCK * _BLOCK
        if head:
            self._partial_blocks.append((start, gathered[:head].tobytes()))
        if tail < len(gathered):
            self._partial_blocks.append((start + tail, gathered[tail:].tobytes()))
        if buffers := [blocks.data for blocks in (gathered[head:tail], then) if len(blocks)]:
            self._threads.rotate()
            self._threads[0].submit((start + head, buffers))


def _write_blocks(
    cached: Descriptor, direct: Descriptor, blocks: tuple[int, list[memoryview]]
) -> None:
    position, buffers = blocks
    try:
        done = os.pwritev(direct.number, buffers, position)
    except OSError as error:
        if error.errno != errno.EINVAL:  # which means: not with this alignment, or not here
            raise
        done = 0
    # The rest goes through the cache, which also gives the cause of a short write.
    for data in buffers:
        while done < len(data):
            done += os.pwrite(cached.number, data[done:], position + done)
        done -= len(data)
        position += len(data)
