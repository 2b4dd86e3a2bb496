"""`safetensors.numpy`."""

from typing import Any

from numpy.typing import NDArray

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


def save(tensor_dict: dict[str, NDArray[Any]], metadata: dict[str, str] | None = None) -> bytes:
    """The bytes of a file that holds `tensor_dict`, by name, and the strings of `metadata`."""
    return _serialize.save_bytes(tensor_dict, metadata)


def save_file(
    tensor_dict: dict[str, NDArray[Any]], filename: Any, metadata: dict[str, str] | None = None
) -> None:
    """Write `tensor_dict`, by name, and the strings of `metadata` to the path `filename`.

    The file is replaced all or nothing. Raises `SafetensorError` if it cannot be written.
    """
    _serialize.save_path(tensor_dict, filename, metadata)


def load(data: bytes) -> dict[str, NDArray[Any]]:
    """The tensors in `data`, a file's bytes, by name.

    Raises `SafetensorError` if they are damaged.
    """
    return _open.load_bytes(data, "numpy")


def load_file(filename: Any, *, backend: str = "mmap") -> dict[str, NDArray[Any]]:
    """The tensors in the file `filename`, by name.

    `backend` is "mmap" or "pread", as for `safe_open`. Raises `SafetensorError` for a damaged file.
    """
    return _open.load_path(filename, "numpy", None, backend)
