"""torch's modules, optimizers and generators in a training state."""

from collections.abc import Mapping
from typing import Any

import torch

from tensorhaul._common.tensors import TensorInfo
from tensorhaul._frameworks.roles import Model, Role, Stateful
from tensorhaul._frameworks.torch.adapter import NATIVE
from tensorhaul._frameworks.torch.dtensor import is_dtensor

_WRAPPERS = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
_TELLING = {"betas", "momentum", "alpha", "rho", "lr_decay", "etas"}  # of an optimizer's kind
_MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg")


def role(value: Any) -> Role | None:
    if isinstance(value, torch.nn.Module):
        return _model(value)
    if isinstance(value, torch.optim.Optimizer):
        return _Optimizer(value)
    return (
        Stateful(value.get_state, value.set_state) if isinstance(value, torch.Generator) else None
    )


def _model(module: Any) -> Model:
    """Without the wrappers that only prefix its names, so that it resumes with or without them."""
    while isinstance(module, _WRAPPERS) or "_orig_mod" in module._modules:
        module = module.module if isinstance(module, _WRAPPERS) else module._orig_mod
    return Model(
        module,
        module.state_dict,
        lambda: {name for name, _ in module.named_buffers(remove_duplicate=False)},
        lambda extras: module.load_state_dict(extras, strict=False),
    )


class _Optimizer(Stateful):
    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer.state_dict, optimizer.load_state_dict)
        self._groups = optimizer.param_groups
        self._existing = optimizer.state
        self._is_torchs = type(optimizer).__module__.startswith("torch.optim.")

    def notes(self) -> dict[str, Any]:
        return {}

    def targets(self, saved: Any, notes: Any) -> Any:
        if not isinstance(saved, dict) or "param_groups" not in saved:
            raise ValueError("what is saved there is not the state of an optimizer")
        theirs, ours = (
            [len(g["params"]) for g in gs] for gs in (saved["param_groups"], self._groups)
        )
        if theirs != ours:
            raise ValueError(f"its groups have {ours} parameters, and the saved ones {theirs}")
        labels = (str(label) for group in saved["param_groups"] for label in group["params"])
        own = (parameter for group in self._groups for parameter in group["params"])
        parameters = dict(zip(labels, own, strict=True))
        for group, other in zip(self._groups, saved["param_groups"], strict=True):
            if _TELLING & group.keys() != _TELLING & other.keys():
                raise ValueError("the saved optimizer is of another kind")
        return {
            "state": {
                label: self._distributed(parameters[str(label)], entries)
                for label, entries in saved.get("state", {}).items()
                if str(label) in parameters and isinstance(entries, dict)
            }
        }

    def _distributed(self, parameter: Any, entries: dict[Any, Any]) -> dict[Any, Any]:
        """Moments are spread as their parameter is, unless the optimizer has made others."""
        targets = {}
        for key, info in entries.items():
            is_moment = self._is_torchs and key in _MOMENTS and isinstance(info, TensorInfo)
            if is_moment and info.shape != parameter.shape:
                shape = tuple(parameter.shape)
                raise ValueError(f"a parameter has shape {shape}, and its saved {key} {info.shape}")
            like = self._existing.get(parameter, {}).get(key, parameter)
            fits = isinstance(info, TensorInfo) and is_dtensor(like) and info.shape == like.shape
            if fits and key != "step":
                targets[key] = torch.empty_like(like, dtype=NATIVE[info.dtype], requires_grad=False)
        return targets

    def follow(self, replaced: Mapping[int, Any]) -> None:
        for group in self._groups:
            group["params"][:] = [replaced.get(id(old), old) for old in group["params"]]

    def restore(self, state: Any) -> None:
        # A distributed checkpoint turns the keys into text, and drops a state that is empty.
        labels = {str(label): label for group in state["param_groups"] for label in group["params"]}
        moments = {labels.get(str(key), key): own for key, own in state.get("state", {}).items()}
        super().restore({**state, "state": moments})
