"""The quantising kernels give the bits of their NumPy twins, and those round as ml_dtypes does."""

import itertools

import numpy as np
import pytest

from tensorhaul._common.values.dtypes import CARRIERS, NUMPY, DType
from tensorhaul._kernels import cast, encoding
from tensorhaul._quantization import rounding

from support import floats, sample

KINDS = [*rounding.FLOAT_DTYPES, rounding.integer_kind(3, True), rounding.integer_kind(8, False)]
GROUPS = pytest.mark.parametrize("group", [1, 7, 16, 128, 5000])


WIDE = pytest.mark.parametrize("dtype", [DType.F32, DType.F16, DType.BF16])


@GROUPS
@WIDE
@pytest.mark.parametrize("portable", [False, True])
def test_ranges(dtype, group, portable):
    rows = encoding.Rows(sample(dtype, (3, 1001)).view(CARRIERS[dtype]), dtype, group)
    expected = np.array(encoding.find_ranges_with_numpy(rows))
    found = np.empty_like(expected)
    cast.kernels.ranges(*rows.for_the_kernel(), found[0], found[1], portable)
    np.testing.assert_array_equal(found, expected)


@GROUPS
@WIDE
@pytest.mark.parametrize("kind", KINDS)
def test_codes(kind, dtype, group):
    values = (floats(3, 1001) * np.float32(kind.highest / 8)).astype(NUMPY[dtype])
    values[0, ::2] = np.nan_to_num(sample(dtype, (501,)).astype("f4")).clip(-6e4, 6e4)
    rows = encoding.Rows(values.view(CARRIERS[dtype]), dtype, group)
    factors = np.abs(floats(3, -(-1001 // group), seed=1)) + np.float32(0.1)
    zeros = None if kind.fraction_bits else np.rint(factors)
    for multiplies, portable in itertools.product([False, True], repeat=2):
        by = encoding.Scaling(factors, zeros, 1 / factors if multiplies else factors, multiplies)
        found, expected = np.empty((2, *values.shape), np.uint8)
        given = by._replace(zeros=b"" if zeros is None else zeros)
        sums = cast.kernels.encode(*rows.for_the_kernel(), *given, kind, found, portable)
        assert sums == pytest.approx(encoding.encode_with_numpy(rows, by, kind, expected), 1e-5)
        assert np.array_equal(found, expected)


@pytest.mark.parametrize("kind", rounding.FLOAT_DTYPES)
def test_every_bfloat16_rounds_to_the_nearest_code(kind):
    values = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
    values = values[~np.isnan(values)][None]
    codes = np.empty(values.shape, np.uint8)
    one = np.ones((1, 1), np.float32)
    rows = encoding.Rows(values, DType.F32, values.size)
    encoding.encode(rows, encoding.Scaling(one, None, one, False), kind, codes)
    expected = values.clip(-kind.highest, kind.highest).astype(NUMPY[rounding.FLOAT_DTYPES[kind]])
    assert np.array_equal(codes, expected.view(np.uint8))


def test_sizes_are_checked():
    rows, two = (floats(2, 4), 1, 2), floats(2)
    with pytest.raises(ValueError, match="sizes"):
        cast.kernels.ranges(*rows, 2, two, two)
    with pytest.raises(ValueError, match="sizes"):
        cast.kernels.encode(*rows, 4, two, b"", two, False, rounding.E4M3, bytearray(7))
