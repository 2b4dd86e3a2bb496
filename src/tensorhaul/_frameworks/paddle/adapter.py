"""PaddlePaddle. Features are probed, since develop builds call themselves 0.0.0."""

import functools
import types
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from tensorhaul._common.runtime import host_memory
from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.values.dtypes import CARRIERS, LABELS, STANDARD, DType
from tensorhaul._common.values.tensors import Bytes, Shape, Tensor
from tensorhaul._frameworks.base import (
    INTEGERS,
    Device,
    FillTarget,
    GpuFramework,
    GpuMemory,
    Sharding,
    Spread,
    no_code_for,
    no_such_device,
    parse_device,
)
from tensorhaul._frameworks.paddle.dist_tensor import DistSharding, local_box
from tensorhaul._frameworks.paddle.group import PaddleGroup

NATIVE: dict[DType, Any] = {
    dtype: getattr(paddle, label) for dtype, label in LABELS.items() if hasattr(paddle, label)
}
CODES = {native: dtype for dtype, native in NATIVE.items()}
NATIVE[DType.U16] = NATIVE[DType.BF16]  # Paddle's own convention
# The dtypes that Paddle takes from NumPy. The rest travel as integers of the same width:
# a `.view` to another width crashes on 3.0 and misplaces offsets on 3.3.
_SHARED: dict[DType, np.dtype[Any]] = {
    dtype: CARRIERS[dtype]
    for dtype in NATIVE
    if dtype is DType.BF16 or (dtype in STANDARD and dtype not in (DType.U32, DType.U64))
}
_CPU = paddle.CPUPlace()
_PLACEHOLDER = np.zeros(1, np.uint8)


def _copy(array: NDArray[Any]) -> Tensor:
    return paddle.to_tensor(array, place=_CPU)


def _share(array: NDArray[Any]) -> Tensor:
    # Not DLPack or MmapStorage: they free the wrong owner when two tensors have one address.
    return paddle.base.core.eager.Tensor(value=array, place=_CPU, zero_copy=True)


@functools.cache
def _constructor() -> Callable[[NDArray[Any]], Tensor]:
    """The zero-copy route, which is not public API, if this Paddle has it."""
    probe = np.zeros(4, np.float32)
    try:
        return _share if _share(probe).data_ptr() == host_memory.address_of(probe) else _copy
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return _copy


def _eagerly(function: Callable[..., Any], *arguments: object) -> Any:
    """Call in dynamic mode; making a tensor in static mode crashes the process."""
    with paddle.base.dygraph.guard():
        return function(*arguments)


def _alias(tensor: Tensor) -> Tensor:
    """A second owner of the memory. `detach` is none: it follows the tensor to new memory."""
    if not paddle.in_dynamic_mode():
        return _eagerly(_alias, tensor)
    alias = _constructor()(_PLACEHOLDER)
    alias.get_tensor()._share_data_with(tensor.get_tensor())
    return alias


class Adapter(GpuFramework):
    name = "paddle"
    views_on_any_thread = True
    dtypes = frozenset(NATIVE)
    max_rank = 9
    aliases = types.MappingProxyType({DType.U16: DType.BF16})

    def owns(self, tensor: object) -> bool:
        return isinstance(tensor, paddle.Tensor)

    def device(self, spec: object) -> Device | None:
        if spec is None:
            return None
        kind, index = parse_device(spec)
        if (
            isinstance(spec, int)
            and (current := parse_device(paddle.device.get_device())[0]) != "cpu"
        ):
            kind = current  # a number means the accelerator in use
        if kind == "cpu":
            return None
        if kind == "cuda":
            count = paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0
            if index is None:
                current, number = parse_device(paddle.device.get_device())
                index = number or 0 if current == "cuda" else 0
            if index >= count:
                raise no_such_device(spec, f"Paddle sees {count} GPUs")
            kind = "hip" if paddle.is_compiled_with_rocm() else kind
            return Device(kind, index, paddle.CUDAPlace(index))
        if type(spec).__module__.startswith("paddle"):
            return Device(kind, index, spec)
        if kind == "xpu" and paddle.is_compiled_with_xpu():
            return Device(kind, index, paddle.XPUPlace(index or 0))
        if kind in (paddle.device.get_all_custom_device_type() or ()):
            return Device(kind, index, paddle.CustomPlace(kind, index or 0))
        raise no_such_device(spec, f"this Paddle has no {kind} devices")

    def wrap(self, memory: Bytes, offset: int, dtype: DType, shape: Shape) -> Tensor:
        if not paddle.in_dynamic_mode():
            return _eagerly(self.wrap, memory, offset, dtype, shape)
        shared = _SHARED.get(dtype)
        if shared is not None:
            return _constructor()(np.ndarray(shape, shared, memory, offset))
        array = np.ndarray(shape, INTEGERS[dtype.bits], memory, offset)
        return _constructor()(array).view(NATIVE[dtype])

    def move(
        self, memory: Bytes, offset: int, dtype: DType, shape: Shape, device: Device
    ) -> Tensor:
        return self.wrap(memory, offset, dtype, shape)._copy_to(device.native, True)

    def empty(self, dtype: DType, shape: Shape, device: Device) -> Tensor:
        if not paddle.in_dynamic_mode():
            return _eagerly(self.empty, dtype, shape, device)
        if dtype in _SHARED:
            return paddle._C_ops.empty(shape, NATIVE[dtype], device.native)
        integer = getattr(paddle, INTEGERS[dtype.bits].name)
        return paddle._C_ops.empty(shape, integer, device.native).view(NATIVE[dtype])

    def gpu_memory(self, tensor: Tensor) -> GpuMemory | None:
        if tensor.place.is_gpu_place() and 0 not in tensor.shape and tensor.is_contiguous():
            tensor = _alias(tensor)
            address = None if paddle.is_compiled_with_rocm() else tensor.data_ptr()
            return GpuMemory(tensor.place.gpu_device_id(), address, tensor) if address else None
        return None

    def synchronize(self, gpu: int) -> None:
        paddle.device.synchronize(paddle.CUDAPlace(gpu))

    def identity(self, tensor: Tensor) -> tuple[Hashable, object]:
        return (str(tensor.place), tensor.data_ptr(), tuple(tensor.strides)), tensor

    def assign(self, tensor: Tensor, values: Tensor) -> None:
        with paddle.no_grad():
            tensor.detach()[...] = values._copy_to(tensor.place, True)

    def group(self, group: object) -> Any:
        is_group = isinstance(group, paddle.distributed.communication.group.Group)
        return PaddleGroup(self, group) if is_group else None

    def holder(self, target: Any, tensors: Mapping[str, Tensor] | None) -> FillTarget | None:
        if tensors is None and isinstance(target, paddle.nn.Layer):
            tensors = target.state_dict(use_hook=False)  # a hook's copies would be filled in vain
        return None if tensors is None else _PaddleTarget(self, target, tensors)

    def layers(self, model: Any, path: str = "") -> Iterable[tuple[str, Any]]:
        model = model._layers if isinstance(model, paddle.DataParallel) else model
        yield path, model
        for name, layer in model._sub_layers.items():
            if layer is not None:
                yield from self.layers(layer, f"{path}.{name}" if path else name)

    def role(self, value: Any) -> Any:
        from tensorhaul._frameworks.paddle import state

        return state.role(value)

    def revive(self, kind: str, value: Any) -> Any:
        from tensorhaul._frameworks.paddle import state

        revived = state.revive(kind, value)
        return super().revive(kind, value) if revived is None else revived

    def process_count(self) -> int:
        return int(paddle.distributed.get_world_size())

    def spread(self, tensor: Tensor) -> Spread | None:
        if not tensor.is_dist():
            return None
        if tensor.dtype not in CODES:
            raise no_code_for(tensor.dtype)
        box = local_box(tensor)
        is_held = box is not None and all(box)
        parts = [(tuple(a.start for a in box or ()), tensor._local_value())] if is_held else []
        return Spread(CODES[tensor.dtype], tuple(tensor.shape), parts, id(tensor))

    def hold(self, tensor: Tensor) -> Tensor:
        has_memory = tensor.is_dense() and not tensor.is_dist() and tensor._is_initialized()
        return _alias(tensor) if has_memory else tensor

    def describe(self, tensor: Tensor) -> tuple[DType, Shape]:
        if tensor.is_dist() or not tensor.is_dense():
            raise UnsupportedError("it is sparse or distributed; save a whole, dense tensor")
        dtype, shape = CODES.get(tensor.dtype), tuple(tensor.shape)
        if dtype is None:
            raise no_code_for(tensor.dtype)
        if 0 not in shape and not tensor._is_initialized():
            raise UnsupportedError("it has no values yet; initialise it first")
        return dtype, shape

    def view(self, tensor: Tensor) -> NDArray[Any] | None:
        item, shape = CARRIERS[CODES[tensor.dtype]], tuple(tensor.shape)
        if 0 in shape:
            return np.empty(shape, item)
        if not tensor.place.is_cpu_place():
            return None
        owner = paddle.base.core.DenseTensor()  # as `_alias`, at less cost
        owner._share_data_with(tensor.get_tensor())
        # Not `.contiguous()`, which changes the tensor that it is called on.
        return host_memory.strided_view(tensor.data_ptr(), item, shape, tensor.strides, owner)

    def fetch(self, tensor: Tensor, index: tuple[int | slice, ...]) -> NDArray[Any]:
        if not paddle.in_dynamic_mode():
            return _eagerly(self.fetch, tensor, index)  # type: ignore[no-any-return]
        dtype, block = CODES[tensor.dtype], tensor.detach()
        if dtype not in _SHARED:  # these cannot be sliced
            block = block.view(getattr(paddle, INTEGERS[dtype.bits].name))
        array: NDArray[Any] = (block[index] if index else block).numpy()
        return array.view(CARRIERS[dtype])


class _PaddleTarget(FillTarget):
    """Parameters made under `LazyGuard` have no memory yet, and take the loaded tensor's."""

    def __init__(self, framework: Adapter, target: Any, tensors: Mapping[str, Tensor]) -> None:
        self._distributed = {name: tensor for name, tensor in tensors.items() if tensor.is_dist()}
        local = {name: tensor._local_value() for name, tensor in self._distributed.items()}
        super().__init__(framework, target, {**tensors, **local})

    def sharding(self, name: str) -> tuple[Shape, Sharding] | None:
        tensor = self._distributed.get(name)
        return None if tensor is None else (tuple(tensor.shape), DistSharding(tensor))

    def is_placeholder(self, name: str) -> bool:
        return name not in self._distributed and not self.tensors[name]._is_initialized()

    def describe(self, name: str) -> tuple[DType, Shape]:
        tensor = self.tensors[name]
        if self.is_placeholder(name) and tensor.dtype in CODES:
            return CODES[tensor.dtype], tuple(tensor.shape)
        return super().describe(name)

    def key(self, name: str) -> Hashable:
        if name in self._distributed:
            return id(self._distributed[name])
        return id(self.tensors[name]) if self.is_placeholder(name) else super().key(name)

    def replace(self, names: list[str], tensor: Tensor) -> None:
        self.tensors[names[0]].get_tensor()._share_data_with(tensor.get_tensor())

    def end(self, changed: list[str]) -> None:
        for name in changed:
            if self.tensors[name]._is_initialized():
                (self._distributed if name in self._distributed else self.tensors)[
                    name
                ]._bump_inplace_version()
