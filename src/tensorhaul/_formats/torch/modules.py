"""The state dict of a whole pickled module, and of a TorchScript one."""

import re
from collections.abc import Callable
from typing import Any

from tensorhaul._formats.pickle.graph import Children, attributes
from tensorhaul._formats.pickle.unpickler import Placeholder

_SCRIPTED = "__torch__."
_CLASS = re.compile(
    rb"^class (\w+)\(Module\):\n +__parameters__ = \[(.*)\]\n(?: +__buffers__ = \[(.*)\])?", re.M
)


def pickled_parts(value: Placeholder) -> Children | None:
    state = attributes(value)
    parameters, buffers, modules = (
        _entries(state.get(table)) for table in ("_parameters", "_buffers", "_modules")
    )
    if parameters is None or buffers is None or modules is None:
        return None
    passing: Any = state.get("_non_persistent_buffers_set")
    skipped = {n for n in passing if isinstance(n, str)} if type(passing) in (list, tuple) else ()
    kept = [(name, buffer) for name, buffer in buffers if name not in skipped]
    return [(name, part) for name, part in (*parameters, *kept, *modules) if part is not None]


def _entries(table: Any) -> Children | None:
    table = table.pairs or {} if type(table) is Placeholder else table
    return table.items() if type(table) is dict else None


def is_scripted(name: str) -> bool:
    return name.startswith((_SCRIPTED, "torch.jit._pickle."))


class ScriptClasses:
    """Which attributes are parameters and buffers is said only in the archive's code."""

    def __init__(self, read_code: Callable[[str], bytes]) -> None:
        self._read_code = read_code
        self._files: dict[str, dict[str, list[str]]] = {}

    def parts(self, value: Placeholder) -> Children | None:
        if (own := self._state_names(value)) is None:
            return None
        state = attributes(value)
        tensors = [(name, state[name]) for name in own if state.get(name) is not None]
        return tensors + [pair for pair in state.items() if self._state_names(pair[1]) is not None]

    def _state_names(self, value: Any) -> list[str] | None:
        if type(value) is not Placeholder or not value.name.startswith(_SCRIPTED):
            return None
        module, _, name = value.name.rpartition(".")
        if module not in self._files:
            found = _CLASS.findall(self._read_code(f"code/{module.replace('.', '/')}.py"))
            self._files[module] = {
                kind.decode(): re.findall(r'"([^"]*)"', (first + second).decode(errors="replace"))
                for kind, first, second in found
            }
        return self._files[module].get(name)
