"""`safetensors.tensorflow`."""

from typing import Any

import tensorflow  # noqa: F401 (callers test for the framework by importing this module)

from tensorhaul.safetensors import _open, _serialize, safe_open

__all__ = ["load", "load_file", "safe_open", "save", "save_file"]


def save(tensors: dict[str, Any], metadata: dict[str, str] | None = None) -> bytes:
    return _serialize.save_bytes(tensors, metadata)


def save_file(
    tensors: dict[str, Any], filename: Any, metadata: dict[str, str] | None = None
) -> None:
    _serialize.save_path(tensors, filename, metadata)


def load(data: bytes) -> dict[str, Any]:
    return _open.load_bytes(data, "tensorflow")


def load_file(filename: Any, *, backend: str = "mmap") -> dict[str, Any]:
    return _open.load_path(filename, "tensorflow", None, backend)
