"""Takes a training state apart: its tensors by name, and the structure that they sit in."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorhaul._common.text.errors import UnstorableError, UnsupportedError
from tensorhaul._common.text.messages import printable, quote
from tensorhaul._formats import structure
from tensorhaul._formats.structure import Converted, Noted, TensorRef, joined
from tensorhaul._frameworks import registry as frameworks
from tensorhaul._frameworks.python_objects import PYTHON
from tensorhaul._frameworks.roles import Branch, Convertible, Model, Optimizer, Stateful, plain_name
from tensorhaul._lazy.tensor import LazyTensor
from tensorhaul._read.slices import Slice
from tensorhaul._write.contents import Contents
from tensorhaul._write.facts import Facts, State


def capture(state: Any, target: str) -> Contents:
    walk = _Walk(target)
    root = walk.node(state, "", 0)
    walk.name_parameters()
    described = State(root=root, scalar_weights=frozenset(walk.scalar_weights))
    return Contents(walk.tensors, Facts(state=described, buffers=frozenset(walk.buffers)))


class _Walk:
    def __init__(self, target: str) -> None:
        self._target = target
        self.tensors: dict[str, Any] = {}
        self.buffers: set[str] = set()
        self.scalar_weights: set[str] = set()
        # Of the models' parameters, by their ids. One that is shared has several.
        self._stored_names: dict[int, list[str]] = collections.defaultdict(list)
        self._optimizers: list[tuple[Optimizer, dict[str, Any]]] = []  # with their notes
        self._open_objects = 0  # whose states the walk is inside

    def name_parameters(self) -> None:
        """Note for each optimizer which tensors store its parameters, once all are known."""
        of_models = {name for names in self._stored_names.values() for name in names}
        for optimizer, notes in self._optimizers:
            # They may also be in the state by themselves, or in a state dict.
            loose_names = collections.defaultdict(list)
            for name, tensor in self.tensors.items():
                if name not in of_models:
                    loose_names[optimizer.key(tensor)].append(name)
            stored_names = [
                self._stored_names[id(parameter)] + loose_names[optimizer.key(parameter)]
                for parameter in optimizer.parameters
            ]
            if any(stored_names):
                notes[structure.STORED_NAMES] = stored_names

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
            return Converted(role.framework, role.kind, self.node(role.value, path, depth + 1))
        if frameworks.of(value) is not None or isinstance(value, Slice | LazyTensor):
            return self._tensor(value, path)
        if isinstance(role, Model | Stateful):
            return self._object(value, role, path, depth)
        if isinstance(role, Branch):
            return self._branch(value, role, path, depth)
        if isinstance(value, Mapping):
            return self._container({}, value, path, depth)
        if isinstance(value, list | tuple | collections.deque):
            return self._container(() if isinstance(value, tuple) else [], list(value), path, depth)
        raise self._refusal(
            path,
            f"is a {kind.__name__}, which cannot be stored, since nothing is pickled; store plain "
            "values in its place, or give it `state_dict` and `load_state_dict`",
        )

    def _tensor(self, tensor: Any, path: str) -> TensorRef:
        name = self._name(path)
        self.tensors[name] = tensor
        framework = frameworks.of(tensor) or frameworks.get("numpy")
        return TensorRef(name, framework.name, is_scalar=isinstance(tensor, np.generic))

    def _object(self, value: Any, role: Model | Stateful, path: str, depth: int) -> Any:
        notes = self._notes_if_nested(value)
        self._open_objects += 1
        if isinstance(role, Model):
            state = self._model(role, path, depth + 1)
        else:
            state = self.node(role.state(), path, depth + 1)
            notes |= role.notes()
        self._open_objects -= 1
        # Even empty notes mark an object's tensors as belonging together.
        if not notes and (isinstance(role, Model) or not structure.tensor_names(state)):
            return state
        noted = structure.with_notes(state, notes)
        if isinstance(role, Optimizer):
            self._optimizers.append((role, noted.notes))
        return noted

    def _notes_if_nested(self, value: Any) -> dict[str, Any]:
        """An object must not get a dict back where it had another object."""
        return {structure.NESTED: type(value).__name__} if self._open_objects else {}

    def _model(self, model: Model, path: str, depth: int) -> Any:
        self.buffers.update(joined(path, name) for name in model.buffers())
        state = self._container({}, model.state(), path, depth)
        for name in structure.tensor_names(state):
            if all(size == 1 for size in getattr(self.tensors[name], "shape", [0])):
                self.scalar_weights.add(name)
        entries = {plain_name(str(key)): item for key, item in state.items()}
        for name, parameter in model.parameters().items():
            if isinstance(entry := entries.get(plain_name(name)), TensorRef):
                self._stored_names[id(parameter)].append(entry.name)
        return state

    def _branch(self, value: Any, branch: Branch, path: str, depth: int) -> Any:
        children = self._container({}, branch.children, path, depth + 1)
        if branch.kind is not None:
            return Converted(PYTHON, branch.kind, children)
        notes = self._notes_if_nested(value) if dataclasses.is_dataclass(value) else {}
        return Noted(children, notes) if notes else children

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
        # A header is UTF-8, which has no lone surrogates. The structure keeps the true key.
        path = path.encode(errors="backslashreplace").decode()
        name = path or "tensor"
        count = 1
        while name in self.tensors:
            count += 1
            name = f"{path}#{count}"
        return name

    def _refusal(self, path: str, cause: str) -> Exception:
        where = quote(path) if path else "the state"
        return UnstorableError(f"{printable(self._target)}: {where} {cause}. Nothing was written.")


def _label(key: Any) -> Any:
    is_too_long_to_print = type(key) is int and abs(key) >> 4000
    return hex(key) if is_too_long_to_print else key
