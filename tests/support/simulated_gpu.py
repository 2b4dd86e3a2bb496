"""A GPU that does nothing until it is awaited, so that any missing wait gives wrong bytes."""

import contextlib
import ctypes
import threading

import numpy as np

from tensorhaul._common.text.errors import Error
from tensorhaul._common.values.dtypes import NUMPY
from tensorhaul._frameworks import groups
from tensorhaul._frameworks.base import Device, GpuFramework, GpuMemory, numpy_dtype, parse_device


class Driver:
    """Stands in for `cuda.Driver`."""

    def __init__(self):
        self.streams, self.pinned, self.copies, self.uploaded = [], 0, 0, 0
        self.fail_at_copy, self.room_to_pin = None, 1 << 40
        self.registered = {}  # the size of each pinned block, by its address
        self._lock, self._current = threading.Lock(), threading.local()

    @contextlib.contextmanager
    def device(self, index):
        before, self._current.index = getattr(self._current, "index", None), index
        try:
            yield
        finally:
            self._current.index = before

    def pin(self, address, nbytes):
        assert self._current.index is not None
        if self.pinned + nbytes > self.room_to_pin:
            raise MemoryError("cannot pin")
        for start, size in list(self.registered.items()):
            assert address + nbytes <= start or start + size <= address, "freed while pinned"
        self.registered[address] = nbytes
        self.pinned += nbytes

    def unpin(self, address):
        assert self._current.index is not None
        if address not in self.registered:
            raise Error("cuMemHostUnregister failed with CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED")
        self.pinned -= self.registered.pop(address)

    def new_stream(self):
        self.streams.append(stream := (self._current.index, []))
        return stream

    def copy(self, target, source, nbytes):
        ctypes.memmove(target, source, nbytes)

    def upload(self, device, host, nbytes, stream):
        with self._lock:
            self.uploaded += nbytes
        self._queue(stream, (device, host, nbytes, True))

    def download(self, host, device, nbytes, stream):
        ctypes.memset(host, 0xEE, nbytes)
        self._queue(stream, (host, device, nbytes, False))

    def _queue(self, stream, copy):
        assert stream[0] == self._current.index
        with self._lock:
            self.copies += 1
            if self.copies == self.fail_at_copy:
                raise MemoryError("device is out of memory")
            stream[1].append(copy)

    def wait(self, stream):
        with self._lock:
            for target, source, nbytes, _ in stream[1]:
                ctypes.memmove(target, source, nbytes)
            for _, source, nbytes, is_upload in stream[1]:
                if is_upload:
                    ctypes.memset(source, 0xEE, nbytes)  # the slot is released
            stream[1].clear()

    def in_flight(self):
        return sum(len(copies) for _, copies in self.streams)


class Tensor:
    def __init__(self, array, index, kernels):
        self.array, self.index, self.shape, self._kernels = array, index, array.shape, kernels

    def numpy(self):
        self._kernels.run()
        return self.array.copy()

    def fill_later(self, array):
        self._kernels.append(lambda: np.copyto(self.array, array))


class Kernels(list):
    """The work queued on the framework's own stream."""

    _lock = threading.Lock()

    def run(self):
        with self._lock:
            while self:
                self.pop(0)()


class Adapter(GpuFramework):
    name = "simulated"

    def __init__(self):
        self.kernels, self.room, self.moved = Kernels(), 1 << 40, 0
        self.handed_over = []

    def owns(self, tensor):
        return isinstance(tensor, Tensor)

    def device(self, spec):
        return None if spec is None else Device("cuda", parse_device(spec)[1] or 0)

    def empty(self, dtype, shape, device):
        tensor = Tensor(np.zeros(shape, NUMPY[dtype]), device.index, self.kernels)
        self.room -= tensor.array.nbytes
        if self.room < 0:
            raise MemoryError("device is out of memory")
        # The block's last user still has a kernel queued.
        tensor.fill_later(np.ones((), NUMPY[dtype]))
        return tensor

    def move(self, memory, offset, dtype, shape, device):
        array = np.ndarray(shape, NUMPY[dtype], memory, offset).copy()
        self.moved += array.nbytes
        return Tensor(array, device.index, self.kernels)

    def gpu_memory(self, tensor):
        return (
            GpuMemory(tensor.index, tensor.array.ctypes.data, tensor) if tensor.array.size else None
        )

    def synchronize(self, gpu):
        self.kernels.run()

    def hand_over(self, tensor):
        self.handed_over.append(tensor)

    def describe(self, tensor):
        return numpy_dtype(tensor.array.dtype), tensor.shape

    def fetch(self, tensor, index):
        return tensor.numpy()[index]

    def wrap(self, memory, offset, dtype, shape):
        return self.move(memory, offset, dtype, shape, Device("cpu"))

    def assign(self, tensor, values):
        tensor.fill_later(values.array)


class CuFile:
    """Stands in for `gds.CuFile`. `counts` are the next reads' results; then all succeed."""

    def __init__(self, direct=True, counts=()):
        self.direct, self.counts, self.handles, self.bytes_read = direct, list(counts), set(), 0

    def register(self, descriptor):
        self.handles.add(descriptor)
        return descriptor

    def deregister(self, handle):
        self.handles.remove(handle)

    def read(self, handle, offset, address, position, nbytes):
        count = min(self.counts.pop(0), nbytes) if self.counts else nbytes
        if count > 0:
            with open(f"/proc/self/fd/{handle}", "rb") as file:
                file.seek(offset)
                ctypes.memmove(address + position, file.read(count), count)
            self.bytes_read += count
        return count


class Network:
    """Joins ranks that are threads, and counts what travels."""

    def __init__(self, size):
        self.size, self.posted, self.barrier = (
            size,
            [None] * size,
            threading.Barrier(size, timeout=60),
        )
        self.collectives, self.sent = [0] * size, [0] * size
        self.besides = {}  # other networks of the same ranks, by their use

    def swap(self, index, value):
        self.posted[index] = value
        self.collectives[index] += 1
        self.barrier.wait()
        values = list(self.posted)
        self.barrier.wait()
        return values


class Group(groups.Group):
    """As NCCL: its data is on a device, where it arrives as work that is queued."""

    def __init__(self, framework, network, index):
        self.framework, self._network = framework, network
        self.index, self.size = index, network.size
        self.device = self.vote_device = Device("cuda", index)

    def beside(self, use, agree):
        network = self._network.besides.setdefault(use, Network(self.size))
        group = Group(self.framework, network, self.index)
        group.device = group.vote_device = None
        return group

    def prefer(self, device):
        pass

    def all_gather(self, mine):
        return lambda: self._receive(self._send(mine))

    def all_to_all(self, mine, sent, received, widest):
        def exchange():
            everything = self._network.swap(self.index, np.split(self._own(mine), np.cumsum(sent)))
            return self._receive([parts[self.index] for parts in everything])

        return exchange

    def _own(self, mine):
        self._network.sent[self.index] += mine.array.nbytes
        return mine.numpy()

    def _send(self, mine):
        return self._network.swap(self.index, self._own(mine))

    def _receive(self, arrays):
        tensors = [Tensor(np.zeros_like(a), self.index, self.framework.kernels) for a in arrays]
        for tensor, array in zip(tensors, arrays, strict=True):
            tensor.fill_later(array)
        return tensors
