"""`safetensors.mlx`."""

from typing import Any

import mlx.core  # noqa: F401 (callers test for the framework by importing this module)

from tensorhaul.safetensors import safe_open
from tensorhaul.safetensors._open import load_bytes, load_path
from tensorhaul.safetensors._serialize import save_bytes as save
from tensorhaul.safetensors._serialize import save_path as save_file

__all__ = ["load", "load_file", "safe_open", "save", "save_file"]


def load(data: bytes) -> dict[str, Any]:
    return load_bytes(data, "mlx")


def load_file(filename: Any, *, backend: str = "mmap") -> dict[str, Any]:
    return load_path(filename, "mlx", None, backend)
