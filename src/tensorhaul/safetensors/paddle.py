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


def _checked(tensors: dict[str, paddle.Tensor]) -> dict[str, paddle.Tensor]:
    _serialize.check_tensors(tensors, paddle.Tensor, "paddle.Tensor")
    for name, tensor in tensors.items():
        if tensor.is_dense() and tensor.size:
            _serialize.check_contiguous(name, tensor)
    return tensors


def save(tensors: dict[str, paddle.Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """The bytes of a file that holds `tensors`, by name, and the strings of `metadata`."""
    return _serialize.save_bytes(_checked(tensors), metadata)


def save_file(
    tensors: dict[str, paddle.Tensor], filename: Any, metadata: dict[str, str] | None = None
) -> None:
    """Write `tensors`, by name, and the strings of `metadata` to the path `filename`.

    The file is replaced all or nothing. Raises `SafetensorError` if it cannot be written.
    """
    _serialize.save_path(_checked(tensors), filename, metadata)


def load(data: bytes, device: Any = "cpu") -> dict[str, paddle.Tensor]:
    """The tensors in `data`, a file's bytes, by name on `device`.

    Raises `SafetensorError` if they are damaged.
    """
    return _open.load_bytes(data, "paddle", device)


def load_file(
    filename: Any, device: Any = "cpu", *, backend: str = "mmap"
) -> dict[str, paddle.Tensor]:
    """The tensors in the file `filename`, by name on `device`.

    `backend` is "mmap" or "pread", as for `safe_open`. Raises `SafetensorError` for a damaged file.
    """
    return _open.load_path(filename, "paddle", device, backend)
