"""A user's own tensor type, reached through NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorhaul._common.values.dtypes import DType
from tensorhaul._common.values.tensors import Bytes, Shape, Tensor
from tensorhaul._frameworks import numpy
from tensorhaul._frameworks.base import Framework, as_numpy, numpy_dtype


class Adapter(Framework):
    writable = False  # `to_numpy` may give a copy
    dtypes = numpy.Adapter.dtypes
    max_rank = numpy.Adapter.max_rank

    def __init__(self, user: Any) -> None:
        name = getattr(user, "name", None)
        if not isinstance(name, str) or not name:
            raise TypeError("an adapter needs a `name`, a string that is not empty")
        for method in ("is_tensor", "from_numpy", "to_numpy"):
            if not callable(getattr(user, method, None)):
                raise TypeError(f"adapter {name!r} needs a method `{method}`")
        self.name = name
        self._user = user

    def owns(self, tensor: object) -> bool:
        return bool(self._user.is_tensor(tensor))

    def wrap(self, memory: Bytes, offset: int, dtype: DType, shape: Shape) -> Tensor:
        return self._user.from_numpy(as_numpy(memory, offset, dtype, shape))

    def describe(self, tensor: Tensor) -> tuple[DType, Shape]:
        array = self.view(tensor)
        return numpy_dtype(array.dtype), array.shape

    def view(self, tensor: Tensor) -> NDArray[Any]:
        array = self._user.to_numpy(tensor)
        if not isinstance(array, np.ndarray):
            raise TypeError(f"`to_numpy` of {self.name!r} gave a {type(array).__name__}")
        return np.asarray(array)
