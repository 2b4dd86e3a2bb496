"""The state dict of a whole pickled module, and of a TorchScript one."""

import re
from collections.abc import Callable
from typing import Any

from tensorhaul._formats.pickle.graph import Children, attributes
from tensorhaul._formats.pickle.objects import Placeholder

_SCRIPTED = "__torch__."
_CLASS = re.compile(
    rb"^class (\w+)\(Module\):\n +__parameters__ = \[(.*)\]\n(?: +__buffers__ = \[(.*)\])?", re.M
)


def pickled_parts(value: Placeholder) -> Children | None:
    """The parameters, persistent buffers and submodules of a module; None for other objects."""
    state = attributes(value)
    parameters = _entries(state.get("_parameters"))
    buffers = _entries(state.get("_buffers"))
    modules = _entries(state.get("_modules"))
    if parameters is None or buffers is None or modules is None:
        return None
    listed: Any = state.get("_non_persistent_buffers_set")
    non_persistent = set()
    if type(listed) in (list, tuple):
        non_persistent = {name for name in listed if isinstance(name, str)}
    persistent = [(name, buffer) for name, buffer in buffers if name not in non_persistent]
    return [(name, part) for name, part in (*parameters, *persistent, *modules) if part is not None]


def _entries(table: Any) -> Children | None:
    if type(table) is Placeholder:
        table = table.pairs or {}
    return table.items() if type(table) is dict else None


def is_scripted(name: str) -> bool:
    return name.startswith((_SCRIPTED, "torch.jit._pickle."))


class ScriptClasses:
    """Reads an archive's code, which alone says which attributes are parameters and buffers."""

    def __init__(self, read_code: Callable[[str], bytes]) -> None:
        self._read_code = read_code
        self._files: dict[str, dict[str, list[str]]] = {}

    def parts(self, value: Placeholder) -> Children | None:
        names = self._state_names(value)
        if names is None:
            return None
        state = attributes(value)
        tensors = [(name, state[name]) for name in names if state.get(name) is not None]
        submodules = [
            (name, part) for name, part in state.items() if self._state_names(part) is not None
        ]
        return tensors + submodules

    def _state_names(self, value: Any) -> list[str] | None:
        if type(value) is not Placeholder or not value.name.startswith(_SCRIPTED):
            return None
        module, _, name = value.name.rpartition(".")
        if module not in self._files:
            code = self._read_code(f"code/{module.replace('.', '/')}.py")
            self._files[module] = _state_names_by_class(code)
        return self._files[module].get(name)


def _state_names_by_class(code: bytes) -> dict[str, list[str]]:
    found = {}
    for class_name, parameters, buffers in _CLASS.findall(code):
        quoted_names = (parameters + buffers).decode(errors="replace")
        found[class_name.decode()] = re.findall(r'"([^"]*)"', quoted_names)
    return found
