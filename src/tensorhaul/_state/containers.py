"""The containers of `into`: what they hold, and how saved values go back into them."""

import collections
import copy
import dataclasses
import types
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np

from tensorhaul._formats import structure
from tensorhaul._frameworks import registry as frameworks
from tensorhaul._frameworks.roles import Branch, Convertible, Role

NOTHING: Any = object()  # in the place of a target, where the caller has none


class _Examples(dict[Any, Any]):
    """The examples in a container whose type a checkpoint does not record."""

    def __init__(self, items: dict[Any, Any], container: Any) -> None:
        super().__init__(items)
        self.container = container


class Shared:
    """One container may stand at several places of `into`, as parameters and their average do."""

    def __init__(self, ties: Mapping[str, str]) -> None:
        self._ties = ties
        self._first: dict[int, tuple[Any, Any]] = {}  # by its id: itself, and what it gets

    def for_one_place(self, saved: Any, target: Any) -> Any:
        """The target, or a copy of it if another place has it and gets other values."""
        is_plain = isinstance(target, dict | list | collections.deque | types.SimpleNamespace)
        if not (is_plain or dataclasses.is_dataclass(target)):
            return target
        _, first_saved = self._first.setdefault(id(target), (target, saved))
        if first_saved is saved or self._values(first_saved) == self._values(saved):
            return target
        return copy.copy(target)

    def _values(self, saved: Any) -> Any:
        return structure.with_tensors(
            saved, lambda tensor: self._ties.get(tensor.name, tensor.name)
        )


def role_of(target: Any) -> Role | None:
    if target is NOTHING or type(target) in (*structure.SCALARS, dict, list, tuple, _Examples):
        return None
    return None if structure.is_named_tuple(target) else frameworks.role_of(target)


def parts(target: Any) -> dict[Any, Any]:
    if isinstance(target, collections.deque):
        return dict(enumerate(target))
    return structure.parts(target) or {}


def is_fillable(target: Any) -> bool:
    framework = None if isinstance(target, np.generic) else frameworks.of(target)
    return framework is not None and framework.writable


def holds_state(target: Any) -> bool:
    """Whether it is more than plain values, and so cannot just be replaced."""
    if target is NOTHING or type(target) in structure.SCALARS or isinstance(target, np.generic):
        return False
    if items := parts(target):
        return any(map(holds_state, items.values()))
    role = role_of(target)
    if isinstance(role, Convertible):
        return holds_state(role.value)
    if isinstance(role, Branch):
        return holds_state(role.children)
    return role is not None or frameworks.of(target) is not None


def examples(state: Any) -> Any:
    """Of an object's present state, what a restore has to go by; the rest is made anew.

    That is the objects nested in it, the types of its containers, and the tensors whose place
    over devices has to stay.
    """
    if type(state) in structure.SCALARS:
        return NOTHING
    found = {key: examples(item) for key, item in parts(state).items()}
    found = {key: item for key, item in found.items() if item is not NOTHING}
    if type(state) in (collections.deque, collections.defaultdict) or structure.is_named_tuple(
        state
    ):
        return _Examples(found, state)
    if structure.parts(state) is not None:
        return found or NOTHING
    framework = frameworks.of(state)
    if framework is not None:
        return state if framework.spread(state) or not framework.writable else NOTHING
    return NOTHING if role_of(state) is None else state


def made_anew(saved: Any, values: dict[Any, Any], target: Any) -> Any:
    """A container for an object's state, of the type that the object has there now."""
    own = target.container if isinstance(target, _Examples) else None
    if isinstance(own, collections.deque) and type(saved) is list:
        return collections.deque(values.values(), own.maxlen)
    if isinstance(own, collections.defaultdict) and type(saved) is dict:
        return collections.defaultdict(own.default_factory, values)
    if structure.is_named_tuple(own) and list(parts(own)) == list(values):
        return structure.rebuilt(own, values)
    return structure.rebuilt(saved, values)


def grouped(items: Mapping[Any, Any], wanted: Mapping[Any, Any]) -> dict[Any, Any]:
    """The saved items, with a flat checkpoint's `model.weight` under a target's `model`."""
    absent = {str(key): key for key in wanted if key not in items}
    if not absent:
        return dict(items)
    result: dict[Any, Any] = {}
    for name, item in items.items():
        prefix = _longest_prefix(name, absent) if name not in wanted else None
        if prefix is None:
            result[name] = item
        else:
            result.setdefault(absent[prefix], {})[name.removeprefix(f"{prefix}.")] = item
    return result


def _longest_prefix(name: Any, prefixes: Mapping[str, Any]) -> str | None:
    prefix = name if isinstance(name, str) else ""
    while "." in prefix:
        prefix = prefix.rpartition(".")[0]
        if prefix in prefixes:
            return prefix
    return None


def without_gaps(items: dict[Any, Any], wanted: Mapping[Any, Any]) -> dict[Any, Any]:
    """A sequence's saved items, less the None that stands where a selection left one out."""
    return {
        position: item
        for position, item in items.items()
        if item is not None or not holds_state(wanted.get(position, NOTHING))
    }


def _with_unsaved_items(values: dict[Any, Any], own: dict[Any, Any]) -> dict[Any, Any]:
    """A sequence's restored items, and the caller's tensors and objects that were not saved."""
    unsaved = [key for key, item in own.items() if key not in values and holds_state(item)]
    if not unsaved:
        return values
    kept = {position: own[position] for position in range(max(unsaved) + 1)}
    return kept | values


def put_back(saved: Any, values: dict[Any, Any], target: Any, role: Role | None) -> Any:
    """A restored container: the target itself where it can change, and holds all that was saved."""
    is_branch = isinstance(role, Branch) and not isinstance(target, dict)
    own = role.children if isinstance(role, Branch) else parts(target)
    kept = {key: values.get(key, value) for key, value in own.items()}
    if isinstance(role, Branch) and is_branch:
        takes_any_key = role.kind is not None
        return role.rebuild(kept | values if takes_any_key else kept)
    if structure.is_named_tuple(target):
        return structure.rebuilt(target, kept)
    if isinstance(target, MutableMapping) and isinstance(saved, Mapping):
        for key, value in (kept or values).items():
            target[key] = value
        values = values | kept
        return target if len(target) == len(values) else structure.rebuilt(saved, values)
    if isinstance(target, list | tuple | collections.deque) and type(saved) in (list, tuple):
        values = _with_unsaved_items(values, own)
    if isinstance(target, list | collections.deque) and not isinstance(saved, Mapping):
        target.clear()
        target.extend(values.values())
        return target
    return structure.rebuilt(saved, values)
