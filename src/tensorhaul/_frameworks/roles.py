"""What an object in a training state is to a save and a restore."""

import abc
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import msgspec

from tensorhaul._common.text.messages import quote
from tensorhaul._common.values.dtypes import DType
from tensorhaul._common.values.tensors import Shape
from tensorhaul._frameworks.base import Device, Framework

KIND = "kind"  # in the notes of an optimizer or a scheduler: its class
BY_HAND = "to take it all the same, leave it out of `into`, and load its part of the result by hand"
Undo = Callable[[], object]


class Model(msgspec.Struct, frozen=True):
    """A module or a layer. Its tensors are filled in place, as by `load_into`."""

    module: Any
    state: Callable[[], dict[str, Any]]
    buffers: Callable[[], set[str]]  # which may differ between data-parallel ranks
    parameters: Callable[[], dict[str, Any]]  # the objects that optimizers hold, under every name


class Branch(msgspec.Struct, frozen=True):
    """A container of another type than Python's own: a dataclass, or a node of a JAX pytree."""

    children: dict[Any, Any]
    rebuild: Callable[[dict[Any, Any]], Any]
    # For one that takes any keys, and can be made without an example: its kind of plain value.
    kind: str | None = None


class Template(msgspec.Struct, frozen=True):
    """A tensor that cannot be filled, and says what the one that replaces it is like."""

    framework: Framework
    dtype: DType
    shape: Shape
    device: Device | None


class Convertible(msgspec.Struct, frozen=True):
    """A value that is stored as `value`, from which the named framework makes it again."""

    framework: str
    kind: str
    value: Any


class Stateful:
    """An object that gives its state, and takes it back."""

    def __init__(
        self,
        owner: Any,
        state: Callable[[], Any],
        restore: Callable[[Any], object] | None,
        is_repeatable: bool = False,
    ) -> None:
        """`is_repeatable` if it is known to depend on nothing, and may be restored twice."""
        self.owner = owner
        self.state = state
        self.is_repeatable = is_repeatable
        self._restore = restore

    def is_independent(self) -> bool:
        """Whether its restore is known to use nothing else, whatever the object holds."""
        return False

    def notes(self) -> dict[str, Any]:
        """Plain values that `check` will need, beside the state."""
        return {}

    def check(self, saved: Any, notes: Mapping[str, Any]) -> None:
        """Raise ValueError if the state does not fit. It has a `TensorInfo` for each tensor."""
        if self._restore is None:
            raise ValueError("it has no `load_state_dict` or `set_state_dict`")

    def restore(self, state: Any) -> None:
        assert self._restore is not None
        self._restore(state)


class SavedParameter(msgspec.Struct, frozen=True, kw_only=True):
    """What a saved optimizer's state says of one of its parameters."""

    name: str | None = None  # as its model calls it
    position: int | None  # of the optimizer's parameter that takes it, if no name decides
    shapes: frozenset[Shape] = frozenset()  # of the tensors that are kept for it


class Optimizer(Stateful, abc.ABC):
    """An object whose state belongs to parameters, which the saved one may list in another order.

    A restore calls `check`, `saved_parameters`, `prepare`, `follow` and `restore`, in that order.
    """

    parameters: list[Any]
    names: list[str | None]  # that the optimizer itself has for them
    groups: list[int]  # the number of each one's group

    def key(self, tensor: Any) -> Hashable:
        """Equal for a parameter and for what a state dict has in its place."""
        return id(tensor)

    @abc.abstractmethod
    def saved_parameters(self, saved: Any, notes: Mapping[str, Any]) -> list[SavedParameter]: ...

    @abc.abstractmethod
    def prepare(self, saved: Any, notes: Mapping[str, Any], positions: list[int]) -> Any:
        """The tensors and objects to fill, nested as `saved` is; the rest is made anew.

        `positions` has, for each saved parameter, that of the parameter that takes its state.
        Raises ValueError if the state does not fit.
        """

    def undo_prepare(self) -> None:
        """Take back whatever `prepare` changed, even if it failed half way."""

    def follow(self, replaced: Mapping[int, Any]) -> None:
        """A model's placeholders, known by their ids, have given way to these tensors."""


Role = Model | Branch | Template | Convertible | Stateful


def library_class(value: Any, package: str, base: type) -> str:
    """The name of the nearest of a value's classes that a library defines, or else of its own."""
    for kind in type(value).__mro__:
        if kind is not base and kind.__module__.startswith(f"{package}."):
            return kind.__name__
    return type(value).__name__


def check_kind(own: str, saved: Any) -> None:
    """Raise unless the saved class is the same, or was not recorded."""
    if saved not in (None, own):
        raise another_kind(f"it is {quote(own)}, and the saved one {quote(saved)}")


def another_kind(difference: str) -> ValueError:
    return ValueError(f"the saved one is of another kind: {difference}; {BY_HAND}")


def plain_name(name: str) -> str:
    """A parameter's name without the parts that compiling, sharding and checkpointing add."""
    parts = name.split(".")
    return ".".join(p for p in parts if p != "_orig_mod" and not p.endswith("_wrapped_module"))
