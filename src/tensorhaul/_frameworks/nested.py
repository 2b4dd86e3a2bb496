"""Nested dicts of NumPy's arrays, which Flax's parameters are once they have left the device."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import quote

_DEEPEST = 100


def arrays_by_path(tree: Any, path: str = "", depth: int = 0) -> dict[str, Any] | None:
    """The arrays under their keys joined by dots; None if it holds anything else."""
    if isinstance(tree, np.ndarray):
        return {path: tree}
    if not isinstance(tree, Mapping) or depth > _DEEPEST:
        return None
    arrays: dict[str, Any] = {}
    for key, item in tree.items():
        found = arrays_by_path(item, f"{path}.{key}" if path else str(key), depth + 1)
        if found is None:
            return None
        if twice := arrays.keys() & found.keys():
            raise spelled_twice(min(twice))
        arrays |= found
    return arrays


def spelled_twice(name: str) -> Exception:
    return UnsupportedError(f"two of its paths are both spelled {quote(name)}; rename one")
