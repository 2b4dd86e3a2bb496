"""Floats to codes, in groups along rows: the C kernels if they were built, else NumPy.

Factors, zeros and steps are float32, with one for each group of each row.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorhaul._common.values.dtypes import NUMPY, DType
from tensorhaul._common.values.tensors import Bytes, flat_bytes
from tensorhaul._kernels import cast

Floats = NDArray[Any]  # of float32, which NumPy's types lose in arithmetic
_SIGN = np.uint32(1 << 31)


class CodeKind(NamedTuple):
    """The numbers that codes stand for. Values round to the nearest, to even, and saturate."""

    bits: int
    highest: float
    fraction_bits: int = 0  # none for integers
    least_exponent: int = 0  # of a normal float
    offset: int = 0  # what is added to an integer


class Rows(NamedTuple):
    values: NDArray[Any]  # a contiguous matrix, in its dtype's carrier
    dtype: DType  # F32, F16 or BF16
    group: int

    def for_the_kernel(self) -> tuple[Bytes, int, int, int]:
        return flat_bytes(self.values), cast.KINDS[self.dtype], len(self.values), self.group

    def as_float32(self) -> Floats:
        return self.values.view(NUMPY[self.dtype]).astype(np.float32, copy=False)


class Scaling(NamedTuple):
    """A value is divided or multiplied by its factor. For integers, its zero is then added."""

    factors: Floats
    zeros: Floats | None
    steps: Floats  # a code less its zero, times this, is the value again
    multiplies: bool


class Squares(NamedTuple):
    """Sums over values, whose last digits depend on the kernel."""

    error: float
    size: float


def find_ranges(rows: Rows) -> tuple[Floats, Floats]:
    """Each group's least and greatest value, with zero among them. A NaN shows in one of them."""
    if cast.kernels is None:
        return find_ranges_with_numpy(rows)
    height, columns = rows.values.shape
    lows, highs = np.empty((2, height, -(-columns // rows.group)), np.float32)
    cast.kernels.ranges(*rows.for_the_kernel(), flat_bytes(lows), flat_bytes(highs))
    return lows, highs


def find_ranges_with_numpy(rows: Rows) -> tuple[Floats, Floats]:
    values = rows.as_float32()
    starts = np.arange(0, values.shape[1], rows.group)
    lows = np.maximum(np.maximum.reduceat(values.view(np.uint32), starts, axis=1), _SIGN)
    highs = np.maximum(np.maximum.reduceat(values.view(np.int32), starts, axis=1), np.int32(0))
    return lows.view(np.float32), highs.view(np.float32)


def encode(rows: Rows, by: Scaling, kind: CodeKind, codes: Bytes) -> Squares:
    """Fill `codes`, one to a byte."""
    if cast.kernels is None:
        return encode_with_numpy(rows, by, kind, codes)
    zeros = b"" if by.zeros is None else flat_bytes(by.zeros)
    scaling = flat_bytes(by.factors), zeros, flat_bytes(by.steps), by.multiplies
    return Squares(*cast.kernels.encode(*rows.for_the_kernel(), *scaling, kind, flat_bytes(codes)))


@np.errstate(all="ignore")
def encode_with_numpy(rows: Rows, by: Scaling, kind: CodeKind, codes: Bytes) -> Squares:
    values = rows.as_float32()
    groups = np.arange(values.shape[1]) // rows.group
    factors = by.factors[:, groups]
    scaled = values * factors if by.multiplies else values / factors
    if kind.fraction_bits:
        codes[...], rounded = _narrow_floats(scaled, kind)
    else:
        zeros = np.float32(0) if by.zeros is None else by.zeros[:, groups]
        rounded = np.rint(np.clip(scaled + zeros, -kind.highest - 1, kind.highest))
        codes[...] = rounded.astype(np.int32) + kind.offset
        rounded -= zeros
    gaps = rounded * by.steps[:, groups] - values
    return Squares(*(float(np.square(each, dtype=np.float64).sum()) for each in (gaps, values)))


def _narrow_floats(values: Floats, kind: CodeKind) -> tuple[NDArray[Any], Floats]:
    """The codes, and what they stand for."""
    sizes = np.minimum(np.abs(values), np.float32(kind.highest))
    exponents = np.maximum((sizes.view(np.int32) >> 23) - 127, kind.least_exponent)
    steps = np.rint(np.ldexp(sizes, kind.fraction_bits - exponents))
    codes = ((exponents - kind.least_exponent) << kind.fraction_bits) + steps.astype(np.int32)
    signs = np.signbit(values).astype(np.int32) << kind.bits - 1
    return codes | signs, np.copysign(np.ldexp(steps, exponents - kind.fraction_bits), values)
