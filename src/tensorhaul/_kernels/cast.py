"""Casts between the four wide floats: the C kernels if they were built, else NumPy."""

import importlib
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorhaul._common.text.errors import CastOverflowWarning
from tensorhaul._common.text.messages import listing, printable, warn
from tensorhaul._common.values.dtypes import CASTABLE, NUMPY, DType, parse_dtype
from tensorhaul._common.values.tensors import Bytes, flat_bytes

kernels: Any
try:
    kernels = importlib.import_module("tensorhaul._kernels._native")
except ImportError:
    kernels = None

KINDS = {DType.F64: 0, DType.F32: 1, DType.F16: 2, DType.BF16: 3}
_BLOCK = 1 << 16  # bounds the temporaries of the NumPy route
_Floats = NDArray[Any]


def cast_kernel() -> str:
    """What runs casts: "avx2" or "portable" vector code, or "numpy" if that was not built."""
    return "numpy" if kernels is None else str(kernels.name)


def cast_target(spec: object) -> DType | None:
    """The dtype that a `dtype=` value asks for."""
    if spec is None:
        return None
    dtype = parse_dtype(spec)
    if dtype not in CASTABLE:
        raise ValueError(f"cannot cast to {dtype}; use float64, float32, float16 or bfloat16")
    return dtype


def cast(data: Bytes, source: DType, out: Bytes, dtype: DType) -> bool:
    """Convert `data` into `out`, and say whether a finite value became infinite."""
    if kernels is not None:
        return bool(kernels.cast(data, KINDS[source], out, KINDS[dtype]))
    return cast_with_numpy(data, source, out, dtype)


def cast_with_numpy(data: Bytes, source: DType, out: Bytes, dtype: DType) -> bool:
    values = data.view(NUMPY[source])
    results = out.view(NUMPY[dtype])
    overflowed = False
    with np.errstate(all="ignore"):
        for start in range(0, len(values), _BLOCK):
            block = values[start : start + _BLOCK]
            result = _from_f32(_to_f32(block, source, dtype), dtype)
            results[start : start + _BLOCK] = result
            overflowed = overflowed or bool((np.isinf(result) & np.isfinite(block)).any())
    return overflowed


def from_single(values: _Floats, out: Bytes, dtype: DType) -> bool:
    """The last step of a NumPy twin that computes in float32."""
    if dtype is not DType.F32:
        return cast_with_numpy(flat_bytes(values), DType.F32, out, dtype)
    out[:] = flat_bytes(values)
    return False


def _to_f32(values: _Floats, source: DType, dtype: DType) -> _Floats:
    single = values.astype(np.float32)
    bits = single.view(np.uint32)
    if source is DType.F16:
        bits[np.isnan(single)] |= 0x400000
    elif source is DType.F64 and dtype is not DType.F32:
        # Round to odd, so that the second rounding gives what a single one would.
        inexact = (single != values) & ~np.isnan(values)
        bits -= np.abs(single) > np.abs(values)
        bits |= inexact
    return single


def _from_f32(single: _Floats, dtype: DType) -> _Floats:
    result = single.astype(NUMPY[dtype])
    if dtype.bits == 16 and (nan := np.isnan(single)).any():
        bits = single.view(np.uint32)[nan] | 0x400000
        kept = bits >> 16 if dtype is DType.BF16 else bits >> 16 & 0x8000 | bits >> 13 & 0x7FFF
        result.view(np.uint16)[nan] = kept
    return result


def warn_overflow(names: Collection[str], file: str) -> None:
    if names:
        warn(
            f"{printable(file)}: the cast turned finite values of {listing(sorted(names), 20)} "
            "into infinities; give these tensors a dtype with a wider range",
            CastOverflowWarning,
        )
