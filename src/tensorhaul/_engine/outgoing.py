"""Tensors on their way into a file, as bounded pieces of row-major little-endian bytes."""

import contextlib
import functools
import math
from collections.abc import Callable, Generator, Iterator
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from tensorhaul import _bits, _frameworks
from tensorhaul._dtypes import NUMPY, DType, byte_size
from tensorhaul._engine import indexing, staging
from tensorhaul._engine.cast import cast
from tensorhaul._engine.catalog import Catalog
from tensorhaul._engine.progress import Meter
from tensorhaul._engine.read import Reading, Want
from tensorhaul._engine.reader import Reader
from tensorhaul._engine.reordering import row_major_pieces
from tensorhaul._engine.transfer import read_range
from tensorhaul._frameworks.base import Framework
from tensorhaul._storage.base import Store
from tensorhaul._tensors import Bytes, Shape, Tensor, TensorInfo, blocks, flat_bytes
from tensorhaul._text import quote
from tensorhaul.errors import UnsupportedError

PIECE = 4 << 20
_STORED_PIECE = 6 << 20  # whole values of every width
_VALUES = 1 << 20


class Outgoing(msgspec.Struct, gc=False):
    name: str
    dtype: DType
    shape: Shape
    nbytes: int
    pieces: Callable[[], Generator[Bytes, None, None]]
    # Whether pieces take work to make, and stay valid while the next ones are made.
    computed: bool = False


def from_tensor(name: str, tensor: Tensor, framework: Framework) -> Outgoing:
    tensor = framework.hold(tensor)
    dtype, shape = framework.describe(tensor)
    if dtype.bits < 8 and math.prod(shape) * dtype.bits % 8:
        raise UnsupportedError(f"{dtype} values of shape {shape} do not fill whole bytes; pad it")
    nbytes = byte_size(dtype, shape)
    pieces = functools.partial(_pieces, name, tensor, framework, dtype, nbytes)
    return Outgoing(name, dtype, shape, nbytes, pieces)


def from_catalog(name: str, catalog: Catalog, info: TensorInfo, direct: bool = False) -> Outgoing:
    """A stored tensor, read a piece at a time."""
    strides = catalog.strides.get(info.name)

    def read(index: object) -> Bytes:
        want = Want(info, info.dtype, None, indexing.select(info, strides, index))
        reading = Reading(catalog, [want], _frameworks.get("raw"), "direct" if direct else "read")
        reading.run(Meter(0))
        return np.frombuffer(reading.tensors()[0].data, np.uint8)

    def pieces() -> Generator[Bytes, None, None]:
        if strides is None:
            yield from stored_pieces(catalog.stores[info.file], info.offset, info.nbytes, direct)
        else:
            width = info.dtype.bits // 8
            yield from row_major_pieces(read, info.shape, strides, width, 4 * _STORED_PIECE)

    return Outgoing(name, info.dtype, info.shape, info.nbytes, pieces, computed=True)


def values(reader: Reader, info: TensorInfo) -> Iterator[NDArray[Any]]:
    """A stored tensor's values in row-major order, as flat arrays of bounded size."""
    if info.name not in reader.catalog.strides:
        for index in blocks(info.shape, _VALUES):
            yield reader.one(info, index or ...).ravel()
        return
    for piece in from_catalog(info.name, reader.catalog, info).pieces():
        flat = piece.view(NUMPY[info.dtype])
        yield from (flat[start : start + _VALUES] for start in range(0, len(flat), _VALUES))


def stored_pieces(
    store: Store, offset: int, nbytes: int, direct: bool = False
) -> Generator[Bytes, None, None]:
    for start in range(0, nbytes, _STORED_PIECE):
        yield read_range(store, offset + start, min(_STORED_PIECE, nbytes - start), direct)


def _pieces(
    name: str, tensor: Tensor, framework: Framework, dtype: DType, nbytes: int
) -> Generator[Bytes, None, None]:
    try:
        yield from _framework_pieces(tensor, framework, dtype, nbytes)
    except UnsupportedError as error:
        raise UnsupportedError(f"tensor {quote(name)}: {error}") from None


def _framework_pieces(
    tensor: Tensor, framework: Framework, dtype: DType, nbytes: int
) -> Generator[Bytes, None, None]:
    on_gpu = framework.gpu_memory(tensor)
    if on_gpu is not None and (ring := staging.checked_ring(framework, on_gpu.index)):
        framework.synchronize(on_gpu.index)
        yield from staging.download(ring, on_gpu, nbytes)
        return
    left = None
    for array in framework.arrays(tensor, PIECE * 8 // max(8, dtype.bits)):
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder())
        data = flat_bytes(array)
        if dtype.bits >= 8 or array.dtype == np.uint8:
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

    def pieces() -> Generator[Bytes, None, None]:
        with contextlib.closing(tensor.pieces()) as source:
            for piece in source:
                out = np.empty(len(piece) * dtype.bits // tensor.dtype.bits, np.uint8)
                if cast(piece, tensor.dtype, out, dtype):
                    overflowed.add(tensor.name)
                yield out

    nbytes = byte_size(dtype, tensor.shape)
    return Outgoing(tensor.name, dtype, tensor.shape, nbytes, pieces, computed=True)


def checksum(tensor: Outgoing) -> str:
    state = xxhash.xxh3_64()
    for piece in tensor.pieces():
        state.update(piece.data)
    return state.hexdigest()
