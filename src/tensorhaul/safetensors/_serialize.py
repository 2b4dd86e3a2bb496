"""Writing, by the original's conventions: its order, its padding, and so its bytes."""

import errno
import math
import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any

from tensorhaul._common.runtime import host_memory
from tensorhaul._common.runtime.progress import Meter
from tensorhaul._common.text.errors import Fault, UnsupportedError
from tensorhaul._common.values.dtypes import BY_LABEL, DType
from tensorhaul._common.values.tensors import RawTensor
from tensorhaul._formats import annotations
from tensorhaul._formats.base import Layout, TensorOutline
from tensorhaul._formats.safetensors.writer import SafetensorsWriter, encode
from tensorhaul._frameworks import registry as frameworks
from tensorhaul._frameworks.base import UnknownDTypeError
from tensorhaul._storage.destination import file_destination
from tensorhaul._storage.sinks import BytesSink
from tensorhaul._write import tensor_source
from tensorhaul._write.plan import SavePlan, SavePlanner
from tensorhaul._write.session import run_plan
from tensorhaul._write.tensor_source import TensorSource
from tensorhaul.safetensors._errors import failure, path_of, phrase, require

Metadata = dict[str, str] | None

_WRITER = SafetensorsWriter()
_RANK = {dtype: rank for rank, dtype in enumerate(DType)}
_NAMES = (
    "bool, int8, uint8, int16, uint16, int32, uint32, int64, uint64, float16, float32, float64, "
    "bfloat16, float8_e4m3fn, float8_e4m3fnuz, float8_e5m2, float8_e5m2fnuz, float8_e8m0fnu, "
    "float4_e2m1fn_x2, complex64"
)
_DTYPES = {name: BY_LABEL[name.removesuffix("_x2")] for name in _NAMES.split(", ")}


def _unknown_dtype(name: str) -> Exception:
    return failure(f'Unknown dtype "{name}". Supported dtypes: {_NAMES}')


def _unsigned(value: Any) -> int:
    number = operator.index(value)
    if number < 0:
        raise OverflowError("can't convert negative int to unsigned")
    return number


class TensorSpec:
    """A tensor by its address. The caller keeps that memory alive while it is serialized.

    Args:
        dtype: A name such as "float32".
        shape: The size of each dimension.
        data_ptr: The address of its row-major bytes.
        data_len: How many bytes there are.
    """

    __slots__ = ("_data_len", "_data_ptr", "_dtype", "_shape")

    def __init__(self, *, dtype: str, shape: Sequence[int], data_ptr: int, data_len: int) -> None:
        require(dtype, str, "dtype")
        if dtype not in _DTYPES:
            raise _unknown_dtype(dtype)
        self._dtype = _DTYPES[dtype]
        self._shape = [_unsigned(size) for size in shape]
        self._data_ptr = _unsigned(data_ptr)
        self._data_len = _unsigned(data_len)
        if self._dtype is DType.F4 and self._shape:
            self._shape[-1] *= 2

    @property
    def dtype(self) -> str:
        """The format's code for it, such as "F32"."""
        return self._dtype.value

    @property
    def shape(self) -> list[int]:
        """The shape as the header has it."""
        return list(self._shape)

    @property
    def data_ptr(self) -> int:
        """The address of its bytes."""
        return self._data_ptr

    @property
    def data_len(self) -> int:
        """How many bytes there are."""
        return self._data_len

    def __repr__(self) -> str:
        return (
            f"TensorSpec(dtype={self.dtype!r}, shape={self._shape}, "
            f"data_ptr={self._data_ptr}, data_len={self._data_len})"
        )

    def _tensor(self) -> RawTensor:
        bits = math.prod(self._shape) * self._dtype.bits
        if bits != self._data_len * 8 or (bits and not self._data_ptr):
            fault = Fault.PARTIAL_BYTE if bits % 8 else Fault.SHAPE
            raise failure(f"Error while serializing: {phrase(fault)}")
        return RawTensor(
            self._dtype, self._shape, host_memory.view(self._data_ptr, self._data_len, self)
        )


def _specified(tensor_dict: dict[str, TensorSpec]) -> dict[str, RawTensor]:
    require(tensor_dict, dict, "tensor_dict")
    for spec in tensor_dict.values():
        require(spec, TensorSpec, "tensor_dict")
    return {name: spec._tensor() for name, spec in tensor_dict.items()}


def serialize(tensor_dict: dict[str, TensorSpec], metadata: Metadata = None) -> bytes:
    """The bytes of a file that holds `tensor_dict` and the strings of `metadata`."""
    return save_bytes(_specified(tensor_dict), metadata)


def serialize_file(
    tensor_dict: dict[str, TensorSpec], filename: Any, metadata: Metadata = None
) -> None:
    """Write `tensor_dict` and the strings of `metadata` to the path `filename`."""
    save_path(_specified(tensor_dict), filename, metadata)


def _declared(name: str, tensor: Any) -> TensorSource:
    require(name, str, "tensor_dict")
    framework = frameworks.of(tensor)
    if framework is None:
        raise AttributeError(f"'{type(tensor).__name__}' object has no attribute 'dtype'")
    try:
        item = tensor_source.from_tensor(name, tensor, framework)
        _WRITER.check(item)
    except UnknownDTypeError:
        label = str(getattr(tensor.dtype, "name", tensor.dtype))
        raise _unknown_dtype(label.rpartition(".")[2].lower()) from None
    except (UnsupportedError, ValueError) as error:
        raise failure(f"Error while serializing: tensor {name!r}: {error}") from None
    return item


def _layout(tensors: Sequence[TensorOutline], metadata: Mapping[str, str] | None) -> Layout:
    order = range(len(tensors))
    return [encode(tensors, order, metadata, padding=8), *order]


def _prepare(tensors: Mapping[str, Any], metadata: Metadata) -> tuple[SavePlan, list[TensorSource]]:
    items = [_declared(name, tensor) for name, tensor in tensors.items()]
    if metadata is not None:
        require(metadata, dict, "metadata")
        for text in (*metadata, *metadata.values()):
            require(text, str, "metadata")
        metadata = annotations.without_ours(metadata)  # they describe another file
    items.sort(key=lambda item: (_RANK[item.dtype], item.name))
    try:
        return SavePlanner(_layout, metadata, "", None).plan(items), items
    except UnicodeEncodeError:
        raise
    except ValueError as error:
        raise failure(
            f"Error while serializing: {phrase(Fault.HEADER_TOO_LARGE)}: {error}"
        ) from None


def save_bytes(tensors: Mapping[str, Any], metadata: Metadata = None) -> bytes:
    sink = BytesSink()
    run_plan(*_prepare(tensors, metadata), lambda: file_destination(sink, durable=False), Meter())
    return sink.value()


def save_path(tensors: Mapping[str, Any], filename: Any, metadata: Metadata = None) -> None:
    path = path_of(filename)
    plan, items = _prepare(tensors, metadata)
    try:
        if not os.path.exists(os.path.dirname(path) or "."):  # the original makes no folders
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        if os.path.isdir(path):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        run_plan(plan, items, lambda: file_destination(path, durable=False), Meter())
    except OSError as error:
        cause = f'{error.strerror} (os error {error.errno}) at path "{path}"'
        raise failure(f"Error while serializing: I/O error: {cause}") from error


def check_tensors(tensors: object, kind: Any, label: str) -> None:
    """The first checks of the torch and Paddle modules."""
    if not isinstance(tensors, dict):
        raise ValueError(f"Expected a dict of [str, {label}] but received {type(tensors)}")
    for name, tensor in tensors.items():
        if not isinstance(tensor, kind):
            raise ValueError(
                f"Key `{name}` is invalid, expected {label} but received {type(tensor)}"
            )


def check_contiguous(name: str, tensor: Any) -> None:
    if not tensor.is_contiguous():
        raise ValueError(
            f"You are trying to save a non contiguous tensor: `{name}` which is not allowed. "
            "It either means you are trying to save tensors which are reference of each other "
            "in which case it's recommended to save only the full tensors, and reslice at load "
            "time, or simply call `.contiguous()` on your tensor to pack it before saving."
        )
