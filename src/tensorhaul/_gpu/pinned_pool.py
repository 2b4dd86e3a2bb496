"""The process's bounded pool of pinned buffers, through which bytes reach and leave a GPU."""

import collections
import contextlib
import functools
import os
import threading
from collections.abc import Iterator

import numpy as np

from tensorhaul._common.runtime import host_memory
from tensorhaul._common.runtime.host_memory import BLOCK
from tensorhaul._common.runtime.interrupts import Finalizer
from tensorhaul._common.text.errors import Error
from tensorhaul._common.text.messages import warn
from tensorhaul._common.values.dtypes import DType
from tensorhaul._common.values.tensors import Bytes, Tensor
from tensorhaul._frameworks.base import Framework, GpuFramework, GpuMemory
from tensorhaul._gpu.driver import Driver, load_driver

SLOT = 8 << 20
SLOTS = 32
_PROBE = 70_001  # bytes: over a page, and no multiple of anything


class Slot:
    """A pinned buffer, with a stream for each device. Its users hold `driver.device`."""

    def __init__(self, driver: Driver, memory: Bytes) -> None:
        self.memory = memory
        self._address = host_memory.address_of(memory)
        self._driver = driver
        self._streams: dict[int, object] = {}
        self._busy: int | None = None  # the device with a copy in flight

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


class PinnedPool:
    """Slots come back with their copies still in flight, and the oldest is handed out first."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._free: collections.deque[Slot] = collections.deque()
        self._count = self._made = 0  # `_count` includes the slots that are being made
        self._most: int | None = None  # once the system has refused to pin more
        self.verdicts: dict[tuple[str, int], bool] = {}  # by framework and device: is it sound?
        self._changed = threading.Condition()
        self._unused: collections.deque[Bytes] = collections.deque()  # still pinned

    def pin(self, block: Bytes) -> Bytes:
        """The same memory, pinned. The caller holds `driver.device`.

        The driver would go on copying to the old pages of memory that was freed while pinned. So
        once the result and its views are gone, the block waits for `unpin_unused`.
        """
        address = host_memory.address_of(block)
        pinned = host_memory.view(address, len(block), Finalizer(self._unused.append, block))
        host_memory.keep_from_children(block)
        self.driver.pin(address, len(block))
        return pinned

    def unpin_unused(self) -> None:
        """Unpin and free what nothing uses any more. The caller holds `driver.device`."""
        with self._changed:
            while self._unused:
                with contextlib.suppress(Error):  # pinning it had failed, or the context is gone
                    self.driver.unpin(host_memory.address_of(self._unused[0]))
                self._unused.popleft()

    def take(self, wanted: int, block: bool = True) -> Slot | None:
        """An idle slot. The pool grows while it has fewer than `wanted`, up to `SLOTS`."""
        while True:
            with self._changed:
                while not self._free and self._count >= (self._most or SLOTS):
                    if not block:
                        return None
                    self._changed.wait()
                grow = self._count < min(wanted, self._most or SLOTS) or not self._free
                slot = None if grow else self._free.popleft()
                self._count += grow
            try:
                if slot is not None:
                    slot.wait()
                    return slot
                # One block more lets its bytes line up with the file's, for direct reads.
                made = Slot(self.driver, self.pin(host_memory.allocate(SLOT + BLOCK, BLOCK)))
                self._made += 1
                return made
            except BaseException as error:
                self.give(slot)
                if slot is not None or not self._made or not isinstance(error, MemoryError | Error):
                    raise
                self._most = self._made

    def give(self, slot: Slot | None) -> None:
        """None gives back the room for a slot that could not be made."""
        with self._changed:
            if slot is None:
                self._count -= 1
            else:
                self._free.append(slot)
            self._changed.notify_all()


@functools.cache
def _pool(_process: int) -> PinnedPool | None:
    driver = load_driver()
    return None if driver is None else PinnedPool(driver)


def current_pool() -> PinnedPool | None:
    return _pool(os.getpid())


def checked_pool(framework: Framework, index: int) -> PinnedPool | None:
    """The pool, if copies through it agree with the framework's own on this device."""
    found = current_pool()
    key = (framework.name, index)
    if found is None or not isinstance(framework, GpuFramework):
        return None
    if key not in found.verdicts:
        fault = _self_test(found, framework, index)
        if found.verdicts.setdefault(key, fault is None) is False and fault is not None:
            warn(
                f"pinned copies do not work on {framework.name}'s CUDA device {index}, so its own "
                f"transfers are used, which are slower: {fault}"
            )
    return found if found.verdicts[key] else None


def reachable_memory(framework: Framework, tensor: Tensor) -> GpuMemory | None:
    """A tensor's bytes on a GPU, if the pool can fill and read them. Queued work is awaited."""
    if not isinstance(framework, GpuFramework):
        return None
    memory = framework.gpu_memory(tensor)
    if memory is None or checked_pool(framework, memory.index) is None:
        return None
    framework.synchronize(memory.index)
    return memory


def _self_test(pool: PinnedPool, framework: GpuFramework, index: int) -> str | None:
    """Send a pattern each way, and say what went wrong."""
    device = framework.device(f"cuda:{index}")
    assert device is not None
    # Random, so that what an earlier test left in the device's memory does not pass.
    up, down = np.frombuffer(bytearray(os.urandom(2 * _PROBE)), np.uint8).reshape(2, -1)
    filled = framework.empty(DType.U8, up.shape, device)
    moved = framework.move(down, 0, DType.U8, down.shape, device)
    target = framework.gpu_memory(filled)
    source = framework.gpu_memory(moved)
    if target is None or source is None:
        return "the framework gives no address for its memory"
    framework.synchronize(index)
    try:
        with pool.driver.device(index):
            slot = pool.take(1)
            assert slot is not None
            try:
                slot.memory[1 : 1 + _PROBE] = up
                slot.upload(1, target, 0, _PROBE)
                slot.wait()
            finally:
                pool.give(slot)
        received = b"".join(piece.tobytes() for piece in download(source, _PROBE))
    except (Error, MemoryError, OSError) as error:
        return str(error)
    if received != down.tobytes() or not np.array_equal(framework.fetch(filled, ()), up):
        return "a test pattern came back changed"
    return None


def download(source: GpuMemory, nbytes: int) -> Iterator[Bytes]:
    """A GPU's bytes in pieces, each valid until the next; that one is already on its way."""
    pool = current_pool()
    assert pool is not None
    held: list[Slot] = []
    starts = range(0, nbytes, SLOT)

    def begin(number: int) -> None:
        with pool.driver.device(source.index):
            size = min(SLOT, nbytes - starts[number])
            held[number % len(held)].download(source, starts[number], size)

    try:
        with pool.driver.device(source.index):
            # Waiting for a second slot while holding one could deadlock.
            for block in (True, False)[: len(starts)]:
                slot = pool.take(wanted=2, block=block)
                if slot is not None:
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
                pool.give(slot)
