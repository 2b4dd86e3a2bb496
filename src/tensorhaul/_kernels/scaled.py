"""Codes that are looked up and scaled in groups: the C kernel if it was built, else NumPy."""

import enum
from typing import NamedTuple

import numpy as np

from tensorhaul._common.values.dtypes import DType
from tensorhaul._common.values.tensors import Bytes
from tensorhaul._kernels import cast


class Packing(enum.IntEnum):
    BYTES = 0
    LOW_FIRST = 1  # two codes in a byte
    HIGH_FIRST = 2
    E4M3 = 3  # bytes whose table is that float's, which a kernel can do without

    @property
    def bits(self) -> int:
        return 4 if self in (Packing.LOW_FIRST, Packing.HIGH_FIRST) else 8


class ScaledRows(NamedTuple):
    """A value is `(table[code] - zero) * scale`. The last three buffers hold float32."""

    codes: Bytes
    packing: Packing
    table: Bytes
    scales: Bytes  # for each row, one for each group
    zeros: Bytes  # likewise, or empty
    rows: int
    group: int
    lead: int  # how many of its values a row's first group lacks


def decode_scaled(source: ScaledRows, out: Bytes, dtype: DType) -> bool:
    """Says whether a finite value became infinite."""
    if cast.kernels is not None:
        return bool(cast.kernels.scaled(*source, out, cast.KINDS[dtype]))
    return decode_scaled_with_numpy(source, out, dtype)


@np.errstate(all="ignore")
def decode_scaled_with_numpy(source: ScaledRows, out: Bytes, dtype: DType) -> bool:
    rows = source.rows
    codes = source.codes.reshape(rows, -1)
    columns = len(out) * 8 // dtype.bits // rows
    if source.packing.bits == 4:
        halves = [codes & 15, codes >> 4][:: 1 if source.packing is Packing.LOW_FIRST else -1]
        codes = np.stack(halves, -1).reshape(rows, -1)
    values = source.table.view(np.float32)[codes[:, :columns]]
    groups = (source.lead + np.arange(columns)) // source.group
    if len(source.zeros):
        values -= source.zeros.view(np.float32).reshape(rows, -1)[:, groups]
    values *= source.scales.view(np.float32).reshape(rows, -1)[:, groups]
    return cast.from_single(values, out, dtype)
