"""Copies between arrays that may be laid out differently, which NumPy does several times slower."""

import numpy as np

from tensorhaul._common.expression import Values
from tensorhaul._common.runtime.recycling import scratch
from tensorhaul._kernels import cast

_STRIP = 32  # rows that stay in cache while their columns are copied


def copy_values(out: Values, values: Values) -> None:
    is_crossed = out.ndim > 1 and abs(values.strides[-1]) > max(64, abs(values.strides[-2]))
    if not is_crossed or out.shape[-1] * out.shape[-2] < 4096:
        np.copyto(out, values)
        return
    for index in np.ndindex(out.shape[:-2]):
        if cast.kernels is None or not cast.kernels.transpose(values[index].T, out[index]):
            for start in range(0, out.shape[-1], _STRIP):
                strip = slice(start, start + _STRIP)
                np.copyto(out[index][:, strip], values[index][:, strip])


def contiguous(values: Values) -> Values:
    if values.flags.c_contiguous:
        return values
    copy_values(out := scratch(values.shape, values.dtype), values)
    return out
