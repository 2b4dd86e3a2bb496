"""A tensor's range, mean and histogram, from blocks of bounded size."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

BINS = 8


def _values(block: Any) -> Any:
    """Complex values count by their magnitude."""
    return (np.abs(block) if block.dtype.kind == "c" else block).astype(np.float64)


@np.errstate(all="ignore")
def measure(part: Any, advance: Callable[[int], None]) -> dict[str, Any]:
    """Range, mean and histogram are of the finite values. `advance` counts both passes."""
    low = math.inf
    high = -math.inf
    total = 0.0
    size = finite = nan = 0
    for values in map(_values, part._values()):
        is_finite = np.isfinite(values)
        good = values
        if not is_finite.all():
            good = values[is_finite]
            nan += int(np.isnan(values).sum())
        low = float(good.min(initial=low))
        high = float(good.max(initial=high))
        total += float(good.sum())
        finite += len(good)
        size += len(values)
        advance(len(values))
    counts = np.zeros(BINS, np.int64)
    for values in map(_values, part._values()):
        # Halved, since the range itself may be too wide for a float.
        places = (values[np.isfinite(values)] / 2 - low / 2) / (high / 2 - low / 2 or 1) * BINS
        counts += np.bincount(places.astype(np.intp).clip(0, BINS - 1), minlength=BINS)
        advance(len(values))
    summary: dict[str, Any] = dict.fromkeys(("min", "max", "mean"))
    if finite:
        summary = {"min": low, "max": high, "mean": total / finite}
    return summary | {"nan": nan, "inf": size - finite - nan, "histogram": counts.tolist()}
