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
    low, high, total, finite, nan, size = math.inf, -math.inf, 0.0, 0, 0, 0
    for values in map(_values, part._values()):
        good = values if (mask := np.isfinite(values)).all() else values[mask]
        low, high = float(good.min(initial=low)), float(good.max(initial=high))
        total, finite, size = total + float(good.sum()), finite + len(good), size + len(values)
        nan += int(np.isnan(values).sum()) if len(good) < len(values) else 0
        advance(len(values))
    counts = np.zeros(BINS, np.int64)
    for values in map(_values, part._values()):
        # Halved, since the range itself may be too wide for a float.
        places = (values[np.isfinite(values)] / 2 - low / 2) / (high / 2 - low / 2 or 1) * BINS
        counts += np.bincount(places.astype(np.intp).clip(0, BINS - 1), minlength=BINS)
        advance(len(values))
    summary = (
        {"min": low, "max": high, "mean": total / finite}
        if finite
        else dict.fromkeys(("min", "max", "mean"))
    )
    return summary | {"nan": nan, "inf": size - finite - nan, "histogram": counts.tolist()}
