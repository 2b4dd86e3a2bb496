"""An unpickled state as it was nested, with its plain values in their own types."""

import collections
from collections.abc import Callable, Mapping
from typing import Any

from tensorhaul._formats.pickle.graph import Children, Graph, children
from tensorhaul._formats.pickle.stand_ins import Bytestring, Scalar
from tensorhaul._formats.pickle.unpickler import Blob, Global, OddKey, Placeholder
from tensorhaul._formats.stored_tensor import ByteSource
from tensorhaul._formats.structure import TensorRef, Unbuilt


class Nesting:
    """For a state that was flattened before, and so is within the limits."""

    def __init__(
        self,
        reader: ByteSource,
        graph: Graph,
        tensors: Mapping[int, TensorRef],
        module_parts: Callable[[Placeholder], Children | None],
    ) -> None:
        """`tensors` are by the id of what stands for each."""
        self._reader, self._graph, self._tensors = reader, graph, tensors
        self._module_parts = module_parts

    def of(self, value: Any, entered: set[int] | None = None, depth: int = 0) -> Any:
        """Inside an object, `entered` has the parts that were visited; they often refer back."""
        if id(value) in self._tensors:
            return self._tensors[id(value)]
        if type(value) not in (dict, list, tuple, Placeholder):
            return self._leaf(value)
        if type(value) is Placeholder and (parts := self._module_parts(value)) is not None:
            return dict(self._state_dict(parts, ""))
        if type(value) is Placeholder:
            is_container = value.pairs is not None or value.name.startswith("collections.")
            if not (is_container or self._graph.holds_tensor(value)):
                return Unbuilt(f"<{value.name}>")
            entered = set() if entered is None else entered
        if entered is not None and type(value) is not tuple:
            if id(value) in entered:
                return Unbuilt("<repeated>")
            entered.add(id(value))
        if entered is not None and (depth > 64 or len(entered) > 1 << 20):
            return Unbuilt("<too deep>")
        if type(value) is Placeholder and value.name == "collections.defaultdict":
            value = value.pairs or {}
        items = {
            self._key(key, position): self.of(item, entered, depth + 1)
            for position, (key, item) in enumerate(children(value))
        }
        if type(value) in (list, tuple):
            return type(value)(items.values())
        is_counter = type(value) is Placeholder and value.name == "collections.Counter"
        return collections.Counter(items) if is_counter else items

    def _state_dict(self, parts: Children, prefix: str) -> Children:
        for key, part in parts if prefix.count(".") < 64 else ():
            if id(part) in self._tensors:
                yield f"{prefix}{key}", self._tensors[id(part)]
            elif type(part) is Placeholder and self._graph.holds_tensor(part):
                yield from self._state_dict(self._module_parts(part) or (), f"{prefix}{key}.")

    def _key(self, key: Any, position: int) -> Any:
        if type(key) is not OddKey:
            return key
        is_plain = isinstance(key.value, Scalar | Blob | Bytestring | Global | int)
        return self._leaf(key.value) if is_plain else position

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
        is_plain = value is None or isinstance(value, str | int | float | complex)
        return value if is_plain else Unbuilt("<object>")
