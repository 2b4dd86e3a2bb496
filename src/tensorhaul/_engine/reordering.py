"""A strided tensor in row-major order, in bounded memory and at most two passes."""

import math
import tempfile
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from tensorhaul._memory import extent
from tensorhaul._tensors import Bytes, Shape, blocks, flat_bytes

Index = tuple[slice, ...]
_LONG_RUN = 64 << 10  # bytes that are worth a read of their own


def row_major_pieces(
    read: Callable[[Index], Bytes], shape: Shape, strides: Shape, width: int, piece: int
) -> Iterator[Bytes]:
    """`read` gives a box's row-major bytes. A value has `width` bytes, and a piece `piece`."""
    wanted = _boxes(shape, list(range(len(shape))), piece // width)
    if not _would_reread(wanted, shape, strides, width):
        yield from map(read, wanted)
        return
    # Each box of a transposed tensor would be a pass over all of its data. So the data is read
    # once as it lies, and dealt out to the boxes' places in a temporary file.
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    tiles, item = _boxes(shape, order, piece // width), np.dtype(f"u{width}")
    sizes = [math.prod(_shape(box)) * width for box in wanted]
    cursors = np.cumsum([0, *sizes]).tolist()
    with tempfile.TemporaryFile() as spool:
        for tile in tiles:
            values = read(tile).view(item).reshape(_shape(tile))
            for number, box in enumerate(wanted):
                if (part := values[_within(box, tile)]).size:
                    spool.seek(cursors[number])
                    cursors[number] += spool.write(flat_bytes(part).data)
        spool.seek(0)
        for box in wanted:
            out: NDArray[np.generic] = np.empty(_shape(box), item)
            for tile in tiles:
                if (part := out[_within(tile, box)]).size:
                    part[...] = np.frombuffer(spool.read(part.nbytes), item).reshape(part.shape)
            yield flat_bytes(out)


def _boxes(shape: Shape, order: list[int], limit: int) -> list[Index]:
    """Boxes of at most `limit` elements, cut as if the axes were in this order."""
    boxes = []
    for index in blocks(tuple(shape[axis] for axis in order), limit):
        box = [slice(0, size) for size in shape]
        for axis, part in zip(order, index, strict=False):
            box[axis] = part if isinstance(part, slice) else slice(part, part + 1)
        boxes.append(tuple(box))
    return boxes


def _shape(box: Index) -> Shape:
    return tuple(part.stop - part.start for part in box)


def _within(box: Index, outer: Index) -> Index:
    """The index, into an array of `outer`, of what it shares with `box`."""
    return tuple(
        slice(max(0, part.start - base.start), max(0, part.stop - base.start))
        for part, base in zip(box, outer, strict=True)
    )


def _would_reread(boxes: list[Index], shape: Shape, strides: Shape, width: int) -> bool:
    first, run = _shape(boxes[0]), 1
    for stride, size in sorted(zip(strides, first, strict=True)):
        run *= size if stride == run else 1
    spanned = extent(first, strides)
    return (
        run * width < _LONG_RUN
        and spanned > 2 * math.prod(first)
        and spanned * len(boxes) > 2 * extent(shape, strides)
    )
