"""Paddle's optimizers in a training state.

Their keys hold generated names, such as `linear_0.w_0`, which depend on what else the process has
built. So the saved tensors are read straight into the accumulators that mean the same.
"""

import contextlib
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import paddle

from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import listing, quote, warn
from tensorhaul._common.values.tensors import Shape
from tensorhaul._frameworks.paddle.moved_names import longest_start, names_in_saved_run
from tensorhaul._frameworks.paddle.scheduler import Scheduler
from tensorhaul._frameworks.roles import (
    KIND,
    Optimizer,
    SavedParameter,
    another_kind,
    check_kind,
    library_class,
)

_SCHEDULER = "LR_Scheduler"
_MASTERS = "master_weights"
_INNER = "inner_optimizer"
_STEP = "global_step"
_VECTORS = "state"  # L-BFGS's one entry
_NO_ACCUMULATORS = (_SCHEDULER, _MASTERS, _INNER, _STEP, _VECTORS)
_UNDERSTOOD_INCUBATING = ("ModelAverage", "LarsMomentumOptimizer")


def role(optimizer: Any) -> Optimizer:
    kind = library_class(optimizer, "paddle", paddle.optimizer.Optimizer)
    if kind == "LookAhead":
        return _LookAhead(optimizer)
    if kind == "LBFGS":
        return _LBFGS(optimizer)
    is_incubating = any(c.__module__.startswith("paddle.incubate.") for c in type(optimizer).mro())
    if hasattr(optimizer, _INNER) or (is_incubating and kind not in _UNDERSTOOD_INCUBATING):
        raise UnsupportedError(
            f"a {type(optimizer).__name__} keeps state outside its state dict, so it would not "
            "resume; put the optimizer that it wraps, or its `state_dict()`, in the state instead"
        )
    return _PaddleOptimizer(optimizer)


class _Meaning(NamedTuple):
    """What a key such as `linear_0.w_0_moment1_0` stands for."""

    position: int  # of its parameter
    accumulator: str


class _PaddleOptimizer(Optimizer):
    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer, optimizer.state_dict, None)
        self._optimizer = getattr(optimizer, "_inner_opt", optimizer)
        self.parameters = []
        self.groups = []
        for number, item in enumerate(self._optimizer._parameter_list or []):
            members = item["params"] if isinstance(item, dict) else [item]
            self.parameters += members
            self.groups += [number if isinstance(item, dict) else 0] * len(members)
        self.names = [None] * len(self.parameters)
        self._generated_names = [parameter.name for parameter in self.parameters]

        rate = self._optimizer._learning_rate
        is_scheduled = isinstance(rate, paddle.optimizer.lr.LRScheduler)
        self._scheduler = Scheduler(rate) if is_scheduled else None
        self._old_names: list[str] | None = None
        self._saved_rate: float | None = None
        self._unstepped: set[str] = set()  # the parameters of which nothing is saved
        self._without_master: list[Any] = []  # those whose master weight is not saved
        self._before: dict[str, Any] = {}

    def notes(self) -> dict[str, Any]:
        notes: dict[str, Any] = {"parameters": self._generated_names, "rate": None}
        notes[KIND] = self._kind()
        if self._scheduler is None:
            notes["rate"] = float(self._optimizer._learning_rate)
        else:
            notes["scheduler"] = self._scheduler.notes()
        return notes

    def _kind(self) -> str:
        return library_class(self._optimizer, "paddle", paddle.optimizer.Optimizer)

    def check(self, saved: Any, notes: Mapping[str, Any]) -> None:
        if not isinstance(saved, Mapping):
            raise ValueError("what is saved there is not the state of an optimizer")
        check_kind(self._kind(), notes.get(KIND))
        count = len(notes.get("parameters", self.parameters))
        if count != len(self.parameters):
            raise ValueError(f"it has {len(self.parameters)} parameters, and the saved {count}")
        if "param_groups" in saved:
            raise another_kind("it is one of torch's")
        if (_VECTORS in saved) != isinstance(self, _LBFGS):
            raise another_kind("only one of them is an LBFGS")
        if self._scheduler is None:
            if _SCHEDULER in saved:
                raise ValueError("it has no scheduler, and the saved one had one")
        elif _SCHEDULER not in saved:
            raise ValueError("it has a scheduler, and the saved one had none")
        else:
            self._scheduler.check(saved[_SCHEDULER], notes.get("scheduler", {}))

    def _saved_names(self, saved: Any, notes: Mapping[str, Any]) -> list[str]:
        """The names that the saved keys have for the parameters.

        "parameters" are all of them in order, and "stepped" those that Paddle's own file shows.
        """
        if "parameters" in notes or "stepped" in notes:
            return list(notes.get("parameters") or notes.get("stepped", ()))
        if self._old_names is None:
            self._old_names, is_sure = names_in_saved_run(_shapes_of(saved), self.parameters)
            if not is_sure:
                warn(
                    "the saved optimizer has state for only some parameters, and their generated "
                    "names and shapes would fit others too; check that the same layers are frozen, "
                    "and that the same models were built first, as in the saved run"
                )
        return self._old_names

    def _sure_names(self, saved: Any) -> list[str]:
        """Where the saved model may still say which parameter is which, nothing is assumed."""
        with contextlib.suppress(ValueError):
            names, is_sure = names_in_saved_run(_shapes_of(saved), self.parameters)
            if is_sure:
                return names
        return self._generated_names

    def saved_parameters(self, saved: Any, notes: Mapping[str, Any]) -> list[SavedParameter]:
        names = self._saved_names(saved, notes)
        shapes: list[set[Any]] = [set() for _ in names]
        for key, meaning in _meanings(saved, names).items():
            shapes[meaning.position].add(getattr(saved[key], "shape", ()))
        listed = self._sure_names(saved) if "stepped" in notes else names
        positions = {name: position for position, name in enumerate(listed)}
        return [
            SavedParameter(position=positions.get(name), shapes=frozenset(its_shapes))
            for name, its_shapes in zip(names, shapes, strict=True)
        ]

    def prepare(self, saved: Any, notes: Mapping[str, Any], positions: list[int]) -> Any:
        self._saved_rate = notes.get("rate")
        names = self._saved_names(saved, notes)
        theirs = {
            key: _Meaning(positions[meaning.position], meaning.accumulator)
            for key, meaning in _meanings(saved, names).items()
        }
        masters = _positions_of_masters(saved, dict(zip(names, positions, strict=True)))
        stepped = {meaning.position for meaning in theirs.values()} | set(masters.values())

        ours = self._accumulators_of(stepped)
        _check_same_accumulators(ours, theirs)

        self._unstepped = {n for p, n in enumerate(self._generated_names) if p not in stepped}
        self._without_master = [self.parameters[p] for p in stepped - set(masters.values())]
        targets = {key: ours[meaning] for key, meaning in theirs.items()}
        targets[_MASTERS] = {name: self._master(name, p) for name, p in masters.items()}
        return targets

    def _accumulators_of(self, positions: set[int]) -> dict[_Meaning, Any]:
        """The accumulators of some parameters, made now if no step has made them."""
        optimizer = self._optimizer
        self._before = {
            "_accumulators": {name: dict(table) for name, table in optimizer._accumulators.items()},
            "_accumulators_holder": dict(optimizer._accumulators_holder),
            "_master_weights": dict(optimizer._master_weights),
            "_already_create_accumulator": set(optimizer._already_create_accumulator),
        }
        optimizer._accumulators_holder = {}
        block = paddle.static.default_main_program().global_block()
        with paddle.no_grad():
            optimizer._create_accumulators(block, [self.parameters[p] for p in sorted(positions)])
        made = {t.name: t for table in optimizer._accumulators.values() for t in table.values()}
        meanings = _meanings(made, self._generated_names)
        return {
            meaning: made[n] for n, meaning in meanings.items() if meaning.position in positions
        }

    def _master(self, saved_name: str, position: int) -> Any:
        master = self._optimizer._master_weights.get(self._generated_names[position])
        if master is None:
            raise ValueError(f"it keeps no master weight for the saved {quote(saved_name)}")
        return master

    def undo_prepare(self) -> None:
        for attribute, before in self._before.items():
            getattr(self._optimizer, attribute).clear()
            getattr(self._optimizer, attribute).update(before)

    def restore(self, state: Any) -> None:
        if self._scheduler is not None:
            self._scheduler.restore(state[_SCHEDULER])
        elif self._saved_rate is not None:
            self._optimizer.set_lr(self._saved_rate)
        # These were copied from the weights that the model had before it was filled.
        for parameter in self._without_master:
            if (master := self._optimizer._master_weights.get(parameter.name)) is not None:
                master.set_value(parameter.detach().astype(master.dtype))
        self._forget(self._unstepped)

    def _forget(self, names: set[str]) -> None:
        """Drop these parameters' state, so that the next step makes it anew."""
        optimizer = self._optimizer
        for name in names:
            optimizer._already_create_accumulator.discard(name)
            master = optimizer._master_weights.pop(name, None)
            for table in optimizer._accumulators.values():
                table.pop(name if master is None else master.name, None)
        if names and getattr(optimizer, "_use_multi_tensor", False):
            # It has lists of the accumulators, which a step fills again once they are empty.
            for table in vars(optimizer).values():
                if isinstance(table, dict) and any(str(k).startswith("FP32_") for k in table):
                    for groups in filter(None, table.values()):
                        groups[:] = [[] for _ in groups]


class _LookAhead(_PaddleOptimizer):
    """Its own state dict has the slow weights, but neither its step nor its inner optimizer."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self.state = self._whole_state

    def _whole_state(self) -> dict[str, Any]:
        counter = self._optimizer._global_step_var
        step = 0 if counter is None else int(counter.item())
        return {**self._optimizer.state_dict(), _INNER: self.owner.inner_optimizer, _STEP: step}

    def check(self, saved: Any, notes: Mapping[str, Any]) -> None:
        super().check(saved, notes)
        if _INNER not in saved or type(saved.get(_STEP)) is not int:
            raise ValueError(
                "what is saved there lacks a LookAhead's step and inner optimizer; give "
                "`save_state` the LookAhead itself, and not its state dict"
            )

    def prepare(self, saved: Any, notes: Mapping[str, Any], positions: list[int]) -> Any:
        return {**super().prepare(saved, notes, positions), _INNER: self.owner.inner_optimizer}

    def restore(self, state: Any) -> None:
        super().restore(state)
        self._optimizer._global_step_var = paddle.to_tensor([state[_STEP]], dtype="int32")


class _LBFGS(_PaddleOptimizer):
    """Its state is vectors over all its parameters, which `set_state_dict` ignores."""

    def prepare(self, saved: Any, notes: Mapping[str, Any], positions: list[int]) -> Any:
        if positions != sorted(positions):
            raise ValueError("its state is one vector, so its parameters need the saved order")
        if len(saved) > 1 or not isinstance(saved[_VECTORS], Mapping):
            raise another_kind("only one of them is an LBFGS")
        direction = saved[_VECTORS].get("d")
        size = sum(int(parameter.size) for parameter in self._optimizer._params)
        if direction is not None and direction.shape != (size,):
            raise ValueError(f"it has {size} values, and its saved direction {direction.shape}")
        return {}

    def restore(self, state: Any) -> None:
        self._optimizer.state.clear()
        self._optimizer.state.update(_placed(state[_VECTORS], self.parameters[0].place))


def _positions_of_masters(saved: Any, positions: Mapping[str, int]) -> dict[str, int]:
    """For each saved master weight, the position of the parameter that takes it."""
    names = saved.get(_MASTERS, ())
    unknown = [name for name in names if name not in positions]
    if unknown:
        raise ValueError(f"none of its parameters is the saved {listing(unknown)}")
    return {name: positions[name] for name in names}


def _check_same_accumulators(ours: Mapping[_Meaning, Any], theirs: Mapping[str, _Meaning]) -> None:
    unknown = [key for key, meaning in theirs.items() if meaning not in ours]
    if unknown:
        raise another_kind(f"it has nothing like the saved {listing(unknown)}")
    lacking = [ours[meaning].name for meaning in ours.keys() - theirs.values()]
    if lacking:
        raise another_kind(f"nothing is saved for {listing(lacking)}")


def _placed(state: Any, place: Any) -> Any:
    if isinstance(state, dict):
        return {key: _placed(item, place) for key, item in state.items()}
    if isinstance(state, list):
        return [_placed(item, place) for item in state]
    if isinstance(state, np.ndarray):  # from a pickle that may not have been Paddle's
        return paddle.to_tensor(state, place=place)
    return state.to(place) if isinstance(state, paddle.Tensor) else state


def _shapes_of(saved: Any) -> dict[str, Shape]:
    """Of the accumulators by their keys, and of the master weights under keys like those."""
    tensors = {str(key): item for key, item in saved.items() if key not in _NO_ACCUMULATORS}
    tensors |= {f"{name}_master": item for name, item in saved.get(_MASTERS, {}).items()}
    return {key: getattr(tensor, "shape", ()) for key, tensor in tensors.items()}


def _meanings(keys: Iterable[Any], parameters: list[str]) -> dict[str, _Meaning]:
    """What each accumulator's key means, given the generated names of the parameters."""
    positions = {name: position for position, name in enumerate(parameters)}
    meanings = {}
    for key in keys:
        if key in _NO_ACCUMULATORS:
            continue
        name = longest_start(str(key), positions)
        if name is None:
            raise ValueError(f"none of its parameters is that of the saved {quote(key)}")
        accumulator = re.sub(r"_fp32_master_\d+|_\d+$", "", key.removeprefix(name))
        meanings[key] = _Meaning(positions[name], accumulator)
    return meanings
