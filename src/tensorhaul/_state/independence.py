"""Tells which objects can be restored before the rest of a state without noticing."""

import collections
import enum
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._formats import structure
from tensorhaul._frameworks import registry as frameworks
from tensorhaul._frameworks.base import Framework
from tensorhaul._frameworks.roles import Convertible, Model, Optimizer, Stateful

_MOST_VALUES = 100_000  # that are looked at in one object, which may hold a whole data set
_MAPPINGS = (*structure.MAPPINGS, collections.defaultdict)
_SEQUENCES = (*structure.SEQUENCES, collections.deque)


class Independence:
    """An object is independent if all that it holds is understood, and no other step changes it."""

    def __init__(self, is_filled: Callable[[Framework, Any], bool]) -> None:
        """`is_filled` says whether a tensor shares memory with one that the restore fills."""
        self._is_filled = is_filled
        self._changing: dict[int, Any] = {}

    def add_changing(self, values: Iterable[Any]) -> None:
        """Note containers and tensors of `into`, which are restored late."""
        self._changing.update((id(value), value) for value in values)

    def holds_for(self, role: Stateful) -> bool:
        if role.is_repeatable or role.is_independent():
            return True
        waiting = _attributes(role.owner)
        if waiting is None:
            return False

        seen = {id(role.owner)}
        count = 0
        while waiting:
            value = waiting.pop()
            if type(value) in structure.SCALARS or id(value) in seen:
                continue
            seen.add(id(value))
            held = self._held_by(value)
            if held is None:
                return False
            count += len(held)
            if count > _MOST_VALUES:
                return False
            waiting += held
        return True

    def _held_by(self, value: Any) -> list[Any] | None:
        """The values that it leads to, or None if it may lead to the rest of the state."""
        if id(value) in self._changing:
            return None
        if type(value) in _MAPPINGS:
            return [*value.keys(), *value.values()]
        if type(value) in _SEQUENCES or structure.is_named_tuple(value):
            return list(value)
        if isinstance(value, enum.Enum | np.generic):
            return []
        if (framework := frameworks.of(value)) is not None:
            return [] if self._is_own_tensor(framework, value) else None

        try:
            role = frameworks.role_of(value)
        except UnsupportedError:
            return None
        if isinstance(role, Model | Optimizer):
            return None
        is_generator = isinstance(role, Stateful) and role.is_repeatable
        if is_generator or isinstance(role, Convertible):
            return []
        return _attributes(value)

    def _is_own_tensor(self, framework: Framework, tensor: Any) -> bool:
        if not framework.writable:
            return True
        if getattr(tensor, "requires_grad", False) or not getattr(tensor, "stop_gradient", True):
            return False
        if getattr(tensor, "is_meta", False) or framework.spread(tensor):
            return False
        try:
            framework.describe(tensor)
        except UnsupportedError:  # such as a sparse one, whose memory cannot be compared
            return False
        return not self._is_filled(framework, tensor)


def _attributes(value: Any) -> list[Any] | None:
    """None unless they are all that it holds, which is not so of a function or an extension."""
    kind: Any = type(value)
    is_ordinary = kind.__new__ is object.__new__ or kind is types.SimpleNamespace
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    if not is_ordinary or has_slots or not hasattr(value, "__dict__"):
        return None
    return list(vars(value).values())
