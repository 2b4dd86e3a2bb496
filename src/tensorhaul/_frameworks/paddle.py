"""PaddlePaddle. Features are probed, since develop builds call themselves 0.0.0."""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from tensorhaul import _memory
from tensorhaul._dtypes import LABELS, NUMPY, DType
from tensorhaul._frameworks.base import (
    INTEGERS,
    Device,
    Framework,
    no_code_for,
    no_such_device,
    parse_device,
)
from tensorhaul._tensors import Bytes, Shape, Tensor
from tensorhaul.errors import UnsupportedError

NATIVE: dict[DType, Any] = {
    dtype: getattr(paddle, label) for dtype, label in LABELS.items() if hasattr(paddle, label)
}
CODES = {native: dtype for dtype, native in NATIVE.items()}
NATIVE[DType.U16] = NATIVE[DType.BF16]  # Paddle's own convention
# The dtypes that Paddle takes from NumPy. The rest travel as integers of the same width:
# a `.view` to another width crashes on 3.0 and misplaces offsets on 3.3.
_SHARED: dict[DType, np.dtype[Any]] = {
    dtype: NUMPY[DType.U16 if dtype is DType.BF16 else dtype]
    for dtype in NATIVE
    if dtype is DType.BF16 or (NUMPY[dtype].isbuiltin == 1 and dtype not in (DType.U32, DType.U64))
}
_CPU = paddle.CPUPlace()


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
        return _share if _share(probe).data_ptr() == _memory.address_of(probe) else _copy
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return _copy


def _eagerly(function: Callable[..., Any], *arguments: object) -> Any:
    """Call in dynamic mode; making a tensor in static mode crashes the process."""
    with paddle.base.dygraph.guard():
        return function(*arguments)


class Adapter(Framework):
    name = "paddle"
    dtypes = frozenset(NATIVE)
    max_rank = 9

    def owns(self, tensor: object) -> bool:
        return isinstance(tensor, paddle.Tensor)

    def device(self, spec: object) -> Device | None:
        if spec is None:
            return None
        place = re.fullmatch(r"Place\((.*)\)", str(spec))
        kind, index = parse_device(place[1] if place else spec)
        if kind == "cpu":
            return None
        if kind == "cuda":
            count = paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0
            if index is None:
                current, number = parse_device(paddle.device.get_device())
                index = number or 0 if current == "cuda" else 0
            if index >= count:
                raise no_such_device(spec, f"Paddle sees {count} GPUs")
            return Device(kind, index, paddle.CUDAPlace(index))
        if place and not isinstance(spec, str):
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
        item, shape = NUMPY[CODES[tensor.dtype]], tuple(tensor.shape)
        if 0 in shape:
            return np.empty(shape, item)
        if not tensor.place.is_cpu_place():
            return None
        # Not `.contiguous()`, which changes the tensor that it is called on.
        return _memory.strided_view(tensor.data_ptr(), item, shape, tensor.strides, tensor)

    def fetch(self, tensor: Tensor, index: tuple[int | slice, ...]) -> NDArray[Any]:
        if not paddle.in_dynamic_mode():
            return _eagerly(self.fetch, tensor, index)  # type: ignore[no-any-return]
        dtype, block = CODES[tensor.dtype], tensor.detach()
        if dtype not in _SHARED:  # these cannot be sliced
            block = block.view(getattr(paddle, INTEGERS[dtype.bits].name))
        array: NDArray[Any] = (block[index] if index else block).numpy()
        return array.view(NUMPY[dtype])
