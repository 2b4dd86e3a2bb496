"""Hands states to objects, in an order that lets a refusal leave everything as it was.

Only an object knows whether it takes a state. So those that are known to be independent go first,
and are put back if one of them refuses. The others may use models and optimizers, which are too
large to put back. They follow the models' tensors, in the order of the state.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Mapping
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
        self._is_late = False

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

    def run_early(self, is_independent: Callable[[Stateful], bool]) -> None:
        """Restore the objects that need not wait for the models."""
        for make in self._trials:
            make()
        for step in self._steps:
            if isinstance(step.role, Optimizer) or step.has_fills:
                continue
            if not all(inner.is_done for inner in step.inner):
                continue
            if is_independent(step.role):
                self.on_undo(_undo_of(step.role))
                self._run(step, outcome="Nothing was changed.")

    def undo(self) -> None:
        while self._undos:
            self._undos.pop()()

    def begin_late(self, replaced: Mapping[int, Any]) -> None:
        """The models are filled. `replaced` has the tensors in placeholders' places, by id."""
        self._is_late = True
        for step in self._steps:
            if isinstance(step.role, Optimizer):
                step.role.follow(replaced)

    def reach(self, step: Step) -> None:
        """The result is being put together, and it is this object's turn if it had to wait."""
        if not self._is_late:
            return
        # Filling a model may draw random numbers, so generators are restored again.
        if not step.is_done or step.role.is_repeatable:
            self._run(step, outcome="`into` is partly restored.")
            return
        for inner in step.inner:
            self.reach(inner)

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
