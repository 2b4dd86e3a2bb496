"""`RawTensor`: bytes with a dtype and a shape."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.values.dtypes import CARRIERS, DType, byte_size
from tensorhaul._common.values.tensors import Bytes, RawTensor, Shape, Tensor
from tensorhaul._frameworks.base import Framework


class Adapter(Framework):
    name = "raw"
    views_on_any_thread = True
    alignment = 0
    views_buffers = True

    def owns(self, tensor: object) -> bool:
        return isinstance(tensor, RawTensor)

    def check(self, dtype: DType, shape: Shape) -> None:
        if np.prod(shape, dtype=object) * dtype.bits % 8:
            raise UnsupportedError(
                f"{dtype} values of shape {shape} do not fill whole bytes; "
                'take more of them, or use framework="numpy"'
            )

    def wrap(self, memory: Bytes, offset: int, dtype: DType, shape: Shape) -> Tensor:
        return RawTensor(dtype, shape, memory.data[offset : offset + byte_size(dtype, shape)])

    def describe(self, tensor: Tensor) -> tuple[DType, Shape]:
        return tensor.dtype, tensor.shape

    def view(self, tensor: Tensor) -> NDArray[Any]:
        return np.frombuffer(tensor.data, CARRIERS[tensor.dtype])
