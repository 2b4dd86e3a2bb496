"""Routes other libraries' imports of the packages that we stand in for."""

import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

from tensorhaul._common.runtime.process import ProcessLock

_PACKAGES = ("safetensors", "fastsafetensors")
_PREFIX = "tensorhaul."


def _is_routed(name: str) -> bool:
    """Whether we have a public module of this name."""
    package, _, rest = name.partition(".")
    if package not in _PACKAGES or rest.startswith("_") or "." in rest:
        return False
    return importlib.util.find_spec(_PREFIX + name) is not None


def _ours(name: str) -> ModuleType:
    return importlib.import_module(_PREFIX + name)


class _Router:
    """Finds and loads our modules under the originals' names."""

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if not _is_routed(name):
            return None
        return importlib.machinery.ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, _spec: object) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = _ours(module.__name__)
        if os.environ.get("TENSORHAUL_VERBOSE"):  # which `tensorhaul run --verbose` sets
            sys.stderr.write(f"tensorhaul: process {os.getpid()} routed {module.__name__}\n")


class _Versions:
    """Last in line: answers version checks for an original that is not installed."""

    def find_spec(self, *_: object) -> None:
        return None

    def find_distributions(self, context: Any) -> Iterator[Any]:
        import importlib.metadata

        if context.name not in _PACKAGES:
            return
        text = f"Metadata-Version: 2.1\nName: {context.name}\n"
        text += f"Version: {_ours(context.name).__version__}\n"

        class StandIn(importlib.metadata.Distribution):
            def read_text(self, filename: str) -> str | None:
                return text if filename == "METADATA" else None

            def locate_file(self, path: Any) -> Any:
                return path

        yield StandIn()


class _Rebinding(NamedTuple):
    """A module's global that `install` has changed."""

    namespace: dict[str, Any]
    key: str
    before: object
    after: object


_ROUTER: Any = _Router()
_VERSIONS: Any = _Versions()
_lock = ProcessLock()
_displaced: dict[str, ModuleType] = {}  # the originals that were imported before `install`
_rebound: list[_Rebinding] = []
_present: set[str] = set()  # the names of all modules that were imported by then


def install() -> None:
    """Make `import safetensors` and `import fastsafetensors` give our drop-ins, in this process.

    Names that other modules already imported from the original are rebound too. Calling it
    again does no harm.
    """
    with _lock():
        if _ROUTER in sys.meta_path:
            return
        originals = {name: module for name, module in _modules() if _is_routed(name)}
        pairs = [(original, _ours(name)) for name, original in originals.items()]
        _displaced.update(originals)
        _present.update(sys.modules)
        # Our errors are instances of the original's class too, so that one can stay.
        swaps = _swaps(pairs, with_errors=False)
        _rebound.extend(_rebind(swaps, [module for _, module in _other_modules()]))
        for name in originals:
            sys.modules[name] = _ours(name)
        sys.meta_path.insert(0, _ROUTER)
        sys.meta_path.append(_VERSIONS)


def uninstall() -> None:
    """Undo `install`. Libraries imported since then get the original, if it is installed."""
    with _lock():
        if _ROUTER not in sys.meta_path:
            return
        sys.meta_path.remove(_ROUTER)
        sys.meta_path.remove(_VERSIONS)
        routed = {name: module for name, module in _modules() if _is_routed(name)}
        for name in routed:
            del sys.modules[name]
        sys.modules.update(_displaced)
        for namespace, key, before, after in _rebound:
            if namespace.get(key) is after:
                namespace[key] = before
        late = [module for name, module in _other_modules() if name not in _present]
        pairs = []
        for name, module in routed.items():
            try:
                pairs.append((module, importlib.import_module(name)))
            except ImportError:
                continue
        _rebind(_swaps(pairs, with_errors=True), late, skip_our_importers=True)
        _displaced.clear()
        _rebound.clear()
        _present.clear()


def _modules() -> list[tuple[str, ModuleType]]:
    return [item for item in sys.modules.copy().items() if issubclass(type(item[1]), ModuleType)]


def _other_modules() -> list[tuple[str, ModuleType]]:
    ours = (*_PACKAGES, "tensorhaul")
    return [(name, module) for name, module in _modules() if name.partition(".")[0] not in ours]


def _swaps(pairs: list[tuple[ModuleType, ModuleType]], with_errors: bool) -> dict[int, object]:
    """What takes the place of each pair's first module and its exports, by their ids."""
    swaps: dict[int, object] = {}
    for old, new in pairs:
        swaps[id(old)] = new
        for name in {*getattr(old, "__all__", ()), *getattr(new, "__all__", ())}:
            value = getattr(old, name, None)
            if _is_error(value):
                if with_errors:
                    swaps[id(value)] = getattr(new, name, value)
            elif callable(value) and hasattr(new, name):
                swaps[id(value)] = getattr(new, name)
    return swaps


def _rebind(
    swaps: dict[int, object], modules: list[ModuleType], skip_our_importers: bool = False
) -> list[_Rebinding]:
    """Make the swaps in the modules' globals, and return what was changed."""
    if not swaps:
        return []
    changes = []
    for module in modules:
        namespace = ModuleType.__getattribute__(module, "__dict__")  # wakes no lazy module
        if swaps.keys().isdisjoint(map(id, list(namespace.values()))):
            continue
        found = [(key, value) for key, value in list(namespace.items()) if id(value) in swaps]
        if skip_our_importers and _names_us(module):
            continue
        for key, value in found:
            namespace[key] = swaps[id(value)]
            changes.append(_Rebinding(namespace, key, before=value, after=namespace[key]))
    return changes


def _is_error(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Exception)


def _names_us(module: ModuleType) -> bool:
    """Whether a module may have imported the drop-in by its own name."""
    try:
        source = inspect.getsource(module)
    except (OSError, TypeError):
        return False
    return re.search(r"tensorhaul(\.\w*| import .*)safetensors", source) is not None
