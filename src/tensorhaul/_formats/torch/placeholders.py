"""Finds the placeholders that DeepSpeed's ZeRO stage 3 saves in the place of a model's weights."""

import contextlib
import math
from typing import Any

import msgspec

from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import printable, quote
from tensorhaul._common.values.tensors import Shape
from tensorhaul._formats.base import Table, damaged_tensor
from tensorhaul._formats.pickle.objects import storable
from tensorhaul._formats.pickle.stand_ins import sizes
from tensorhaul._formats.stored_tensor import StoredTensor

_CAUSE = "is a placeholder: DeepSpeed's ZeRO stage 3 keeps its values in the ranks' other files"
_CURE = "Open the folder that holds them all, or leave it out if no optimizer had it."


def refusing_placeholders(table: Table, root: Any) -> Table:
    """The table of a pickle, in which any such placeholder is listed but cannot be read."""
    module = _entry(root, "module")
    if type(module) is not dict:
        return table
    shapes = _parameter_shapes(root)
    stage = _entry(_entry(_entry(root, "ds_config"), "zero_optimization"), "stage")
    buffers = root.get("buffer_names")
    buffer_names = {name for name in buffers if type(name) is str} if type(buffers) is list else ()
    refused = {}
    for key in module:
        tensor = table.tensors.get(storable(f"module.{key}")) if type(key) is str else None
        if tensor is None:
            continue
        if key in shapes:
            # Early releases left one value in a placeholder, and later ones none.
            count = math.prod(tensor.shape)
            is_placeholder = count <= 1 and count < math.prod(shapes[key])
        else:
            # Some releases record no shape for a frozen or a shared parameter.
            is_placeholder = stage == 3 and tensor.shape == (0,) and key not in buffer_names
        if is_placeholder:
            refused[tensor.name] = _refused(tensor, shapes.get(key, tensor.shape))
    if not refused:
        return table
    ties = {name: first for name, first in table.ties.items() if first not in refused}
    return msgspec.structs.replace(table, tensors={**table.tensors, **refused}, ties=ties)


def _entry(mapping: Any, key: str) -> Any:
    return mapping.get(key) if type(mapping) is dict else None


def _parameter_shapes(root: dict[Any, Any]) -> dict[str, Shape]:
    """The true shapes that the file records."""
    trained = root.get("param_shapes")
    groups = trained if type(trained) is list else [trained]
    shapes = {}
    for group in (*groups, root.get("frozen_param_shapes")):
        for name, shape in group.items() if type(group) is dict else ():
            with contextlib.suppress(ValueError):  # another program's use of the same key
                shapes[name] = sizes(shape)
    shared = root.get("shared_params")
    for alias, name in shared.items() if type(shared) is dict else ():
        if type(name) is str and name in shapes:
            shapes[alias] = shapes[name]
    return shapes


def _refused(tensor: StoredTensor, shape: Shape) -> StoredTensor:
    message = f"{printable(tensor.file)}: tensor {quote(tensor.name)} {_CAUSE}. {_CURE}"
    error = UnsupportedError(message)
    return damaged_tensor(tensor.name, tensor.dtype, shape, tensor.file, error, f"it {_CAUSE}")
