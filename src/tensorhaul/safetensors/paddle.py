"""`safetensors.paddle`."""

from typing import Any

import paddle

from tensorhaul.safetensors import TensorSpec, deserialize, safe_open, serialize, serialize_file
from tensorhaul.safetensors._open import load_bytes, load_path
from tensorhaul.safetensors._serialize import (
    Metadata,
    check_contiguous,
    check_tensors,
    save_bytes,
    save_path,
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
    check_tensors(tensors, paddle.Tensor, "paddle.Tensor")
    for name, tensor in tensors.items():
        if tensor.is_dense() and tensor.size:
            check_contiguous(name, tensor)
    return tensors


def save(tensors: dict[str, Any], metadata: Metadata = None) -> bytes:
    return save_bytes(_checked(tensors), metadata)


def save_file(tensors: dict[str, Any], filename: Any, metadata: Metadata = None) -> None:
    save_path(_checked(tensors), filename, metadata)


def load(data: bytes, device: Any = "cpu") -> dict[str, Any]:
    return load_bytes(data, "paddle", device)


def load_file(filename: Any, device: Any = "cpu", *, backend: str = "mmap") -> dict[str, Any]:
    return load_path(filename, "paddle", device, backend)
