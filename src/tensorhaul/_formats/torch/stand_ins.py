"""Stand-ins for the functions with which torch rebuilds tensors, and for its storages."""

import dataclasses
import functools
from typing import Any

import numpy as np

from tensorhaul._common.values.dtypes import LABELS, NUMPY, DType
from tensorhaul._common.values.tensors import row_major
from tensorhaul._formats.pickle.objects import Global, Placeholder
from tensorhaul._formats.pickle.stand_ins import (
    COMMON,
    Array,
    Data,
    allow,
    as_sequence,
    mapped,
    sizes,
)
from tensorhaul._formats.torch import shards

# Each storage's dtype, by its plain name if safetensors lacks it, and the bytes of one element.
_STORAGES: dict[str, tuple[DType | str, int]] = {
    "Double": (DType.F64, 8),
    "Float": (DType.F32, 4),
    "Half": (DType.F16, 2),
    "BFloat16": (DType.BF16, 2),
    "Long": (DType.I64, 8),
    "Int": (DType.I32, 4),
    "Short": (DType.I16, 2),
    "Char": (DType.I8, 1),
    "Byte": (DType.U8, 1),
    "Bool": (DType.BOOL, 1),
    "ComplexFloat": (DType.C64, 8),
    "ComplexDouble": ("complex128", 16),
    "QInt8": ("qint8", 1),
    "QUInt8": ("quint8", 1),
    "QInt32": ("qint32", 4),
    "QUInt4x2": ("quint4x2", 1),
    "QUInt2x4": ("quint2x4", 1),
}
_OTHER_DTYPES = ("complex32", "complex128", "qint8", "quint8", "qint32", "quint4x2", "quint2x4")


@dataclasses.dataclass(eq=False)
class Storage(Array):
    """The data behind tensors. It is an `Array` so that one saved alone is reported as left out."""


class Storages(dict[str, tuple[Data, int]]):
    """Each storage's data and item size, by its key. The size is 0 for an unknown type."""

    def persistent(self, record: Any) -> Any:
        """What a persistent id stands for. A storage's data is found later, by its key."""
        if type(record) is tuple and record[0] == "module":  # a class, with its source
            return record[1]
        if type(record) is not tuple or record[0] != "storage":
            return Placeholder("pickle.persistent_id", (record,))
        _, kind, key, _device, count, *view = record
        if not isinstance(key, str) or type(kind) is not Global:
            raise ValueError("a storage has no key, or no type")
        if type(kind.value) is tuple:
            dtype, width = kind.value
        else:
            dtype = kind.name
            width = 0
        shape = sizes([count])
        data, _ = self.setdefault(key, (Data(count * width), width))
        start = 0
        if view and view[0] is not None:  # before torch 0.4, it may be a part of another
            start = sizes(view[0][1:2])[0]
        return Storage(dtype, shape, data, start)


def dtype_of(dtype: Any) -> DType | str:
    """Our dtype for a global such as `torch.float32`, or else its plain name."""
    if type(dtype) is not Global:
        raise TypeError("a tensor has no dtype")
    if isinstance(dtype.value, str):
        return dtype.value
    return dtype.name.removeprefix("torch.")


def _tensor(storage: Any, start: Any, shape: Any, strides: Any, dtype: Any, flags: Any) -> Array:
    """A view of a storage, in the storage's dtype unless it has one of its own."""
    if type(storage) is Placeholder:
        return Array("unknown", sizes(shape), refusal="has a storage that is kept elsewhere")
    if type(storage) is not Storage:
        raise TypeError("a tensor has no storage")
    dtype = dtype or storage.dtype
    start = storage.start + sizes([start])[0]
    array = Array(dtype, sizes(shape), storage.data, start, strides=sizes(strides, is_shape=False))
    if dtype is DType.F4:  # torch counts these in pairs
        if array.strides != row_major(array.shape) or not array.shape:
            raise ValueError("packed values are not contiguous")
        array.shape = (*array.shape[:-1], 2 * array.shape[-1])
        array.start *= 2
        array.strides = None
    if flags:
        _apply_lazy_flags(array, flags)
    return array


def _apply_lazy_flags(array: Array, flags: Any) -> None:
    """Conjugate or negate the values, where torch only recorded that they should be."""
    for flag, change in (("conj", np.conj), ("neg", np.negative)):
        if flags.get(flag) and isinstance(array.dtype, DType) and array.data is not None:
            if array.dtype.bits < 16:
                raise ValueError(f"{array.dtype} values have no lazy {flag}")
            array.data = mapped(array.data, array.dtype, change)


def _rebuild_v2(storage: Any, start: Any, shape: Any, strides: Any, *rest: Any) -> Array:
    """A tensor of its storage's dtype. `rest` is `requires_grad`, hooks, and perhaps flags."""
    flags = rest[2] if rest[2:] else None
    return _tensor(storage, start, shape, strides, dtype=None, flags=flags)


def _rebuild_v3(storage: Any, start: Any, shape: Any, strides: Any, *rest: Any) -> Array:
    """A tensor of a newer dtype. `rest` is `requires_grad`, hooks, the dtype, and perhaps flags."""
    flags = rest[3] if rest[3:] else None
    return _tensor(storage, start, shape, strides, dtype=dtype_of(rest[2]), flags=flags)


def _with_state(tensor: Any, state: Any) -> Any:
    if type(tensor) is Array and state:
        tensor.attached = state if tensor.attached is None else [tensor.attached, state]
    elif type(tensor) is Placeholder:
        tensor.state = state
    return tensor


def _from_type(function: Any, kind: Any, arguments: Any, state: Any) -> Any:
    """A subclass, or a tensor with attributes."""
    if function.call is None or function.call is _from_type:
        return Placeholder(function.name, (arguments,), state)
    tensor = function.call(*arguments)
    if type(kind) is Global and kind.name.endswith(".DTensor") and type(tensor) is Array:
        return _dtensor(tensor, state)
    if type(kind) is Global and kind.name.endswith(".ShardedTensor"):
        shape, dtype, pieces = shards.pieces_of_sharded_tensor(state)
        return Array(dtype_of(dtype), shape, pieces=pieces)
    return _with_state(tensor, state)


def _dtensor(outline: Array, state: Any) -> Array:
    """Its attributes are slots, which come after the ordinary ones."""
    slots = state[1] if type(state) is tuple else state
    try:
        pieces = shards.pieces_of_dtensor(outline.shape, slots)
    except ValueError as error:
        return Array(outline.dtype, outline.shape, refusal=str(error))
    except (AttributeError, LookupError, TypeError):  # another release's, or another class
        return outline
    return Array(outline.dtype, outline.shape, pieces=pieces)


def _from_host(values: Any, dtype: Any, *_: Any) -> Any:
    """A tensor of XLA or the like. NumPy had no bfloat16 for it, so that was widened."""
    if type(values) is not Array:
        return NotImplemented
    stored = values.dtype
    dtype = dtype_of(dtype)
    values = dataclasses.replace(values, is_from_numpy=False)
    if not isinstance(stored, DType):
        return values
    if not isinstance(dtype, DType) or stored is dtype:
        return dataclasses.replace(values, dtype=dtype)
    if values.data is None or min(stored.bits, dtype.bits) < 8:
        return NotImplemented
    narrow = functools.partial(np.ndarray.astype, dtype=NUMPY[dtype])
    data = mapped(values.data, stored, narrow, result=dtype)
    return dataclasses.replace(values, dtype=dtype, data=data)


def _sparse(_layout: Any, parts: Any) -> Array:
    """A sparse tensor. Its parts are one or two arrays of indices, the values, and the shape."""
    values_at = 2 if type(parts[2]) is Array else 1
    return Array(parts[values_at].dtype, sizes(parts[values_at + 1]), refusal="is sparse")


def _wrapper(kind: Any, dtype: Any, shape: Any, *_: Any) -> Array:
    refusal = f"is a {kind.name[:100]!r}, whose values only that class can work out"
    return Array(dtype_of(dtype), sizes(shape), refusal=refusal)


def _meta(dtype: Any, shape: Any, *_: Any) -> Array:
    return Array(dtype_of(dtype), sizes(shape), refusal="is on the meta device, and has no values")


def _constants(values: dict[str, Any]) -> dict[str, Global]:
    """An unpickler's table of globals that are not called, from what each one means."""
    return {name: Global(name, value=value) for name, value in values.items()}


_REBUILDERS = {
    "tensor": _rebuild_v2,
    "tensor_v2": _rebuild_v2,
    "tensor_v3": _rebuild_v3,
    "qtensor": lambda storage, _start, shape, *_: Array(storage.dtype, sizes(shape)),
    "parameter": lambda tensor, *_: tensor,
    "parameter_with_state": lambda tensor, _grad, _hooks, state: _with_state(tensor, state),
    "xla_tensor": _from_host,
    "device_tensor_from_numpy": _from_host,
    "device_tensor_from_cpu_tensor": _from_host,
    "sparse_tensor": _sparse,
    "sparse_csr_tensor": _sparse,
    "nested_tensor": lambda values, *_: Array(values.dtype, values.shape, refusal="is nested"),
    "wrapper_subclass": _wrapper,
    "meta_tensor_no_storage": _meta,
}
ALLOWED = (
    COMMON
    | allow({f"torch._utils._rebuild_{kind}": call for kind, call in _REBUILDERS.items()})  # type: ignore[misc]
    | allow(
        {
            "torch._tensor._rebuild_from_type": _from_type,
            "torch._tensor._rebuild_from_type_v2": _from_type,
            "torch.tensor._rebuild_from_type": _from_type,
            "torch.nn.parameter.Parameter": lambda tensor=NotImplemented, *_: tensor,
            "torch.serialization._get_layout": lambda name: name,
            "torch.Size": as_sequence,
            "torch.device": lambda *parts: parts,
        }
    )
    | _constants({f"torch.{name}Storage": kind for name, kind in _STORAGES.items()})
    | _constants({f"torch.{label}": dtype for dtype, label in LABELS.items() if dtype.bits >= 8})
    | _constants({f"torch.{label}": label for label in _OTHER_DTYPES})
    | _constants({f"torch.per_{unit}_affine": None for unit in ("tensor", "channel")})
    | _constants({"torch.float4_e2m1fn_x2": DType.F4, "torch.Tensor": None})
    | _constants(
        {f"torch.storage.{name}": (DType.U8, 1) for name in ("UntypedStorage", "_UntypedStorage")}
    )
)


def as_tensor(value: Any) -> Array | None:
    """The array that an unpickled value is, if it is a tensor."""
    if type(value) is Placeholder and value.name == "torch.nn.parameter.Parameter":  # torch 0.3
        if type(value.state) is not tuple or not value.state:
            return None
        value = value.state[0]
    if type(value) is Array and value.dtype is not None:
        return value
    return None
