"""Gives the tensors of a Paddle inference export the names that a layer's state dict has."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.values.tensors import Shape
from tensorhaul._frameworks import generated_names
from tensorhaul._frameworks.fill_target import FillTarget, GeneratedName

# What Paddle calls a tensor that is no parameter, such as a buffer or a constant.
_BUFFER = re.compile(
    r"(eager_tmp|_?generated_(?:tensor|var)|_buffers_.*?)_(\d{1,9})(_deepcopy_\d+)*"
)
_NAMED_LATE = "eager_tmp"  # numbered when its name is first asked for, which is in no fixed order


class Named(NamedTuple):
    catalog: Catalog
    doubt: str = ""  # a sentence on why the generated names do not all match


def by_layers_names(catalog: Catalog, holders: list[FillTarget]) -> Named:
    """The checkpoint under the target's names, if it is an export; or else as it is."""
    stored = catalog.tensors
    wanted = {name for holder in holders for name in holder.tensors}
    if all(name in stored for name in wanted):
        return Named(catalog)
    if recorded := _recorded(catalog, wanted):
        return Named(catalog.renamed({name: recorded.get(name, name) for name in stored}))
    own = holders[0].generated_names() if holders else {}
    # A name that its user chose may be the very key.
    if not own or any(name in wanted and name not in own for name in stored):
        return Named(catalog)
    if not any(name in own or generated_names.PARAMETER.fullmatch(name) for name in stored):
        return Named(catalog)
    return _by_generated_names(catalog, own)


def _recorded(catalog: Catalog, wanted: set[str]) -> dict[str, str]:
    """Paddle 2 records what the model called each tensor."""
    stored = catalog.tensors
    names = {}
    for file in catalog.files:
        for old, new in file.table.model_names().items():
            if old in stored and old not in wanted and new in wanted and new not in stored:
                names[old] = new
    return names if len(set(names.values())) == len(names) else {}


def _by_generated_names(catalog: Catalog, own: Mapping[str, GeneratedName]) -> Named:
    saved = {name: tensor.shape for name, tensor in catalog.tensors.items()}
    try:
        names = generated_names.matched(
            {name: [shape] for name, shape in saved.items() if not _BUFFER.fullmatch(name)},
            {n: its.shape for n, its in own.items() if its.key and not _BUFFER.fullmatch(n)},
        )
    except generated_names.MismatchError as error:
        return Named(catalog, f"It has Paddle's generated names, which do not match: {error}.")

    buffers = _matched_buffers(saved, own)
    names |= buffers
    keys = {name: own[names[name]].key if name in names else name for name in saved}
    doubt = ""
    if any(its.key and name not in names.values() for name, its in own.items()):
        doubt = (
            "Its parameters match, but Paddle's generated names do not say which buffer is which."
        )
    # What has no key is a tensor that the layer makes for itself.
    return Named(catalog.renamed({name: key for name, key in keys.items() if key}), doubt)


def _matched_buffers(
    saved: Mapping[str, Shape], own: Mapping[str, GeneratedName]
) -> dict[str, str]:
    """Those that their shapes tell apart, or the order in which they were made."""
    saved_groups = _buffer_groups(saved)
    names: dict[str, str] = {}
    for group, ours in _buffer_groups({name: its.shape for name, its in own.items()}).items():
        theirs = saved_groups.get(group, [])
        is_sure = len(ours) == len(theirs) and (len(ours) == 1 or group[0] != _NAMED_LATE)
        if (
            is_sure
            and len({_number(a) - _number(b) for a, b in zip(theirs, ours, strict=True)}) == 1
        ):
            names.update(zip(theirs, ours, strict=True))
        elif not any(own[name].key for name in ours):
            names.update(dict.fromkeys(theirs, ours[0]))  # none of them is loaded in any case
    return names


def _number(buffer: str) -> int:
    found = _BUFFER.fullmatch(buffer)
    assert found is not None
    return int(found[2])


def _buffer_groups(shapes: Mapping[str, Shape]) -> dict[tuple[str, Shape], list[str]]:
    """The buffers of each kind and shape, in the order of their numbers."""
    groups = defaultdict(list)
    buffers = filter(None, map(_BUFFER.fullmatch, shapes))
    for found in sorted(buffers, key=lambda found: (_number(found[0]), len(found[0]), found[0])):
        groups[found[1], shapes[found[0]]].append(found[0])
    return groups
