"""Puts a tensor that is cheap to read only in another order into row-major order."""

import copy
import threading
from collections.abc import Callable

from tensorhaul._common.expression import Expression, Values, Workspace, shape_of
from tensorhaul._common.runtime import cancellation
from tensorhaul._common.runtime.interrupts import LiveSet
from tensorhaul._common.runtime.recycling import scratch
from tensorhaul._common.values.dtypes import CARRIERS, DType
from tensorhaul._common.values.tensors import Box, Bytes, flat_bytes, index_in, overlap
from tensorhaul._compute.spool import Spool

_IN_MEMORY = 192 << 20  # for all of a process's reorderings together
_live: "LiveSet[Reordering]" = LiveSet()


class Reordering:
    """Each band of a transposed tensor would be a pass over all of its data.

    So the data is read once, in tiles as it lies, and kept in a spool for the bands.
    Any threads may `put` the tiles and `take` the bands.
    """

    def __init__(
        self, make: Callable[[Box], Values], tiles: list[Box], dtype: DType, *, is_cold: bool
    ) -> None:
        """To keep up with a disk, the spool of a tensor that `is_cold` is partly in memory."""
        self._room = _IN_MEMORY if is_cold else 0
        self._make = make
        self._dtype = dtype
        self._memory = Spool(memory=_IN_MEMORY)
        self._file = Spool(memory=0)
        self._sizes_in_memory: list[int] = []
        self._held: dict[Box, Expression] = {}
        self._error: BaseException | None = None
        self._is_put = {tile: threading.Event() for tile in tiles}
        _live.add(self)

    def put(self, tile: Box) -> list[Bytes]:
        """Make a tile and keep it. As a task of a pipeline, it gives no piece."""
        try:
            values = self._make(tile)
            self._held[tile] = self._spool_for(values.nbytes).hold(values, self._dtype)
        except Exception as error:
            self._error = copy.copy(error)  # without the traceback, which would keep this alive
            raise
        finally:
            self._is_put[tile].set()
        return []

    def _spool_for(self, nbytes: int) -> Spool:
        if nbytes + sum(sum(other._sizes_in_memory) for other in _live) > self._room:
            return self._file
        self._sizes_in_memory.append(nbytes)
        return self._memory

    def take(self, band: Box) -> Bytes:
        """A band's bytes, once the tiles that it crosses have been put."""
        out = scratch(shape_of(band), CARRIERS[self._dtype])
        for tile, is_put in self._is_put.items():
            part = overlap(band, tile)
            if all(part):
                cancellation.wait(is_put)
                if self._error is not None:
                    raise copy.copy(self._error)
                within = tuple(range(axis.start, axis.stop) for axis in index_in(tile, part))
                out[index_in(band, part)] = self._held[tile].step(within).combine([], Workspace())
        return flat_bytes(out)
