"""`convention=`: between a model's tensors and those of its twin in the other framework."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._frameworks import conventions
from tensorhaul._frameworks import registry as frameworks
from tensorhaul._frameworks.conventions import Counterpart, Side
from tensorhaul._frameworks.fill_target import FillTarget
from tensorhaul._lazy.joining import concatenate
from tensorhaul._lazy.tensor import LazyTensor, as_lazy
from tensorhaul._read.leaves import expression_of


def counterparts_of(model: Any, tensors: Mapping[str, Any]) -> list[Counterpart]:
    framework = frameworks.of_model(model)
    shapes = {name: _shape(tensor) for name, tensor in tensors.items()}
    return conventions.counterparts(framework.name, framework.layers(model), shapes)


def _shape(tensor: Any) -> tuple[int, ...]:
    try:
        return tuple(getattr(tensor, "shape", ()))
    except RuntimeError:  # a lazy module's has none yet
        return ()


def for_model(catalog: Catalog, holder: FillTarget, convention: str) -> tuple[Catalog, set[str]]:
    """The checkpoint in the model's layout, and the names that `convention` does not store."""
    if convention == holder.framework.name:
        return catalog, set()
    counterparts = counterparts_of(holder.target, holder.tensors)
    not_stored = {name for own, other, *_ in counterparts if not other.names for name in own.names}
    return _as_the_models(catalog, counterparts), not_stored


def _as_the_models(catalog: Catalog, counterparts: Sequence[Counterpart]) -> Catalog:
    """The other framework's checkpoint, as the model would have saved it."""
    stored = catalog.tensors
    made: dict[str, StoredTensor] = {}
    used: set[str] = set()
    for own, other, transposed, _ in counterparts:
        if not all(name in stored for name in other.names):
            continue
        used.update(other.names)
        if not other.names or any(name in made for name in own.names):
            continue
        first = stored[other.names[0]]
        given = [LazyTensor(expression_of(catalog, stored[name])) for name in other.names]
        for name, tensor in zip(own.names, _rearranged(given, own, transposed), strict=False):
            if tensor is given[0]:  # only its name differs, so it can still be read straight in
                made[name] = msgspec.structs.replace(first, name=name)
            else:
                expression = tensor._expression
                made[name] = StoredTensor.computed(name, expression, first.file, first.offset)
    kept = {name: tensor for name, tensor in stored.items() if name not in used}
    ties = {a: b for a, b in catalog.ties.items() if used.isdisjoint((a, b))}
    return catalog.showing(kept | made, ties)


def as_the_others(state: Mapping[str, Any], counterparts: Sequence[Counterpart]) -> dict[str, Any]:
    """A model's state, as its twin would have it."""
    counterparts = [entry for entry in counterparts if entry.is_saved]
    made: dict[str, dict[str, Any]] = {n: {} for entry in counterparts for n in entry.own.names}
    for own, other, transposed, _ in counterparts:
        if own.names and other.names:
            given = [state[name] for name in own.names]
            framework = frameworks.of(given[0])
            # A distributed tensor's own operations keep track of where its parts are.
            is_spread = framework is not None and framework.spread(given[0]) is not None
            if not is_spread and (transposed or other.shape or len(given) != len(other.names)):
                given = list(map(as_lazy, given))
            tensors = _rearranged(given, other, transposed)
            made[own.names[0]].update(zip(other.names, tensors, strict=True))
    result: dict[str, Any] = {}
    for name, tensor in state.items():
        for new, value in made.get(name, {name: tensor}).items():
            result.setdefault(new, value)
    return result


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
