"""NumPy, with bfloat16 and the small floats from ml_dtypes."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorhaul._common.runtime import host_memory
from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.values.dtypes import DType
from tensorhaul._common.values.tensors import Shape, Tensor
from tensorhaul._frameworks.base import Framework, as_numpy, numpy_dtype


class Adapter(Framework):
    name = "numpy"
    views_on_any_thread = True
    dtypes = frozenset(DType)
    max_rank = 64 if np.lib.NumpyVersion(np.__version__) >= "2.0.0" else 32
    wrap = staticmethod(as_numpy)

    def owns(self, tensor: object) -> bool:
        return isinstance(tensor, np.ndarray | np.generic)

    def describe(self, tensor: Tensor) -> tuple[DType, Shape]:
        if type(tensor) is not np.ndarray and np.ma.is_masked(tensor):
            raise UnsupportedError("its mask would be lost; save `.filled()` and `.mask` instead")
        return numpy_dtype(tensor.dtype), tensor.shape

    def identity(self, tensor: Tensor) -> tuple[Hashable, object]:
        if isinstance(tensor, np.generic):
            return object(), type(tensor)
        root = tensor.base if isinstance(tensor.base, np.ndarray) else tensor
        return (host_memory.address_of(tensor), tensor.strides, tensor.dtype), root

    def view(self, tensor: Tensor) -> NDArray[Any]:
        if isinstance(tensor, np.generic):  # read-only, as it is a view of a copy
            return np.broadcast_to(tensor, ())
        return np.asarray(tensor)
