"""The process's bounded ring of pinned buffers, through which bytes reach and leave a GPU."""

import collections
import functools
import os
import threading
from collections.abc import Iterator

from tensorhaul import _memory
from tensorhaul._engine import cuda
from tensorhaul._frameworks.base import GpuMemory
from tensorhaul._memory import BLOCK
from tensorhaul._tensors import Bytes

SLOT = 8 << 20
SLOTS = 32


class Slot:
    """A pinned buffer, with a stream for each device. Its users hold `driver.device`."""

    def __init__(self, driver: cuda.Driver, memory: Bytes) -> None:
        self.memory, self._address = memory, _memory.address_of(memory)
        self._driver = driver
        self._streams: dict[int, object] = {}
        self._busy: int | None = None  # the device with a copy in flight
        driver.pin(self._address, len(memory))
        _memory.keep_from_children(memory)

    def upload(self, start: int, target: GpuMemory, position: int, nbytes: int) -> None:
        stream = self._stream(target.index)
        self._driver.upload(target.address + position, self._address + start, nbytes, stream)

    def download(self, source: GpuMemory, position: int, nbytes: int) -> None:
        stream = self._stream(source.index)
        self._driver.download(self._address, source.address + position, nbytes, stream)

    def wait(self) -> None:
        """Until the buffer may be touched. Only for the slot's holder."""
        if self._busy is not None:
            self.drain(self._busy)
            self._busy = None

    def drain(self, index: int) -> None:
        """Until the copies begun so far for a device have landed. For any thread."""
        if index in self._streams:
            with self._driver.device(index):
                self._driver.wait(self._streams[index])

    def _stream(self, index: int) -> object:
        if index not in self._streams:
            self._streams[index] = self._driver.new_stream()
        self._busy = index
        return self._streams[index]


class Ring:
    """Slots come back with their copies still in flight, and the oldest is handed out first."""

    def __init__(self, driver: cuda.Driver) -> None:
        self.driver = driver
        self._free: collections.deque[Slot] = collections.deque()
        self._count = 0
        self._changed = threading.Condition()

    def take(self, wanted: int, block: bool = True) -> Slot | None:
        """An idle slot. The ring grows while it has fewer than `wanted`, up to `SLOTS`."""
        with self._changed:
            while not self._free and self._count >= SLOTS:
                if not block:
                    return None
                self._changed.wait()
            grow = self._count < min(wanted, SLOTS) or not self._free
            slot = None if grow else self._free.popleft()
            self._count += grow
        try:
            if slot is None:
                # One block more lets its bytes line up with the file's, for direct reads.
                return Slot(self.driver, _memory.allocate(SLOT + BLOCK, BLOCK))
            slot.wait()
        except BaseException:
            self.give(slot)
            raise
        return slot

    def give(self, slot: Slot | None) -> None:
        """None gives back the room for a slot that could not be made."""
        with self._changed:
            if slot is None:
                self._count -= 1
            else:
                self._free.append(slot)
            self._changed.notify()


@functools.cache
def _ring(_process: int) -> Ring | None:
    driver = cuda.driver()
    return None if driver is None else Ring(driver)


def ring() -> Ring | None:
    return _ring(os.getpid())


def download(ring: Ring, source: GpuMemory, nbytes: int) -> Iterator[Bytes]:
    """A GPU's bytes in pieces, each valid until the next; that one is already on its way."""
    held: list[Slot] = []
    starts = range(0, nbytes, SLOT)

    def begin(number: int) -> None:
        with ring.driver.device(source.index):
            size = min(SLOT, nbytes - starts[number])
            held[number % len(held)].download(source, starts[number], size)

    try:
        with ring.driver.device(source.index):
            # Waiting for a second slot while holding one could deadlock.
            for block in (True, False)[: len(starts)]:
                if (slot := ring.take(2, block)) is not None:
                    held.append(slot)
        for number in range(len(held)):
            begin(number)
        for number, start in enumerate(starts):
            slot = held[number % len(held)]
            slot.wait()
            yield slot.memory[: min(SLOT, nbytes - start)]
            if number + len(held) < len(starts):
                begin(number + len(held))
    finally:
        try:
            for slot in held:
                slot.wait()  # the source may be freed once this returns
        finally:
            for slot in held:
                ring.give(slot)
