"""Joins the ranks' structures of a state into one, or says where they differ."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import msgspec

from tensorhaul._common.text.errors import GroupError
from tensorhaul._common.text.messages import printable, quote
from tensorhaul._formats import structure
from tensorhaul._formats.structure import Converted, Noted, TensorRef

K = TypeVar("K", bound=Hashable)
_WORDED_RANK = re.compile(r"(?i)rank[-_. ]?\d+$")


class Side(NamedTuple):
    """What one rank has at a place where ranks differ, in words."""

    rank: int
    shown: str


def difference_error(path: str, one: Side, other: Side) -> GroupError:
    top_key = quote(path.partition(".")[0])
    return GroupError(
        f"{quote(path)} differs between ranks: it is {one.shown} on rank {one.rank}, and "
        f"{other.shown} on rank {other.rank}. To keep one for each rank, put it under the rank's "
        f"number, as in {{{top_key}: {{rank: value}}}}. Nothing was written."
    )


def merged_order(orders: Iterable[Iterable[K]]) -> list[K]:
    """One order for the keys of all ranks.

    What only a later rank has goes before the next key that an earlier one has too.
    """
    merged: dict[K, None] = {}
    for order in orders:
        new_before: dict[K, list[K]] = {}
        new_keys: list[K] = []
        for key in order:
            if key not in merged:
                new_keys.append(key)
            elif new_keys:
                new_before[key] = new_keys
                new_keys = []
        if new_before:
            keys: list[K] = []
            for key in merged:
                keys += new_before.get(key, ())
                keys.append(key)
            merged = dict.fromkeys(keys)
        merged.update(dict.fromkeys(new_keys))
    return list(merged)


def merged_state(states: Mapping[int, list[Any]], group_size: int) -> list[Any]:
    """Join states that are given by rank. Of ranks that are alike, the first is enough.

    Mappings are joined. All else has to be the same on the ranks that have it.
    """
    merged: list[Any] = _merged(states, path="", group_size=group_size, is_root=True)
    return merged


def _merged(nodes: Mapping[int, Any], path: str, group_size: int, is_root: bool = False) -> Any:
    """Join what some ranks have at one path. The root is a list, whose items add nothing to it."""
    (first_rank, first), *others = nodes.items()
    if not others:
        return first
    for rank, node in others:
        if _outline(node) != _outline(first):
            raise difference_error(path, Side(first_rank, _shown(first)), Side(rank, _shown(node)))
    if isinstance(first, Converted | Noted):
        values = {rank: node.value for rank, node in nodes.items()}
        return msgspec.structs.replace(first, value=_merged(values, path, group_size))
    if structure.parts(first) is None:
        return first

    children_by_rank = {rank: structure.parts(node) or {} for rank, node in nodes.items()}
    by_key: dict[Any, dict[int, Any]] = defaultdict(dict)
    for rank, children in children_by_rank.items():
        for key, child in children.items():
            by_key[key][rank] = child
    merged = {}
    for key in merged_order(children_by_rank.values()):
        child_path = "" if is_root else structure.joined(path, key)
        merged[key] = _merged(by_key[key], child_path, group_size)
    holders = {key: list(by_key[key]) for key in merged}
    for key in _keys_of_ranks(holders, count=len(nodes), group_size=group_size):
        merged[key] = structure.with_notes(merged[key], {structure.RANKS: group_size})
    return structure.rebuilt(first, merged)


def _keys_of_ranks(holders: Mapping[Any, list[int]], count: int, group_size: int) -> list[Any]:
    """The keys under which ranks keep values of their own: `3` on rank 3, or such as `rank_3`.

    `holders` has, for each key of a mapping, which of the `count` ranks that differ have it.
    """
    numbered = []
    worded = []
    for key, ranks in holders.items():
        if len(ranks) == 1 and key in (ranks[0], str(ranks[0])):
            numbered.append(key)
        if isinstance(key, str) and len(ranks) < count and _WORDED_RANK.search(key):
            worded.append(key)
    if len(numbered) == group_size:
        return numbered + worded
    return worded


def _outline(node: Any) -> Any:
    """What has to be equal on all ranks: the node, without what is merged inside it."""
    if isinstance(node, Converted | Noted):
        return structure.dumps(msgspec.structs.replace(node, value=None))
    children = structure.parts(node)
    if children is None:
        return structure.dumps(node)  # so that NaN equals NaN, and 1 is not True
    if isinstance(node, Mapping):
        return "mapping"
    return type(node).__name__, list(children)


def _shown(node: Any) -> str:
    if isinstance(node, Converted | Noted | TensorRef) or structure.tensor_names(node):
        return "one object"
    return printable(structure.shown(node)[:80])
