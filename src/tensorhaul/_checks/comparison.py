"""Compares two checkpoints' tensors, a piece at a time."""

import math
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.runtime.progress import Meter
from tensorhaul._common.values.tensors import flat_bytes
from tensorhaul._read.pieces import tensor_values

Values = NDArray[Any]


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    left: Catalog
    right: Catalog
    atol: float
    rtol: float
    ignore_dtype: bool

    def difference(self, name: str, meter: Meter) -> str:
        """How the two tensors of this name differ, in words; empty if they do not."""
        one = self.left.tensors[name]
        other = self.right.tensors[name]
        one.check()
        other.check()
        faults = []
        if one.dtype != other.dtype and not (self.ignore_dtype or self._is_decoded(name)):
            faults.append(f"dtype {one.dtype} against {other.dtype}")
        if one.shape != other.shape:
            faults.append(f"shape {one.shape} against {other.shape}")
            meter.add(one.nbytes)
        elif fault := self._difference_in_values(name, meter):
            faults.append(fault)
        return "; ".join(faults)

    def metadata_differences(self) -> dict[str, tuple[str | None, str | None]]:
        old = self.left.state_values() | self.left.own_metadata()
        new = self.right.state_values() | self.right.own_metadata()
        pairs = {key: (old.get(key), new.get(key)) for key in old | new}
        return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}

    def _is_decoded(self, name: str) -> bool:
        sides = (self.left, self.right)
        return any(side.stored_names.get(name, name) in side.quantized for side in sides)

    def _difference_in_values(self, name: str, meter: Meter) -> str:
        one = self.left.tensors[name]
        lefts = tensor_values(self.left, one)
        rights = tensor_values(self.right, self.right.tensors[name])
        is_decoded = self._is_decoded(name)
        differing = total = 0
        largest = 0.0
        squares = np.zeros(2)
        for x, y in _paired(lefts, rights):
            total += x.size
            if x.dtype != y.dtype or not np.array_equal(flat_bytes(x), flat_bytes(y)):
                gaps = _gaps(x, y, self.atol, self.rtol)
                differing += len(gaps)
                largest = float(np.max(gaps, initial=largest))
            if is_decoded:
                squares += _squares(x, y)
            meter.add(x.size * one.dtype.bits // 8)
            meter.report()
        if not differing:
            return ""
        fault = f"{differing} of {total} values differ, by up to {largest:.3g}"
        if is_decoded and squares[1]:
            fault += f"; relative RMS error {math.sqrt(squares[0] / squares[1]):.3g}"
        return fault


@np.errstate(all="ignore")
def _squares(x: Values, y: Values) -> tuple[float, float]:
    """The sums of the squares of the errors, and of `y`'s values."""
    wide = y.real.astype(np.float64)
    return float(np.square(x.real.astype(np.float64) - wide).sum()), float(np.square(wide).sum())


def _paired(left: Iterator[Values], right: Iterator[Values]) -> Iterator[tuple[Values, Values]]:
    """Two runs of as many values, which may be cut differently, in parts of one length."""
    y: Values = np.empty(0)
    for x in left:
        while len(x):
            if not len(y):
                y = next(right)
            count = min(len(x), len(y))
            yield x[:count], y[:count]
            x = x[count:]
            y = y[count:]


@np.errstate(all="ignore")
def _gaps(x: Values, y: Values, atol: float, rtol: float) -> NDArray[np.float64]:
    """The distances of the values that count as different."""
    if x.dtype.kind in "iub" and y.dtype.kind in "iub":
        return _integer_gaps(_widened(x), _widened(y), atol, rtol)
    wide = complex if "c" in (x.dtype.kind, y.dtype.kind) else float
    wide_x = x.astype(wide)
    wide_y = y.astype(wide)
    is_exact = not (atol or rtol)
    if x.dtype == y.dtype and is_exact:
        differs = x.view(f"u{x.itemsize}") != y.view(f"u{y.itemsize}")
    else:
        differs = ~np.isclose(wide_x, wide_y, rtol, atol, equal_nan=True)
        for integers, floats in ((x, wide_y), (y, wide_x)):
            if integers.dtype.kind in "iu" and is_exact:  # floats round large integers
                differs |= floats.real.astype(integers.dtype) != integers
    gaps: NDArray[np.float64] = np.abs(wide_x[differs] - wide_y[differs])
    return gaps


def _widened(integers: Values) -> Values:
    if integers.dtype == bool:
        integers = integers.view(np.uint8)
    return integers if integers.dtype == np.uint64 else integers.astype(np.int64)


def _integer_gaps(x: Values, y: Values, atol: float, rtol: float) -> NDArray[np.float64]:
    """float64 cannot tell large integers apart, so their halves are subtracted apart."""
    high = (x >> 32).astype(np.int64) - (y >> 32).astype(np.int64)
    low = (x & 0xFFFFFFFF).astype(np.int64) - (y & 0xFFFFFFFF).astype(np.int64)
    gaps = np.abs(high * 2.0**32 + low)
    return gaps[gaps > atol + rtol * np.abs(y.astype(np.float64))]
