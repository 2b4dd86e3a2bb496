"""What a merge has to know of the model that it changes."""

import abc
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from tensorhaul._common.values.dtypes import CASTABLE
from tensorhaul._common.values.tensors import Shape
from tensorhaul._lazy.tensor import LazyTensor, LazyTensors

Config = dict[str, Any]  # a config.json

CLASSIFYING_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")


class Base(msgspec.Struct, frozen=True, kw_only=True):
    """A model as it is stored."""

    tensors: LazyTensors
    config: Config | None = None
    convention: str | None = None  # the framework whose layout it is known to have

    def holds_codes(self, names: Iterable[str]) -> bool:
        """Whether any is quantised. bitsandbytes may keep its codes in a float dtype."""
        for name in names:
            if self.tensors[name].dtype not in CASTABLE or f"{name}.absmax" in self.tensors:
                return True
        return False


class Training(msgspec.Struct, frozen=True, kw_only=True):
    """What an adapter shows of the model that it was trained on. The names are the adapter's."""

    source: str  # for messages
    task: str | None = None  # as PEFT calls it
    class_name: str | None = None
    layers: Sequence[str] = ()  # the modules that it adapts
    saved: Mapping[str, Shape] = {}  # the tensors that it holds whole
    config: Config = {}  # a config.json that lies beside it
    renames_prefix: bool = False  # whether its library has a name of its own for the body


class Change(NamedTuple):
    """A parameter's new value, or what is added to it."""

    tensor: LazyTensor
    is_added: bool = False
    is_apart: bool = True  # whether it was trained apart from whatever it is tied to


class Merged(msgspec.Struct, frozen=True, kw_only=True):
    tensors: LazyTensors
    config: Config | None
    new_tokens: int = 0  # fewer than none if a padded embedding was cut to its tokenizer
    has_trained_tokens: bool = False
    unused: Sequence[str] = ()  # stored tensors that the class in the new config has no place for


class Model(abc.ABC):
    """The model that an adapter was trained on.

    A parameter is known by the name that `find` gives. Buffers count as parameters.
    """

    cure: str  # what to do when `find` fails for the right base

    @abc.abstractmethod
    def find(self, name: str) -> str | None:
        """The parameter that an adapter's name means. One that the adapter saves may be new."""

    @abc.abstractmethod
    def parameters_of(self, module: str) -> list[str]:
        """The last parts of the names of a module's own parameters."""

    @abc.abstractmethod
    def value(self, name: str) -> LazyTensor | None:
        """As it is in memory after the base is loaded. None if the base does not give it."""

    @abc.abstractmethod
    def is_quantized(self, name: str) -> bool:
        """Whether the base has codes for it. `name` may be one that `find` did not find."""

    @abc.abstractmethod
    def ties_of(self, name: str) -> Sequence[str]:
        """The names under which it is one tensor, its own included."""

    @abc.abstractmethod
    def is_input_embedding(self, name: str) -> bool: ...

    @abc.abstractmethod
    def has_inputs_first(self, name: str) -> bool | None:
        """Whether a matrix, or each of a stack, is (in, out). None if that is not known."""

    def does_more(self, name: str) -> bool:
        """Whether a weight's layer is known to do more than apply it."""
        return False

    @abc.abstractmethod
    def knows_order(self) -> bool:
        """Whether `parameters_of` gives the module's own order."""

    @abc.abstractmethod
    def merged(self, changes: Mapping[str, Change]) -> Merged:
        """The stored form of the changed model. Names that stay tied share one `Change`."""
