"""TensorFlow."""

from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tensorhaul._common.runtime import host_memory
from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.values.dtypes import BY_LABEL, LABELS, STANDARD, DType
from tensorhaul._common.values.tensors import Bytes, Shape, Tensor
from tensorhaul._frameworks.base import (
    INTEGERS,
    Device,
    Framework,
    as_numpy,
    no_code_for,
    no_such_device,
    parse_device,
)


def _has(label: str) -> bool:
    return hasattr(tf, label) or hasattr(tf.dtypes.experimental, label)


_CPU = "/CPU:0"


class Adapter(Framework):
    name = "tensorflow"
    dtypes = frozenset(dtype for dtype, label in LABELS.items() if _has(label))
    writable = False
    alignment = 64  # with less, the import succeeds and the first op aborts the process

    def __init__(self) -> None:
        with tf.init_scope():
            tf.constant(0)  # DLPack imports need the eager context to be up

    def owns(self, tensor: object) -> bool:
        return isinstance(tensor, tf.Tensor | tf.Variable)

    def device(self, spec: object) -> Device | None:
        if spec is None:
            return None
        spec = spec.to_string() if isinstance(spec, tf.DeviceSpec) else getattr(spec, "name", spec)
        short = spec.rpartition("/")[2].rpartition("device:")[2] if isinstance(spec, str) else spec
        kind, index = parse_device(short)
        if kind == "cpu" and not index:
            return None
        known = tf.config.list_logical_devices("GPU" if kind == "cuda" else kind.upper())
        if (index or 0) >= len(known):
            raise no_such_device(spec, f"TensorFlow sees {len(known)} such devices")
        return Device("tensorflow", native=known[index or 0].name)

    def wrap(self, memory: Bytes, offset: int, dtype: DType, shape: Shape) -> Tensor:
        array = as_numpy(memory, offset, dtype, shape)
        if array.size and not host_memory.address_of(array) % 64 and tf.executing_eagerly():
            if dtype in STANDARD:
                return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
            if dtype is DType.BF16:
                shared = tf.experimental.dlpack.from_dlpack(array.view(INTEGERS[16]).__dlpack__())
                with tf.device(_CPU):
                    return tf.bitcast(shared, tf.bfloat16)
        with tf.device(_CPU):
            return tf.convert_to_tensor(array)

    def move(
        self, memory: Bytes, offset: int, dtype: DType, shape: Shape, device: Device
    ) -> Tensor:
        tensor = self.wrap(memory, offset, dtype, shape)
        with tf.device(device.native):
            return tf.identity(tensor)

    def describe(self, tensor: Tensor) -> tuple[DType, Shape]:
        if tf.is_symbolic_tensor(tensor):
            raise UnsupportedError("it is symbolic, and has no values; save it outside tf.function")
        dtype = BY_LABEL.get(tensor.dtype.base_dtype.name)
        if dtype is None:
            raise no_code_for(tensor.dtype.name)
        return dtype, tuple(tensor.shape)

    def view(self, tensor: Tensor) -> NDArray[Any] | None:
        if isinstance(tensor, tf.Variable):
            tensor = tensor.value()
        # `asarray` fails on scalars of the small floats.
        return np.asarray(tensor) if len(tensor.shape) and "CPU" in tensor.backing_device else None
