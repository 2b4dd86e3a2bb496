"""Floats to codes, in groups along rows: the C kernels if they were built, else NumPy.

Values are contiguous float32 matrices. Factors and zeros have one for each group of each row.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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


def find_ranges(values: Floats, group: int) -> tuple[Floats, Floats]:
    """Each group's least and greatest value, with zero among them. A NaN shows in one of them."""
    if cast.kernels is None:
        return find_ranges_with_numpy(values, group)
    rows, columns = values.shape
    lows, highs = np.empty((2, rows, -(-columns // group)), np.float32)
    cast.kernels.ranges(flat_bytes(values), rows, group, flat_bytes(lows), flat_bytes(highs))
    return lows, highs


def find_ranges_with_numpy(values: Floats, group: int) -> tuple[Floats, Floats]:
    starts = np.arange(0, values.shape[1], group)
    lows = np.maximum(np.maximum.reduceat(values.view(np.uint32), starts, axis=1), _SIGN)
    highs = np.maximum(np.maximum.reduceat(values.view(np.int32), starts, axis=1), np.int32(0))
    return lows.view(np.float32), highs.view(np.float32)


class Factors(NamedTuple):
    """A value is divided or multiplied by its factor. For integers, its zero is then added."""

    factors: Floats
    multiplies: bool
    zeros: Floats | None
    group: int


def encode(values: Floats, by: Factors, kind: CodeKind, codes: Bytes) -> None:
    """One code to a byte."""
    if cast.kernels is None:
        codes[...] = encode_with_numpy(values, by, kind)
        return
    zeros = b"" if by.zeros is None else flat_bytes(by.zeros)
    grouped = flat_bytes(values), len(values), by.group
    cast.kernels.encode(
        *grouped, flat_bytes(by.factors), by.multiplies, zeros, kind, flat_bytes(codes)
    )


@np.errstate(all="ignore")
def encode_with_numpy(values: Floats, by: Factors, kind: CodeKind) -> Bytes:
    groups = np.arange(values.shape[1]) // by.group
    factors = by.factors[:, groups]
    scaled = values * factors if by.multiplies else values / factors
    if not kind.fraction_bits:
        if by.zeros is not None:
            scaled += by.zeros[:, groups]
        rounded = np.rint(np.clip(scaled, -kind.highest - 1, kind.highest))
        return np.asarray(rounded.astype(np.int32) + kind.offset, np.uint8)
    sizes = np.minimum(np.abs(scaled), np.float32(kind.highest))
    exponents = np.maximum((sizes.view(np.int32) >> 23) - 127, kind.least_exponent)
    steps = np.rint(np.ldexp(sizes, kind.fraction_bits - exponents)).astype(np.int32)
    codes = ((exponents - kind.least_exponent) << kind.fraction_bits) + steps
    signs = np.signbit(scaled).astype(np.int32) << kind.bits - 1
    return np.asarray(codes | signs, np.uint8)
