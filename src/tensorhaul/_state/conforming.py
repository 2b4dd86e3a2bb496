"""Mends what other formats lose of a state, by the example of the object that will take it."""

import collections
from collections.abc import Callable, Collection, Mapping
from typing import Any

from tensorhaul._formats import restructuring, structure
from tensorhaul._formats.structure import Unbuilt, joined
from tensorhaul._frameworks.roles import Branch, Convertible, Role, Stateful, Template
from tensorhaul._state import containers


def has_no_values(state: Any) -> bool:
    """Whether it is containers alone, which a distributed checkpoint drops."""
    items = structure.parts(state)
    return items is not None and all(map(has_no_values, items.values()))


def has_no_state(target: Any) -> bool:
    role = containers.role_of(target)
    return has_no_values(role.state() if isinstance(role, Stateful) else target)


def conformed(saved: Any, own: Any, path: str, unbuilt: list[str]) -> Any:
    """The saved state, with the sets, empty containers and types of keys that `own` has.

    Where a pickle has an object that is never built, `own`'s stays, and its path joins `unbuilt`.
    """
    if isinstance(saved, Unbuilt):
        if str(own) != saved:
            unbuilt.append(path)
        return Kept(own)
    if isinstance(own, set | frozenset) and type(saved) in (list, tuple):
        return type(own)(saved)
    items = structure.parts(saved)
    examples = structure.parts(own)
    if items is None or examples is None or isinstance(saved, Mapping) != isinstance(own, Mapping):
        return saved

    own_key = _own_keys(examples)
    mended = {}
    for key, item in items.items():
        key = own_key(key)
        if key not in examples:
            mended[key] = item
        elif item is None and not isinstance(saved, Mapping) and has_no_values(examples[key]):
            mended[key] = examples[key]
        else:
            mended[key] = conformed(item, examples[key], joined(path, key), unbuilt)
    for key, example in examples.items():
        if key not in mended and has_no_values(example) and not structure.is_named_tuple(saved):
            mended[key] = example
    return structure.rebuilt(own if type(own) is collections.Counter else saved, mended)


def _own_keys(examples: Mapping[Any, Any]) -> Callable[[Any], Any]:
    """A function that gives a key, which may have been turned into text, its type again."""
    by_text = {str(key): key for key in examples}
    has_numbers = bool(examples) and all(type(key) is int for key in examples)

    def own_key(key: Any) -> Any:
        if not isinstance(key, str) or key in examples:
            return key
        if has_numbers and key.isdecimal():
            return int(key)
        return by_text.get(key, key)

    return own_key


class Kept:
    """In a conformed state, a value of the object's own that it gets back untouched."""

    def __init__(self, value: Any) -> None:
        self.value = value


def without_other_attributes(saved: Any, own: Any) -> Any:
    """Of an object that was pickled whole, the attributes that its state dict would have had."""
    if not isinstance(saved, Mapping) or not isinstance(own, Mapping):
        return saved
    return {key: item for key, item in saved.items() if key in own}


def as_orbax_restores(saved: Any, target: Any, role: Role | None) -> Any:
    """Orbax saves a tuple as a list, an empty one as None, and an NNX variable as a dict."""
    if isinstance(target, tuple) and (type(saved) is list or (saved is None and not target)):
        return tuple(saved or ())
    if isinstance(role, Branch):  # its keys are all text
        return with_own_keys(saved, role.children)
    if isinstance(target, Mapping):
        return with_own_keys(saved, target)
    is_variable = type(saved) is dict and list(saved) == ["value"]
    is_array = isinstance(role, Template | Convertible) or hasattr(target, "dtype")
    return saved["value"] if is_variable and is_array else saved


def without_unwanted_wrapper(saved: Any, wanted: Mapping[Any, Any]) -> Any:
    """A torch file's names leave out a key such as `state_dict`, and so may the caller's state."""
    if not isinstance(saved, Mapping):
        return saved
    for key, item in saved.items():
        if key in wanted or not isinstance(item, Mapping):
            continue
        names = {".".join(map(str, path)): ref.name for path, ref in restructuring.leaves(item)}
        if not names or any(spelt != stored for spelt, stored in names.items()):
            continue
        firsts = {name.partition(".")[0] for name in names} | item.keys()
        if not wanted or not firsts.isdisjoint(wanted.keys() - saved.keys()):
            return {other: value for other, value in saved.items() if other != key} | dict(item)
    return saved


def with_own_keys(saved: Any, own: Any) -> Any:
    """With numbers as keys where `own` has them. A distributed checkpoint turns them into text."""
    if not isinstance(saved, Mapping) or not isinstance(own, Mapping):
        return saved
    has_numbers = bool(own) and all(type(key) is int for key in own)
    if has_numbers and saved and all(isinstance(key, str) and key.isdecimal() for key in saved):
        like = own if type(own) is collections.Counter else saved
        return structure.rebuilt(like, {int(key): item for key, item in saved.items()})
    items = {key: with_own_keys(item, own.get(key)) for key, item in saved.items()}
    return structure.rebuilt(saved, items)


def flattened(saved: Mapping[Any, Any], names: Collection[str]) -> dict[Any, Any]:
    """With dotted keys in the place of nested parts that are layers of a model with these names."""
    layers = {name[:cut] for name in names for cut, letter in enumerate(name) if letter == "."}
    result = {}
    waiting = list(saved.items())[::-1]
    while waiting:
        key, item = waiting.pop()
        inner = structure.parts(item) if str(key) in layers and key not in names else None
        if inner is None:
            result[key] = item
        else:
            waiting += [(f"{key}.{own}", part) for own, part in reversed(inner.items())]
    return result


def by_models_names(saved: Mapping[Any, Any], names: Mapping[str, Any]) -> dict[Any, Any]:
    """The saved keys as the model spells them, whichever side was wrapped or compiled."""
    if all(key in names for key in saved):
        return dict(saved)
    own = {name.replace("_orig_mod.", ""): name for name in names}
    keys = [str(key).replace("_orig_mod.", "") for key in saved]
    if own.keys().isdisjoint(keys) and all(key.startswith("module.") for key in keys):
        keys = [key.removeprefix("module.") for key in keys]
    renamed = {own.get(new, old): saved[old] for old, new in zip(saved, keys, strict=True)}
    return renamed if len(renamed) == len(saved) else dict(saved)
