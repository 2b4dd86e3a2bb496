"""What every framework adapter offers."""

import abc
import functools
import re
from collections.abc import Container, Hashable, Iterator, Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import quote
from tensorhaul._common.values import packing
from tensorhaul._common.values.dtypes import BY_LABEL, NUMPY, DType, byte_size
from tensorhaul._common.values.tensors import MAX_RANK, Bytes, Shape, Tensor, blocks

WHOLE_BYTES = frozenset(dtype for dtype in DType if dtype.bits >= 8)
# Stand-ins of the same width, for frameworks that take no NumPy array of the real dtype.
INTEGERS: dict[int, np.dtype[Any]] = {bits: np.dtype(f"i{bits // 8}") for bits in (8, 16, 32, 64)}


class LocalShard(msgspec.Struct, frozen=True):
    """A part of a tensor that this process holds: its index by NumPy's rules, and its place."""

    index: object
    device: "Device | None" = None


class Sharding(abc.ABC):
    """How a framework spreads a tensor over devices, some of which may be other processes'."""

    @abc.abstractmethod
    def local_shards(self, shape: Shape) -> list[LocalShard]:
        """This process's distinct shards. Raises `UnsupportedError` if the shape does not fit."""

    @abc.abstractmethod
    def assemble(self, shards: list[Tensor], dtype: DType, shape: Shape) -> Tensor:
        """The framework's tensor for the whole, from the values of `local_shards`."""


class Spread(msgspec.Struct, frozen=True):
    """A tensor of which this process holds only parts, or none."""

    dtype: DType
    shape: Shape
    parts: list[tuple[Shape, Tensor]]  # each one's origin, and its values
    identity: Hashable  # which tied tensors share


class Device(msgspec.Struct, frozen=True):
    """A place other than host memory. `native` is the framework's own name for it."""

    kind: str
    index: int | None = None
    native: Any = None
    sharding: Sharding | None = None  # if it stands for several devices


class GpuMemory(msgspec.Struct, frozen=True):
    """Contiguous bytes on a CUDA device, which stay valid while `owner` lives."""

    index: int
    address: int
    owner: Any


class Framework(abc.ABC):
    """Turns host bytes into a framework's tensors, and tensors into host arrays.

    Errors raised here say only the cause and the cure; callers add the file and the tensor.
    """

    name: str
    # Tensors of these dtypes, up to this rank, need no `check`.
    dtypes: Container[DType] = WHOLE_BYTES
    max_rank = MAX_RANK
    # What an address must be a multiple of, beyond the item size; 0 if not even of that.
    alignment = 1
    # Whether a tensor may be a read-only view of the caller's buffer.
    views_buffers = False
    # Stored dtypes that the framework holds as another, bit for bit.
    aliases: Mapping[DType, DType] = {}

    # Whether a thread of ours may take the `arrays` of a tensor that has a `view`.
    views_on_any_thread = False

    # Whether tensors may be changed through `view` and `gpu_memory`.
    writable = True

    @abc.abstractmethod
    def owns(self, tensor: object) -> bool:
        """Whether an object is one of the framework's tensors."""

    def check(self, dtype: DType, shape: Shape) -> None:
        """Raise if the framework cannot hold such a tensor."""
        if dtype not in self.dtypes:
            raise UnsupportedError(
                f"{self.name} has no dtype for {dtype}; "
                'load it with framework="numpy" or "raw", or leave it out with select='
            )
        if len(shape) > self.max_rank:
            raise UnsupportedError(
                f"{self.name} holds up to {self.max_rank} dimensions, not {len(shape)}; "
                'load it with framework="raw", or leave it out with select='
            )

    def device(self, spec: object) -> Device | None:
        """The device that `spec` names, or None for host memory."""
        if spec is None or parse_device(spec)[0] == "cpu":
            return None
        raise UnsupportedError(
            f"{self.name} tensors live on the CPU, not on {quote(spec)}; "
            "leave the device out, or name a framework that has it"
        )

    @abc.abstractmethod
    def wrap(self, memory: Bytes, offset: int, dtype: DType, shape: Shape) -> Tensor:
        """A host tensor of the bytes at `offset`, which it may keep."""

    def move(
        self, memory: Bytes, offset: int, dtype: DType, shape: Shape, device: Device
    ) -> Tensor:
        """As `wrap`, for a tensor on `device`, by the framework's own transfer."""
        return self.wrap(memory, offset, dtype, shape)

    def identity(self, tensor: Tensor) -> tuple[Hashable, object]:
        """A key that tied tensors share, and an object for whose lifetime the key holds."""
        return id(tensor), tensor

    def spread(self, tensor: Tensor) -> Spread | None:
        """The parts of a tensor that this process holds; None if it holds the whole."""
        return None

    def own_group(self, tensor: Tensor) -> object:
        """The `group` that a save of this tensor means, where the framework has only one."""
        return None

    def hand_over(self, tensor: Tensor) -> None:  # noqa: B027 (few have anything to do)
        """The calling thread takes a tensor that was made ahead, perhaps on another stream."""

    def hold(self, tensor: Tensor) -> Tensor:
        """A tensor that keeps this one's present memory, even if this one is given other memory."""
        return tensor

    @abc.abstractmethod
    def describe(self, tensor: Tensor) -> tuple[DType, Shape]:
        """The dtype and shape to store; raises if the tensor cannot be saved."""

    def view(self, tensor: Tensor) -> NDArray[Any] | None:
        """The tensor's own memory, with any strides, if it holds the logical values on the host.

        Its dtype may be the carrier. Values under 8 bits come packed as uint8, or one to a
        byte in their NumPy dtype.
        """
        return None

    def fetch(self, tensor: Tensor, index: tuple[int | slice, ...]) -> NDArray[Any]:
        """As `view`, for a copy of one block of a tensor that has no view."""
        block = tensor[index] if index else tensor
        return np.asarray(block.numpy())

    def arrays(self, tensor: Tensor, limit: int) -> Iterator[NDArray[Any]]:
        """The tensor in row-major order, in blocks of at most `limit` elements."""
        whole = self.view(tensor)
        if whole is None:
            for index in blocks(tuple(tensor.shape), limit):
                yield self.fetch(tensor, index)
        elif whole.size <= limit:
            yield whole
        else:
            for index in blocks(whole.shape, limit):
                yield whole[index]


class GpuFramework(Framework):
    """A framework whose GPU memory can be filled and read by address, through the pinned pool."""

    @abc.abstractmethod
    def empty(self, dtype: DType, shape: Shape, device: Device) -> Tensor:
        """An uninitialised tensor on a CUDA device, or on one that holds no values."""

    @abc.abstractmethod
    def gpu_memory(self, tensor: Tensor) -> GpuMemory | None:
        """Where a tensor's logical values lie on a CUDA device, if in one piece and not empty."""

    @abc.abstractmethod
    def synchronize(self, gpu: int) -> None:
        """Wait for the work that the caller has queued on a CUDA device."""

    @abc.abstractmethod
    def assign(self, tensor: Tensor, values: Tensor) -> None:
        """Overwrite a tensor that cannot be filled through its memory."""


def parse_device(spec: object) -> tuple[str, int | None]:
    """The kind and index in "cpu", "cuda:1", 1 and the like."""
    if isinstance(spec, int | np.integer) and not isinstance(spec, bool):
        spec = f"cuda:{spec}"
    elif spec is None or (type(spec).__module__ == "builtins" and not isinstance(spec, str)):
        raise TypeError(f"a device is a name, a number or a framework's device, not {quote(spec)}")
    # Paddle's devices print as "Place(gpu:1)".
    text = re.sub(r"^place\((.*)\)$", r"\1", str(spec).lower())
    match = re.fullmatch(r"([a-z_]+)(?::(\d+))?", text)
    if match is None:
        raise ValueError(f'unknown device {quote(spec)}; use "cpu", "cuda", "cuda:1" or the like')
    kind, number = match.groups()
    if kind == "gpu":
        kind = "cuda"
    if number is None:
        return kind, None
    return kind, int(number)


def no_such_device(spec: object, cause: str) -> UnsupportedError:
    return UnsupportedError(f'device {quote(spec)} is not available: {cause}; try device="cpu"')


def as_numpy(memory: Bytes, offset: int, dtype: DType, shape: Shape) -> NDArray[Any]:
    """An array of the bytes at `offset`: a view, unless its values are packed."""
    if dtype.bits >= 8:
        return np.ndarray(shape, NUMPY[dtype], memory, offset)
    packed = memory[offset : offset + byte_size(dtype, shape)]
    count = int(np.prod(shape, dtype=np.int64))
    return np.ndarray(shape, NUMPY[dtype], packing.unpack(packed, dtype.bits, count))


@functools.lru_cache(maxsize=256)
def numpy_dtype(dtype: np.dtype[Any]) -> DType:
    """Our dtype for one of NumPy's."""
    found = BY_LABEL.get(dtype.name)
    if found is None:
        raise no_code_for(dtype)
    return found


class UnknownDTypeError(UnsupportedError):
    """A tensor has a dtype that safetensors has no code for."""


def no_code_for(dtype: object) -> UnsupportedError:
    return UnknownDTypeError(
        f"its dtype, {dtype}, is not one of the safetensors dtypes; convert it to one that is"
    )
