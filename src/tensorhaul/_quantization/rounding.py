"""What a scheme's encoder says: the kind of code, and how a tile's scale is chosen."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensorhaul._common.values.dtypes import NUMPY, DType
from tensorhaul._kernels.encoding import CodeKind, Floats
from tensorhaul._quantization.parts import MisfitError

E2M1 = CodeKind(bits=4, highest=6, fraction_bits=1, least_exponent=0)
E4M3 = CodeKind(bits=8, highest=448, fraction_bits=3, least_exponent=-6)
E5M2 = CodeKind(bits=8, highest=57344, fraction_bits=2, least_exponent=-14)
FLOAT_DTYPES = {E2M1: DType.F4, E4M3: DType.F8_E4M3, E5M2: DType.F8_E5M2}
POWERS_OF_TWO = (DType.U8, DType.F8_E8M0)  # the dtypes of scales that are only an exponent
_ONE = np.float32(1)
_TINY = np.finfo(np.float32).tiny


class Ranges(NamedTuple):
    """Each tile's least and greatest value, with zero among them."""

    lows: Floats
    highs: Floats
    whole: np.float32  # the factor of the whole weight, where the scheme has one

    @property
    def largest(self) -> Floats:
        return np.maximum(np.abs(self.lows), self.highs)


class Scales(NamedTuple):
    """Each tile's. A code less its zero, times its step, is the value."""

    stored: Floats  # the stored dtype holds them exactly
    steps: Floats
    zeros: Floats | None = None
    multipliers: Floats | None = None  # where the maker does not divide by the steps

    def of_matrix(self, number: int) -> "Scales":
        """Those of one in a stack."""
        return Scales._make(None if field is None else field[number] for field in self)


Rule = Callable[[Ranges], Scales]


def float_kind(dtype: DType) -> CodeKind:
    for kind, its_dtype in FLOAT_DTYPES.items():
        if dtype is its_dtype:
            return kind
    raise MisfitError(f"its codes are {dtype}, which is read but not written")


def integer_kind(bits: int, is_packed: bool) -> CodeKind:
    half = 1 << bits - 1
    return CodeKind(bits=bits, highest=half - 1, offset=half if is_packed else 0)


def usual_error(kind: CodeKind) -> float:
    """About what rounding changes in normally distributed values, over their norm."""
    return 0.21 / (1 << kind.fraction_bits) if kind.fraction_bits else 1.6 / (1 << kind.bits)


def as_stored(scales: Floats, dtype: DType, if_zero: float = 1) -> Floats:
    """Rounded as the file will hold them, since codes have to fit the scale that is read back."""
    if dtype is DType.F8_E4M3:  # which has no infinity
        scales = np.minimum(scales, np.float32(E4M3.highest))
    rounded = scales.astype(NUMPY[dtype]).astype(np.float32)
    return np.where(rounded == 0, np.float32(if_zero), rounded)


def by_largest(kind: CodeKind, dtype: DType) -> Rule:
    """The largest value of each tile gets the highest code."""

    def rule(ranges: Ranges) -> Scales:
        scales = as_stored(ranges.largest / np.float32(kind.highest), dtype)
        return Scales(stored=scales, steps=scales)

    return rule


def by_next_power(kind: CodeKind, if_zero: float) -> Rule:
    """The least power of two with which nothing is clipped."""

    def rule(ranges: Ranges) -> Scales:
        largest = ranges.largest
        needed = np.maximum(largest / np.float32(kind.highest), _TINY)
        powers = np.ldexp(_ONE, np.ceil(np.log2(needed)).astype(np.int32))
        scales = np.where(largest == 0, np.float32(if_zero), powers)
        return Scales(stored=scales, steps=scales)

    return rule


def over(number: float, divisors: Floats) -> Floats:
    """`number / divisors` as torch computes it, which the makers' bits depend on."""
    return _ONE / np.maximum(divisors, _TINY * np.float32(number)) * np.float32(number)
