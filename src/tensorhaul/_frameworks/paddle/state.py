"""Paddle's layers, optimizers and generators in a training state."""

import re
from typing import Any

import paddle

from tensorhaul._common.errors import UnsupportedError
from tensorhaul._common.messages import listing, quote
from tensorhaul._frameworks.base import Framework
from tensorhaul._frameworks.roles import Convertible, Model, Role, Stateful

GENERATOR_STATE = "generator state"
_SCHEDULER, _MASTERS = "LR_Scheduler", "master_weights"
_core = paddle.base.core


def role(framework: Framework, value: Any) -> Role | None:
    if isinstance(value, paddle.nn.Layer):
        layer = value._layers if isinstance(value, paddle.DataParallel) else value

        def buffers() -> set[str]:
            return {name for name, _ in layer.named_buffers()}

        return Model(layer, layer.state_dict, buffers, layer.set_state_dict)
    if isinstance(value, paddle.optimizer.Optimizer):
        if hasattr(value, "inner_optimizer"):
            raise UnsupportedError(
                f"a {type(value).__name__}'s state dict lacks its inner optimizer, so it would "
                "not resume; put its `inner_optimizer` in the state instead"
            )
        return _Optimizer(value)
    if isinstance(value, _core.Generator):
        return Stateful(value.get_state, value.set_state)
    if isinstance(value, _core.GeneratorState):
        fields = value.__getstate__()
        packed = tuple(bytes(field) if isinstance(field, list) else field for field in fields)
        return Convertible(framework, GENERATOR_STATE, packed)
    return None


def generator_state(fields: Any) -> Any:
    state = _core.GeneratorState.__new__(_core.GeneratorState)
    state.__setstate__(
        tuple(list(field) if isinstance(field, bytes) else field for field in fields)
    )
    return state


class _Optimizer(Stateful):
    """Its keys hold generated names, which depend on what else the process has built."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer.state_dict, None)
        self._optimizer = getattr(optimizer, "_inner_opt", optimizer)
        listed = self._optimizer._parameter_list or []
        self._parameters = [
            parameter
            for item in listed
            for parameter in (item["params"] if isinstance(item, dict) else [item])
        ]
        self._names = [parameter.name for parameter in self._parameters]
        self._rate: float | None = None
        self._unstepped: set[str] = set()  # the parameters of which nothing is saved

    def notes(self) -> dict[str, Any]:
        rate = None if self._has_scheduler() else float(self._optimizer._learning_rate)
        return {"parameters": self._names, "rate": rate}

    def targets(self, saved: Any, notes: Any) -> Any:
        """Without `notes`, as in a file of Paddle's own, the names have to be this process's."""
        notes, optimizer = notes or {"parameters": self._names, "rate": None}, self._optimizer
        names, self._rate = notes["parameters"], notes["rate"]
        if not isinstance(saved, dict):
            raise ValueError("what is saved there is not the state of an optimizer")
        if len(names) != len(self._parameters):
            raise ValueError(
                f"it has {len(self._parameters)} parameters, and the saved {len(names)}"
            )
        if self._has_scheduler() and _SCHEDULER not in saved:
            raise ValueError("it has a scheduler, and the saved one had none")
        theirs = _meanings([key for key in saved if key not in (_SCHEDULER, _MASTERS)], names)
        positions = sorted({position for position, _ in theirs.values()})
        self._unstepped = set(self._names) - {self._names[position] for position in positions}
        optimizer._accumulators_holder = {}
        block = paddle.static.default_main_program().global_block()
        with paddle.no_grad():
            optimizer._create_accumulators(block, [self._parameters[p] for p in positions])
        made = {t.name: t for table in optimizer._accumulators.values() for t in table.values()}
        ours = {meaning: made[name] for name, meaning in _meanings(made, self._names).items()}
        if unknown := [key for key, meaning in theirs.items() if meaning not in ours]:
            raise ValueError(f"it has nothing like the saved {listing(unknown)}")
        targets = {key: ours[meaning] for key, meaning in theirs.items()}
        own_names, masters = dict(zip(names, self._names, strict=True)), optimizer._master_weights
        if lost := [name for name in saved.get(_MASTERS, ()) if own_names.get(name) not in masters]:
            raise ValueError(f"it keeps no master weights for the saved {listing(lost)}")
        return targets | {_MASTERS: {n: masters[own_names[n]] for n in saved.get(_MASTERS, ())}}

    def restore(self, state: Any) -> None:
        optimizer = self._optimizer
        if self._has_scheduler():
            optimizer._learning_rate.set_state_dict(state[_SCHEDULER])
        elif self._rate is not None:
            optimizer.set_lr(self._rate)
        for name in self._unstepped:  # the next step makes their state anew
            optimizer._already_create_accumulator.discard(name)
            master = optimizer._master_weights.pop(name, None)
            for table in optimizer._accumulators.values():
                table.pop(name if master is None else master.name, None)

    def _has_scheduler(self) -> bool:
        return isinstance(self._optimizer._learning_rate, paddle.optimizer.lr.LRScheduler)


def _meanings(keys: Any, parameters: list[str]) -> dict[str, tuple[int, str]]:
    """For a key such as `linear_0.w_0_moment1_0`, its parameter's position and `moment1`."""
    positions, meanings = {name: number for number, name in enumerate(parameters)}, {}
    for key in keys:
        cuts = [
            match.start() for match in re.finditer("_", key) if key[: match.start()] in positions
        ]
        if not cuts:
            raise ValueError(f"none of its parameters is that of the saved {quote(key)}")
        meanings[key] = (
            positions[key[: cuts[-1]]],
            re.sub(r"_fp32_master_\d+|_\d+$", "", key[cuts[-1] :]),
        )
    return meanings
