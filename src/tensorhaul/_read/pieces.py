"""A stored tensor's row-major bytes in bounded pieces, however it lies, in at most two passes."""

import math
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.dtypes import CARRIERS
from tensorhaul._common.host_memory import extent
from tensorhaul._common.progress import Meter
from tensorhaul._common.tensors import (
    Box,
    Bytes,
    Shape,
    blocks,
    box_of,
    flat_bytes,
    index_in,
    overlap,
)
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._frameworks.base import as_numpy
from tensorhaul._read.planner import RangeRequest
from tensorhaul._read.request import Ranges, TensorRequest
from tensorhaul._read.selection import select
from tensorhaul._read.session import SMALL
from tensorhaul._read.transfer import Transfer
from tensorhaul._storage.base import Store

_PIECE = 6 << 20  # whole values of every width
_BOX = 24 << 20
_VALUES = 1 << 20
_LONG_RUN = 64 << 10  # bytes that are worth a read of their own


def range_pieces(
    store: Store, offset: int, nbytes: int, io: str = "read"
) -> Generator[Bytes, None, None]:
    for start in range(offset, offset + nbytes, _PIECE):
        out = np.empty(min(_PIECE, offset + nbytes - start), np.uint8)
        if len(out) <= SMALL and io == "read":
            store.read_into(start, out)
        else:
            Transfer({store: [RangeRequest("", start, len(out), 0, 0)]}, [out], io).run(Meter())
        yield out


def tensor_pieces(
    catalog: Catalog, tensor: StoredTensor, io: str = "read"
) -> Generator[Bytes, None, None]:
    chunk, *others = tensor.chunks
    if tensor.is_row_major:
        yield from range_pieces(catalog.store_of(chunk), chunk.offset, tensor.nbytes, io)
        return
    shape, item = tensor.shape, CARRIERS[tensor.dtype]

    def read(box: Box) -> NDArray[Any]:
        ranges: Ranges = {}
        selection = select(tensor, tuple(slice(axis.start, axis.stop) for axis in box))
        TensorRequest(tensor, tensor.dtype, None, selection).add_ranges(ranges, catalog, 0, 0)
        out = np.empty(selection.shape, item)
        Transfer(ranges, [flat_bytes(out)], io).run(Meter())
        return out

    boxes = _boxes(shape, list(range(len(shape))), _BOX // item.itemsize)
    if (
        others
        or chunk.strides is None
        or not _would_reread(boxes, shape, chunk.strides, item.itemsize)
    ):
        yield from map(flat_bytes, map(read, boxes))
    else:
        in_file = np.argsort(chunk.strides, kind="stable")[::-1].tolist()
        yield from _dealt_out(read, _boxes(shape, in_file, _BOX // item.itemsize), boxes, item)


def tensor_values(catalog: Catalog, tensor: StoredTensor) -> Iterator[NDArray[Any]]:
    """As `tensor_pieces`, in flat arrays of a bounded number of values."""
    for piece in tensor_pieces(catalog, tensor):
        flat = as_numpy(piece, 0, tensor.dtype, (len(piece) * 8 // tensor.dtype.bits,))
        yield from (flat[start : start + _VALUES] for start in range(0, len(flat), _VALUES))


def _dealt_out(
    read: Callable[[Box], NDArray[Any]], tiles: list[Box], boxes: list[Box], item: np.dtype[Any]
) -> Iterator[Bytes]:
    """Each box of a transposed tensor would be a pass over all of its data.

    So the data is read once, in tiles as it lies, and dealt out to the boxes in a temporary file.
    """
    import tempfile

    cursors = np.cumsum([0, *(math.prod(map(len, box)) * item.itemsize for box in boxes)]).tolist()
    with tempfile.TemporaryFile() as spool:
        for tile in tiles:
            values = read(tile)
            for number, box in enumerate(boxes):
                if all(part := overlap(box, tile)):
                    spool.seek(cursors[number])
                    cursors[number] += spool.write(flat_bytes(values[index_in(tile, part)]).data)
        spool.seek(0)
        for box in boxes:
            out = np.empty(tuple(map(len, box)), item)
            for part in filter(all, (overlap(box, tile) for tile in tiles)):
                room = out[index_in(box, part)]
                room[...] = np.frombuffer(spool.read(room.nbytes), item).reshape(room.shape)
            yield flat_bytes(out)


def _boxes(shape: Shape, order: list[int], limit: int) -> list[Box]:
    """Boxes of at most `limit` elements, cut as if the axes were in this order."""
    permuted = tuple(shape[axis] for axis in order)
    boxes = (box_of(index, permuted) for index in blocks(permuted, limit))
    return [tuple(box[order.index(axis)] for axis in range(len(shape))) for box in boxes]


def _would_reread(boxes: list[Box], shape: Shape, strides: Shape, width: int) -> bool:
    first, run = tuple(map(len, boxes[0])), 1
    for stride, size in sorted(zip(strides, first, strict=True)):
        run *= size if stride == run else 1
    spanned = extent(first, strides)
    return (
        run * width < _LONG_RUN
        and spanned > 2 * math.prod(first)
        and spanned * len(boxes) > 2 * extent(shape, strides)
    )
