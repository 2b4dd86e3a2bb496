"""Compares two checkpoints' tensors, a piece at a time."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator

import msgspec
import numpy as np
from numpy.typing import NDArray

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._checks.values import BLOCK, Doubles, Values, in_blocks, values_of, widen
from tensorhaul._common.runtime.pipeline import Pace, Pipeline, Task
from tensorhaul._common.runtime.progress import Meter
from tensorhaul._common.values.dtypes import CASTABLE
from tensorhaul._common.values.tensors import Bytes
from tensorhaul._read.pieces import tensor_tasks


class _Tally(msgspec.Struct):
    """How some values differ."""

    total: int = 0
    differing: int = 0
    largest: float = 0.0
    squared_error: float = 0.0
    squared_size: float = 0.0  # of the right side's values

    def add(self, other: "_Tally") -> None:
        self.total += other.total
        self.differing += other.differing
        self.largest = float(np.maximum(self.largest, other.largest))  # which keeps a NaN
        self.squared_error += other.squared_error
        self.squared_size += other.squared_size


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    left: Catalog
    right: Catalog
    atol: float
    rtol: float
    ignore_dtype: bool

    def differences(self, names: list[str], meter: Meter) -> dict[str, str]:
        """How the two tensors of each name differ, in words; empty if they do not."""
        for name in names:
            self.left.tensors[name].check()
            self.right.tensors[name].check()
        comparable = [name for name in names if self._has_one_shape(name)]
        with contextlib.ExitStack() as cleanup:

            def reader(side: Catalog) -> Pipeline[Bytes]:
                groups = (tensor_tasks(side, side.tensors[name]) for name in comparable)
                return cleanup.enter_context(contextlib.closing(Pipeline(groups)))

            lefts = reader(self.left)
            rights = reader(self.right)
            tasks = (self._tasks(n, lefts.next_group(), rights.next_group()) for n in comparable)
            tallies = cleanup.enter_context(contextlib.closing(Pipeline(tasks)))
            return {name: self._difference(name, tallies, meter) for name in names}

    def metadata_differences(self) -> dict[str, tuple[str | None, str | None]]:
        old = self.left.state_values() | self.left.own_metadata()
        new = self.right.state_values() | self.right.own_metadata()
        pairs = {key: (old.get(key), new.get(key)) for key in old | new}
        return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}

    def _has_one_shape(self, name: str) -> bool:
        return self.left.tensors[name].shape == self.right.tensors[name].shape

    def _is_decoded(self, name: str) -> bool:
        sides = (self.left, self.right)
        return any(side.stored_names.get(name, name) in side.quantized for side in sides)

    def _difference(self, name: str, tallies: Pipeline[_Tally], meter: Meter) -> str:
        one = self.left.tensors[name]
        other = self.right.tensors[name]
        is_decoded = self._is_decoded(name)
        faults = []
        if one.dtype != other.dtype and not (self.ignore_dtype or is_decoded):
            faults.append(f"dtype {one.dtype} against {other.dtype}")
        if one.shape != other.shape:
            faults.append(f"shape {one.shape} against {other.shape}")
            meter.add(one.nbytes)
            return "; ".join(faults)
        whole = _Tally()
        for tally in tallies.next_group():
            whole.add(tally)
            meter.add(tally.total * one.dtype.bits // 8)
            meter.report()
        if whole.differing:
            counts = f"{whole.differing} of {whole.total} values"
            faults.append(f"{counts} differ, by up to {whole.largest:.3g}")
            if is_decoded and whole.squared_size:
                relative = math.sqrt(whole.squared_error / whole.squared_size)
                faults.append(f"relative RMS error {relative:.3g}")
        return "; ".join(faults)

    def _tasks(
        self, name: str, lefts: Iterable[Bytes], rights: Iterable[Bytes]
    ) -> Iterator[Task[_Tally]]:
        left_values = (values_of(piece, self.left.tensors[name].dtype) for piece in lefts)
        right_values = (values_of(piece, self.right.tensors[name].dtype) for piece in rights)
        for x, y in _paired(left_values, right_values):
            tally = functools.partial(self._tally, name, x, y)
            yield Task.of(tally, Pace.COMPUTES, x.nbytes + y.nbytes)

    def _tally(self, name: str, x: Values, y: Values) -> _Tally:
        whole = _Tally()
        rooms = np.empty((2, min(BLOCK, len(x))))
        with np.errstate(all="ignore"):
            for blocks in zip(in_blocks(x), in_blocks(y), strict=True):
                whole.add(self._tally_of_block(name, *blocks, rooms))
        return whole

    def _tally_of_block(self, name: str, x: Values, y: Values, rooms: Doubles) -> _Tally:
        tally = _Tally(total=len(x))
        if self._is_decoded(name):
            tally.squared_error, tally.squared_size = _squares(x, y)
        other_bits = None
        if x.dtype == y.dtype:
            other_bits = int(np.count_nonzero(_bits(x) != _bits(y)))
            if not other_bits:
                return tally
        left_dtype = self.left.tensors[name].dtype
        right_dtype = self.right.tensors[name].dtype
        if left_dtype in CASTABLE and right_dtype in CASTABLE:
            # The usual case, with no copies but these two. It serves where all values are finite.
            wide_y = widen(y, right_dtype, rooms[1])
            gaps = widen(x, left_dtype, rooms[0])
            np.abs(np.subtract(gaps, wide_y, out=gaps), out=gaps)
            largest = float(gaps.max())
            if math.isfinite(largest) and other_bits and not (self.atol or self.rtol):
                tally.differing = other_bits
                tally.largest = largest
                return tally
            if math.isfinite(largest):
                differs = gaps > self.atol + self.rtol * np.abs(wide_y, out=wide_y)
                tally.differing = int(np.count_nonzero(differs))
                tally.largest = float(np.multiply(gaps, differs, out=gaps).max())
                return tally
        gaps = _gaps(x, y, self.atol, self.rtol)
        tally.differing = len(gaps)
        tally.largest = float(gaps.max(initial=0))
        return tally


def _bits(values: Values) -> Values:
    return values.view(f"u{values.itemsize}")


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
    for _ in right:  # to its end, where the next tensor begins
        pass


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
        differs = _bits(x) != _bits(y)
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
