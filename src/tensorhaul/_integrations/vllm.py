"""vLLM's plugin entry point. It runs in every vLLM process, so it imports nothing of vLLM's."""

import importlib.machinery
import logging
import sys
from types import ModuleType
from typing import Any

from tensorhaul._integrations.vllm_format import LOAD_FORMAT, incompatible_vllm

_REGISTRY = "vllm.model_executor.model_loader"


def register() -> None:
    """Offer `--load-format tensorhaul`, now or as soon as vLLM imports its loaders."""
    if _WATCHER in sys.meta_path:
        return
    sys.meta_path.insert(0, _WATCHER)
    if registry := sys.modules.get(_REGISTRY):
        _offer(registry)


class _Watcher:
    """Waits for the registry's import, which brings in vLLM's layers and kernels."""

    def find_spec(self, name: str, *rest: Any) -> importlib.machinery.ModuleSpec | None:
        if name != _REGISTRY:
            return None
        later = sys.meta_path[sys.meta_path.index(_WATCHER) + 1 :]
        specs = (each.find_spec(name, *rest) for each in later if hasattr(each, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is None or not hasattr(spec.loader, "exec_module"):
            return None
        spec.loader = _OfferAfterImport(spec.loader)
        return spec  # type: ignore[no-any-return]


class _OfferAfterImport:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _offer(module)


_WATCHER: Any = _Watcher()


def _offer(registry: ModuleType) -> None:
    try:
        # vLLM wants a class. This one puts off all use of its private parts until it is called.
        members = {"__new__": _make_loader, "__module__": __name__}
        entry = type("TensorhaulLoader", (registry.BaseModelLoader,), members)
        registry.register_model_loader(LOAD_FORMAT)(entry)
    except Exception as error:
        logging.getLogger(__name__).warning(
            "This vLLM cannot offer --load-format %s: %r", LOAD_FORMAT, error
        )


def _make_loader(_class: type, load_config: Any) -> Any:
    try:
        from tensorhaul._integrations.vllm_loader import Loader
    except ImportError as error:
        raise incompatible_vllm(str(error)) from error
    return Loader(load_config)
