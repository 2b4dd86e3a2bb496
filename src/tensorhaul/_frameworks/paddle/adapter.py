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
from tensorhaul._common.values.dtypes import CARRIERS, STANDARD, DType
from tensorhaul._common.values.tensors import Bytes, Shape, Tensor
from tensorhaul._frameworks.base import (
    INTEGERS,
    Device,
    GpuFramework,
    GpuMemory,
    Spread,
    no_code_for,
    no_such_device,
    parse_device,
)
from tensorhaul._frameworks.fill_target import FillTarget
from tensorhaul._frameworks.paddle.dist_tensor import local_box
from tensorhaul._frameworks.paddle.dtypes import CODES, NATIVE
from tensorhaul._frameworks.paddle.group import PaddleGroup
from tensorhaul._frameworks.paddle.holder import PaddleTarget
from tensorhaul._frameworks.training import TrainingFramework, unknown_kind

# The dtypes that Paddle takes from NumPy. The rest travel as integers of the same width:
# a `.view` to another width crashes on 3.0 and misplaces offsets on 3.3.
_FROM_NUMPY: dict[DType, np.dtype[Any]] = {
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
    """What makes a tensor of an array: the private zero-copy route, if this Paddle has it."""
    probe = np.zeros(4, np.float32)
    try:
        is_shared = _share(probe).data_ptr() == host_memory.address_of(probe)
    except (AttributeError, TypeError, ValueError, RuntimeError):
        is_shared = False
    return _share if is_shared else _copy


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


def _gpu(spec: object, index: int | None) -> Device:
    """The GPU with this number; without one, the GPU in use, or else the first."""
    count = paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0
    if index is None:
        current_kind, current_index = parse_device(paddle.device.get_device())
        index = 0
        if current_kind == "cuda" and current_index is not None:
            index = current_index
    if index >= count:
        raise no_such_device(spec, f"Paddle sees {count} GPUs")
    kind = "hip" if paddle.is_compiled_with_rocm() else "cuda"
    return Device(kind, index, paddle.CUDAPlace(index))


def _other_place(spec: object, kind: str, index: int) -> Any:
    """Paddle's place for a device that is neither the CPU nor a GPU."""
    if type(spec).__module__.startswith("paddle"):
        return spec
    if kind == "xpu" and paddle.is_compiled_with_xpu():
        return paddle.XPUPlace(index)
    if kind in (paddle.device.get_all_custom_device_type() or ()):
        return paddle.CustomPlace(kind, index)
    raise no_such_device(spec, f"this Paddle has no {kind} devices")


class Adapter(GpuFramework, TrainingFramework):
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
        if isinstance(spec, int):  # a number means the accelerator in use
            current_kind, _ = parse_device(paddle.device.get_device())
            if current_kind != "cpu":
                kind = current_kind
        if kind == "cpu":
            return None
        if kind == "cuda":
            return _gpu(spec, index)
        return Device(kind, index, _other_place(spec, kind, index or 0))

    def wrap(self, memory: Bytes, offset: int, dtype: DType, shape: Shape) -> Tensor:
        if not paddle.in_dynamic_mode():
            return _eagerly(self.wrap, memory, offset, dtype, shape)
        numpy_dtype = _FROM_NUMPY.get(dtype)
        if numpy_dtype is not None:
            return _constructor()(np.ndarray(shape, numpy_dtype, memory, offset))
        array = np.ndarray(shape, INTEGERS[dtype.bits], memory, offset)
        return _constructor()(array).view(NATIVE[dtype])

    def move(
        self, memory: Bytes, offset: int, dtype: DType, shape: Shape, device: Device
    ) -> Tensor:
        return self.wrap(memory, offset, dtype, shape)._copy_to(device.native, True)

    def empty(self, dtype: DType, shape: Shape, device: Device) -> Tensor:
        if not paddle.in_dynamic_mode():
            return _eagerly(self.empty, dtype, shape, device)
        if dtype in _FROM_NUMPY:
            return paddle._C_ops.empty(shape, NATIVE[dtype], device.native)
        integer = getattr(paddle, INTEGERS[dtype.bits].name)
        return paddle._C_ops.empty(shape, integer, device.native).view(NATIVE[dtype])

    def gpu_memory(self, tensor: Tensor) -> GpuMemory | None:
        if not tensor.place.is_gpu_place() or 0 in tensor.shape or not tensor.is_contiguous():
            return None
        alias = _alias(tensor)
        if paddle.is_compiled_with_rocm():
            return None
        address = alias.data_ptr()
        if not address:
            return None
        return GpuMemory(alias.place.gpu_device_id(), address, alias)

    def synchronize(self, gpu: int) -> None:
        paddle.device.synchronize(paddle.CUDAPlace(gpu))

    def identity(self, tensor: Tensor) -> tuple[Hashable, object]:
        key = (str(tensor.place), tensor.data_ptr(), tuple(tensor.strides))
        return key, tensor

    def assign(self, tensor: Tensor, values: Tensor) -> None:
        with paddle.no_grad():
            tensor.detach()[...] = values._copy_to(tensor.place, True)

    def group(self, group: object) -> Any:
        if isinstance(group, paddle.distributed.communication.group.Group):
            return PaddleGroup(self, group)
        return None

    def mapping_holder(self, mapping: Any, tensors: Mapping[str, Tensor]) -> FillTarget:
        return PaddleTarget(self, mapping, tensors)

    def model_holder(self, model: Any) -> FillTarget | None:
        if not isinstance(model, paddle.nn.Layer):
            return None
        tensors = model.state_dict(use_hook=False)  # a hook's copies would be filled in vain
        return PaddleTarget(self, model, tensors)

    def layers(self, model: Any, path: str = "") -> Iterable[tuple[str, Any]]:
        if isinstance(model, paddle.DataParallel):
            model = model._layers
        yield path, model
        for name, layer in model._sub_layers.items():
            if layer is not None:
                inner_path = f"{path}.{name}" if path else name
                yield from self.layers(layer, inner_path)

    def role(self, value: Any) -> Any:
        from tensorhaul._frameworks.paddle import state

        return state.role(value)

    def revive(self, kind: str, value: Any) -> Any:
        from tensorhaul._frameworks.paddle import state

        revived = state.revive(kind, value)
        if revived is None:
            raise unknown_kind(self, kind)
        return revived

    def process_count(self) -> int:
        return int(paddle.distributed.get_world_size())

    def spread(self, tensor: Tensor) -> Spread | None:
        if not tensor.is_dist():
            return None
        if tensor.dtype not in CODES:
            raise no_code_for(tensor.dtype)
        box = local_box(tensor)
        parts = []
        if box is not None and all(box):  # this process holds some of it
            origin = tuple(axis.start for axis in box)
            parts.append((origin, tensor._local_value()))
        return Spread(CODES[tensor.dtype], tuple(tensor.shape), parts, id(tensor))

    def hold(self, tensor: Tensor) -> Tensor:
        has_memory = tensor.is_dense() and not tensor.is_dist() and tensor._is_initialized()
        return _alias(tensor) if has_memory else tensor

    def describe(self, tensor: Tensor) -> tuple[DType, Shape]:
        if tensor.is_dist() or not tensor.is_dense():
            raise UnsupportedError("it is sparse or distributed; save a whole, dense tensor")
        dtype = CODES.get(tensor.dtype)
        if dtype is None:
            raise no_code_for(tensor.dtype)
        shape = tuple(tensor.shape)
        if 0 not in shape and not tensor._is_initialized():
            raise UnsupportedError("it has no values yet; initialise it first")
        return dtype, shape

    def view(self, tensor: Tensor) -> NDArray[Any] | None:
        item = CARRIERS[CODES[tensor.dtype]]
        shape = tuple(tensor.shape)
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
        dtype = CODES[tensor.dtype]
        block = tensor.detach()
        if dtype not in _FROM_NUMPY:  # these cannot be sliced
            block = block.view(getattr(paddle, INTEGERS[dtype.bits].name))
        if index:
            block = block[index]
        array: NDArray[Any] = block.numpy()
        return array.view(CARRIERS[dtype])
