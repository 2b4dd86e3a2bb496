"""What an object in a training state is to a save and a restore."""

import random
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np

from tensorhaul._common.dtypes import DType
from tensorhaul._common.tensors import Shape
from tensorhaul._frameworks.base import Device, Framework


class Model(msgspec.Struct, frozen=True):
    """A module or a layer. Its tensors are filled in place, as by `load_into`."""

    module: Any
    state: Callable[[], dict[str, Any]]
    buffers: Callable[[], set[str]]  # which may differ between data-parallel ranks
    restore_extras: Callable[[dict[str, Any]], object]  # the entries that are no tensors


class Branch(msgspec.Struct, frozen=True):
    """A container of another library's, such as a node of a JAX pytree."""

    children: dict[Any, Any]
    rebuild: Callable[[dict[Any, Any]], Any]


class Template(msgspec.Struct, frozen=True):
    """A tensor that cannot be filled, and says what the one that replaces it is like."""

    framework: Framework
    dtype: DType
    shape: Shape
    device: Device | None


class Convertible(msgspec.Struct, frozen=True):
    """A value that is stored as `value`, from which `Framework.revive` makes it again."""

    framework: Framework
    kind: str
    value: Any


class Stateful:
    """An object that gives its state, and takes it back."""

    def __init__(self, state: Callable[[], Any], restore: Callable[[Any], object] | None) -> None:
        self.state, self._restore = state, restore

    def notes(self) -> Any:
        """Plain values that `targets` will need, beside the state."""
        return None

    def targets(self, saved: Any, notes: Any) -> Any:
        """Tensors to fill, in dicts with the keys and positions of `saved`; the rest is made anew.

        `saved` has a `TensorInfo` for each tensor. Raises ValueError if it does not fit. None
        leaves it to the caller, which takes the distributed tensors of `state()`.
        """
        if self._restore is None:
            raise ValueError("it has no `load_state_dict` or `set_state_dict`")
        return None

    def follow(self, replaced: Mapping[int, Any]) -> None:
        """A model's placeholders, known by their ids, have given way to these tensors."""

    def restore(self, state: Any) -> None:
        assert self._restore is not None
        self._restore(state)


Role = Model | Branch | Template | Convertible | Stateful


def common_role(value: Any) -> Stateful | None:
    """For the objects that belong to no framework."""
    if value is random or type(value) is random.Random:
        return Stateful(value.getstate, value.setstate)
    if value is np.random or isinstance(value, np.random.RandomState):
        return Stateful(value.get_state, value.set_state)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return Stateful(lambda: bits.state, lambda state: setattr(bits, "state", state))
    if callable(getattr(value, "state_dict", None)) and not isinstance(value, type):
        restore = getattr(value, "load_state_dict", None) or getattr(value, "set_state_dict", None)
        return Stateful(value.state_dict, restore)
    return None
