"""The kernel that measures differences gives the bits of its NumPy twin, and the right numbers."""

import itertools

import numpy as np
import pytest

from tensorhaul._common.values.dtypes import NUMPY
from tensorhaul._kernels import cast, gaps

from support import floats

PAIRS = list(itertools.product(gaps.DTYPES, repeat=2))


def unaligned(values):
    return np.concatenate([np.zeros(1, "u1"), values.view("u1")])[1:]


@pytest.mark.parametrize("is_portable", [False, True])
@pytest.mark.parametrize(("left_dtype", "right_dtype"), PAIRS)
@pytest.mark.parametrize("count", [3, 256, 70_001])
def test_twins(count, left_dtype, right_dtype, is_portable):
    x = floats(count).astype(NUMPY[left_dtype])
    y = floats(count, seed=1).astype(NUMPY[right_dtype])
    x[:3], y[:3] = [0.0, 1.5, 1e-7], [-0.0, 1.5, 0]
    left, right = unaligned(x), unaligned(y)
    ours, expected = np.zeros((2, 3, gaps.LANES))
    kinds = cast.KINDS[left_dtype], cast.KINDS[right_dtype]
    differing = cast.kernels.gaps(left, kinds[0], right, kinds[1], ours, is_portable)
    assert differing == gaps.fill_lanes_with_numpy(left, left_dtype, right, right_dtype, expected)
    assert np.array_equal(ours, expected)

    apart = np.abs(x.astype("f8") - y.astype("f8"))
    found = gaps.measure_gaps(left, left_dtype, right, right_dtype)
    assert found.differing == np.count_nonzero(apart) + (left_dtype is right_dtype)
    assert found[1:] == pytest.approx((apart.max(), apart @ apart, (y.astype("f8") ** 2).sum()))


@pytest.mark.parametrize("sizes", [(4, 8, 6144), (5, 4, 6144), (4, 4, 6143)])
def test_buffers_that_do_not_fit_are_refused(sizes):
    x, y, lanes = (np.zeros(size, "u1") for size in sizes)
    with pytest.raises(ValueError, match="do not fit"):
        cast.kernels.gaps(x, cast.KINDS["F32"], y, cast.KINDS["F32"], lanes)
