"""Python's and NumPy's own objects in a training state.

A file chooses among the types that are listed here, or gets its class from the caller's object.
It never names something to import.
"""

import argparse
import collections
import copy
import dataclasses
import enum
import pathlib
import random
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import quote
from tensorhaul._common.values.dtypes import BY_LABEL, NUMPY
from tensorhaul._frameworks.roles import Branch, Convertible, Role, Stateful

PYTHON = "python"  # in the place of a framework's name
_ENUM = "enum:"  # and the member's name
_NAMESPACES: dict[str, type] = {
    "Namespace": argparse.Namespace,
    "SimpleNamespace": types.SimpleNamespace,
}
_PATHS: dict[str, type[pathlib.PurePath]] = {
    "Path": type(pathlib.Path()),
    "PurePosixPath": pathlib.PurePosixPath,
    "PureWindowsPath": pathlib.PureWindowsPath,
}


def role(value: Any) -> Role | None:
    if value is random or type(value) is random.Random:
        return Stateful(value, value.getstate, value.setstate, is_repeatable=True)
    if value is np.random or isinstance(value, np.random.RandomState):
        return Stateful(value, value.get_state, value.set_state, is_repeatable=True)
    if isinstance(value, np.random.Generator):
        return _numpy_generator(value)
    if isinstance(value, type):
        return _numpy_scalar_type(value)
    if callable(getattr(value, "state_dict", None)):
        restore = getattr(value, "load_state_dict", None) or getattr(value, "set_state_dict", None)
        return Stateful(value, value.state_dict, restore)
    if isinstance(value, enum.Enum):
        return Convertible(PYTHON, f"{_ENUM}{value.name}", value.value)
    if isinstance(value, np.dtype):
        return Convertible(PYTHON, "dtype", _dtype_name(value))
    for kind, path_type in _PATHS.items():
        if type(value) is path_type:
            return Convertible(PYTHON, kind, str(value))
    for kind, namespace_type in _NAMESPACES.items():
        if isinstance(value, namespace_type):
            return _namespace(value, kind)
    is_container = isinstance(value, Mapping | list | tuple | collections.deque)
    if dataclasses.is_dataclass(value) and not is_container:
        return _dataclass(value)
    return None


def is_enum(kind: str) -> bool:
    return kind.startswith(_ENUM)


def revive(kind: str, value: Any, example: Any) -> Any:
    """The object that was stored as `value`. `example` is what the caller has in its place."""
    if is_enum(kind):
        if not isinstance(example, enum.Enum):
            return value
        return _member(type(example), kind.removeprefix(_ENUM), value)
    if kind in _NAMESPACES:
        return _NAMESPACES[kind](**value)
    if kind in _PATHS:
        return _PATHS[kind](value)
    if kind == "dtype":
        return _dtype(value)
    if kind == "scalar type":
        return _dtype(value).type
    raise UnsupportedError(f"there is no {quote(kind)}; upgrade tensorhaul to read it")


def _member(members: type[enum.Enum], name: str, value: Any) -> enum.Enum:
    """By its name, since adding a member renumbers automatic values."""
    if name in members.__members__:
        return members[name]
    if not issubclass(members, enum.Flag):
        raise ValueError(f"{members.__name__} has no member {quote(name)}")
    parts = name.split("|")
    if all(part in members.__members__ for part in parts):
        value = sum(members[part].value for part in parts)
    return members(value)


def _numpy_generator(generator: np.random.Generator) -> Stateful:
    bits = generator.bit_generator

    def restore(state: Any) -> None:
        bits.state = state

    return Stateful(generator, lambda: bits.state, restore, is_repeatable=True)


def _dtype(name: str) -> np.dtype[Any]:
    return NUMPY[BY_LABEL[name]] if name in BY_LABEL else np.dtype(name)


def _dtype_name(dtype: np.dtype[Any]) -> str:
    if dtype.name in BY_LABEL and dtype.isnative:
        return dtype.name
    if dtype.kind not in "biufcmMOSU" or np.dtype(dtype.str) != dtype:
        raise UnsupportedError(f"the dtype {dtype} has no name; store its description instead")
    return dtype.str


def _numpy_scalar_type(kind: type) -> Convertible | None:
    """Such as `numpy.float32`, which is used as a dtype."""
    if not issubclass(kind, np.generic) or kind.__name__ not in BY_LABEL:
        return None
    return Convertible(PYTHON, "scalar type", _dtype_name(np.dtype(kind)))


def _namespace(namespace: Any, kind: str) -> Branch:
    def update(attributes: dict[str, Any]) -> Any:
        vars(namespace).clear()
        vars(namespace).update(attributes)
        return namespace

    return Branch(dict(vars(namespace)), update, kind)


def _dataclass(instance: Any) -> Branch:
    def update(values: dict[str, Any]) -> Any:
        is_frozen = instance.__dataclass_params__.frozen
        updated = copy.copy(instance) if is_frozen else instance
        for name, value in values.items():
            object.__setattr__(updated, name, value)
        return updated

    names = [field.name for field in dataclasses.fields(instance)]
    values = {name: getattr(instance, name) for name in names if hasattr(instance, name)}
    return Branch(values, update)
