"""Paddle's learning rate schedulers in a training state."""

import warnings
from collections.abc import Mapping
from typing import Any

from paddle.optimizer import lr

from tensorhaul._common.text.messages import listing
from tensorhaul._frameworks.roles import KIND, Stateful, another_kind, check_kind


class Scheduler(Stateful):
    def __init__(self, scheduler: Any) -> None:
        super().__init__(
            scheduler,
            scheduler.state_dict,
            scheduler.set_state_dict,
            is_repeatable=_is_paddles(scheduler),
        )

    def notes(self) -> dict[str, Any]:
        return {KIND: _kind(self.owner)}

    def check(self, saved: Any, notes: Mapping[str, Any]) -> None:
        if not isinstance(saved, Mapping):
            raise ValueError("what is saved there is not the state of a scheduler")
        check_kind(_kind(self.owner), notes.get(KIND))
        if differing := _paths(self.state()) ^ _paths(saved):
            raise another_kind(f"only one of the schedulers has {listing(sorted(differing))}")

    def restore(self, state: Any) -> None:
        with warnings.catch_warnings():  # a LinearWarmup says this of its own state
            warnings.filterwarnings("ignore", "There are some unused values in state_dict")
            super().restore(state)
        if isinstance(self.owner, lr.CosineAnnealingWarmRestarts):
            _find_period(self.owner)


def _is_paddles(scheduler: Any) -> bool:
    inner = scheduler.learning_rate if isinstance(scheduler, lr.LinearWarmup) else None
    if isinstance(inner, lr.LRScheduler) and not _is_paddles(inner):
        return False
    return type(scheduler).__module__.startswith("paddle.")


def _kind(scheduler: Any) -> str:
    name = type(scheduler).__name__
    inner = scheduler.learning_rate if isinstance(scheduler, lr.LinearWarmup) else None
    return f"{name}({_kind(inner)})" if isinstance(inner, lr.LRScheduler) else name


def _paths(state: Mapping[Any, Any]) -> set[str]:
    """Its keys, and those of the scheduler that follows a warm-up."""
    paths = set(map(str, state))
    inner = state.get("LinearWarmup_LR")
    if isinstance(inner, Mapping):
        paths.update(f"LinearWarmup_LR.{path}" for path in _paths(inner))
    return paths


def _find_period(scheduler: Any) -> None:
    """Set the present period's length and the place in it, which the state dict leaves out."""
    place = scheduler.last_epoch
    length = scheduler.T_0
    if scheduler.T_mult == 1:
        place %= length
    while place >= length:
        place -= length
        length *= scheduler.T_mult
    scheduler.T_cur = place
    scheduler.T_i = length
