"""The one dtype table."""

import enum
import math
import re
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorhaul._common.text.messages import quote

if sys.byteorder != "little":
    raise ImportError("tensorhaul needs a little-endian processor")


class DType(enum.StrEnum):
    """A safetensors dtype. It equals its code, and knows its width.

    Attributes:
        bits: The size of one value.

    >>> DType.BF16 == "BF16", DType.BF16.bits
    (True, 16)
    """

    bits: int
    _label: str

    def __new__(cls, code: str, bits: int = 0, label: str = "") -> "DType":
        member = str.__new__(cls, code)
        member._value_ = code
        member.bits = bits
        member._label = label
        return member

    # The safetensors drop-in lays its files out in this order.
    U64 = "U64", 64, "uint64"
    I64 = "I64", 64, "int64"
    F64 = "F64", 64, "float64"
    C64 = "C64", 64, "complex64"
    F32 = "F32", 32, "float32"
    U32 = "U32", 32, "uint32"
    I32 = "I32", 32, "int32"
    BF16 = "BF16", 16, "bfloat16"
    F16 = "F16", 16, "float16"
    U16 = "U16", 16, "uint16"
    I16 = "I16", 16, "int16"
    F8_E5M2FNUZ = "F8_E5M2FNUZ", 8, "float8_e5m2fnuz"
    F8_E4M3FNUZ = "F8_E4M3FNUZ", 8, "float8_e4m3fnuz"
    F8_E8M0 = "F8_E8M0", 8, "float8_e8m0fnu"
    F8_E4M3 = "F8_E4M3", 8, "float8_e4m3fn"
    F8_E5M2 = "F8_E5M2", 8, "float8_e5m2"
    I8 = "I8", 8, "int8"
    U8 = "U8", 8, "uint8"
    F6_E3M2 = "F6_E3M2", 6, "float6_e3m2fn"
    F6_E2M3 = "F6_E2M3", 6, "float6_e2m3fn"
    F4 = "F4", 4, "float4_e2m1fn"
    BOOL = "BOOL", 8, "bool"


class OtherDType(str):
    """The name of a dtype that safetensors lacks. It has the attributes of a `DType`."""

    @property
    def value(self) -> str:
        return str(self)

    @property
    def bits(self) -> int:
        """As far as its name tells."""
        return int(width[0]) if (width := re.search(r"\d{1,3}", self)) else 0


# The spelling that NumPy, ml_dtypes and most frameworks share.
LABELS = {dtype: dtype._label for dtype in DType}
BY_LABEL = {label: dtype for dtype, label in LABELS.items()}
# The dtypes that NumPy has by itself.
STANDARD: dict[DType, np.dtype[Any]] = {
    dtype: np.dtype(label) for dtype, label in LABELS.items() if not re.search(r"^bf|_", label)
}
# For moving bytes about: the dtype itself, or else unsigned integers as wide.
CARRIERS = {dtype: STANDARD.get(dtype, np.dtype(f"u{max(1, dtype.bits // 8)}")) for dtype in DType}


class _WithSmallFloats(dict[DType, np.dtype[Any]]):
    def __missing__(self, dtype: DType) -> np.dtype[Any]:
        import ml_dtypes  # on first use, since importing it can take a second

        return self.setdefault(dtype, np.dtype(getattr(ml_dtypes, LABELS[dtype])))


NUMPY = _WithSmallFloats(STANDARD)
BITS = {dtype: dtype.bits for dtype in DType}  # quicker than the attribute, for hot loops
# The multiple that a tensor's address must be.
ALIGNMENT = {dtype: max(1, dtype.bits // 8) for dtype in DType}
CASTABLE = frozenset({DType.F64, DType.F32, DType.F16, DType.BF16})
MAY_BE_NAN = CASTABLE | {DType.C64} | {dtype for dtype in DType if dtype.startswith("F8")}

_SPELLINGS = {
    **BY_LABEL,
    **{dtype.lower(): dtype for dtype in DType},
    "fp64": DType.F64,
    "fp32": DType.F32,
    "fp16": DType.F16,
    "double": DType.F64,
    "half": DType.F16,
}


def parse_dtype(spec: object) -> DType:
    """The `DType` for a name or any framework's dtype."""
    if isinstance(spec, str):
        name = spec
    elif isinstance(spec, np.dtype):
        name = spec.name
    elif isinstance(spec, type):
        try:
            name = np.dtype(spec).name
        except TypeError:
            name = spec.__name__
    elif type(spec).__module__ == "builtins":
        raise TypeError(f"a dtype is a name or a framework's dtype, not {quote(spec)}")
    else:
        # Frameworks' dtypes either have a `name` or print as "module.name".
        name = str(getattr(spec, "name", spec))
    try:
        return _SPELLINGS[name.rpartition(".")[2].lower().rstrip("_")]
    except KeyError:
        raise ValueError(f"unknown dtype {quote(spec)}; use one of {', '.join(DType)}") from None


def byte_size(dtype: DType | OtherDType, shape: Sequence[int]) -> int:
    """Bytes that hold such a tensor, the last one perhaps partly."""
    return (math.prod(shape) * dtype.bits + 7) >> 3
