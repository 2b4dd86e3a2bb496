"""Hands states to objects, in an order that lets a refusal leave everything as it was.

Only an object knows whether it takes a state. So objects go first, and are put back if one of them
refuses. Models and optimizers, which are too large to put back, are checked instead, and go last.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Container, Mapping
from typing import Any

from tensorhaul._common.text.messages import printable
from tensorhaul._formats import structure
from tensorhaul._frameworks import registry as frameworks
from tensorhaul._frameworks.roles import Optimizer, Stateful, Undo
from tensorhaul._state.findings import Findings


@dataclasses.dataclass
class Step:
    """The restoring of one object."""

    path: str
    role: Stateful
    has_tensors: bool
    state: Callable[[], Any] = dict  # makes the saved state, once its tensors are read
    has_fills: bool = False  # whether some of those are filled in place, along with the models
    inner: list["Step"] = dataclasses.field(default_factory=list)  # of the objects nested in it
    is_done: bool = False


class Steps:
    """The steps of one restore. Those of nested objects come before their holder's."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._steps: list[Step] = []
        self._trials: list[Callable[[], object]] = []
        self._undos: list[Undo] = []

    def __len__(self) -> int:
        return len(self._steps)

    def add(self, step: Step) -> None:
        self._steps.append(step)

    def since(self, count: int) -> list[Step]:
        return self._steps[count:]

    def try_first(self, make: Callable[[], object]) -> None:
        """Have a value made before anything changes, in case that fails."""
        self._trials.append(make)

    def on_undo(self, undo: Undo) -> None:
        self._undos.append(undo)

    def run_early(self, parameter_ids: Container[int]) -> None:
        """Restore the objects that need not wait for the models."""
        for make in self._trials:
            make()
        for step in self._steps:
            if isinstance(step.role, Optimizer) or step.has_fills:
                continue
            if not all(inner.is_done for inner in step.inner):
                continue
            if not _needs_models(step, parameter_ids):
                self.on_undo(_undo_of(step.role))
                self._run(step, outcome="Nothing was changed.")

    def undo(self) -> None:
        while self._undos:
            self._undos.pop()()

    def run_late(self, replaced: Mapping[int, Any]) -> None:
        """Restore the rest. `replaced` has the tensors that took placeholders' places, by id."""
        for step in self._steps:
            if isinstance(step.role, Optimizer):
                step.role.follow(replaced)
            # Filling a model may draw random numbers, and extra state expects the new weights.
            if not step.is_done or step.role.is_repeatable:
                self._run(step, outcome="`into` is partly restored.")

    def _run(self, step: Step, outcome: str) -> None:
        state = step.state()
        try:
            step.role.restore(state)
        except Exception as error:
            cause = f"it refused its state with {type(error).__name__}: {printable(str(error))}"
            raise self._findings.misfit(step.path, cause.rstrip("."), outcome) from error
        step.is_done = True


def _undo_of(role: Stateful) -> Undo:
    """A function that gives an object its present state again."""
    state = _copied(role.state())
    is_instance = hasattr(role.owner, "__dict__") and not role.is_repeatable
    attributes = dict(vars(role.owner)) if is_instance else None

    def undo() -> None:
        # An object that refused the saved state may refuse any, and the first error is the news.
        with contextlib.suppress(Exception):
            role.restore(state)
        if attributes is not None:
            vars(role.owner).clear()
            vars(role.owner).update(attributes)

    return undo


def _copied(state: Any) -> Any:
    """A copy of the containers and tensors, into which a restore may write."""
    if type(state) in structure.SCALARS:
        return state
    if type(state) in (*structure.MAPPINGS, list, tuple):
        items = structure.parts(state) or {}
        return structure.rebuilt(state, {key: _copied(item) for key, item in items.items()})
    framework = frameworks.of(state)
    if framework is not None and framework.writable:
        return state.detach().clone() if hasattr(state, "detach") else copy.copy(state)
    return copy.copy(state) if structure.parts(state) is not None else state


def _needs_models(step: Step, parameter_ids: Container[int]) -> bool:
    """Whether an object holds weights, and so may use their values or devices in a restore."""
    for attribute in getattr(step.role.owner, "__dict__", {}).values():
        if isinstance(attribute, Mapping):
            attribute = next(iter(attribute.values()), None)
        elif isinstance(attribute, list | tuple):
            attribute = next(iter(attribute), None)
        kind = type(attribute)
        if id(attribute) in parameter_ids or hasattr(kind, "named_parameters"):
            return True
        is_optimizer = hasattr(kind, "zero_grad") or hasattr(kind, "clear_grad")
        if is_optimizer and step.has_tensors and frameworks.of(attribute) is None:
            return True
    return False
