"""Tensors on their way into a file, as bounded pieces of row-major little-endian bytes."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator

import msgspec
import numpy as np

from tensorhaul import _bits
from tensorhaul._dtypes import NUMPY, DType, byte_size
from tensorhaul._engine.cast import cast
from tensorhaul._frameworks.base import Framework
from tensorhaul._tensors import Bytes, Shape, Tensor, flat_bytes
from tensorhaul.errors import UnsupportedError

PIECE = 4 << 20


class Outgoing(msgspec.Struct, gc=False):
    name: str
    dtype: DType
    shape: Shape
    nbytes: int
    pieces: Callable[[], Iterable[Bytes]]
    # Whether pieces take work to make, and stay valid while the next ones are made.
    computed: bool = False


def from_tensor(name: str, tensor: Tensor, framework: Framework) -> Outgoing:
    dtype, shape = framework.describe(tensor)
    if dtype.bits < 8 and math.prod(shape) * dtype.bits % 8:
        raise UnsupportedError(f"{dtype} values of shape {shape} do not fill whole bytes; pad it")
    pieces = functools.partial(_pieces, tensor, framework, dtype)
    return Outgoing(name, dtype, shape, byte_size(dtype, shape), pieces)


def _pieces(tensor: Tensor, framework: Framework, dtype: DType) -> Iterator[Bytes]:
    left = None
    for array in framework.arrays(tensor, PIECE * 8 // max(8, dtype.bits)):
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder())
        data = flat_bytes(array)
        if dtype.bits >= 8 or array.dtype != NUMPY[dtype]:
            yield data
            continue
        # Four packed values fill whole bytes; any left over wait for the next block.
        data = data if left is None else np.concatenate([left, data])
        data, left = np.split(data, [len(data) - len(data) % 4])
        yield _bits.pack(data, dtype.bits)
    if left is not None:
        yield _bits.pack(left, dtype.bits)


def converted(tensor: Outgoing, dtype: DType, overflowed: set[str]) -> Outgoing:
    """The tensor in another float dtype. Its name joins `overflowed` if a value does."""
    if dtype is tensor.dtype:
        return tensor

    def pieces() -> Iterator[Bytes]:
        for piece in tensor.pieces():
            out = np.empty(len(piece) * dtype.bits // tensor.dtype.bits, np.uint8)
            if cast(piece, tensor.dtype, out, dtype):
                overflowed.add(tensor.name)
            yield out

    nbytes = byte_size(dtype, tensor.shape)
    return Outgoing(tensor.name, dtype, tensor.shape, nbytes, pieces, computed=True)
