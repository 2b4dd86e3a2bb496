"""The nesting and plain values of a saved state, and their JSON in `tensorhaul.state`.

In memory it is the state itself, with a `TensorRef` for each tensor. In JSON, null, booleans,
strings, finite floats and small integers stand for themselves; all else is `[kind, ...]`.
"""

import base64
import collections
import functools
import math
import struct
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import msgspec

from tensorhaul._formats import annotations

MAX_DEPTH = 100
# In an optimizer's notes: for each parameter, a list of the names of the tensors that store it.
STORED_NAMES = "stored_names"
NESTED = "nested"  # in the notes of an object in another's state: the name of its class
RANKS = "ranks"  # in the notes of a value that is one rank's own: how many ranks there were
UNORDERED = "unordered"  # in the notes of a state dict whose writer sorted its names
FOR_TORCH = "for_torch"  # in the notes of a Paddle model that its own library has transposed
SCALARS = (type(None), bool, int, float, complex, str, bytes, bytearray, range)
MAPPINGS: dict[type, str] = {dict: "dict", collections.OrderedDict: "ordered"}
MAPPINGS[collections.Counter] = "counter"
SEQUENCES: dict[type, str] = {list: "list", tuple: "tuple", set: "set", frozenset: "frozenset"}
_CONTAINERS = {name: kind for kind, name in (MAPPINGS | SEQUENCES).items()}


class TensorRef(msgspec.Struct, frozen=True):
    name: str
    framework: str
    is_scalar: bool = False  # one of NumPy's


class Converted(msgspec.Struct, frozen=True):
    """A value of a framework's own type, such as a random key, which it can make from `value`."""

    framework: str
    kind: str
    value: Any


class Noted(msgspec.Struct, frozen=True):
    """An object's state, and what else it takes to restore that into another object."""

    value: Any
    notes: Any


class Unbuilt(str):
    """The text in the place of a pickle's object."""


class _Record(annotations.Versioned, omit_defaults=True):
    state: Any
    is_foreign: bool = False


def is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def parts(node: Any) -> dict[Any, Any] | None:
    """A container's items by their keys, fields or positions. A set counts as one value."""
    if isinstance(node, Mapping):
        return dict(node)
    if is_named_tuple(node):
        return dict(zip(node._fields, node, strict=True))
    return dict(enumerate(node)) if isinstance(node, list | tuple) else None


def rebuilt(node: Any, items: dict[Any, Any]) -> Any:
    """A container of the same type as `node`, with other `parts`."""
    if is_named_tuple(node):
        return type(node)._make(items.values())
    return type(node)(items if isinstance(node, Mapping) else items.values())


def with_notes(node: Any, notes: Mapping[str, Any]) -> Noted:
    """The node, with these notes added to any that it has."""
    value, earlier = without_notes(node)
    return Noted(value, {**earlier, **notes})


def without_notes(node: Any) -> tuple[Any, Mapping[str, Any]]:
    """A node's value, and its notes, which are empty if it has none."""
    if not isinstance(node, Noted):
        return node, {}
    return node.value, node.notes


def with_tensors(node: Any, replace: Callable[[TensorRef], Any]) -> Any:
    if isinstance(node, TensorRef):
        return replace(node)
    if isinstance(node, Converted | Noted):
        return msgspec.structs.replace(node, value=with_tensors(node.value, replace))
    if (items := parts(node)) is None:
        return node
    return rebuilt(node, {key: with_tensors(item, replace) for key, item in items.items()})


def tensor_names(node: Any) -> list[str]:
    names: list[str] = []
    with_tensors(node, lambda tensor: names.append(tensor.name))
    return names


def with_renamed_parameters(node: Any, new_names: Mapping[str, str]) -> Any:
    """The structure with its optimizers' notes following tensors that were renamed.

    `new_names` maps the tensors' old stored names to their new ones.
    """
    if isinstance(node, Noted):
        value, notes = without_notes(node)
        if STORED_NAMES in notes:
            lists = [_following(names, new_names) for names in notes[STORED_NAMES]]
            notes = {**notes, STORED_NAMES: lists}
        return with_notes(with_renamed_parameters(value, new_names), notes)
    if isinstance(node, Converted):
        return msgspec.structs.replace(node, value=with_renamed_parameters(node.value, new_names))
    if (items := parts(node)) is None:
        return node
    # The names in a torch optimizer's own state dict are now out of date.
    if stored_names := _tensors_named_by(node, new_names):
        renamed = [new_names[name] for name in stored_names]
        if renamed == stored_names:
            return node
        return Noted(node, {STORED_NAMES: [[name] for name in renamed]})
    inner = {key: with_renamed_parameters(item, new_names) for key, item in items.items()}
    return rebuilt(node, inner)


def _following(names: list[str], new_names: Mapping[str, str]) -> list[str]:
    """A parameter's new names. If none of its tensors is kept, the old names still describe it."""
    return [new_names[name] for name in names if name in new_names] or names


def _tensors_named_by(node: Any, stored_names: Collection[str]) -> list[str]:
    """The tensors that store the parameters of a torch optimizer, if its state names them."""
    groups = node.get("param_groups") if isinstance(node, Mapping) else None
    if not isinstance(groups, list) or not all(isinstance(group, Mapping) for group in groups):
        return []
    names: list[Any] = []
    for group in groups:
        listed = group.get("param_names", group.get("params"))
        if not isinstance(listed, list):
            return []
        names += listed
    if not names or not all(isinstance(name, str) for name in names):
        return []
    for stored in stored_names:
        if f".{stored}".endswith(f".{names[0]}"):
            prefix = stored.removesuffix(names[0])
            if all(prefix + name in stored_names for name in names):
                return [prefix + name for name in names]
    return []


def joined(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def plain_values(node: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Each value that is no tensor, as text to show or to compare."""
    if isinstance(node, Converted | Noted):
        yield from plain_values(node.value, path)
    elif isinstance(node, Mapping) or tensor_names(node):
        for key, item in (parts(node) or {}).items():
            yield from plain_values(item, joined(path, key))
    else:
        yield path or "value", shown(node)


def shown(value: Any) -> str:
    try:
        return repr(value)
    except ValueError:  # an integer that Python refuses to print
        return dumps(value).decode()


@functools.lru_cache(maxsize=256)
def named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """Its own class is never imported. `namedtuple` takes nothing but identifiers."""
    return collections.namedtuple(name, fields, rename=True)


def dumps(node: Any) -> bytes:
    return msgspec.json.encode(_encoded(node))


def loads(text: bytes) -> Any:
    return _decoded(msgspec.json.decode(text), 0)


def encode(node: Any, is_foreign: bool = False) -> dict[str, str]:
    """The metadata that records a structure, in the oldest version that can hold it.

    `is_foreign` says that it was read from another library's format, which loses some types.
    """
    state = _encoded(node)
    version = 2 if is_foreign or _needs_second_version(state) else 1
    record = _Record(version=version, state=state, is_foreign=is_foreign)
    return {annotations.STATE: msgspec.json.encode(record).decode()}


def _needs_second_version(data: Any) -> bool:
    if type(data) is not list:
        return False
    if data[0] == "converted" and not data[2].startswith(("key:", "generator state")):
        return True
    return data[0] == "unbuilt" or any(map(_needs_second_version, data[1:]))


def _record(metadata: Mapping[str, str], file: str) -> _Record:
    return annotations.decode(metadata, annotations.STATE, _Record, file, has_shapes=False)


def is_foreign(metadata: Mapping[str, str] | None, file: str) -> bool:
    """Whether a checkpoint's state was first written by something other than `save_state`."""
    if not metadata or annotations.STATE not in metadata:
        return True
    return _record(metadata, file).is_foreign


def decode(metadata: Mapping[str, str], file: str) -> Any:
    record = _record(metadata, file)
    try:
        return _decoded(record.state, 0)
    except (AttributeError, LookupError, TypeError, ValueError, struct.error) as error:
        raise annotations.damaged(annotations.STATE, file, error) from None


def _encoded(node: Any) -> Any:
    """A node in the types that JSON has. The commonest kinds are here, to save them a call."""
    kind = type(node)
    if kind is int:
        return node if abs(node) < 1 << 53 else ["int", hex(node)]
    if kind is float:
        return node if math.isfinite(node) else ["float", struct.pack(">d", node).hex()]
    if kind is str:
        if node.isascii() or node.encode(errors="replace").decode() == node:
            return node
        return ["str", _encoded(node.encode(errors="surrogatepass"))]  # it has lone surrogates
    if kind is TensorRef:
        return ["scalar" if node.is_scalar else "tensor", node.name, node.framework]
    if kind in MAPPINGS:
        return [MAPPINGS[kind], *(_encoded(part) for pair in node.items() for part in pair)]
    if kind in (set, frozenset):
        return [SEQUENCES[kind], *sorted(map(_encoded, node), key=msgspec.json.encode)]
    if kind in SEQUENCES:
        return [SEQUENCES[kind], *map(_encoded, node)]
    return _encoded_rare(node)


def _encoded_rare(node: Any) -> Any:
    kind = type(node)
    if kind is Unbuilt:
        return ["unbuilt", _encoded(str(node))]
    if kind in (bytes, bytearray):
        return [kind.__name__, base64.b64encode(node).decode()]
    if kind is complex:
        return ["complex", _encoded(node.real), _encoded(node.imag)]
    if kind is range:
        return ["range", *map(_encoded, (node.start, node.stop, node.step))]
    if is_named_tuple(node):
        return ["namedtuple", kind.__name__, _encoded(parts(node))]
    if kind is Converted:
        return ["converted", node.framework, node.kind, _encoded(node.value)]
    if kind is Noted:
        return ["noted", _encoded(node.value), _encoded(node.notes)]
    return node


def _text(value: Any) -> str:
    if type(value) is not str:
        raise TypeError("a name is not text")
    return value


def _checked_notes(notes: Any) -> Any:
    if type(notes) is not dict or type(notes.get(RANKS, 0)) is not int:
        raise TypeError("an object's notes are not what they should be")
    lists = notes.get(STORED_NAMES, [])
    if type(lists) is not list or not all(type(names) is list for names in lists):
        raise TypeError("a parameter's names are not a list")
    if not all(type(name) is str for names in lists for name in names):
        raise TypeError("a parameter's name is not text")
    return notes


_MAKERS: dict[str, Callable[..., Any]] = {
    "int": lambda digits: int(digits, 16),
    "float": lambda bits: struct.unpack(">d", bytes.fromhex(bits))[0],
    "str": lambda data: data.decode(errors="surrogatepass"),
    "bytes": lambda text: base64.b64decode(_text(text)),
    "bytearray": lambda text: bytearray(base64.b64decode(_text(text))),
    "complex": complex,
    "range": range,
    "namedtuple": lambda name, items: named_tuple(name, tuple(items))._make(items.values()),
    "tensor": lambda name, framework: TensorRef(_text(name), _text(framework)),
    "scalar": lambda name, framework: TensorRef(_text(name), _text(framework), is_scalar=True),
    "converted": lambda framework, kind, value: Converted(_text(framework), _text(kind), value),
    "noted": lambda value, notes: Noted(value, _checked_notes(notes)),
    "unbuilt": lambda text: Unbuilt(_text(text)),
}


def _decoded(data: Any, depth: int) -> Any:
    if type(data) is dict or depth > 2 * MAX_DEPTH + 2:
        raise ValueError("it has an object, or is nested too deeply")
    if type(data) is not list:
        return data
    kind = data[0]
    items = [_decoded(item, depth + 1) for item in data[1:]]
    if kind not in _CONTAINERS:
        return _MAKERS[kind](*items)
    if _CONTAINERS[kind] in MAPPINGS:
        return _CONTAINERS[kind](dict(zip(items[::2], items[1::2], strict=True)))
    return _CONTAINERS[kind](items)


def from_paths(values: Mapping[str, Any], paths: Mapping[str, Any]) -> dict[Any, Any]:
    """Nest what a distributed checkpoint flattened. Integers in a path are positions in lists."""
    root: dict[Any, Any] = {}
    made = {id(root)}  # the dicts that are branches, and no values
    for name, value in values.items():
        path = paths.get(name, ())
        is_path = type(path) in (tuple, list) and all(type(key) in (str, int) for key in path)
        if not (is_path and 0 < len(path) < MAX_DEPTH):
            path = [name]
        *branches, last = path
        node = root
        for key in branches:
            if id(node.get(key)) not in made:
                node[key] = {}
                made.add(id(node[key]))
            node = node[key]
        node[last] = value

    def with_lists(node: Any) -> Any:
        if id(node) not in made:
            return node
        items = {key: with_lists(item) for key, item in node.items()}
        if items and all(type(key) is int and 0 <= key < 1 << 20 for key in items):
            return [items.get(position) for position in range(max(items) + 1)]
        return items

    return {key: with_lists(item) for key, item in root.items()}
