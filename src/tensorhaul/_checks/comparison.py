"""Compares two checkpoints' tensors, a piece at a time."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._checks.values import (
    BLOCK,
    Doubles,
    Values,
    in_blocks,
    sum_of_squares,
    values_of,
    widen,
)
from tensorhaul._common.runtime.pipeline import Pace, Pipeline, Task
from tensorhaul._common.runtime.progress import Meter
from tensorhaul._common.values.dtypes import CASTABLE
from tensorhaul._common.values.tensors import Bytes, flat_bytes
from tensorhaul._kernels import gaps as kernel
from tensorhaul._read.pieces import tensor_tasks


class Tally(msgspec.Struct):
    """How some values differ."""

    total: int = 0
    differing: int = 0
    largest: float = 0.0
    squared_error: float = 0.0  # where both sides are finite
    squared_size: float = 0.0  # of the right side's values there
    non_finite_left: int = 0
    non_finite_right: int = 0

    @property
    def relative(self) -> float:
        """The norm of the difference over that of the right side."""
        if not self.squared_size:
            return math.inf if self.squared_error else 0.0
        return math.sqrt(self.squared_error / self.squared_size)

    def add(self, other: "Tally") -> None:
        self.total += other.total
        self.differing += other.differing
        self.largest = float(np.maximum(self.largest, other.largest))  # which keeps a NaN
        self.squared_error += other.squared_error
        self.squared_size += other.squared_size
        self.non_finite_left += other.non_finite_left
        self.non_finite_right += other.non_finite_right


class Difference(NamedTuple):
    words: str  # empty if the tensors do not differ
    tally: Tally | None  # if their values do

    def badness(self) -> tuple[float, ...]:
        """Other shapes are the worst, then values that are not finite, then the most change."""
        if self.tally is None:
            return 3 if "shape" in self.words else 0, 0.0
        tally = self.tally
        if not (math.isfinite(tally.largest) and tally.relative >= 0):
            return 2, tally.non_finite_left + tally.non_finite_right
        return 1, tally.relative, tally.largest


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    left: Catalog
    right: Catalog
    atol: float
    rtol: float
    ignore_dtype: bool

    def differences(self, names: list[str], meter: Meter) -> dict[str, Difference]:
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

    def _difference(self, name: str, tallies: Pipeline[Tally], meter: Meter) -> Difference:
        one = self.left.tensors[name]
        other = self.right.tensors[name]
        is_decoded = self._is_decoded(name)
        faults = []
        if one.dtype != other.dtype and not (self.ignore_dtype or is_decoded):
            faults.append(f"dtype {one.dtype} against {other.dtype}")
        if one.shape != other.shape:
            faults.append(f"shape {one.shape} against {other.shape}")
            meter.add(one.nbytes)
            return Difference("; ".join(faults), None)
        whole = Tally()
        for tally in tallies.next_group():
            whole.add(tally)
            meter.add(tally.total * one.dtype.bits // 8)
            meter.report()
        if whole.differing:
            counts = f"{whole.differing} of {whole.total} values"
            faults.append(f"{counts} differ, by up to {whole.largest:.3g}")
            if is_decoded and whole.squared_size:
                faults.append(f"relative RMS error {whole.relative:.3g}")
        return Difference("; ".join(faults), whole if whole.differing else None)

    def _tasks(
        self, name: str, lefts: Iterable[Bytes], rights: Iterable[Bytes]
    ) -> Iterator[Task[Tally]]:
        left_values = (values_of(piece, self.left.tensors[name].dtype) for piece in lefts)
        right_values = (values_of(piece, self.right.tensors[name].dtype) for piece in rights)
        for x, y in _paired(left_values, right_values):
            tally = functools.partial(self._tally, name, x, y)
            yield Task.of(tally, Pace.COMPUTES, x.nbytes + y.nbytes)

    def _tally(self, name: str, x: Values, y: Values) -> Tally:
        left_dtype = self.left.tensors[name].dtype
        right_dtype = self.right.tensors[name].dtype
        if not (self.atol or self.rtol) and {left_dtype, right_dtype} <= set(kernel.DTYPES):
            found = kernel.measure_gaps(flat_bytes(x), left_dtype, flat_bytes(y), right_dtype)
            if math.isfinite(found.squared_size + found.squared_error):
                return Tally(total=len(x), **found._asdict())
        whole = Tally()
        rooms = np.empty((2, min(BLOCK, len(x))))
        with np.errstate(all="ignore"):
            for blocks in zip(in_blocks(x), in_blocks(y), strict=True):
                whole.add(self._tally_of_block(name, *blocks, rooms))
        return whole

    def _tally_of_block(self, name: str, x: Values, y: Values, rooms: Doubles) -> Tally:
        left_dtype = self.left.tensors[name].dtype
        right_dtype = self.right.tensors[name].dtype
        if left_dtype in CASTABLE and right_dtype in CASTABLE:
            # With no copies but these two.
            wide_y = widen(y, right_dtype, rooms[1])
            tally = Tally(total=len(x), squared_size=sum_of_squares(wide_y))
            other_bits = int(np.count_nonzero(_bits(x) != _bits(y))) if x.dtype == y.dtype else None
            if other_bits != 0:
                self._add_gaps(tally, widen(x, left_dtype, rooms[0]), wide_y, other_bits)
            if math.isfinite(tally.squared_size + tally.squared_error):
                return tally
        return self._tally_of_any_values(x, y)

    def _add_gaps(self, tally: Tally, x: Doubles, y: Doubles, other_bits: int | None) -> None:
        """It overwrites both. The result holds only if all values are finite."""
        gaps = np.abs(np.subtract(x, y, out=x), out=x)
        tally.squared_error = sum_of_squares(gaps)
        if other_bits and not (self.atol or self.rtol):
            tally.differing = other_bits
        else:
            differs = gaps > self.atol + self.rtol * np.abs(y, out=y)
            tally.differing = int(np.count_nonzero(differs))
            gaps *= differs
        tally.largest = float(gaps.max())

    def _tally_of_any_values(self, x: Values, y: Values) -> Tally:
        wide = complex if "c" in (x.dtype.kind, y.dtype.kind) else float
        wide_x = x.astype(wide)
        wide_y = y.astype(wide)
        left_finite = np.isfinite(wide_x)
        right_finite = np.isfinite(wide_y)
        both = left_finite & right_finite
        tally = Tally(
            total=len(x),
            squared_size=sum_of_squares(np.abs(wide_y[both])),
            non_finite_left=len(x) - int(np.count_nonzero(left_finite)),
            non_finite_right=len(y) - int(np.count_nonzero(right_finite)),
        )
        if x.dtype != y.dtype or not np.array_equal(_bits(x), _bits(y)):
            gaps = _gaps(x, y, self.atol, self.rtol)
            tally.differing = len(gaps)
            tally.largest = float(gaps.max(initial=0))
            tally.squared_error = sum_of_squares(np.abs(wide_x[both] - wide_y[both]))
        return tally


def _bits(values: Values) -> Values:
    return values.view(f"u{values.itemsize}")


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
