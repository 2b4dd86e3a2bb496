"""`safetensors.flax`."""

from typing import Any

import jax

from tensorhaul.safetensors import _open, _serialize, safe_open

__all__ = ["load", "load_file", "safe_open", "save", "save_file"]


def save(tensors: dict[str, jax.Array], metadata: dict[str, str] | None = None) -> bytes:
    """The bytes of a file that holds `tensors`, by name, and the strings of `metadata`."""
    return _serialize.save_bytes(tensors, metadata)


def save_file(
    tensors: dict[str, jax.Array], filename: Any, metadata: dict[str, str] | None = None
) -> None:
    """Write `tensors`, by name, and the strings of `metadata` to the path `filename`.

    The file is replaced all or nothing. Raises `SafetensorError` if it cannot be written.
    """
    _serialize.save_path(tensors, filename, metadata)


def load(data: bytes) -> dict[str, jax.Array]:
    """The tensors in `data`, a file's bytes, by name.

    Raises `SafetensorError` if they are damaged.
    """
    return _open.load_bytes(data, "flax")


def load_file(filename: Any, *, backend: str = "mmap") -> dict[str, jax.Array]:
    """The tensors in the file `filename`, by name.

    `backend` is "mmap" or "pread", as for `safe_open`. Raises `SafetensorError` for a damaged file.
    """
    return _open.load_path(filename, "flax", None, backend)
