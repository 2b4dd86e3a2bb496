"""torch's optimizers in a training state."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch

from tensorhaul._common.text.messages import listing, quote
from tensorhaul._common.values.tensors import Shape, TensorInfo
from tensorhaul._frameworks.roles import (
    BY_HAND,
    KIND,
    Optimizer,
    SavedParameter,
    another_kind,
    check_kind,
    library_class,
)
from tensorhaul._frameworks.torch.dtensor import is_dtensor
from tensorhaul._frameworks.torch.dtypes import NATIVE

# The settings that tell torch's optimizers apart, and that every release has stored.
_SETTINGS = {"betas", "amsgrad", "momentum", "dampening", "momentum_decay", "weight_decay", "alpha"}
_SETTINGS |= {"rho", "lr_decay", "etas", "lambd", "beta2_decay", "ns_steps", "history_size"}
# NAdam and ASGD keep these in float32, but `load_state_dict` casts them to the parameter's dtype.
_SCALARS = ("mu_product", "eta", "mu")
_FACTORS = {"row_var": -1, "col_var": -2}  # Adafactor's means over these axes


class TorchOptimizer(Optimizer):
    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer, optimizer.state_dict, optimizer.load_state_dict)
        self._unwrapped = _unwrapped(optimizer)
        self._is_torchs = type(self._unwrapped).__module__.startswith("torch.optim.")
        self._positions: list[int] = []
        self._has_own_layout = False  # whether its state dict is unlike torch's
        self.parameters = []
        self.names = []
        self.groups = []
        for number, group in enumerate(optimizer.param_groups):
            self.parameters += group["params"]
            self.names += _given_names(group)
            self.groups += [number] * len(group["params"])

    def notes(self) -> dict[str, Any]:
        return {KIND: self._kind()}

    def key(self, tensor: Any) -> Hashable:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        if is_plain and tensor.layout is torch.strided and tensor.data_ptr():
            return tensor.device, tensor.data_ptr(), tensor.shape
        return id(tensor)

    def _kind(self) -> str:
        kind = library_class(self._unwrapped, "torch", torch.optim.Optimizer)
        if kind == "Adam" and self._unwrapped.defaults.get("decoupled_weight_decay"):
            return "AdamW"
        return kind

    def check(self, saved: Any, notes: Mapping[str, Any]) -> None:
        if not _is_optimizer_state(saved):
            self._check_own_layout(saved, notes)
            self._has_own_layout = True
            return
        check_kind(self._kind(), notes.get(KIND))
        ours = [len(group["params"]) for group in self.owner.param_groups]
        theirs = [len(group["params"]) for group in saved["param_groups"]]
        if ours != theirs:
            raise ValueError(f"its groups have {ours} parameters, and the saved ones {theirs}")
        if KIND not in notes:
            self._check_unrecorded_kind(saved)

    def _check_own_layout(self, saved: Any, notes: Mapping[str, Any]) -> None:
        """A subclass may lay its state out as it likes, and then gets it back as it was saved."""
        if self._is_torchs or _is_optimizer_state(own := self.state()):
            raise ValueError("what is saved there is not the state of a torch optimizer")
        check_kind(self._kind(), notes.get(KIND))
        if KIND not in notes and isinstance(own, Mapping):
            saved_keys = set(map(str, saved)) if isinstance(saved, Mapping) else set()
            if differing := saved_keys ^ set(map(str, own)):
                raise another_kind(f"only one of them has {listing(sorted(differing))}")
        if any(map(is_dtensor, self.parameters)):
            raise ValueError(
                f"its state dict is unlike torch's, so how to distribute it is not known; {BY_HAND}"
            )

    def _check_unrecorded_kind(self, saved: Any) -> None:
        kind = self._kind()
        for own, group in zip(self.owner.param_groups, saved["param_groups"], strict=True):
            if differing := _SETTINGS & (own.keys() ^ group.keys()):
                raise another_kind(f"only one of them has {listing(sorted(differing))}")
            if kind in ("Adam", "AdamW") and "decoupled_weight_decay" in group:
                check_kind(_adams_kind(own, kind), _adams_kind(group, kind))
        # Adamax and RAdam have the same settings.
        needed = {"Adamax": "exp_inf", "RAdam": "exp_avg_sq"}.get(kind)
        if needed and any(entries and needed not in entries for entries in _entries(saved)):
            raise another_kind(f"it lacks {quote(needed)}")

    def saved_parameters(self, saved: Any, notes: Mapping[str, Any]) -> list[SavedParameter]:
        if self._has_own_layout:
            return [SavedParameter(position=position) for position in range(len(self.parameters))]
        names = [name for group in saved["param_groups"] for name in _given_names(group)]
        parameters = []
        for position, entries in enumerate(_entries(saved)):
            shapes = {info.shape for info in entries.values() if isinstance(info, TensorInfo)}
            parameters.append(
                SavedParameter(name=names[position], position=position, shapes=frozenset(shapes))
            )
        return parameters

    def prepare(self, saved: Any, notes: Mapping[str, Any], positions: list[int]) -> Any:
        self._positions = positions
        is_flat = isinstance(self._unwrapped, torch.optim.LBFGS)
        if positions != sorted(positions):
            if is_flat:
                raise ValueError("its state is one vector, so its parameters need the saved order")
            self._check_reorderable(saved)
        if self._has_own_layout:
            return {}

        targets = {}
        labelled = zip(_labels(saved), _entries(saved), strict=True)
        for index, (label, entries) in enumerate(labelled):
            position = positions[index]
            if self.groups[position] != self.groups[index]:
                raise ValueError(
                    f"its parameter {position} is in group {self.groups[position]}, and was saved "
                    f"in group {self.groups[index]}; group them as the saved run did"
                )
            if is_flat:
                self._check_vector(entries)
            elif self._is_torchs:
                self._check_shapes(position, entries)
            # A distributed checkpoint turns the keys into text.
            targets[label] = targets[str(label)] = self._distributed(position, entries)
        return {"state": targets}

    def _check_reorderable(self, saved: Any) -> None:
        """What a subclass adds to the state dict may go by position, in a way that is not known."""
        cure = "give it its parameters in the saved run's order"
        if self._has_own_layout:
            raise ValueError(f"its state dict is unlike torch's, and cannot be reordered; {cure}")

        labels = set(map(str, _labels(saved)))
        added = [item for item in saved.items() if item[0] not in ("state", "param_groups")]
        added += [item for item in saved.get("state", {}).items() if str(item[0]) not in labels]
        settings = {"params", "param_names", *_SETTINGS, *getattr(self._unwrapped, "defaults", ())}
        for group in saved["param_groups"]:
            added += [item for item in group.items() if item[0] not in settings]
        if unknown := sorted({str(key) for key, value in added if _has_several_values(value)}):
            raise ValueError(f"its saved {listing(unknown)} cannot be reordered; {cure}")

    def _check_vector(self, entries: Mapping[Any, Any]) -> None:
        direction = entries.get("d")
        size = sum(p.numel() * (2 if p.is_complex() else 1) for p in self.parameters)
        if isinstance(direction, TensorInfo) and direction.shape != (size,):
            raise ValueError(f"it has {size} values, and its saved direction {direction.shape}")

    def _check_shapes(self, position: int, entries: Mapping[Any, Any]) -> None:
        parameter = self.parameters[position]
        if torch.nn.parameter.is_lazy(parameter):
            return
        shape = tuple(parameter.shape)
        for key, info in entries.items():
            if not isinstance(info, TensorInfo) or key == "step" or key in _SCALARS:
                continue
            if info.shape and info.shape != _moment_shape(key, shape):
                raise ValueError(
                    f"its parameter {position} has shape {shape}, and its saved {key} {info.shape}"
                )

    def _distributed(self, position: int, entries: Mapping[Any, Any]) -> dict[Any, Any]:
        """Moments are spread as their parameter is, unless the optimizer has made others."""
        parameter = self.parameters[position]
        existing = self.owner.state.get(parameter, {})
        targets = {}
        for key, info in entries.items():
            like = existing.get(key, parameter)
            fits = isinstance(info, TensorInfo) and is_dtensor(like) and info.shape == like.shape
            if fits and key != "step":
                targets[key] = torch.empty_like(like, dtype=NATIVE[info.dtype], requires_grad=False)
        return targets

    def follow(self, replaced: Mapping[int, Any]) -> None:
        for group in self.owner.param_groups:
            group["params"][:] = [replaced.get(id(old), old) for old in group["params"]]

    def restore(self, state: Any) -> None:
        if not self._has_own_layout:
            state = self._in_own_order(state)
        super().restore(state)
        if not self._is_torchs:
            return
        parameters = [p for group in self.owner.param_groups for p in group["params"]]
        for parameter, saved in zip(parameters, _entries(state), strict=True):
            for key in _SCALARS:
                if isinstance(saved.get(key), torch.Tensor):
                    loaded = self._unwrapped.state[parameter]
                    loaded[key] = saved[key].to(loaded[key].device)

    def _in_own_order(self, state: Any) -> dict[str, Any]:
        """The state dict with each parameter's entries where `load_state_dict` looks for them."""
        labels = _labels(state)
        new_labels = {
            str(old): labels[new] for old, new in zip(labels, self._positions, strict=True)
        }
        moved = {new_labels.get(str(key), key): own for key, own in state.get("state", {}).items()}
        entries = {label: moved[label] for label in labels if label in moved} | moved

        saved_names = [name for group in state["param_groups"] for name in _given_names(group)]
        names = dict(zip(self._positions, saved_names, strict=True))
        groups = []
        start = 0
        for own, group in zip(self.owner.param_groups, state["param_groups"], strict=True):
            end = start + len(group["params"])
            if "param_names" in group:
                reordered = [names[position] for position in range(start, end)]
                group = {**group, "param_names": own.get("param_names", reordered)}
            groups.append(group)
            start = end
        return {**state, "state": entries, "param_groups": groups}


def _unwrapped(optimizer: Any) -> Any:
    """Accelerate's wrapper, for one, only passes on the state of the optimizer that it holds."""
    inner = vars(optimizer).get("optimizer")
    if isinstance(inner, torch.optim.Optimizer) and inner.state is optimizer.state:
        return _unwrapped(inner)
    return optimizer


def _adams_kind(group: Mapping[str, Any], default: str) -> str:
    """Each of Adam's groups may decay its weights as AdamW does."""
    if "decoupled_weight_decay" not in group:
        return default
    return "AdamW" if group["decoupled_weight_decay"] else "Adam"


def _has_several_values(saved: Any) -> bool:
    if isinstance(saved, TensorInfo):
        return any(size > 1 for size in saved.shape)
    return bool(saved) and not isinstance(saved, int | float | str)


def _is_optimizer_state(saved: Any) -> bool:
    if not isinstance(saved, Mapping) or not isinstance(saved.get("state", {}), Mapping):
        return False
    groups = saved.get("param_groups")
    if not isinstance(groups, list | tuple):
        return False
    return all(isinstance(g, Mapping) and isinstance(g.get("params"), list) for g in groups)


def _labels(saved: Any) -> list[Any]:
    """The keys of the parameters' entries: numbers, or names in a distributed checkpoint."""
    return [label for group in saved["param_groups"] for label in group["params"]]


def _entries(saved: Any) -> list[Mapping[Any, Any]]:
    """What is kept for each parameter, in the order of the groups."""
    by_text = {str(label): entries for label, entries in saved.get("state", {}).items()}
    found = [by_text.get(str(label)) for label in _labels(saved)]
    return [entries if isinstance(entries, Mapping) else {} for entries in found]


def _given_names(group: Mapping[str, Any]) -> list[str | None]:
    names = group.get("param_names")
    if not isinstance(names, list) or len(names) != len(group["params"]):
        names = group["params"]
    return [name if isinstance(name, str) else None for name in names]


def _moment_shape(key: Any, shape: Shape) -> Shape:
    sizes = list(shape)
    if key in _FACTORS and len(sizes) > 1:
        sizes[_FACTORS[key]] = 1
    return tuple(sizes)
