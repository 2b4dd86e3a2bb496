"""Nests an optimizer's state again that torch saved with `flatten_optimizer_state_dict`."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

_STATE = "state."
_GROUPS = "param_groups."


def is_flat(saved: Any) -> bool:
    if not isinstance(saved, Mapping) or not saved:
        return False
    return all(isinstance(key, str) and key.startswith((_STATE, _GROUPS)) for key in saved)


def nested(flat: Mapping[str, Any], group_sizes: Sequence[int]) -> dict[str, Any]:
    """Each parameter has a copy of its group's settings. `group_sizes` parts equal ones."""
    settings: dict[str, dict[str, Any]] = {}
    for key, value in flat.items():
        if key.startswith(_GROUPS):
            name, _, setting = key.removeprefix(_GROUPS).rpartition(".")
            settings.setdefault(name, {})[setting] = value
    state: dict[str, Any] = {}
    for key, value in flat.items():
        if key.startswith(_STATE):
            *branches, last = _path(key.removeprefix(_STATE), settings)
            node = state
            for branch in branches:
                node = node.setdefault(branch, {})
            node[last] = value
    starts = set(itertools.accumulate(group_sizes))
    groups: list[dict[str, Any]] = []
    last_settings = None
    for position, (name, own) in enumerate(settings.items()):
        if own != last_settings or position in starts:
            groups.append({**own, "params": []})
        groups[-1]["params"].append(name)
        last_settings = own
    return {"state": state, "param_groups": groups}


def _path(key: str, names: Mapping[str, Any]) -> list[str]:
    """A parameter's name has dots of its own."""
    name = key
    while "." in name:
        name = name.rpartition(".")[0]
        if name in names:
            return [name, *key.removeprefix(f"{name}.").split(".")]
    return [key]
