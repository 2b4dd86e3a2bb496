"""PyTorch."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tensorhaul._common.runtime import host_memory
from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.values.dtypes import CARRIERS, STANDARD, DType
from tensorhaul._common.values.tensors import Bytes, Shape, Tensor
from tensorhaul._frameworks.base import (
    INTEGERS,
    Device,
    GpuFramework,
    GpuMemory,
    Spread,
    no_such_device,
    parse_device,
)
from tensorhaul._frameworks.fill_target import FillTarget
from tensorhaul._frameworks.torch import dtensor
from tensorhaul._frameworks.torch.dtypes import CODES, NATIVE, dtype_and_shape, torch_shape
from tensorhaul._frameworks.torch.holder import TorchTarget
from tensorhaul._frameworks.training import TrainingFramework, unknown_kind

# The dtypes that `from_numpy` takes as they are; the rest travel as integers.
_FROM_NUMPY = {dtype: STANDARD[dtype] for dtype in NATIVE if dtype in STANDARD}


def makes_own_values(tensor: Tensor) -> bool:
    """Whether it is of a subclass that says it is elsewhere, and gives its values through `to`."""
    kind = type(tensor)
    if kind is torch.Tensor or kind is torch.nn.Parameter or tensor.device.type == "cpu":
        return False
    return tensor.is_cpu or kind.to is not torch.Tensor.to or kind.device is not torch.Tensor.device


def _host_view(tensor: Tensor) -> NDArray[Any] | None:
    """An array on the tensor's memory, if that holds its logical values on the host."""
    if not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
        return None
    # Not `.numpy()`, which would forbid resizing the caller's storage for good.
    item = CARRIERS[CODES[tensor.dtype]]
    storage = tensor.untyped_storage()
    address = storage.data_ptr() + tensor.storage_offset() * item.itemsize
    return host_memory.strided_view(address, item, tensor.shape, tensor.stride(), storage)


def _check_storage(tensor: Tensor) -> None:
    """Raise if the tensor reaches past the end of its storage."""
    if not (tensor.is_cpu or tensor.is_cuda):
        return
    extent = host_memory.extent(tensor.shape, tensor.stride())
    needed = (extent + tensor.storage_offset()) * tensor.element_size() if extent else 0
    if tensor.untyped_storage().nbytes() < needed:
        raise UnsupportedError("its storage was freed or shrunk; gather it again first")


class Adapter(GpuFramework, TrainingFramework):
    name = "torch"
    views_on_any_thread = True
    dtypes = frozenset(NATIVE) - {DType.F4}

    def owns(self, tensor: object) -> bool:
        return isinstance(tensor, torch.Tensor)

    def check(self, dtype: DType, shape: Shape) -> None:
        if dtype is not DType.F4 or dtype not in NATIVE:
            super().check(dtype, shape)
        elif not shape or shape[-1] % 2:
            raise UnsupportedError(
                f"torch holds F4 values in pairs, so shape {shape} needs an even last dimension; "
                'use framework="numpy"'
            )

    def device(self, spec: object) -> Device | None:
        if spec is None:
            return None
        if type(spec) is int:
            with contextlib.suppress(RuntimeError):  # if there is none, the error speaks of CUDA
                spec = torch.device(spec)  # a number means the accelerator that torch has
        kind, index = parse_device(spec)
        if kind == "cpu":
            return None
        try:
            native = torch.device(kind, index)
        except RuntimeError as error:
            raise ValueError(f"torch has no device {spec!r}: {error}") from None
        backend: Any = getattr(torch, kind, None)
        if hasattr(backend, "device_count"):
            count = backend.device_count()
            if (index or 0) >= count:
                raise no_such_device(spec, f"torch sees {count} {kind} devices")
            if index is None and hasattr(backend, "current_device"):
                native = torch.device(kind, backend.current_device())
        if kind == "cuda" and torch.version.hip:
            kind = "hip"
        return Device(kind, native.index, native)

    def wrap(self, memory: Bytes, offset: int, dtype: DType, shape: Shape) -> Tensor:
        numpy_dtype = _FROM_NUMPY.get(dtype)
        if numpy_dtype is not None:
            return torch.from_numpy(np.ndarray(shape, numpy_dtype, memory, offset))
        integer = INTEGERS[max(8, dtype.bits)]
        array = np.ndarray(torch_shape(dtype, shape), integer, memory, offset)
        return torch.from_numpy(array).view(NATIVE[dtype])

    def move(
        self, memory: Bytes, offset: int, dtype: DType, shape: Shape, device: Device
    ) -> Tensor:
        return self.wrap(memory, offset, dtype, shape).to(device.native)

    def empty(self, dtype: DType, shape: Shape, device: Device) -> Tensor:
        return torch.empty(torch_shape(dtype, shape), dtype=NATIVE[dtype], device=device.native)

    def gpu_memory(self, tensor: Tensor) -> GpuMemory | None:
        if not tensor.is_cuda or torch.version.hip or makes_own_values(tensor):
            return None
        alias = tensor.data
        if not alias.numel() or not alias.is_contiguous() or alias.is_conj() or alias.is_neg():
            return None
        _check_storage(alias)
        return GpuMemory(alias.device.index, alias.data_ptr(), alias)

    def synchronize(self, gpu: int) -> None:
        torch.cuda.current_stream(gpu).synchronize()

    def hand_over(self, tensor: Tensor) -> None:
        if tensor.is_cuda:
            # Or once it is freed, the stream that made it could reuse it under the caller's work.
            tensor.record_stream(torch.cuda.current_stream(tensor.device))

    def identity(self, tensor: Tensor) -> tuple[Hashable, object]:
        if makes_own_values(tensor):
            return id(tensor), tensor
        flags = (tensor.is_conj(), tensor.is_neg())
        key = (tensor.device, tensor.data_ptr(), tensor.stride(), flags)
        return key, tensor.untyped_storage()

    def assign(self, tensor: Tensor, values: Tensor) -> None:
        with torch.no_grad():
            tensor.copy_(values)

    def group(self, group: object) -> Any:
        if not torch.distributed.is_available():
            return None
        if not isinstance(group, torch.distributed.ProcessGroup):
            return None
        from tensorhaul._frameworks.torch.group import TorchGroup

        return TorchGroup(self, group)

    def mapping_holder(self, mapping: Any, tensors: Mapping[str, Tensor]) -> FillTarget:
        return TorchTarget(self, mapping, tensors)

    def model_holder(self, model: Any) -> FillTarget | None:
        if isinstance(model, torch.nn.Module):
            return TorchTarget(self, model, tensors=None)
        return None

    def layers(self, model: Any) -> Iterable[tuple[str, Any]]:
        for path, module in model.named_modules(remove_duplicate=False):
            parts = [part for part in path.split(".") if not part.endswith("_wrapped_module")]
            yield ".".join(parts), module

    def role(self, value: Any) -> Any:
        from tensorhaul._frameworks.torch import state

        return state.role(value)

    def revive(self, kind: str, value: Any) -> Any:
        from tensorhaul._frameworks.torch import state

        revived = state.revive(kind, value)
        if revived is None:
            raise unknown_kind(self, kind)
        return revived

    def process_count(self) -> int:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return int(torch.distributed.get_world_size())
        return 1

    def spread(self, tensor: Tensor) -> Spread | None:
        if type(tensor) is torch.Tensor or not dtensor.is_dtensor(tensor):
            return None
        local = tensor._local_tensor
        dtype, _ = self.describe(local)
        identity = (local.untyped_storage()._cdata, local.storage_offset(), local.stride())
        return Spread(dtype, tuple(tensor.shape), dtensor.local_parts(tensor), identity)

    def hold(self, tensor: Tensor) -> Tensor:
        if torch.nn.parameter.is_lazy(tensor) or tensor.layout is not torch.strided:
            return tensor
        if tensor.is_nested or makes_own_values(tensor):
            return tensor
        return tensor.data

    def describe(self, tensor: Tensor) -> tuple[DType, Shape]:
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise UnsupportedError("it is sparse or nested; save `.to_dense()`, or its parts")
        if makes_own_values(tensor):
            return dtype_and_shape(tensor)
        if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            raise UnsupportedError("it is a meta or lazy tensor, with no values; fill it first")
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise UnsupportedError(
                f"it is a {type(tensor).__name__}, which keeps its values elsewhere; "
                "save a plain tensor"
            )
        _check_storage(tensor)
        return dtype_and_shape(tensor)

    def view(self, tensor: Tensor) -> NDArray[Any] | None:
        return None if makes_own_values(tensor) else _host_view(tensor)

    def arrays(self, tensor: Tensor, limit: int) -> Iterator[NDArray[Any]]:
        if makes_own_values(tensor):
            made = tensor.to("cpu")
            if (made.dtype, made.shape) != (tensor.dtype, tensor.shape):
                raise UnsupportedError("its `.to` gives another dtype or shape; save that result")
            tensor = made.as_subclass(torch.Tensor)
            self.describe(tensor)
        # Holding a storage does not stop its owner from resizing it, as FSDP does.
        address = tensor.data_ptr() if tensor.is_cpu else None
        _check_storage(tensor)
        for array in super().arrays(tensor, limit):
            yield array
            if address is not None and address != tensor.data_ptr():
                raise UnsupportedError("its storage was resized during the save; save it again")

    def fetch(self, tensor: Tensor, index: tuple[int | slice, ...]) -> NDArray[Any]:
        block = tensor.detach()[index].resolve_conj().resolve_neg()
        if block.element_size() == 1:  # not every small float can be copied with strides
            block = block.view(torch.uint8).cpu().view(tensor.dtype)
        array = _host_view(block.cpu())
        assert array is not None
        return array
