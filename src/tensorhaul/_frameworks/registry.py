"""One adapter for each framework, imported on first use."""

import importlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import near, quote
from tensorhaul._frameworks import nested
from tensorhaul._frameworks.base import Framework
from tensorhaul._frameworks.fill_target import FillTarget
from tensorhaul._frameworks.groups import Group
from tensorhaul._frameworks.roles import Model, Role
from tensorhaul._frameworks.training import TrainingFramework, unknown_kind

# Each adapter is the module of its name. With it: its other names, and the packages that
# define its tensors' classes.
_BUILT_IN = {
    "numpy": (("np",), ("numpy", "ml_dtypes")),
    "torch": (("pt", "pytorch"), ("torch",)),
    "paddle": ((), ("paddle",)),
    "jax": (("flax",), ("jax", "jaxlib", "flax")),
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
    """The adapter for any of a framework's names."""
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
    _loaded[name] = _loaded.setdefault(canonical, module.Adapter())
    return _loaded[name]


class MissingFrameworkError(UnsupportedError, ModuleNotFoundError):
    """A framework that was asked for is not installed."""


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


def mapping_holder(framework: Framework, mapping: Any, tensors: Mapping[str, Any]) -> FillTarget:
    """What fills `tensors`, which are one framework's entries of a mapping."""
    if isinstance(framework, TrainingFramework):
        return framework.mapping_holder(mapping, tensors)
    return FillTarget(framework, mapping, tensors)


def model_holder(model: object) -> FillTarget | None:
    """What fills a model; None for an object that is not one."""
    for adapter in _defining_training(model):
        holder = adapter.model_holder(model)
        if holder is not None:
            return holder
    return None


def tree_holder(mapping: Any) -> FillTarget | None:
    """What fills a dict of JAX's parameters, or a nested one of NumPy's; None for other things."""
    # Another kind of mapping is not looked into, since it may make its values on demand.
    is_flaxs = isinstance(mapping, Mapping) and type(mapping).__module__.startswith("flax.")
    if not (is_flaxs or isinstance(mapping, dict)):
        return None
    if any(isinstance(value, Mapping) for value in mapping.values()):
        arrays = nested.arrays_by_path(mapping)
        if arrays is not None:
            return FillTarget(get("numpy"), arrays, arrays)
    return _get_training("jax").tree_holder(mapping) if sys.modules.get("jax") else None


def as_model(value: object) -> Model | None:
    """A module or a layer of any framework; None for anything else."""
    models = (adapter.model(value) for adapter in _defining_training(value))
    return next(filter(None, models), None)


def of_model(model: object) -> TrainingFramework:
    """The framework that a model belongs to."""
    return next(_defining_training(model))


def role_of(value: object) -> Role | None:
    """What an object is in a training state; None if nothing knows its type."""
    from tensorhaul._frameworks import python_objects

    for adapter in _defining_training(value):
        role = adapter.role(value)
        if role is not None:
            return role
    # Any library may register its classes as JAX's pytrees, and some of those have any attribute.
    if sys.modules.get("jax") and not hasattr(type(value), "state_dict"):
        role = _get_training("jax").role(value)
        if role is not None:
            return role
    return python_objects.role(value)


def revive(framework: str, kind: str, value: Any, example: Any) -> Any:
    """The value that a `Convertible` stood for. `example` is what the caller has in its place."""
    from tensorhaul._frameworks import python_objects

    if framework == python_objects.PYTHON:
        return python_objects.revive(kind, value, example)
    adapter = get(framework)
    if not isinstance(adapter, TrainingFramework):
        raise unknown_kind(adapter, kind)
    return adapter.revive(kind, value)


def process_count() -> int:
    """How many processes this run has, by the frameworks that it uses."""
    imported = [_get_training(name) for name in _MODULES if sys.modules.get(name)]
    return max((adapter.process_count() for adapter in imported), default=1)


def process_group(group: object) -> Group | None:
    """A `Group` for a framework's process group or name; None for anything else."""
    if isinstance(group, str):
        adapters = [get(group)] if group in _BUILT_IN else []
    else:
        adapters = list(_defining(group))
    for adapter in adapters:
        if isinstance(adapter, TrainingFramework):
            found = adapter.group(group)
            if found is not None:
                return found
    return None


def _get_training(name: str) -> TrainingFramework:
    adapter = get(name)
    assert isinstance(adapter, TrainingFramework)
    return adapter


def _defining_training(value: object) -> Iterator[TrainingFramework]:
    """As `_defining`, without the frameworks that have only tensors."""
    for adapter in _defining(value):
        if isinstance(adapter, TrainingFramework):
            yield adapter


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
