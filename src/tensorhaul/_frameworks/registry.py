"""One adapter for each framework, imported on first use."""

import importlib
import sys
from collections.abc import Iterator
from typing import Any

from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import near, quote
from tensorhaul._frameworks.base import FillTarget, Framework
from tensorhaul._frameworks.groups import Group
from tensorhaul._frameworks.roles import Role

# Each adapter is the module of its name. With it: its other names, and the packages that
# define its tensors' classes.
_BUILT_IN = {
    "numpy": (("np",), ("numpy", "ml_dtypes")),
    "torch": (("pt", "pytorch"), ("torch",)),
    "paddle": ((), ("paddle",)),
    "jax": (("flax",), ("jax", "jaxlib")),
    "tensorflow": (("tf",), ("tensorflow",)),
    "mlx": ((), ("mlx",)),
    "raw": ((), ("tensorhaul",)),
}
_MODULES = {"torch": "torch.adapter", "paddle": "paddle.adapter", "jax": "jax.adapter"}
_BY_NAME = {alias: name for name, (aliases, _) in _BUILT_IN.items() for alias in (name, *aliases)}
_BY_PACKAGE = {package: name for name, (_, packages) in _BUILT_IN.items() for package in packages}
_BY_PACKAGE["accelerate"] = "torch"  # it wraps torch's schedulers in a class of its own

_loaded: dict[str, Framework] = {}
_registered: dict[str, Framework] = {}
_by_class: dict[type, Framework] = {}


def get(name: object) -> Framework:
    if not isinstance(name, str):
        raise TypeError(f'a framework is a name such as "torch", not {quote(name)}')
    found = _loaded.get(name) or _registered.get(name)
    if found is not None:
        return found
    if name not in _BY_NAME:
        known = [*_BUILT_IN, *_registered]
        raise ValueError(
            f"unknown framework {quote(name)}; use one of {', '.join(known)}.{near(name, known)}"
        )
    canonical = _BY_NAME[name]
    try:
        module = importlib.import_module(f"{__package__}.{_MODULES.get(canonical, canonical)}")
    except ModuleNotFoundError as error:
        if canonical != (error.name or "").partition(".")[0]:
            raise
        raise MissingFrameworkError(
            f"{canonical} is not installed; install it, or tensorhaul's `{canonical}` extra"
        ) from error
    found = _loaded[name] = _loaded.setdefault(canonical, module.Adapter())
    return found


class MissingFrameworkError(UnsupportedError, ModuleNotFoundError):
    pass


def of(tensor: object) -> Framework | None:
    """The framework that `tensor` belongs to. A user's adapters come first."""
    for adapter in _registered.values():
        if adapter.owns(tensor):
            return adapter
    found = _by_class.get(type(tensor))
    if found is not None:
        return found
    for adapter in _defining(tensor):
        if adapter.owns(tensor):
            return _by_class.setdefault(type(tensor), adapter)
    return None


def model_holder(model: object) -> FillTarget | None:
    holders = (adapter.holder(model, None) for adapter in _defining(model))
    return next(filter(None, holders), None)


def of_model(model: object) -> Framework:
    return next(_defining(model))


def role_of(value: object) -> Role | None:
    from tensorhaul._frameworks import python_objects

    found = next(filter(None, (adapter.role(value) for adapter in _defining(value))), None)
    # Any library may register its classes as JAX's pytrees, and some of those have any attribute.
    if found is None and sys.modules.get("jax") and not hasattr(type(value), "state_dict"):
        found = get("jax").role(value)
    return found or python_objects.role(value)


def revive(framework: str, kind: str, value: Any, example: Any) -> Any:
    """The value that a `Convertible` stood for. `example` is what the caller has in its place."""
    from tensorhaul._frameworks import python_objects

    if framework == python_objects.PYTHON:
        return python_objects.revive(kind, value, example)
    return get(framework).revive(kind, value)


def process_count() -> int:
    """How many processes this run has, by the frameworks that it uses."""
    return max((get(name).process_count() for name in _MODULES if sys.modules.get(name)), default=1)


def process_group(group: object) -> Group | None:
    if isinstance(group, str):
        return get(group).group(group) if group in _BUILT_IN else None
    return next(filter(None, (adapter.group(group) for adapter in _defining(group))), None)


def _defining(value: object) -> Iterator[Framework]:
    """The frameworks that define the value's classes, and so are imported already."""
    for base in type(value).__mro__:
        if name := _BY_PACKAGE.get(base.__module__.partition(".")[0]):
            yield get(name)


def register_framework(adapter: Any) -> None:
    """Teach tensorhaul a tensor type of your own, for loading by name and for saving.

    Args:
        adapter: An object with a `name` and three methods: `is_tensor(obj)`, `from_numpy(array)`,
            which may keep the array, and `to_numpy(tensor)`, which should give a view.
            Registering a name again replaces its adapter.

    Raises:
        TypeError: The adapter lacks one of these.
        ValueError: Its name is that of a built-in framework.
    """
    from tensorhaul._frameworks import custom

    global _registered
    wrapped = custom.Adapter(adapter)
    if wrapped.name in _BY_NAME:
        raise ValueError(f"{wrapped.name!r} is a built-in framework; choose another name")
    _registered = {**_registered, wrapped.name: wrapped}  # other threads may be iterating
