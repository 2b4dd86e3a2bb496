"""Flax's NNX modules and nested dicts of parameters, as models that are saved and filled."""

import functools
import operator
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, MutableSequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import listing, quote, warn
from tensorhaul._common.values.dtypes import DType
from tensorhaul._common.values.tensors import Shape, Tensor
from tensorhaul._frameworks.base import Device, Framework, numpy_dtype
from tensorhaul._frameworks.fill_target import FillTarget
from tensorhaul._frameworks.nested import spelled_twice
from tensorhaul._frameworks.roles import Model

_ARRAYS = (jax.Array, jax.ShapeDtypeStruct, np.ndarray)
_NOT_WEIGHTS = ("RngState", "Cache", "Intermediate", "Perturbation")  # of NNX's kinds of variable


class _Slot(NamedTuple):
    """A place that holds an array."""

    array: Any
    identity: Hashable  # equal under all the names of a shared one
    put: Callable[[Any], object] | None  # None if it cannot change
    is_weight: bool = True
    is_parameter: bool = False


def _nnx() -> Any:
    return sys.modules.get("flax.nnx")


def is_module(value: Any) -> bool:
    return _nnx() is not None and isinstance(value, _nnx().Module)


def _is_variable(value: Any) -> bool:
    return _nnx() is not None and isinstance(value, _nnx().Variable)


def _children(node: Any) -> Iterator[tuple[Any, Any, Callable[[Any], object] | None]]:
    """The key and the value of each of its parts, and what puts another value there."""
    if _nnx() is not None and isinstance(node, getattr(_nnx(), "Pytree", None) or _nnx().Object):
        for key, value in vars(node).items():
            yield key, value, functools.partial(setattr, node, key)
    elif isinstance(node, Mapping | list | tuple):
        is_mutable = isinstance(node, MutableMapping | MutableSequence)
        for key, value in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield key, value, functools.partial(operator.setitem, node, key) if is_mutable else None
    elif not isinstance(node, (*_ARRAYS, str)):  # it may be a dataclass or a function's arguments
        for path, value in jax.tree_util.tree_leaves_with_path(node, lambda part: part is not node):
            if path:
                yield jax.tree_util.keystr(path, simple=True), value, None


def _walk(
    node: Any, path: str = "", outer: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any, Hashable, Callable[[Any], object] | None]]:
    """Everything below a node, under every path that leads to it. NNX's own walk gives only one."""
    for key, value, put in _children(node):
        if id(value) in (*outer, id(node)):
            continue
        name = f"{path}.{key}" if path else str(key)
        if _is_boxed(value):
            put = put and functools.partial(_put_in_box, put, value)
            value = value.unbox(apply_constraint=False) if hasattr(value, "mesh") else value.unbox()
        yield name, value, (id(node), key), put
        if not _is_variable(value):
            yield from _walk(value, name, (*outer, id(node)))


def _is_boxed(value: Any) -> bool:
    """Linen wraps an array in its axes' names."""
    meta = sys.modules.get("flax.core.meta")
    return meta is not None and isinstance(value, meta.AxisMetadata)


def _put_in_box(put: Callable[[Any], object], box: Any, array: Any) -> None:
    put(box.replace_boxed(array))


def layers(model: Any) -> Iterator[tuple[str, Any]]:
    yield "", model
    yield from ((name, value) for name, value, _, _ in _walk(model) if is_module(value))


def _slots(root: Any) -> dict[str, _Slot]:
    slots: dict[str, _Slot] = {}
    for name, value, identity, put in _walk(root):
        found = {}
        if _is_variable(value):
            found = _slots_of_variable(name, value)
        elif isinstance(value, _ARRAYS):
            found = {name: _Slot(value, identity, put, is_weight=isinstance(value.dtype, np.dtype))}
        if twice := slots.keys() & found.keys():
            raise spelled_twice(min(twice))
        slots |= found
    return slots


def _slots_of_variable(name: str, variable: Any) -> dict[str, _Slot]:
    """A variable nearly always holds one array, but may hold a tree of them."""
    nnx = _nnx()
    is_weight = not isinstance(variable, tuple(getattr(nnx, kind) for kind in _NOT_WEIGHTS))
    slots = {}
    leaves = jax.tree_util.tree_leaves_with_path(variable)
    for number, (path, leaf) in enumerate(leaves):
        if isinstance(leaf, int | float | np.generic):
            leaf = jax.numpy.asarray(leaf)
        if not isinstance(leaf, _ARRAYS) or isinstance(leaf, getattr(jax, "Ref", ())):
            if not is_weight:
                continue
            raise UnsupportedError(
                f"the model's {quote(name)} holds a {type(leaf).__name__}, not an array; for "
                "references, pass `nnx.with_vars(model, ref=False, hijax=False)`"
            )
        inner = jax.tree_util.keystr(path[1:], simple=True, separator=".")
        slots[f"{name}.{inner}" if inner else name] = _Slot(
            leaf,
            identity=(id(variable), number),
            put=functools.partial(_set_leaf, variable, number),
            is_weight=is_weight,
            is_parameter=isinstance(variable, nnx.Param),
        )
    return slots


def _set_leaf(variable: Any, number: int, array: Any) -> None:
    leaves, tree = jax.tree.flatten(variable)
    leaves[number] = array
    variable.update_from_state(tree.unflatten(leaves))


def is_tree(value: Any) -> bool:
    """Whether it is a mapping with JAX's arrays, or variables, at all the ends of its branches."""
    if not isinstance(value, Mapping):
        return False
    ends = [item for _, item, _, _ in _walk(value) if not isinstance(item, Mapping | list | tuple)]
    jaxs = [item for item in ends if item is not None and not isinstance(item, np.ndarray)]
    return bool(jaxs) and all(isinstance(item, _ARRAYS) or _is_variable(item) for item in jaxs)


def weights(root: Any) -> dict[str, Any]:
    return {name: slot.array for name, slot in _slots(root).items() if slot.is_weight}


def model(module: Any) -> Model:
    return Model(
        module=module,
        state=lambda: weights(module),
        buffers=lambda: {name for name, slot in _slots(module).items() if not slot.is_parameter},
        parameters=dict,  # no optimizer holds JAX's arrays
    )


class FlaxTarget(FillTarget):
    """JAX's arrays cannot change, so each is replaced by one of the same dtype and sharding."""

    def __init__(self, framework: Framework, target: Any) -> None:
        self._slots = _slots(target)
        arrays = {name: slot.array for name, slot in self._slots.items() if slot.is_weight}
        super().__init__(framework, target, arrays)
        self.is_model = is_module(target)
        self.convention = "flax"
        self.passed_over = self._slots.keys() - arrays.keys()

    def describe(self, name: str) -> tuple[DType, Shape]:
        slot = self._slots[name]
        if slot.put is None:
            raise UnsupportedError("it is in a tuple or a frozen mapping; give lists and dicts")
        if isinstance(slot.array, jax.core.Tracer):
            raise UnsupportedError("it is traced; fill the model outside `jit`")
        return numpy_dtype(slot.array.dtype), slot.array.shape

    def key(self, name: str) -> Hashable:
        return self._slots[name].identity

    def is_placeholder(self, name: str) -> bool:
        return True

    def device_of(self, name: str) -> Device | None:
        array = self._slots[name].array
        # An array that was put nowhere in particular has to stay free to join those of any mesh.
        if not getattr(array, "committed", True) or getattr(array, "sharding", None) is None:
            return None
        sharding = array.sharding
        if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
            mesh = jax.sharding.get_mesh()  # `eval_shape` forgets the devices
            if mesh.empty:
                raise UnsupportedError(
                    f"the target's {quote(name)} has no devices; fill it under `jax.set_mesh`"
                )
            sharding = jax.sharding.NamedSharding(mesh, sharding.spec)
        return self.framework.device(sharding)

    def end(self, changed: list[str]) -> None:
        arrays = {name: self._slots[name].array for name in self.passed_over}
        if abstract := sorted(n for n in arrays if isinstance(arrays[n], jax.ShapeDtypeStruct)):
            warn(
                f"the model's {listing(abstract)} are not weights, and still have no values; give "
                "them some, as `nnx.reseed` does for generators"
            )

    def replace(self, names: list[str], tensor: Tensor) -> None:
        put = self._slots[names[0]].put
        assert put is not None
        put(tensor)
        assert isinstance(self.tensors, dict)
        for name in names:  # so that the old array is freed now
            self._slots[name] = self._slots[name]._replace(array=tensor)
            self.tensors[name] = tensor
