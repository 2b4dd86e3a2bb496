"""MLX. It copies whatever it is given, into memory that its CPU and GPU share."""

from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from tensorhaul._dtypes import LABELS, NUMPY, DType
from tensorhaul._frameworks.base import (
    Device,
    Framework,
    as_numpy,
    no_code_for,
    no_such_device,
    parse_device,
)
from tensorhaul._tensors import Bytes, Shape, Tensor
from tensorhaul.errors import UnsupportedError

NATIVE: dict[DType, Any] = {
    dtype: getattr(mx, label)
    for dtype, label in {**LABELS, DType.BOOL: "bool_"}.items()
    if hasattr(mx, label)
}
CODES = {native: dtype for dtype, native in NATIVE.items()}


class Adapter(Framework):
    name = "mlx"
    dtypes = frozenset(NATIVE)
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
        # Without a dtype, float64 would be narrowed.
        return mx.array(as_numpy(memory, offset, dtype, shape), NATIVE[dtype])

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
