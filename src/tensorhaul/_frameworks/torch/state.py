"""torch's modules, schedulers, generators and dtypes in a training state."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from tensorhaul._common.text.messages import listing
from tensorhaul._frameworks.roles import (
    KIND,
    Convertible,
    Model,
    Role,
    Stateful,
    another_kind,
    check_kind,
)
from tensorhaul._frameworks.torch.optimizer import TorchOptimizer

_WRAPPERS = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
_DTYPES = {str(value): value for value in vars(torch).values() if type(value) is torch.dtype}
# The settings that tell torch's schedulers apart, and that every release has stored.
_SCHEDULER_SETTINGS = {"step_size", "gamma", "milestones", "factor", "start_factor", "power"}
_SCHEDULER_SETTINGS |= {"T_max", "T_0", "patience", "total_size", "total_steps", "anneal_epochs"}
_SCHEDULER_SETTINGS |= {"lr_lambdas", "_schedulers", "_milestones"}


def role(value: Any) -> Role | None:
    if isinstance(value, torch.nn.Module):
        return _model(value)
    if isinstance(value, torch.optim.Optimizer) and hasattr(value, "param_groups"):
        return TorchOptimizer(value)
    if isinstance(_unwrapped(value), LRScheduler | ReduceLROnPlateau):
        return _Scheduler(value)
    if isinstance(value, torch.Generator):
        return Stateful(value, value.get_state, value.set_state, is_repeatable=True)
    if isinstance(value, torch.dtype):
        return Convertible("torch", "dtype", str(value))
    if isinstance(value, torch.device):
        return Convertible("torch", "device", str(value))
    return None


def revive(kind: str, value: Any) -> Any:
    """None for a kind that is not known."""
    if kind == "dtype":
        return _DTYPES[value]
    return torch.device(value) if kind == "device" else None


def _model(module: Any) -> Model:
    """Without the wrappers that only prefix its names, so that it resumes with or without them."""
    while isinstance(module, _WRAPPERS) or "_orig_mod" in module._modules:
        module = module.module if isinstance(module, _WRAPPERS) else module._orig_mod
    return Model(
        module=module,
        state=module.state_dict,
        buffers=lambda: {name for name, _ in module.named_buffers(remove_duplicate=False)},
        parameters=lambda: dict(module.named_parameters(remove_duplicate=False)),
    )


class _Scheduler(Stateful):
    """Its `load_state_dict` takes any dict for its attributes, and checks nothing."""

    def __init__(self, owner: Any) -> None:
        super().__init__(owner, owner.state_dict, owner.load_state_dict)
        self._scheduler = _unwrapped(owner)

    def is_independent(self) -> bool:
        return _has_torchs_loader(self._scheduler)

    def notes(self) -> dict[str, Any]:
        return {KIND: _scheduler_kind(self._scheduler)}

    def check(self, saved: Any, notes: Mapping[str, Any]) -> None:
        check_kind(_scheduler_kind(self._scheduler), notes.get(KIND))
        _check_scheduler(self._scheduler, saved, is_same_kind=KIND in notes)


def _unwrapped(value: Any) -> Any:
    """Accelerate's wrapper only passes on the state of the scheduler that it holds."""
    is_wrapper = type(value).__module__ == "accelerate.scheduler"
    return _unwrapped(value.scheduler) if is_wrapper else value


def _has_torchs_loader(scheduler: Any) -> bool:
    module = getattr(scheduler.load_state_dict, "__module__", None) or ""
    inner = getattr(scheduler, "_schedulers", ())
    return module.startswith("torch.") and all(map(_has_torchs_loader, inner))


def _inner_schedulers(scheduler: Any) -> list[Any]:
    return list(getattr(scheduler, "_schedulers", ())) if _is_torchs(scheduler) else []


def _is_torchs(scheduler: Any) -> bool:
    return type(scheduler).__module__.startswith("torch.")


def _scheduler_kind(scheduler: Any) -> str:
    name = type(scheduler).__name__
    if inner := _inner_schedulers(scheduler):
        return f"{name}({', '.join(map(_scheduler_kind, inner))})"
    return name


def _check_scheduler(scheduler: Any, saved: Any, is_same_kind: bool) -> None:
    own = scheduler.state_dict()
    if not isinstance(own, Mapping):
        return
    if not isinstance(saved, Mapping):
        raise ValueError("what is saved there is not the state of a scheduler")

    if _is_torchs(scheduler):
        differing = _SCHEDULER_SETTINGS & (own.keys() ^ saved.keys())
    else:
        public = {key for key in own if not str(key).startswith("_") and key != "verbose"}
        differing = public - saved.keys()
    if differing and not is_same_kind:
        raise another_kind(f"only one of them has {listing(sorted(map(str, differing)))}")

    for key in ("base_lrs", "min_lrs", "lr_lambdas", "_schedulers"):
        ours = own.get(key)
        theirs = saved.get(key)
        if isinstance(ours, list) and isinstance(theirs, list) and len(ours) != len(theirs):
            raise ValueError(f"it has {len(ours)} {key}, and the saved one {len(theirs)}")
    inner = zip(_inner_schedulers(scheduler), saved.get("_schedulers", ()), strict=False)
    for inner_scheduler, inner_state in inner:
        _check_scheduler(inner_scheduler, inner_state, is_same_kind)
