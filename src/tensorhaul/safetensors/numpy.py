"""`safetensors.numpy`."""

from typing import Any

from tensorhaul.safetensors import TensorSpec, deserialize, safe_open, serialize, serialize_file
from tensorhaul.safetensors._open import load_bytes, load_path
from tensorhaul.safetensors._serialize import Metadata, save_bytes, save_path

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


def save(tensor_dict: dict[str, Any], metadata: Metadata = None) -> bytes:
    return save_bytes(tensor_dict, metadata)


def save_file(tensor_dict: dict[str, Any], filename: Any, metadata: Metadata = None) -> None:
    save_path(tensor_dict, filename, metadata)


def load(data: bytes) -> dict[str, Any]:
    return load_bytes(data, "numpy")


def load_file(filename: Any, *, backend: str = "mmap") -> dict[str, Any]:
    return load_path(filename, "numpy", None, backend)
