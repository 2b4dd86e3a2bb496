"""Writing, by the original's conventions: its order, its padding, and so its bytes."""

import contextlib
import errno
import math
import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any

from tensorhaul import _frameworks, _memory
from tensorhaul._dtypes import BY_LABEL, DType
from tensorhaul._engine import outgoing, write
from tensorhaul._engine.outgoing import Outgoing
from tensorhaul._engine.progress import Meter
from tensorhaul._formats import annotations, safetensors
from tensorhaul._frameworks.base import UnknownDTypeError
from tensorhaul._storage import opening
from tensorhaul._storage.destination import FileDestination
from tensorhaul._storage.local import anchored
from tensorhaul._storage.sinks import BytesSink, Sink
from tensorhaul._tensors import RawTensor
from tensorhaul.errors import UnsupportedError
from tensorhaul.safetensors._errors import failure, path_of, phrase, require

Metadata = dict[str, str] | None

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
    """A tensor by its address. The caller keeps that memory alive while it is serialized."""

    __slots__ = ("_data_len", "_data_ptr", "_dtype", "_shape")

    def __init__(self, *, dtype: str, shape: Sequence[int], data_ptr: int, data_len: int) -> None:
        require(dtype, str, "dtype")
        if dtype not in _DTYPES:
            raise _unknown_dtype(dtype)
        self._dtype, self._shape = _DTYPES[dtype], [_unsigned(size) for size in shape]
        self._data_ptr, self._data_len = _unsigned(data_ptr), _unsigned(data_len)
        if self._dtype is DType.F4 and self._shape:
            self._shape[-1] *= 2

    @property
    def dtype(self) -> str:
        return self._dtype.value

    @property
    def shape(self) -> list[int]:
        return list(self._shape)

    @property
    def data_ptr(self) -> int:
        return self._data_ptr

    @property
    def data_len(self) -> int:
        return self._data_len

    def __repr__(self) -> str:
        return (
            f"TensorSpec(dtype={self.dtype!r}, shape={self._shape}, "
            f"data_ptr={self._data_ptr}, data_len={self._data_len})"
        )

    def _tensor(self) -> RawTensor:
        bits = math.prod(self._shape) * self._dtype.bits
        if bits != self._data_len * 8 or (bits and not self._data_ptr):
            raise failure(
                f"Error while serializing: {phrase('partial byte' if bits % 8 else 'shape')}"
            )
        return RawTensor(
            self._dtype, self._shape, _memory.view(self._data_ptr, self._data_len, self)
        )


def _specified(tensor_dict: dict[str, TensorSpec]) -> dict[str, RawTensor]:
    require(tensor_dict, dict, "tensor_dict")
    for spec in tensor_dict.values():
        require(spec, TensorSpec, "tensor_dict")
    return {name: spec._tensor() for name, spec in tensor_dict.items()}


def serialize(tensor_dict: dict[str, TensorSpec], metadata: Metadata = None) -> bytes:
    """The bytes of a file that holds these tensors."""
    return save_bytes(_specified(tensor_dict), metadata)


def serialize_file(
    tensor_dict: dict[str, TensorSpec], filename: Any, metadata: Metadata = None
) -> None:
    """Write these tensors to a file."""
    save_path(_specified(tensor_dict), filename, metadata)


def _declared(name: str, tensor: Any) -> Outgoing:
    require(name, str, "tensor_dict")
    framework = _frameworks.of(tensor)
    if framework is None:
        raise AttributeError(f"'{type(tensor).__name__}' object has no attribute 'dtype'")
    try:
        item = outgoing.from_tensor(name, tensor, framework)
        safetensors.check(item)
    except UnknownDTypeError:
        label = str(getattr(tensor.dtype, "name", tensor.dtype))
        raise _unknown_dtype(label.rpartition(".")[2].lower()) from None
    except (UnsupportedError, ValueError) as error:
        raise failure(f"Error while serializing: tensor {name!r}: {error}") from None
    return item


def _prepare(tensors: Mapping[str, Any], metadata: Metadata) -> tuple[bytes, list[Outgoing]]:
    items = [_declared(name, tensor) for name, tensor in tensors.items()]
    if metadata is not None:
        require(metadata, dict, "metadata")
        for text in (*metadata, *metadata.values()):
            require(text, str, "metadata")
        metadata = annotations.without_ours(metadata)  # they describe another file
    items.sort(key=lambda item: (_RANK[item.dtype], item.name))
    try:
        return safetensors.encode(items, range(len(items)), metadata, 8), items
    except UnicodeEncodeError:
        raise
    except ValueError as error:
        raise failure(f"Error while serializing: {phrase('too large')}: {error}") from None


def _write(header: bytes, items: list[Outgoing], sink: Sink) -> None:
    write.fill([header, *range(len(items))], items, sink, Meter(0))
    sink.commit()


def save_bytes(tensors: Mapping[str, Any], metadata: Metadata = None) -> bytes:
    _write(*_prepare(tensors, metadata), sink := BytesSink())
    return sink.value()


def save_path(tensors: Mapping[str, Any], filename: Any, metadata: Metadata = None) -> None:
    path = path_of(filename)
    header, items = _prepare(tensors, metadata)
    try:
        if not os.path.exists(os.path.dirname(path) or "."):  # the original makes no folders
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        if os.path.isdir(path):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        if opening.is_special(path):
            sink = opening.open_stream(path)
        else:
            sink = FileDestination(anchored(path), path, overwrite=True, durable=False).create(path)
        with contextlib.closing(sink):
            _write(header, items, sink)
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
