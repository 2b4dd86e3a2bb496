"""The inert objects that the unpickler makes in the place of what a pickle names."""

from collections.abc import Callable
from typing import Any

import msgspec

from tensorhaul._formats.stored_tensor import ByteSource

AS_PICKLED = "surrogatepass"  # Python keeps the odd bytes of a file's name as lone surrogates
_SIMPLE = (str, float, bool, type(None))


class Blob(msgspec.Struct, frozen=True):
    """Bytes in the file. With `text`, they are UTF-8 whose characters each stand for a byte."""

    offset: int
    length: int
    text: bool = False

    def read_text(self, reader: ByteSource) -> str:
        data = reader.read(self.offset, self.length)
        try:
            return data.decode(errors=AS_PICKLED)
        except UnicodeDecodeError:
            return data.decode(errors="replace")


class Global(msgspec.Struct, frozen=True):
    """A name, with our own function to `call` in its place or a `value` that it means, if any.

    A function returns `NotImplemented` for a call that it does not stand in for.
    """

    name: str
    call: Callable[..., Any] | None = None
    value: Any = None


class Placeholder(msgspec.Struct, eq=False):
    """An object of a class that we do not know: all that the pickle gave it."""

    name: str
    arguments: tuple[Any, ...]
    state: Any = None
    items: list[Any] | None = None
    pairs: dict[Any, Any] | None = None


class OddKey(msgspec.Struct, eq=False):
    """A dict's key that is not hashed by value: a deep tuple would overflow the C stack."""

    value: Any


class Buildable:
    """A stand-in that takes its state from a BUILD opcode."""

    def build(self, state: Any) -> None:
        raise NotImplementedError


def storable(text: object) -> str:
    """The text with its lone surrogates spelled out, since no other format can hold them."""
    if not isinstance(text, str):
        raise TypeError("a name is not text")
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def append_items(target: Any, items: list[Any]) -> None:
    """Extend a list, or a placeholder that is used as one."""
    if type(target) is Placeholder:
        target.items = target.items or []
        target = target.items
    list.extend(target, items)  # which raises TypeError for anything else


def set_items(table: Any, items: list[Any]) -> dict[Any, Any]:
    """Fill a dict, or a placeholder that is used as one. `items` has each key, then its value."""
    if type(table) is Placeholder:
        table.pairs = table.pairs or {}
        table = table.pairs
    if type(table) is not dict:
        raise TypeError("it sets items of something that is not a dict")
    following = iter(items)
    for key in following:
        value = next(following)
        if type(key) is str or _is_safe_to_hash(key):
            table[key] = value
        else:
            table[OddKey(key)] = value
    return table


def _is_safe_to_hash(key: Any) -> bool:
    """Whether it is a simple value, or a short and flat tuple of them."""
    if type(key) is tuple and len(key) < 16:
        return all(type(part) is not tuple and _is_safe_to_hash(part) for part in key)
    if type(key) is int:
        return abs(key) < 1 << 60  # larger integers can be chosen to collide
    return type(key) in _SIMPLE
