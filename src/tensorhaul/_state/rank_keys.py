"""The keys under which ranks keep values of their own, such as `3` and `rng_rank3`."""

from collections import defaultdict
from collections.abc import Container, Iterable
from typing import Any


def taken_singly(saved_keys: Iterable[Any], wanted: Container[Any]) -> list[Any]:
    """The wanted keys, except where every rank's value is wanted, which suits a run of any size."""
    by_stem = defaultdict(list)
    for key in saved_keys:
        by_stem[str(key).rstrip("0123456789")].append(key)

    taken = []
    for keys in by_stem.values():
        found = [key for key in keys if key in wanted]
        if len(found) == 1 or len(found) < len(keys):
            taken += found
    return taken
