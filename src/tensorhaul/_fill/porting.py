"""`convention=`: between a model's tensors and those of its twin in the other framework."""

import collections
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import listing, printable, quote, warn
from tensorhaul._common.values.tensors import Shape
from tensorhaul._fill import kernels
from tensorhaul._formats import annotations
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._frameworks import conventions, flax_convention
from tensorhaul._frameworks import registry as frameworks
from tensorhaul._frameworks.conventions import Counterpart, Kernel, Side
from tensorhaul._frameworks.fill_target import FillTarget
from tensorhaul._frameworks.flax_convention import FLAX
from tensorhaul._lazy.joining import concatenate
from tensorhaul._lazy.tensor import LazyTensor, as_lazy
from tensorhaul._read.leaves import expression_of

# Flax's random generators, which `save_state` stores with a model, have no twin.
_RANDOM_STATE = re.compile(r"(?s)(.*\.)?rngs\.(.*\.)?(count|key)")


def counterparts_of(
    model: Any, tensors: Mapping[str, Any], theirs: str, stored: Collection[str] = ()
) -> list[Counterpart]:
    """How a model's tensors lie in another convention. `stored` has a checkpoint's names in it."""
    framework = frameworks.of_model(model)
    own = framework.convention
    shapes = {name: _shape(tensor) for name, tensor in tensors.items()}
    layers = list(framework.layers(model))
    found = conventions.refusals_of_graphs(layers, shapes, theirs) if own == "torch" else []
    if FLAX in (own, theirs):
        return found + flax_convention.counterparts(own, theirs, layers, shapes, stored)
    return found + conventions.counterparts(own, layers, shapes)


def _shape(tensor: Any) -> tuple[int, ...]:
    try:
        return tuple(getattr(tensor, "shape", ()))
    except RuntimeError:  # a lazy module's has none yet
        return ()


def for_model(catalog: Catalog, holder: FillTarget, convention: str) -> tuple[Catalog, set[str]]:
    """The checkpoint in the model's layout, and the names that `convention` does not store."""
    if convention == holder.convention:
        return catalog, set()
    _warn_if_labelled_otherwise(catalog, convention)
    counterparts = counterparts_of(holder.target, holder.tensors, convention, catalog.tensors)
    not_stored = {name for own, other, *_ in counterparts if not other.names for name in own.names}
    _warn_of_doubts([e for e in counterparts if e.doubt and e.other.names[0] in catalog.tensors])
    _check_portable(catalog, counterparts)
    if FLAX in (convention, holder.convention):
        _check_for_flax(catalog, counterparts, convention)
    if convention == FLAX:
        weights = [name for name in catalog.tensors if not _RANDOM_STATE.fullmatch(name)]
        catalog = catalog.renamed(dict(zip(weights, weights, strict=True)))
    return _as_the_models(catalog, counterparts, holder.convention == FLAX), not_stored


def as_its_library_loads(catalog: Catalog, transposed: Collection[str]) -> Catalog:
    """The checkpoint with these matrices transposed, and no others."""
    sides = [Side((name,), shape=None) for name in transposed]
    counterparts = [Counterpart(side, side, transposed=True) for side in sides]
    return _as_the_models(catalog, counterparts, is_flax=False)


def _warn_if_labelled_otherwise(catalog: Catalog, convention: str) -> None:
    recorded = annotations.convention(catalog.metadata, catalog.name)
    labelled = recorded or annotations.labelled_convention(catalog.metadata)
    if labelled not in (None, convention):
        warn(
            f"{printable(catalog.name)}: it is ported as {convention}'s, but its metadata says "
            f"that it is {labelled}'s; convention= names the checkpoint's layout, not the model's",
            UserWarning,
        )


def _warn_of_doubts(counterparts: Sequence[Counterpart]) -> None:
    names: dict[str, list[str]] = collections.defaultdict(list)
    for entry in counterparts:
        if entry.doubt:
            names[entry.doubt] += entry.own.names
    for doubt, its_names in names.items():
        warn(f"for {listing(its_names)}, {doubt}; no shape shows whether it has", UserWarning)


def _check_portable(catalog: Catalog, counterparts: Sequence[Counterpart]) -> None:
    for entry in counterparts:
        if entry.refusal and entry.other.names[0] in catalog.tensors:
            raise UnsupportedError(
                f"{printable(catalog.name)}: {_refusal(entry)}. Nothing was changed; to load the "
                "rest, pass exclude= and strict=False."
            )


def _check_for_flax(catalog: Catalog, counterparts: Sequence[Counterpart], theirs: str) -> None:
    """Raise if a tensor that the checkpoint has would fill the model without being ported."""
    stored = catalog.tensors
    expected = {name for entry in counterparts for name in entry.other.names}
    for entry in counterparts:
        for name in entry.own.names:
            if name in stored and name not in expected and entry.other.names:
                raise ValueError(
                    f"{printable(catalog.name)}: it has {quote(name)}, where {theirs} has "
                    f"{listing(entry.other.names)}. Nothing was changed; check convention=."
                )


def _refusal(entry: Counterpart) -> str:
    return f"{quote(entry.own.names[0])} cannot be ported: {entry.refusal}"


def _as_the_models(catalog: Catalog, counterparts: Sequence[Counterpart], is_flax: bool) -> Catalog:
    """The other framework's checkpoint, as the model would have saved it."""
    stored = catalog.tensors
    made: dict[str, StoredTensor] = {}
    used: set[str] = set()
    for entry in counterparts:
        own, other = entry.own, entry.other
        if not all(name in stored for name in other.names):
            continue
        used.update(other.names)
        if not other.names or any(name in made for name in own.names):
            continue
        first = stored[other.names[0]]
        given = [LazyTensor(expression_of(catalog, stored[name])) for name in other.names]
        try:
            _check_axes(first.shape, other.shape)
            tensors = _ported(given, entry, own, to_flax=is_flax)
        except ValueError as error:
            raise ValueError(
                f"{printable(first.file)}: tensor {quote(first.name)} {error}. Nothing was "
                "changed; check convention=, and that the model fits the checkpoint."
            ) from None
        for name, tensor in zip(own.names, tensors, strict=False):
            if tensor is given[0]:  # only its name differs, so it can still be read straight in
                made[name] = msgspec.structs.replace(first, name=name)
            else:
                expression = tensor._expression
                made[name] = StoredTensor.computed(name, expression, first.file, first.offset)
    kept = {name: tensor for name, tensor in stored.items() if name not in used}
    ties = {a: b for a, b in catalog.ties.items() if used.isdisjoint((a, b))}
    return catalog.showing(kept | made, ties)


def _check_axes(stored: Shape, expected: Shape | None) -> None:
    """The model's side is flat, so afterwards nothing would show which axis the values follow."""
    if expected and -1 not in expected and len(stored) == len(expected) and stored != expected:
        raise ValueError(
            f"has shape {stored}, where the model's twin has {expected}; under weight norm, "
            "a Linear's dim=0 in torch is dim=1 in Paddle"
        )


def as_the_others(model: Any, state: Mapping[str, Any], theirs: str) -> dict[str, Any]:
    """A model's state, as its twin would have it."""
    counterparts = [entry for entry in counterparts_of(model, state, theirs) if entry.is_saved]
    _warn_of_doubts(counterparts)
    made: dict[str, dict[str, Any]] = {n: {} for entry in counterparts for n in entry.own.names}
    for entry in counterparts:
        own, other = entry.own, entry.other
        if entry.refusal:
            raise UnsupportedError(f"{_refusal(entry)}. Nothing was written.")
        if own.names and other.names:
            given = [state[name] for name in own.names]
            framework = frameworks.of(given[0])
            # A distributed tensor's own operations keep track of where its parts are.
            is_spread = framework is not None and framework.spread(given[0]) is not None
            changes = entry.transposed or entry.kernel or other.shape
            if not is_spread and (changes or len(given) != len(other.names)):
                given = list(map(as_lazy, given))
            tensors = _ported(given, entry, other, to_flax=theirs == FLAX)
            made[own.names[0]].update(zip(other.names, tensors, strict=True))
    result: dict[str, Any] = {}
    for name, tensor in state.items():
        for new, value in made.get(name, {name: tensor}).items():
            result.setdefault(new, value)
    return result


def _ported(tensors: list[Any], entry: Counterpart, wanted: Side, to_flax: bool) -> list[Any]:
    """The tensors of the `wanted` side of a counterpart, from those of its other side."""
    kernel = entry.kernel
    if kernel is None:
        return _rearranged(tensors, wanted, entry.transposed)
    if not isinstance(tensors[0], LazyTensor):
        if kernel == Kernel(axes=(1, 0)):
            return [tensors[0].T]
        raise UnsupportedError(
            f"{quote(entry.own.names[0])} is spread over ranks, and only a Linear layer's weight "
            "is then ported; save the model as it is, and port it as it is loaded"
        )
    if to_flax:
        return kernels.to_flax(tensors[0], kernel, len(wanted.names))
    return [kernels.from_flax(tensors, kernel)]


def _rearranged(tensors: list[Any], wanted: Side, transposed: bool) -> list[Any]:
    """What does not fit is left as it is, for the check of shapes to name."""
    first = tensors[0]
    count = len(wanted.names)
    is_split = len(tensors) == 1 and count > 1
    if is_split and first.shape:
        rows = -(-first.shape[0] // count)
        tensors = [first[number * rows : (number + 1) * rows] for number in range(count)]
    if transposed:
        tensors = [tensor.T if len(tensor.shape) == 2 else tensor for tensor in tensors]
    if count == 1 and len(tensors) > 1:
        return [concatenate(tensors)]
    shape = wanted.shape
    if shape and (-1 in shape or math.prod(shape) == math.prod(first.shape)):
        return [tensor.reshape(shape) for tensor in tensors]
    return tensors
