"""Links the optimizers in one of Paddle's pickles to the layers that were saved beside them.

In a nested state, Paddle pickles a tensor as a pair of its generated name and its values. An
accumulator's key is its own generated name, which begins with that of its parameter.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tensorhaul._formats import structure
from tensorhaul._formats.structure import Noted, TensorRef


def with_optimizer_notes(pickled: Any, nesting: Callable[[], Any]) -> Any:
    """The nesting of the `pickled` state, with notes of which tensor each parameter is."""
    root = nesting()
    stored_names: dict[str, list[str]] = {}
    for generated, tensor in _named_tensors(pickled, root):
        stored_names.setdefault(generated, []).append(tensor.name)
    return _noted(pickled, root, stored_names)


def _generated_name(pickled: Any) -> str | None:
    is_pair = type(pickled) is tuple and len(pickled) == 2 and isinstance(pickled[0], str)
    return pickled[0] if is_pair else None


def _inner(pickled: Any, node: Any) -> Iterator[tuple[Any, Any, Any]]:
    """The key of each part of a container, with that part as it was pickled and as it is nested."""
    if type(pickled) in (dict, list, tuple):
        originals = structure.parts(pickled) or {}
        for key, item in (structure.parts(node) or {}).items():
            yield key, originals.get(key), item


def _named_tensors(pickled: Any, node: Any) -> Iterator[tuple[str, TensorRef]]:
    if isinstance(node, TensorRef) and (generated := _generated_name(pickled)):
        yield generated, node
    for _, original, item in _inner(pickled, node):
        yield from _named_tensors(original, item)


def _noted(pickled: Any, node: Any, stored_names: Mapping[str, list[str]]) -> Any:
    inner = list(_inner(pickled, node))
    if not inner:
        return node
    parameters = [
        _parameter_of(key, stored_names) if key == _generated_name(original) else None
        for key, original, item in inner
        if isinstance(item, TensorRef)
    ]
    if parameters and None not in parameters:
        stepped = list(dict.fromkeys(filter(None, parameters)))
        stored = [stored_names[name] for name in stepped]
        return Noted(node, {"stepped": stepped, structure.STORED_NAMES: stored})
    items = {key: _noted(original, item, stored_names) for key, original, item in inner}
    return structure.rebuilt(node, items)


def _parameter_of(accumulator: Any, stored_names: Mapping[str, list[str]]) -> str | None:
    """For `linear_0.w_0_moment1_0`, `linear_0.w_0`."""
    name = str(accumulator).partition("_fp32_master_")[0]
    if name != accumulator:
        return name if name in stored_names else None
    while "_" in name:
        name = name.rpartition("_")[0]
        if name in stored_names:
            return name
    return None
