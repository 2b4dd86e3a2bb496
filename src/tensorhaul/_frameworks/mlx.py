"""MLX. It copies whatever it is given, into memory that its CPU and GPU share."""

import copy
import io
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from tensorhaul._common.runtime import host_memory
from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.values.dtypes import LABELS, NUMPY, DType
from tensorhaul._common.values.tensors import Bytes, Shape, Tensor, flat_bytes
from tensorhaul._frameworks.base import (
    Device,
    Framework,
    as_numpy,
    no_code_for,
    no_such_device,
    parse_device,
)

NATIVE: dict[DType, Any] = {
    dtype: getattr(mx, label)
    for dtype, label in {**LABELS, DType.BOOL: "bool_"}.items()
    if hasattr(mx, label)
}
CODES = {native: dtype for dtype, native in NATIVE.items()}
_LARGE = 1 << 20


class _Unread(io.BytesIO):
    """A .npy header, whose data claims to have been read."""

    def readinto(self, out: Any) -> int:
        return len(out) if len(out) >= _LARGE else super().readinto(out)


def _untouched(shape: Shape, width: int) -> Tensor:
    """An array whose pages were never written. `mx.empty` writes zeros; `mx.load` need not."""
    file = _Unread()
    np.lib.format.write_array_header_1_0(
        file, {"descr": f"<u{width}", "fortran_order": False, "shape": shape}
    )
    file.seek(0)
    return mx.load(file, format="npy")


def _copied(array: NDArray[Any], dtype: DType) -> Tensor:
    if dtype is DType.BF16:  # older releases take no NumPy array of it
        return mx.array(array.view(np.uint16)).view(mx.bfloat16)
    return mx.array(array, NATIVE[dtype])  # without a dtype, float64 would be narrowed


class Adapter(Framework):
    name = "mlx"
    dtypes = frozenset(NATIVE)
    writable = False
    alignment = 0

    def owns(self, tensor: object) -> bool:
        return isinstance(tensor, mx.array)

    def device(self, spec: object) -> Device | None:
        """Arrays belong to no device, so there is only a name to check."""
        if spec is not None and not isinstance(spec, mx.Device | mx.DeviceType):
            kind, index = parse_device(spec)
            if kind != "cpu" and (kind != "cuda" or index or not mx.is_available(mx.gpu)):
                raise no_such_device(spec, "MLX does not have it")
        return None

    def wrap(self, memory: Bytes, offset: int, dtype: DType, shape: Shape) -> Tensor:
        if shape and max(shape) >> 31:
            raise UnsupportedError("MLX holds sizes under 2**31 in each dimension; slice it")
        array = as_numpy(memory, offset, dtype, shape)
        if array.nbytes < _LARGE or not host_memory.LINUX:
            return _copied(array, dtype)
        # Faulting in small pages is most of what `mx.array` costs.
        try:
            tensor = _untouched(shape, array.itemsize).view(NATIVE[dtype])
            out = flat_bytes(self.view(tensor))
        except (RuntimeError, ValueError):  # an MLX that reads its files another way
            return _copied(array, dtype)
        host_memory.prefault(out)
        np.copyto(out, flat_bytes(array))
        return tensor

    def hold(self, tensor: Tensor) -> Tensor:
        return copy.copy(tensor)  # an assignment to an array gives it a new buffer

    def describe(self, tensor: Tensor) -> tuple[DType, Shape]:
        if tensor.dtype not in CODES:
            raise no_code_for(tensor.dtype)
        return CODES[tensor.dtype], tuple(tensor.shape)

    def view(self, tensor: Tensor) -> NDArray[Any]:
        dtype = CODES[tensor.dtype]
        if not tensor.size:
            return np.empty(tensor.shape, NUMPY[dtype])
        if dtype is DType.BF16:  # the buffer protocol has no code for it
            return np.asarray(tensor.view(mx.uint16)).view(NUMPY[dtype])
        return np.asarray(tensor)
