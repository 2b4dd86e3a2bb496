"""`safetensors.numpy`."""

from typing import Any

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


def save(tensor_dict: dict[str, Any], metadata: dict[str, str] | None = None) -> bytes:
    return _serialize.save_bytes(tensor_dict, metadata)


def save_file(
    tensor_dict: dict[str, Any], filename: Any, metadata: dict[str, str] | None = None
) -> None:
    _serialize.save_path(tensor_dict, filename, metadata)


def load(data: bytes) -> dict[str, Any]:
    return _open.load_bytes(data, "numpy")


def load_file(filename: Any, *, backend: str = "mmap") -> dict[str, Any]:
    return _open.load_path(filename, "numpy", None, backend)
