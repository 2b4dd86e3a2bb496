"""Finds, while a load runs, the depth and the kind of read at which a slow mount delivers most.

Speed there comes from having many reads under way. The kernel's read-ahead keeps only a few going,
and direct reads go round it. But some mounts fetch ahead themselves, and are quickest when read in
order. Which kind a mount is shows only by trying.
"""

import math

import msgspec


class ReadMode(msgspec.Struct, frozen=True):
    depth: int  # reads under way
    direct: bool


DEEPEST = 128
PIECE = 1 << 20
SMALLEST_PIECE = 256 << 10
# The first suits most mounts. The others are tried in this order.
_MODES = (
    ReadMode(depth=DEEPEST, direct=True),
    ReadMode(depth=1, direct=False),
    ReadMode(depth=16, direct=False),
    ReadMode(depth=24, direct=True),
)
# Trials take a small share of the time, and a short load has none.
SECONDS_BETWEEN_TRIALS = 2.0
SECONDS_OF_A_TRIAL = 0.2
_CACHE_BONUS = 1.2  # buffered reads also serve the next load, and the machine's other ranks


class DepthTuner:
    """One for each mount. Loads share it with no lock: a lost update only repeats a trial."""

    def __init__(self) -> None:
        self._totals: dict[ReadMode, tuple[float, float]] = {}  # bytes and seconds
        self._until_trial = SECONDS_BETWEEN_TRIALS

    def next_stage(self) -> tuple[ReadMode, float]:
        """How to read now, and for how many seconds before asking again."""
        untried = [mode for mode in _MODES if self._seconds(mode) < SECONDS_OF_A_TRIAL]
        if untried and self._until_trial <= 0:
            return untried[0], SECONDS_OF_A_TRIAL
        best = max(_MODES, key=self._rate)
        seconds = self._until_trial if untried else math.inf
        return best, seconds

    def record(self, mode: ReadMode, nbytes: int, seconds: float) -> None:
        if nbytes < min(mode.depth, 16) * PIECE // 2:
            return  # too few reads to show what the mode can do
        was_on_trial = self._until_trial <= 0
        bytes_before, seconds_before = self._totals.get(mode, (0, 0))
        self._totals[mode] = (bytes_before + nbytes, seconds_before + seconds)
        if not was_on_trial:
            self._until_trial -= seconds
        elif self._seconds(mode) >= SECONDS_OF_A_TRIAL:
            self._until_trial = SECONDS_BETWEEN_TRIALS

    def _seconds(self, mode: ReadMode) -> float:
        return self._totals.get(mode, (0, 0))[1]

    def _rate(self, mode: ReadMode) -> float:
        nbytes, seconds = self._totals.get(mode, (0, 0))
        rate = nbytes / (seconds or 1)
        return rate if mode.direct else rate * _CACHE_BONUS


_by_device: dict[int, DepthTuner] = {}


def tuner_of(device: int) -> DepthTuner:
    return _by_device.setdefault(device, DepthTuner())
