"""A tensor's range, mean and histogram, from blocks of bounded size."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

_BLOCK = 1 << 20
BINS = 8


def _blocks(part: Any, index: tuple[int, ...] = ()) -> Iterator[Any]:
    shape = part.shape[len(index) :]
    row = math.prod(shape[1:])
    if math.prod(shape) <= _BLOCK:
        yield part[index]
    elif row <= _BLOCK:
        for start in range(0, shape[0], _BLOCK // row):
            yield part[(*index, slice(start, start + _BLOCK // row))]
    else:
        for position in range(shape[0]):
            yield from _blocks(part, (*index, position))


def _values(block: Any) -> Any:
    """Complex values count by their magnitude."""
    return (np.abs(block) if block.dtype.kind == "c" else block).astype(np.float64).ravel()


@np.errstate(all="ignore")
def measure(part: Any, advance: Callable[[int], None]) -> dict[str, Any]:
    """Range, mean and histogram are of the finite values. `advance` counts both passes."""
    low, high, total, finite, nan, size = math.inf, -math.inf, 0.0, 0, 0, 0
    for values in map(_values, _blocks(part)):
        good = values if (mask := np.isfinite(values)).all() else values[mask]
        low, high = float(good.min(initial=low)), float(good.max(initial=high))
        total, finite, size = total + float(good.sum()), finite + len(good), size + len(values)
        nan += int(np.isnan(values).sum()) if len(good) < len(values) else 0
        advance(len(values))
    counts = np.zeros(BINS, np.int64)
    for values in map(_values, _blocks(part)):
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
