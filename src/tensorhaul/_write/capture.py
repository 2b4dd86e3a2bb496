"""Takes a training state apart: its tensors by name, and the structure that they sit in."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorhaul._common.errors import UnsupportedError
from tensorhaul._common.messages import printable, quote
from tensorhaul._formats import structure
from tensorhaul._formats.structure import Converted, Noted, TensorRef, joined
from tensorhaul._frameworks import registry as frameworks
from tensorhaul._frameworks.roles import Branch, Convertible, Model, Stateful
from tensorhaul._read.lazy import LazyTensor
from tensorhaul._read.slices import Slice
from tensorhaul._write.contents import Contents
from tensorhaul._write.facts import Facts, State


def capture(state: Any, target: str) -> Contents:
    walk = _Walk(target)
    root = walk.node(state, "", 0)
    described = State(root=root, scalar_weights=frozenset(walk.scalar_weights))
    return Contents(walk.tensors, Facts(state=described, buffers=frozenset(walk.buffers)))


class _Walk:
    def __init__(self, target: str) -> None:
        self._target = target
        self.tensors: dict[str, Any] = {}
        self.buffers: set[str] = set()
        self.scalar_weights: set[str] = set()

    def node(self, value: Any, path: str, depth: int) -> Any:
        kind = type(value)
        if kind in structure.SCALARS:
            return bytearray(value) if kind is bytearray else value
        if depth > structure.MAX_DEPTH:
            raise self._refusal(path, f"is nested over {structure.MAX_DEPTH} levels, or in itself")
        if kind in (set, frozenset):
            return kind(self._key(member, path, depth) for member in value)
        if kind in structure.MAPPINGS or kind in structure.SEQUENCES:
            return self._container(value, value, path, depth)
        if structure.is_named_tuple(value):
            like = structure.named_tuple(kind.__name__, value._fields)._make(value)
            return self._container(like, value, path, depth)
        try:
            role = frameworks.role_of(value)
        except UnsupportedError as error:
            raise self._refusal(path, f"cannot be stored: {error}") from None
        if isinstance(role, Convertible):
            return Converted(role.framework.name, role.kind, self.node(role.value, path, depth + 1))
        if (framework := frameworks.of(value)) is not None or isinstance(value, Slice | LazyTensor):
            name = self._name(path)
            self.tensors[name] = value
            return TensorRef(
                name, (framework or frameworks.get("np")).name, isinstance(value, np.generic)
            )
        if isinstance(role, Model):
            self.buffers.update(joined(path, name) for name in role.buffers())
            state = self._container({}, role.state(), path, depth)
            for name in structure.tensor_names(state):
                if all(size == 1 for size in getattr(self.tensors[name], "shape", [0])):
                    self.scalar_weights.add(name)
            return state
        if isinstance(role, Stateful):
            state, notes = self.node(role.state(), path, depth + 1), role.notes()
            return state if notes is None else Noted(state, notes)
        if isinstance(role, Branch) or isinstance(value, Mapping):
            return self._container(
                {}, role.children if isinstance(role, Branch) else value, path, depth
            )
        if isinstance(value, list | tuple | collections.deque):
            return self._container(() if isinstance(value, tuple) else [], list(value), path, depth)
        raise self._refusal(
            path,
            f"is a {kind.__name__}, which cannot be stored, since nothing is pickled; store plain "
            "values in its place, or give it `state_dict` and `load_state_dict`",
        )

    def _container(self, like: Any, value: Any, path: str, depth: int) -> Any:
        items = {
            self._key(key, path, depth): self.node(item, joined(path, _label(key)), depth + 1)
            for key, item in (structure.parts(value) or {}).items()
        }
        return structure.rebuilt(like, items)

    def _key(self, key: Any, path: str, depth: int) -> Any:
        if type(key) in (tuple, frozenset) and depth < structure.MAX_DEPTH:
            return type(key)(self._key(part, path, depth + 1) for part in key)
        if isinstance(key, np.integer):
            return int(key)
        if type(key) not in structure.SCALARS:
            cause = f"has a key or member that is a {type(key).__name__}; use text or numbers"
            raise self._refusal(path, cause)
        return key

    def _name(self, path: str) -> str:
        """The paths `a.b` and `a`, `b` make one name, which the structure tells apart."""
        name, count = path or "tensor", 1
        while name in self.tensors:
            count += 1
            name = f"{path}#{count}"
        return name

    def _refusal(self, path: str, cause: str) -> Exception:
        where = quote(path) if path else "the state"
        return UnstorableError(f"{printable(self._target)}: {where} {cause}. Nothing was written.")


class UnstorableError(UnsupportedError, TypeError):
    pass


def _label(key: Any) -> Any:
    return (
        hex(key) if type(key) is int and abs(key) >> 4000 else key
    )  # or Python refuses to print it
