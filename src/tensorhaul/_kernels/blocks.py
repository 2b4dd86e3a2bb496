"""GGUF's quantised blocks: the C kernel if it was built, else its NumPy twin."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorhaul._common.expression import Values
from tensorhaul._common.values.block_types import BlockType
from tensorhaul._common.values.dtypes import DType
from tensorhaul._common.values.tensors import Bytes
from tensorhaul._kernels import cast

_IQ4_VALUES = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
_TWICE_E2M1 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])
# Of blocks, one to a row: their integers, and each group's scale and offset.
_Unpacked = tuple[Values, Values, Any]


def decode_blocks(data: Bytes, kind: BlockType, out: Bytes, dtype: DType) -> bool:
    """Says whether a finite value became infinite."""
    if cast.kernels is not None:
        return bool(cast.kernels.blocks(data, kind.number, out, cast.KINDS[dtype]))
    return decode_blocks_with_numpy(data, kind, out, dtype)


@np.errstate(all="ignore")
def decode_blocks_with_numpy(data: Bytes, kind: BlockType, out: Bytes, dtype: DType) -> bool:
    integers, scales, offsets = UNPACKERS[kind.name](data.reshape(-1, kind.nbytes))
    groups = integers.astype(np.float32).reshape(*scales.shape, -1)
    values = scales[..., None] * groups - np.asarray(offsets, np.float32)[..., None]
    return cast.from_single(values, out, dtype)


def _half(blocks: Bytes, start: int) -> Values:
    return blocks[:, start : start + 2].copy().view(np.float16).astype(np.float32)


def _fields(data: Bytes, run: int, bits: int) -> Values:
    """Of each run of bytes, the lowest field of every byte, then the next, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = data.reshape(len(data), -1, 1, run) >> shifts & (1 << bits) - 1
    return fields.reshape(len(data), -1).astype(np.int8)


def _five_bits(blocks: Bytes, start: int) -> Values:
    fifth = _fields(blocks[:, start : start + 4], 1, 1)
    return _fields(blocks[:, start + 4 :], 16, 4) + 16 * fifth  # type: ignore[no-any-return]


def _with_six_bit_scales(blocks: Bytes, integers: Values) -> _Unpacked:
    first = blocks[:, 4:12]
    last = _fields(blocks[:, 12:16], 4, 4).view(np.uint8) | first >> 6 << 4
    scales, minimums = (np.hstack([first[:, n : n + 4] & 63, last[:, n : n + 4]]) for n in (0, 4))
    return integers, _half(blocks, 0) * scales, _half(blocks, 2) * minimums


def _q2_k(blocks: Bytes) -> _Unpacked:
    scales = blocks[:, :16] & 15
    minimums = blocks[:, :16] >> 4
    integers = _fields(blocks[:, 16:80], 32, 2)
    return integers, _half(blocks, 80) * scales, _half(blocks, 82) * minimums


def _q3_k(blocks: Bytes) -> _Unpacked:
    scales = _fields(blocks[:, 96:104], 8, 4) + 16 * _fields(blocks[:, 104:108], 4, 2) - 32
    integers = _fields(blocks[:, 32:96], 32, 2) + 4 * _fields(blocks[:, :32], 32, 1) - 4
    return integers, _half(blocks, 108) * scales, 0


def _q5_k(blocks: Bytes) -> _Unpacked:
    integers = _fields(blocks[:, 48:], 32, 4) + 16 * _fields(blocks[:, 16:48], 32, 1)
    return _with_six_bit_scales(blocks, integers)


def _q6_k(blocks: Bytes) -> _Unpacked:
    integers = _fields(blocks[:, :128], 64, 4) + 16 * _fields(blocks[:, 128:192], 32, 2) - 32
    return integers, _half(blocks, 208) * blocks[:, 192:208].view(np.int8), 0


def _iq4_xs(blocks: Bytes) -> _Unpacked:
    scales = _fields(blocks[:, 4:8], 1, 4) + 16 * _fields(blocks[:, 2:4], 1, 2) - 32
    return _IQ4_VALUES[_fields(blocks[:, 8:], 16, 4)], _half(blocks, 0) * scales, 0


def _mxfp4(blocks: Bytes) -> _Unpacked:
    scales = np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 128)
    return _TWICE_E2M1[_fields(blocks[:, 1:], 16, 4)], scales, 0


UNPACKERS: dict[str, Callable[[Bytes], _Unpacked]] = {
    "Q4_0": lambda b: (_fields(b[:, 2:], 16, 4) - 8, _half(b, 0), 0),
    "Q4_1": lambda b: (_fields(b[:, 4:], 16, 4), _half(b, 0), -_half(b, 2)),
    "Q5_0": lambda b: (_five_bits(b, 2) - 16, _half(b, 0), 0),
    "Q5_1": lambda b: (_five_bits(b, 4), _half(b, 0), -_half(b, 2)),
    "Q8_0": lambda b: (b[:, 2:].view(np.int8), _half(b, 0), 0),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": lambda b: _with_six_bit_scales(b, _fields(b[:, 16:], 32, 4)),
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": lambda b: (_IQ4_VALUES[_fields(b[:, 2:], 16, 4)], _half(b, 0), 0),
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}
