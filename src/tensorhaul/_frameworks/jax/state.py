"""JAX's pytrees and random keys, and Flax's objects, in a training state."""

import sys
from typing import Any

import jax
import numpy as np

from tensorhaul._frameworks.base import Framework, numpy_dtype
from tensorhaul._frameworks.roles import Branch, Convertible, Role, Template

_KEY_FIELDS = ("key", "name", "idx")  # of JAX's kinds of path entry
_ScalarType = type(jax.numpy.float32)
SCALAR_TYPES = {
    value.dtype.name: value for value in vars(jax.numpy).values() if type(value) is _ScalarType
}


def role(framework: Framework, value: Any) -> Role | None:
    if isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        return _array(framework, value)
    if type(value) is _ScalarType:
        return Convertible(framework.name, "dtype", value.dtype.name)
    if (nnx := sys.modules.get("flax.nnx")) is not None:
        if isinstance(value, nnx.State):
            return Branch(nnx.to_pure_dict(value), lambda pure: _updated(nnx, value, pure))
        if isinstance(value, getattr(nnx, "Pytree", None) or nnx.Object):
            return _nnx_object(nnx, value)
    entries, node = jax.tree_util.tree_flatten_with_path(value, lambda part: part is not value)
    if jax.tree_util.treedef_is_leaf(node) and node.num_leaves:
        return None
    children = {_key(entry): child for (entry,), child in entries}
    return Branch(children, lambda new: node.unflatten([new[key] for key in children]))


def _key(entry: Any) -> Any:
    return next((getattr(entry, f) for f in _KEY_FIELDS if hasattr(entry, f)), str(entry))


def _array(framework: Framework, array: Any) -> Role | None:
    if not isinstance(array.dtype, np.dtype):
        if not isinstance(array, jax.Array):
            return None
        if not jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            return None
        kind = f"key:{jax.random.key_impl(array)}"
        return Convertible(framework.name, kind, jax.random.key_data(array))
    # An array that was put nowhere in particular has to stay free to join those of any mesh.
    sharding = array.sharding if getattr(array, "committed", True) else None
    return Template(framework, numpy_dtype(array.dtype), array.shape, framework.device(sharding))


def _updated(nnx: Any, state: Any, pure: dict[Any, Any]) -> Any:
    state = jax.tree.map(lambda leaf: leaf, state)
    nnx.replace_by_pure_dict(state, pure)
    return state


def _nnx_object(nnx: Any, value: Any) -> Branch:
    def update(pure: dict[Any, Any]) -> Any:
        nnx.update(value, _updated(nnx, nnx.state(value), pure))
        return value

    return Branch(nnx.to_pure_dict(nnx.state(value)), update)
