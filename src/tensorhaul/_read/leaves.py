"""Where expressions begin: stored tensors, and tensors in memory."""

import functools
import math
from collections.abc import Hashable

import msgspec
import numpy as np

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.expression import (
    Expression,
    Grid,
    Step,
    Values,
    Workspace,
    as_array,
    index_of,
    shape_of,
    size_of,
)
from tensorhaul._common.runtime.progress import Meter
from tensorhaul._common.runtime.recycling import lined_up
from tensorhaul._common.values import packing
from tensorhaul._common.values.dtypes import CARRIERS, byte_size
from tensorhaul._common.values.tensors import Bytes, Shape, Tensor, flat_bytes, row_major
from tensorhaul._compute.moves import Reinterpreted
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._frameworks.base import Framework
from tensorhaul._read.request import Ranges, TensorRequest
from tensorhaul._read.selection import select, select_grid
from tensorhaul._read.transfer import COLD, Transfer, route
from tensorhaul._storage.buffer import BufferStore

_SMALL = 128 << 10


def stored_io(io: str) -> str:
    """How a `Stored` reads, for a call's `io`."""
    if io in ("direct", "gds"):
        return "direct"
    return "auto" if io == "auto" else "read"


def expression_of(catalog: Catalog, tensor: StoredTensor, io: str = "auto") -> Expression:
    """The expression for a catalog's tensor, whether that is stored or computed."""
    expression = tensor.expression
    if expression is None:
        return Stored(catalog, tensor, io)
    if expression.dtype is not tensor.dtype:
        return Reinterpreted(expression, tensor.dtype)
    return expression


class Stored(Expression):
    """A tensor in a file, of which only the needed ranges are read.

    `io` is "read", "direct", or "auto": past the page cache only for a job that passes once.
    """

    def __init__(self, catalog: Catalog, tensor: StoredTensor, io: str) -> None:
        super().__init__(tensor.dtype, tensor.shape)
        self.catalog = catalog
        self.tensor = tensor
        self.io = io
        self._gap = 0
        store = catalog.stores.get(tensor.file)
        if store is not None:
            tuning = store.tuning()
            self._gap = tuning.gap
            self.any_thread = store.any_thread
            self.is_live = isinstance(store, BufferStore)
            self.threads = 0 if store.is_local() else tuning.threads

    def identity(self) -> Hashable:
        name = self.catalog.ties.get(self.tensor.name, self.tensor.name)
        return id(self.catalog), name, self.dtype, self.shape

    def makes_wait(self) -> bool:
        tensor = self.tensor
        if tensor.nbytes <= _SMALL or tensor.refusal is not None:
            return False
        # One chunk speaks for all, as finding the others may take reads.
        first = (0,) * len(tensor.shape)
        chunk = tensor.chunks_where(lambda chunk: chunk.origin == first and all(chunk.shape))[0]
        end = chunk.offset + byte_size(self.dtype, chunk.shape)
        return self.io == "direct" or self.catalog.store_of(chunk).makes_wait(chunk.offset, end)

    def check_as_input(self) -> None:
        if 0 in self.shape:
            self.tensor.check()

    def reshaped(self, shape: Shape) -> Expression | None:
        if not self.tensor.is_plain:
            return None
        reshaped = msgspec.structs.replace(self.tensor, shape=shape, _chunks=())
        return Stored(self.catalog, reshaped, self.io)

    @functools.cached_property
    def _strides(self) -> list[tuple[int, int]]:
        """The strides in the file, each with its axis, the shortest first."""
        strides = None if self.tensor.is_split else self.tensor.chunks[0].strides
        return sorted((step, axis) for axis, step in enumerate(strides or row_major(self.shape)))

    def step(self, grid: Grid) -> Step:
        width = CARRIERS[self.dtype].itemsize
        span = cost = width + self._gap  # a read costs as much as a gap that is read through
        for stride, axis in self._strides:
            span += int(grid[axis][-1] - grid[axis][0]) * stride * width
            cost = min(span, cost * len(grid[axis]))
        return Step([], functools.partial(self._read, grid), cost)

    def _read(self, grid: Grid, _: list[Values], workspace: Workspace) -> Values:
        catalog = self.catalog
        tensor = self.tensor
        catalog.check_open()
        io = self.io
        if io == "auto":
            io = COLD if self in workspace.cold else "read"
        shape = shape_of(grid)
        if tensor.dtype.bits < 8:
            selection = select(tensor, index_of(grid))
            data = np.empty(selection.nbytes, np.uint8)
            self._read_into(data, TensorRequest(tensor, tensor.dtype, selection=selection), io)
            if selection.finish is not None:
                data = selection.finish(data, 1)
            out = workspace.room(shape, self.dtype)
            out[...] = packing.unpack(data, tensor.dtype.bits, out.size).reshape(shape)
            return out
        request = TensorRequest(tensor, tensor.dtype, selection=select_grid(tensor, grid))
        offset = request.plain_offset
        item = CARRIERS[self.dtype]
        if io == "read" or offset is None or offset % item.itemsize:
            out = workspace.room(shape, self.dtype)
        else:  # where the disk can put it with no copy
            out = lined_up(offset, request.stored).view(item).reshape(shape)
        self._read_into(flat_bytes(out), request, io)
        return out

    def _read_into(self, out: Bytes, request: TensorRequest, io: str) -> None:
        offset = request.plain_offset
        if offset is None:
            ranges: Ranges = {}
            request.add_ranges(ranges, self.catalog, target=0, position=0)
            Transfer(ranges, [out], io).run(Meter())
        else:
            store = self.catalog.stores[self.tensor.file]
            route(store, io, len(out)).read_into(offset, out)


class InMemory(Expression):
    """A framework's tensor. Its values are looked at when they are needed."""

    def __init__(self, framework: Framework, tensor: Tensor) -> None:
        self._framework = framework
        self._given = tensor
        self._tensor = framework.hold(tensor)
        super().__init__(*framework.describe(self._tensor))
        self._view = framework.view(self._tensor)
        self.any_thread = self._view is not None
        self.is_live = True

    def identity(self) -> Hashable:
        return id(self._given)

    def step(self, grid: Grid) -> Step:
        return Step([], lambda *_: self._values(grid), size_of(grid))

    def _values(self, grid: Grid) -> Values:
        values = self._view
        bits = self.dtype.bits
        if values is None and bits >= 8:  # fetch only the box around the grid
            around = tuple(slice(int(axis[0]), int(axis[-1]) + 1) for axis in grid)
            values = self._framework.fetch(self._tensor, around)
            if values.size > size_of(grid):
                values = values[index_of(tuple(as_array(axis) - axis[0] for axis in grid))]
        else:
            if values is None:
                values = self._framework.fetch(self._tensor, ())
            if bits < 8 and values.dtype == np.uint8:
                values = self._unpacked
            values = values[(*index_of(grid), ...)]
        if not values.dtype.isnative:
            values = values.astype(values.dtype.newbyteorder())
        return values.view(CARRIERS[self.dtype])

    @functools.cached_property
    def _unpacked(self) -> Values:
        packed = self._framework.fetch(self._tensor, ()) if self._view is None else self._view
        count = math.prod(self.shape)
        return packing.unpack(flat_bytes(packed), self.dtype.bits, count).reshape(self.shape)
