"""An unpickled state as it was nested, with its plain values in their own types."""

import collections
from collections.abc import Callable, Mapping
from typing import Any

from tensorhaul._formats.pickle.graph import Children, Graph, children
from tensorhaul._formats.pickle.objects import Blob, Global, OddKey, Placeholder
from tensorhaul._formats.pickle.stand_ins import Bytestring, Scalar
from tensorhaul._formats.stored_tensor import ByteSource
from tensorhaul._formats.structure import TensorRef, Unbuilt

_MAX_DEPTH = 64
_MAX_PARTS = 1 << 20  # of one object


class Nesting:
    """Rebuilds a state that was flattened before, and so is within the limits.

    `tensors` are by the id of what stands for each.
    """

    def __init__(
        self,
        reader: ByteSource,
        graph: Graph,
        tensors: Mapping[int, TensorRef],
        module_parts: Callable[[Placeholder], Children | None],
    ) -> None:
        self._reader = reader
        self._graph = graph
        self._tensors = tensors
        self._module_parts = module_parts

    def of(self, value: Any, entered: set[int] | None = None, depth: int = 0) -> Any:
        """The value as plain containers, with a `TensorRef` for each tensor.

        Inside an object, `entered` has the parts that were visited; they often refer back.
        """
        if id(value) in self._tensors:
            return self._tensors[id(value)]
        if type(value) is Placeholder:
            return self._object(value, entered, depth)
        if type(value) not in (dict, list, tuple):
            return self._leaf(value)
        if entered is not None and (marker := _enter(value, entered, depth)):
            return marker
        items = {}
        for position, (key, item) in enumerate(children(value)):
            items[self._key(key, position)] = self.of(item, entered, depth + 1)
        if type(value) is dict:
            return items
        return type(value)(items.values())

    def _object(self, value: Placeholder, entered: set[int] | None, depth: int) -> Any:
        """A module as its state dict, and a container or a holder of tensors as a dict."""
        module_parts = self._module_parts(value)
        if module_parts is not None:
            return dict(self._state_dict(module_parts, ""))
        is_container = value.pairs is not None or value.name.startswith("collections.")
        if not (is_container or self._graph.holds_tensor(value)):
            return Unbuilt(f"<{value.name}>")
        if entered is None:
            entered = set()
        if marker := _enter(value, entered, depth):
            return marker
        if value.name == "collections.defaultdict":  # its argument is the factory, and no item
            parts = children(value.pairs or {})
        else:
            parts = children(value)
        items = {}
        for position, (key, item) in enumerate(parts):
            items[self._key(key, position)] = self.of(item, entered, depth + 1)
        if value.name == "collections.Counter":
            return collections.Counter(items)
        return items

    def _state_dict(self, parts: Children, prefix: str) -> Children:
        if prefix.count(".") >= _MAX_DEPTH:
            return
        for key, part in parts:
            if id(part) in self._tensors:
                yield f"{prefix}{key}", self._tensors[id(part)]
            elif type(part) is Placeholder and self._graph.holds_tensor(part):
                yield from self._state_dict(self._module_parts(part) or (), f"{prefix}{key}.")

    def _key(self, key: Any, position: int) -> Any:
        """A dict's key as a plain value, or its position if it is an object."""
        if type(key) is not OddKey:
            return key
        if isinstance(key.value, Scalar | Blob | Bytestring | Global | int):
            return self._leaf(key.value)
        return position

    def _leaf(self, value: Any) -> Any:
        if isinstance(value, Scalar):
            return value.item(self._reader)
        if isinstance(value, Bytestring):
            text = self._leaf(value.payload)
            return text.encode("latin-1", "replace") if isinstance(text, str) else text
        if isinstance(value, Blob):
            if value.text:
                return value.read_text(self._reader)
            return self._reader.read(value.offset, value.length)
        if isinstance(value, Global):
            return Unbuilt(value.name)
        if value is None or isinstance(value, str | int | float | complex):
            return value
        return Unbuilt("<object>")


def _enter(value: Any, entered: set[int], depth: int) -> Unbuilt | None:
    """Note a visit to a part of an object. Returns what to put in its place, if it is skipped."""
    if type(value) is not tuple:
        if id(value) in entered:
            return Unbuilt("<repeated>")
        entered.add(id(value))
    if depth > _MAX_DEPTH or len(entered) > _MAX_PARTS:
        return Unbuilt("<too deep>")
    return None
