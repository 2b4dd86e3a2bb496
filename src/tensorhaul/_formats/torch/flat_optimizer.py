"""Nests an optimizer's state again that torch saved with `flatten_optimizer_state_dict`."""

from collections.abc import Mapping
from typing import Any

_STATE = "state."
_GROUPS = "param_groups."


def with_nested_optimizers(node: Any) -> Any:
    if type(node) is not dict:
        return node
    keys = list(node)
    is_flat = all(isinstance(key, str) and key.startswith((_STATE, _GROUPS)) for key in keys)
    if is_flat and any(key.startswith(_GROUPS) and key.endswith(".lr") for key in keys):
        return _nested(node)
    return {key: with_nested_optimizers(item) for key, item in node.items()}


def _nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Each parameter has a copy of its group's settings, so equal settings make a group."""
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
    groups: dict[str, dict[str, Any]] = {}
    for name, own in settings.items():
        group = groups.setdefault(repr(sorted(own.items())), {**own, "params": []})
        group["params"].append(name)
    return {"state": state, "param_groups": list(groups.values())}


def _path(key: str, names: Mapping[str, Any]) -> list[str]:
    """A parameter's name has dots of its own."""
    name = key
    while "." in name:
        name = name.rpartition(".")[0]
        if name in names:
            return [name, *key.removeprefix(f"{name}.").split(".")]
    return [key]
