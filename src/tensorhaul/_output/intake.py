"""Checks what is handed to a save, and finds its ties."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import msgspec

from tensorhaul import _frameworks
from tensorhaul._checkpoint import Checkpoint, Slice
from tensorhaul._engine import outgoing
from tensorhaul._engine.cast import cast_result, cast_target
from tensorhaul._engine.outgoing import Outgoing
from tensorhaul._formats import annotations
from tensorhaul._memory import address_of
from tensorhaul._rules import Rule
from tensorhaul._text import check_text, printable, quote
from tensorhaul.errors import UnsupportedError

Tensors = Mapping[str, Any] | Iterable[tuple[str, Any]]


class Alias(msgspec.Struct):
    name: str
    target: str
    nbytes = 0


def pairs_of(tensors: Tensors) -> Iterator[tuple[str, Any]]:
    if isinstance(tensors, Checkpoint):
        return ((name, tensors.slice(name)) for name in tensors)
    if isinstance(tensors, Mapping):
        return iter(tensors.items())
    if hasattr(tensors, "state_dict"):
        raise TypeError(
            f"pass the {type(tensors).__name__}'s `state_dict()`, not the object itself"
        )
    if isinstance(tensors, str | bytes) or not isinstance(tensors, Iterable):
        raise TypeError(
            "tensors is a mapping, an iterable of (name, tensor) pairs or a Checkpoint, "
            f"not {type(tensors).__name__}"
        )
    return map(_pair, tensors)


def _pair(item: Any) -> tuple[str, Any]:
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise TypeError(f"tensors must give (name, tensor) pairs, not a {type(item).__name__}")
    return item[0], item[1]


def checked_metadata(metadata: object) -> dict[str, str]:
    """A copy without our own keys, which would describe another file."""
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata maps strings to strings; it is a {type(metadata).__name__}")
    for key, value in metadata.items():
        check_text(key, "a metadata key")
        check_text(value, f"metadata {quote(key)}")
    return annotations.without_ours(metadata)


class Intake:
    def __init__(
        self,
        target: str,
        check: Callable[[Outgoing], None],
        dtype: object,
        dedupe: bool,
        lost: list[range],
    ) -> None:
        """`lost` has the addresses that no longer hold values."""
        self._lost = lost
        self.overflowed: set[str] = set()
        self._target, self._check, self._dedupe = target, check, dedupe
        self._dtype = Rule("dtype", dtype, cast_target)
        self._names: set[str] = set()
        # The first name of each memory, what keeps that memory from being reused, and its hash.
        self._seen: dict[Hashable, tuple[str, Callable[[], object], str | None]] = {}

    def take(self, name: str, tensor: Any, held: bool) -> Outgoing | Alias:
        """`held` says that all tensors stay alive and unchanged until the save ends."""
        check_text(name, "a tensor's name")
        if name in self._names:
            raise ValueError(f"{printable(self._target)}: duplicate tensor name {quote(name)}")
        try:
            item, identity = self._source(name, tensor)
            dtype = cast_result(item.dtype, self._dtype(name))
            result = outgoing.converted(item, dtype, self.overflowed)
            self._check(result)
        except UnsupportedError as error:
            where = f"{printable(self._target)}: tensor {quote(name)}"
            raise UnsupportedError(f"{where}: {error}") from None
        self._names.add(name)
        if not (self._dedupe and item.nbytes):
            return result
        memory, anchor = identity()
        key = memory, item.dtype, item.shape, dtype
        # A caller that hands over tensors one by one may refill a buffer between them.
        content = None if held or isinstance(tensor, Slice) else outgoing.checksum(item)
        if key in self._seen:
            first, alive, before = self._seen[key]
            if alive() is not None and before == content:
                return Alias(name, first)
        self._seen[key] = name, _reference(anchor, held), content
        return result

    def _source(
        self, name: str, tensor: Any
    ) -> tuple[Outgoing, Callable[[], tuple[Hashable, object]]]:
        if isinstance(tensor, Slice):
            checkpoint, info = tensor._checkpoint, tensor._info
            reader = checkpoint._open_reader()
            stored = outgoing.from_catalog(name, reader.catalog, info, reader.io == "direct")
            key = id(checkpoint), reader.catalog.ties.get(info.name, info.name)
            item = outgoing.converted(stored, tensor.dtype, self.overflowed)
            return item, lambda: (key, checkpoint)
        framework = _frameworks.of(tensor)
        if framework is None:
            raise TypeError(
                f"{printable(self._target)}: {quote(name)} is a {type(tensor).__name__}, not a "
                "tensor; convert it, put it in metadata, or see `register_framework`"
            )
        item = outgoing.from_tensor(name, tensor, framework)
        view = framework.view(tensor) if self._lost else None
        if view is not None and any(address_of(view) in span for span in self._lost):
            raise ValueError(
                f"{printable(self._target)}: {quote(name)} was mapped from this file, and opening "
                'the file emptied it. Save to its path instead, or load with io="read".'
            )
        return item, lambda: framework.identity(tensor)


def _reference(anchor: object, held: bool) -> Callable[[], object]:
    if not held:
        try:
            return weakref.ref(anchor)
        except TypeError:
            return lambda: None  # its life cannot be followed, so it ties with nothing
    return lambda: anchor
