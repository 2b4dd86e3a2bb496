"""Watches torch code move tensors on the meta device, and gives the moves as `Place`s.

So transformers' own code says how it converts a checkpoint, and we keep no copy of its rules.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tensorhaul._convert.models.places import Cut, Joined, Permuted, Place, Reshaped, Whole

_KEEP_THE_ORDER = (
    *("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "flatten", "unflatten"),
    *("clone", "contiguous", "alias", "detach", "_to_copy"),
)


class NotAMoveError(Exception):
    """The code computes new values, or moves them in a way that cannot be run backwards."""


class Tracer(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        # By the tensors' ids. They are kept, so that no other tensor gets one of those.
        self._places: dict[int, tuple[Any, Place]] = {}

    def stand_in(self, place: Whole) -> Any:
        tensor = torch.empty(place.shape, device="meta")
        self._places[id(tensor)] = tensor, place
        return tensor

    def place_of(self, tensor: Any) -> Place:
        if id(tensor) not in self._places:
            raise NotAMoveError("values that are not stored")
        return self._places[id(tensor)][1]

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        names = [argument.name for argument in function._schema.arguments]
        given = dict(zip(names, args, strict=False)) | (kwargs or {})
        tensors = result if isinstance(result, list | tuple) else [result]
        places = self._moved(function.overloadpacket.__name__, given, tensors)
        for tensor, place in zip(tensors, places, strict=True):
            self._places[id(tensor)] = tensor, _in_shape(place, tuple(tensor.shape))
        return result

    def _moved(self, operation: str, given: dict[str, Any], results: Sequence[Any]) -> list[Place]:
        """A place for each result. It may still have axes of length 1 that the result lacks."""
        if operation in ("cat", "stack"):
            return [self._joined(operation, given, results[0].ndim)]
        if operation not in _MOVES and operation not in _KEEP_THE_ORDER:
            raise NotAMoveError(operation)
        source = self.place_of(given["self"])
        if operation in _KEEP_THE_ORDER:
            return [source]
        return _MOVES[operation](source, given, results)

    def _joined(self, operation: str, given: dict[str, Any], rank: int) -> Place:
        axis = given.get("dim", 0) % rank
        parts = [self.place_of(tensor) for tensor in given["tensors"]]
        if operation == "stack":
            shape = (*parts[0].shape[:axis], 1, *parts[0].shape[axis:])
            parts = [Reshaped(part, shape) for part in parts]
        return Joined(parts, axis)


def _in_shape(place: Place, shape: tuple[int, ...]) -> Place:
    return place if place.shape == shape else Reshaped(place, shape)


def _transposed(source: Place, given: dict[str, Any], _: Sequence[Any]) -> list[Place]:
    axes = list(range(len(source.shape)))
    first = given.get("dim0", 0)
    second = given.get("dim1", -1)
    axes[first], axes[second] = axes[second], axes[first]
    return [Permuted(source, axes)]


def _permuted(source: Place, given: dict[str, Any], _: Sequence[Any]) -> list[Place]:
    return [Permuted(source, [axis % len(source.shape) for axis in given["dims"]])]


def _split(source: Place, given: dict[str, Any], results: Sequence[Any]) -> list[Place]:
    axis = given.get("dim", 0) % len(source.shape)
    parts: list[Place] = []
    start = 0
    for result in results:
        is_unbound = result.ndim < len(source.shape)
        stop = start + (1 if is_unbound else result.shape[axis])
        parts.append(Cut(source, axis, start, stop))
        start = stop
    return parts


def _sliced(source: Place, given: dict[str, Any], _: Sequence[Any]) -> list[Place]:
    if given.get("step", 1) != 1:
        raise NotAMoveError("a slice with a step")
    axis = given.get("dim", 0) % len(source.shape)
    start, stop, _step = slice(given.get("start"), given.get("end")).indices(source.shape[axis])
    return [Cut(source, axis, start, max(start, stop))]


def _selected(source: Place, given: dict[str, Any], _: Sequence[Any]) -> list[Place]:
    axis = given["dim"] % len(source.shape)
    index = given["index"] % source.shape[axis]
    return [Cut(source, axis, index, index + 1)]


_MOVES: dict[str, Callable[[Place, dict[str, Any], Sequence[Any]], list[Place]]] = {
    "t": _transposed,
    "transpose": _transposed,
    "permute": _permuted,
    "chunk": _split,
    "split": _split,
    "split_with_sizes": _split,
    "unbind": _split,
    "slice": _sliced,
    "select": _selected,
}
