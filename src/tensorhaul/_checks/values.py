"""Pieces of a tensor as numbers, in blocks that stay in the processor's cache."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorhaul._common.values.dtypes import CASTABLE, NUMPY, DType
from tensorhaul._common.values.tensors import Bytes, flat_bytes
from tensorhaul._frameworks.base import as_numpy
from tensorhaul._kernels.cast import cast

Values = NDArray[Any]
Doubles = NDArray[np.float64]
BLOCK = 1 << 18


def values_of(piece: Bytes, dtype: DType) -> Values:
    return as_numpy(piece, 0, dtype, (len(piece) * 8 // dtype.bits,))


def in_blocks(values: Values) -> Iterator[Values]:
    return (values[start : start + BLOCK] for start in range(0, len(values), BLOCK))


def widen(block: Values, dtype: DType, room: Doubles) -> Doubles:
    """A copy of real values in float64, at the start of `room`."""
    out = room[: len(block)]
    if dtype in CASTABLE and dtype is not DType.F64:
        cast(flat_bytes(block), dtype, flat_bytes(out), DType.F64)
    else:
        out[...] = block
    return out


def sum_of_squares(block: Doubles) -> float:
    return float(np.einsum("i,i", block, block))  # `dot` would start threads of its own


def count_non_finite(piece: Bytes, dtype: DType) -> int:
    if dtype in CASTABLE:
        # As integers, infinities and NaNs are the largest of their sign. That is a quick search.
        width = dtype.bits // 8
        infinity, negative_infinity = _bits_of_infinities(dtype)
        has_positive = piece.view(f"i{width}").max(initial=0) >= infinity
        if not has_positive and piece.view(f"u{width}").max(initial=0) < negative_infinity:
            return 0
    with np.errstate(all="ignore"):
        return int(np.count_nonzero(~np.isfinite(piece.view(NUMPY[dtype]))))


@functools.cache
def _bits_of_infinities(dtype: DType) -> list[int]:
    infinities = np.array([np.inf, -np.inf], NUMPY[dtype])
    bits: list[int] = infinities.view(f"u{infinities.itemsize}").tolist()
    return bits
