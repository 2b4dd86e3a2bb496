"""What a library's reader gives: the edits that an adapter makes to a model's parameters."""

import abc
import math
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from tensorhaul._common.text.errors import NoMatchError, UnsupportedError
from tensorhaul._common.text.messages import Advice, near, printable, quote
from tensorhaul._common.values.tensors import Shape
from tensorhaul._convert.models.model import Base, Model
from tensorhaul._lazy.tensor import LazyTensor
from tensorhaul._storage.folder import Folder


class Saved(NamedTuple):
    """A tensor that takes the place of a parameter."""

    name: str
    tensor: LazyTensor
    is_copy: bool  # whether it was trained apart from whatever the parameter is tied to


class Tokens(NamedTuple):
    """Rows that take the place of some of an embedding's."""

    name: str
    indices: Sequence[int]
    rows: LazyTensor
    follows_ties: bool


class Update(msgspec.Struct, frozen=True, kw_only=True):
    """A weight gains `scaling * up @ down`, or that transposed. The factors may be stacks."""

    name: str
    up: LazyTensor  # (out, rank)
    down: LazyTensor  # (rank, in)
    scaling: float
    has_inputs_first: bool = False
    magnitude: LazyTensor | None = None  # DoRA's length for each output
    bias: tuple[str, LazyTensor] | None = None  # a bias, and what it gains before the scaling

    def shape(self) -> Shape:
        *stack, outputs, _ = self.up.shape
        inputs = self.down.shape[-1]
        return (*stack, inputs, outputs) if self.has_inputs_first else (*stack, outputs, inputs)

    def fits(self, weight: Shape) -> bool:
        """A convolution's inputs have several axes."""
        if len(self.up.shape) > 2 or not weight:
            return weight == self.shape()
        return (weight[0], math.prod(weight[1:])) == self.shape()


class Edits(NamedTuple):
    """They are made in this order."""

    saved: list[Saved]
    tokens: list[Tokens]
    updates: list[Update]


class Adapter(abc.ABC):
    def __init__(self, name: str, folder: Folder, base_name: str | None) -> None:
        self.name = name
        self.folder = folder
        self.where = printable(name)
        self._base_hint = f", {quote(base_name)}" if base_name else ""

    @abc.abstractmethod
    def fitted_to(self, base: Base) -> tuple[Model, Edits]:
        """The model that it was trained on, and its edits in that model's names and layouts."""

    def parameter(self, model: Model, base: Base, name: str) -> str:
        """The parameter that one of its names means."""
        found = model.find(name)
        if found is None:
            raise self.lacking(model, base, name)
        return found

    def weight(self, model: Model, base: Base, name: str) -> LazyTensor:
        """The values of a parameter that is to be added to."""
        if model.is_quantized(name):
            raise self.quantized(name)
        value = model.value(name)
        if value is None:
            raise self.lacking(model, base, name)
        return value

    def lacking(self, model: Model, base: Base, name: str) -> Exception:
        if model.is_quantized(name):
            return self.quantized(name)
        return NoMatchError(
            f"{self.where} changes {quote(name)}, which the base lacks.{near(name, base.tensors)} "
            f"Merge it into the model that it was trained on{self._base_hint}. If this is that "
            f"model, it is stored under other names; {model.cure}."
        )

    def quantized(self, name: str) -> Exception:
        return UnsupportedError(
            f"{self.where}: the base's {quote(name)} is quantised; open the base with "
            + Advice("dequantize=True", "--dequantize")
        )

    def misfit(self, name: str, own: Shape, weight: Shape) -> Exception:
        return ValueError(
            f"{self.where}: its update of shape {own} does not fit {quote(name)}, of shape "
            f"{weight}. Merge it into the model that it was trained on{self._base_hint}."
        )


def swapped(matrices: LazyTensor) -> LazyTensor:
    """Each matrix transposed."""
    rank = len(matrices.shape)
    return matrices.transpose(*range(rank - 2), rank - 1, rank - 2)
