"""The quantising kernels give the bits of their NumPy twins, and those round as ml_dtypes does."""

import numpy as np
import pytest

from tensorhaul._common.values.dtypes import NUMPY
from tensorhaul._kernels import cast, encoding
from tensorhaul._quantization import rounding

from support import floats, sample

KINDS = [*rounding.FLOAT_DTYPES, rounding.integer_kind(3, True), rounding.integer_kind(8, False)]
GROUPS = pytest.mark.parametrize("group", [1, 7, 16, 128, 5000])


@GROUPS
@pytest.mark.parametrize("portable", [False, True])
def test_ranges(group, portable):
    values = sample("F32", (3, 1001))
    expected = np.array(encoding.find_ranges_with_numpy(values, group))
    found = np.empty_like(expected)
    cast.kernels.ranges(values, 3, group, found[0], found[1], portable)
    assert found.tobytes() == expected.tobytes()


@GROUPS
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("portable", [False, True])
def test_codes(kind, group, portable):
    values = floats(3, 1001) * np.float32(kind.highest)
    values[0] = np.nan_to_num(sample("F32", (1001,)))
    factors = np.abs(floats(3, -(-1001 // group), seed=1)) + np.float32(0.1)
    for multiplies, zeros in ((False, None), (True, np.rint(factors))):
        by = encoding.Factors(factors, multiplies, zeros, group)
        found = np.empty(values.shape, np.uint8)
        given = b"" if zeros is None else zeros
        cast.kernels.encode(values, 3, group, factors, multiplies, given, kind, found, portable)
        assert np.array_equal(found, encoding.encode_with_numpy(values, by, kind))


@pytest.mark.parametrize("kind", rounding.FLOAT_DTYPES)
def test_every_bfloat16_rounds_to_the_nearest_code(kind):
    values = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
    values = values[~np.isnan(values)][None]
    codes = np.empty(values.shape, np.uint8)
    by = encoding.Factors(np.ones((1, 1), np.float32), False, None, values.size)
    encoding.encode(values, by, kind, codes)
    expected = values.clip(-kind.highest, kind.highest).astype(NUMPY[rounding.FLOAT_DTYPES[kind]])
    assert np.array_equal(codes, expected.view(np.uint8))


def test_sizes_are_checked():
    values, two = floats(2, 4), floats(2)
    with pytest.raises(ValueError, match="sizes"):
        cast.kernels.ranges(values, 2, 2, two, two)
    with pytest.raises(ValueError, match="sizes"):
        cast.kernels.encode(values, 2, 4, two, False, b"", rounding.E4M3, bytearray(7))
