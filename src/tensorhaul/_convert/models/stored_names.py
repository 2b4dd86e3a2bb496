"""Matches an adapter's names with a base's stored ones, where only one match is possible."""

import functools
import re
from collections.abc import Iterable

from tensorhaul._common.values.tensors import Shape
from tensorhaul._convert import embeddings
from tensorhaul._convert.models.model import Training
from tensorhaul._lazy.tensor import LazyTensors

_MOST_PREFIXES = 10
_WRAPPERS = ("model", "vision_model", "text_model")  # they come and go between releases


class StoredNames:
    def __init__(self, tensors: LazyTensors, training: Training) -> None:
        self._tensors = tensors
        self._training = training
        self._by_module: dict[str, list[str]] = {}
        for name in tensors:
            module, _, last = name.rpartition(".")
            self._by_module.setdefault(module, []).append(last)
        self._dropped, self._added = self._prefixes()

    def _prefixes(self) -> tuple[str, str]:
        """What to drop and to add. A body is under a prefix in a model with a head."""
        layers = self._training.layers
        dropped = ["", *_first_parts(layers)][:_MOST_PREFIXES]
        added = ["", *_first_parts(self._tensors)][:_MOST_PREFIXES]
        pairs = [(old, new) for old in dropped for new in added]
        if not self._training.renames_prefix:
            pairs = [pair for pair in pairs if not all(pair)]
        parents = {module.rpartition(".")[0] for module in self._by_module}

        def found(pair: tuple[str, str]) -> tuple[int, int]:
            moved = [pair[1] + layer.removeprefix(pair[0]) for layer in layers]
            # A fused layer is not stored itself, but beside its parts.
            beside = sum(layer.rpartition(".")[0] in parents for layer in moved)
            return sum(layer in self._by_module for layer in moved), beside

        counts = {pair: found(pair) for pair in pairs}
        best = [pair for pair in pairs if counts[pair] == max(counts.values())]
        # The towers of a model such as CLIP have the same names under different prefixes.
        return best[0] if len(best) == 1 else ("", "")

    def _moved(self, name: str) -> str:
        return self._added + name.removeprefix(self._dropped)

    def tensor(self, name: str) -> str | None:
        for exact in (self._moved(name), name):
            if exact in self._tensors:
                return exact
        alike = self._by_essence.get(_essence(name), [])
        if not alike and name in self._training.saved and is_in_a_layer(name):
            alike = self._by_outline.get(_outline(name, self._training.saved[name]), [])
        return alike[0] if len(alike) == 1 else None

    def parameters_of(self, module: str) -> list[str]:
        return self._by_module.get(self._moved(module)) or self._by_module.get(module, [])

    def may_be_renamed(self, name: str, shape: Shape) -> bool:
        """Whether a tensor that has no match may still be a stored one."""
        is_in_the_body = name.partition(".")[0] + "." in self._stored_first_parts
        return is_in_the_body or is_in_a_layer(name) or _outline(name, shape) in self._by_outline

    @functools.cached_property
    def _stored_first_parts(self) -> set[str]:
        return {self._dropped, *_first_parts(self._tensors)}

    @functools.cached_property
    def _by_essence(self) -> dict[tuple[str, ...], list[str]]:
        found: dict[tuple[str, ...], list[str]] = {}
        for name in self._tensors:
            found.setdefault(_essence(name), []).append(name)
        return found

    @functools.cached_property
    def _by_outline(self) -> dict[object, list[str]]:
        found: dict[object, list[str]] = {}
        for name, tensor in self._tensors.items():
            found.setdefault(_outline(name, tensor.shape), []).append(name)
        return found


def is_in_a_layer(name: str) -> bool:
    return any(part.isdecimal() for part in name.split("."))


def _first_parts(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(re.sub(r"(?s)\..*", ".", name) for name in names))


def _essence(name: str) -> tuple[str, ...]:
    if embeddings.is_head(name) and not is_in_a_layer(name):
        return ("the head",)
    return tuple(part for part in name.split(".") if part not in _WRAPPERS)


def _outline(name: str, shape: Shape) -> object:
    """What a library keeps when it renames: the layers' numbers, the last two parts, the shape."""
    parts = name.split(".")
    return tuple(filter(str.isdecimal, parts)), tuple(parts[-2:]), shape
