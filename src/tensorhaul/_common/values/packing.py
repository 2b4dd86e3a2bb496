"""Packing of the 4- and 6-bit floats. The first value takes the lowest bits."""

from collections.abc import Iterable, Iterator

import numpy as np

from tensorhaul._common.values.tensors import Bytes


def unpack(data: Bytes, bits: int, count: int) -> Bytes:
    """The first `count` values, one to a byte."""
    if bits == 4:
        values = np.empty((len(data), 2), np.uint8)
        np.bitwise_and(data, 15, out=values[:, 0])
        np.right_shift(data, 4, out=values[:, 1])
    else:
        a, b, c = _groups(data, 3).T
        values = np.stack([a, a >> 6 | b << 2, b >> 4 | c << 4, c >> 2], axis=1)
        values &= 63
    return values.reshape(-1)[:count]


def pack(values: Bytes, bits: int) -> Bytes:
    """Flat values as bytes, the last one filled up with zeros."""
    if bits == 4:
        a, b = _groups(values, 2).T
        data = a & 15 | b << 4
    else:
        a, b, c, d = (_groups(values, 4) & 63).T
        data = np.stack([a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2], axis=1).reshape(-1)
    packed: Bytes = data[: (len(values) * bits + 7) >> 3]
    return packed


def pack_all(runs: Iterable[Bytes], bits: int) -> Iterator[Bytes]:
    """Four values fill whole bytes; any left over wait for the next run."""
    left = np.empty(0, np.uint8)
    for run in runs:
        values = np.concatenate([left, run]) if len(left) else run
        values, left = np.split(values, [len(values) - len(values) % 4])
        yield pack(values, bits)
    yield pack(left, bits)


def _groups(data: Bytes, size: int) -> Bytes:
    short = -len(data) % size
    return (np.pad(data, (0, short)) if short else data).reshape(-1, size)
