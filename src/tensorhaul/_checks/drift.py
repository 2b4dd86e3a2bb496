"""Follows the sizes of a run's tensors from step to step, to find where it went wrong."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from tensorhaul._checks.statistics import Summary

JUMP = 10  # times its norm at the step before
_COUNTER = re.compile(r"(?i)(^|[._])(step|count|epoch)s?$")  # counters grow by design


class Finding(NamedTuple):
    step: int
    tensors: list[str]  # the worst first


class Drift:
    """Give it each step's summaries in order."""

    def __init__(self) -> None:
        self.first_non_finite: Finding | None = None
        self.first_jump: Finding | None = None
        self._before: Mapping[str, Summary] = {}

    def add(self, step: int, summaries: Mapping[str, Summary]) -> None:
        broken = [name for name, now in summaries.items() if self._went_non_finite(name, now)]
        if broken and self.first_non_finite is None:
            self.first_non_finite = Finding(step, broken)
        growth = {name: self._growth(name, now) for name, now in summaries.items()}
        jumped = sorted((n for n in growth if growth[n] > JUMP), key=lambda name: -growth[name])
        if jumped and self.first_jump is None:
            self.first_jump = Finding(step, jumped)
        self._before = summaries

    def _went_non_finite(self, name: str, now: Summary) -> bool:
        """Infinities that were there from the start are a mask's."""
        before = self._before.get(name)
        return bool(now.nan) or (before is not None and now.inf > before.inf)

    def _growth(self, name: str, now: Summary) -> float:
        before = self._before.get(name)
        if before is None or not before.norm or _COUNTER.search(name):
            return 1.0
        return now.norm / before.norm


def norm_of(summaries: Mapping[str, Summary]) -> float:
    """Of all the finite values together."""
    return math.hypot(*(summary.norm for summary in summaries.values()))
