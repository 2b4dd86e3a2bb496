"""Which of a run's steps to keep, as a pure function."""

import math
import operator
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from tensorhaul._common.text.messages import quote


class Policy(msgspec.Struct, frozen=True, kw_only=True):
    keep_last: int | None  # None keeps all
    keep_every: int | None
    keep_best: int
    monitor: str | None
    mode: str

    def __post_init__(self) -> None:
        if self.keep_last is not None:
            whole_number("keep_last", self.keep_last, least=1)
        if self.keep_every is not None:
            whole_number("keep_every", self.keep_every, least=1)
        whole_number("keep_best", self.keep_best, least=0)
        if self.mode not in ("min", "max"):
            raise ValueError(f'mode is "min" or "max", not {quote(self.mode)}')
        if self.keep_best and self.monitor is None:
            raise ValueError('keep_best needs a metric to go by, such as monitor="loss"')

    def ranked(self, scores: Mapping[int, float]) -> list[int]:
        """The steps, the best first. NaN has no rank, and of equals the earlier wins."""
        sign = 1 if self.mode == "min" else -1
        steps = (step for step, score in scores.items() if not math.isnan(score))
        return sorted(steps, key=lambda step: (sign * scores[step], step))

    def contenders(self, steps: Collection[int], scores: Mapping[int, float]) -> set[int]:
        """The steps that are kept in the place of others: the last ones and the best ones."""
        if self.keep_last is None:
            return set(steps)
        best = self.ranked({step: scores[step] for step in steps if step in scores})
        return {*sorted(steps)[-self.keep_last :], *best[: self.keep_best]}

    def kept(self, steps: Collection[int], scores: Mapping[int, float]) -> set[int]:
        every = self.keep_every
        milestones = {step for step in steps if every is not None and step % every == 0}
        return self.contenders(steps, scores) | milestones


def whole_number(name: str, value: Any, *, least: int) -> int:
    """Any integer, such as NumPy's or a tensor of one value, as Python's own."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or number < least:
        raise ValueError(f"{name} is a whole number from {least} on, not {quote(value)}")
    return number
