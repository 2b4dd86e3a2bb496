"""Puts a tensor that is cheap to read only in another order into row-major order."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorhaul._common.values.tensors import Box, Bytes, flat_bytes, index_in, overlap


def in_row_major_order(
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
