"""How two runs of floats differ: the C kernel if it was built, else NumPy."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorhaul._common.values.dtypes import NUMPY, DType
from tensorhaul._common.values.tensors import Bytes, flat_bytes
from tensorhaul._kernels import cast

DTYPES = (DType.F32, DType.F16, DType.BF16)
LANES = 256  # sums that run side by side, which fixes the order of their roundings
_ROWS_AT_ONCE = 256


class Gaps(NamedTuple):
    """If either sum is not finite, nor is some value, and the rest means nothing."""

    differing: int  # by their bits, if they have one dtype
    largest: float
    squared_error: float
    squared_size: float  # of the right side


def measure_gaps(left: Bytes, left_dtype: DType, right: Bytes, right_dtype: DType) -> Gaps:
    lanes = np.zeros((3, LANES))
    if cast.kernels is None:
        differing = fill_lanes_with_numpy(left, left_dtype, right, right_dtype, lanes)
    else:
        kinds = cast.KINDS
        differing = cast.kernels.gaps(
            left, kinds[left_dtype], right, kinds[right_dtype], flat_bytes(lanes)
        )
    squared_errors, squared_sizes, largest = lanes
    return Gaps(
        differing=differing,
        largest=float(largest.max()),
        squared_error=float(squared_errors.sum()),
        squared_size=float(squared_sizes.sum()),
    )


@np.errstate(all="ignore")
def fill_lanes_with_numpy(
    left: Bytes, left_dtype: DType, right: Bytes, right_dtype: DType, lanes: NDArray[np.float64]
) -> int:
    """Returns how many values differ."""
    lefts = left.view(NUMPY[left_dtype])
    rights = right.view(NUMPY[right_dtype])
    differing = 0
    for start in range(0, len(lefts), _ROWS_AT_ONCE * LANES):
        x = _in_rows(lefts[start : start + _ROWS_AT_ONCE * LANES])
        y = _in_rows(rights[start : start + _ROWS_AT_ONCE * LANES])
        differs = x.view(np.uint64) != y.view(np.uint64) if left_dtype is right_dtype else x != y
        differing += int(np.count_nonzero(differs))
        gaps = np.abs(x - y)
        lanes[2] = np.maximum(lanes[2], gaps.max(axis=0))
        for lane, squares in ((lanes[0], gaps * gaps), (lanes[1], y * y)):
            squares[0] += lane
            lane[:] = squares.sum(axis=0)  # along this axis, NumPy adds in order
    return differing


def _in_rows(values: NDArray[np.generic]) -> NDArray[np.float64]:
    """In float64, with zeros to fill the last row."""
    rows = np.zeros((-(-len(values) // LANES), LANES))
    rows.reshape(-1)[: len(values)] = values
    return rows
