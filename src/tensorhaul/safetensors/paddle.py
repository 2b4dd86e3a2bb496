"""`safetensors.paddle`."""

from typing import Any

import paddle

from tensorhaul.safetensors import (
    TensorSpec,
    _open,
    _serialize,
    deserialize,
    safe_open,
    serialize,
    serialize_file,
)

__all__ = [
    "TensorSpec",
    "deserialize",
    "load",
    "load_file",
    "safe_open",
    "save",
    "save_file",
    "serialize",
    "serialize_file",
]


def _checked(tensors: dict[str, Any]) -> dict[str, Any]:
    _serialize.check_tensors(tensors, paddle.Tensor, "paddle.Tensor")
    for name, tensor in tensors.items():
        if tensor.is_dense() and tensor.size:
            _serialize.check_contiguous(name, tensor)
    return tensors


def save(tensors: dict[str, Any], metadata: dict[str, str] | None = None) -> bytes:
    return _serialize.save_bytes(_checked(tensors), metadata)


def save_file(
    tensors: dict[str, Any], filename: Any, metadata: dict[str, str] | None = None
) -> None:
    _serialize.save_path(_checked(tensors), filename, metadata)


def load(data: bytes, device: Any = "cpu") -> dict[str, Any]:
    return _open.load_bytes(data, "paddle", device)


def load_file(filename: Any, device: Any = "cpu", *, backend: str = "mmap") -> dict[str, Any]:
    return _open.load_path(filename, "paddle", device, backend)
