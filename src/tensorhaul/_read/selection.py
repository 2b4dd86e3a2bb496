"""From a stored tensor and an index to the ranges of its chunks that have to be read."""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from tensorhaul._common.expression import Expression, Grid, Positions, shape_of, size_of
from tensorhaul._common.runtime import host_memory
from tensorhaul._common.values import packing
from tensorhaul._common.values.dtypes import byte_size
from tensorhaul._common.values.tensors import Bytes, Shape, row_major
from tensorhaul._compute.moves import Reinterpreted, Taken, moved
from tensorhaul._formats.stored_tensor import Chunk, StoredTensor
from tensorhaul._read.indexing import ResolvedIndex, resolve
from tensorhaul._read.planner import Picks, RangeRequest, reach_of

# Makes a result from the bytes that were read, given the size of one of their items.
Finisher = Callable[[Bytes, int], Bytes]


class _Axis(msgspec.Struct, gc=False):
    """So many values, and the bytes from each to the next."""

    count: int
    file_step: int | Picks
    result_step: int


class Selection(msgspec.Struct, frozen=True, gc=False):
    """A part of a tensor, as the ranges that have to be read for it.

    Together they fill `nbytes`, as if for no cast and position 0 of destination 0. Those bytes
    are the result, unless `finish` has to make it from them.
    """

    shape: Shape
    nbytes: int
    ranges: list[tuple[Chunk, RangeRequest]]
    finish: Finisher | None = None
    expression: Expression | None = None  # which gives those bytes, in the place of ranges


def select(tensor: StoredTensor, index: object) -> Selection:
    """What to read for `tensor[index]`, by NumPy's rules."""
    tensor.check()
    resolved = resolve(tensor.shape, index)
    shape = tuple(resolved.shape)
    if 0 in shape:
        return Selection(shape, 0, [])
    if tensor.expression is not None:
        return _select_computed(tensor, tensor.expression, resolved)
    if tensor.dtype.bits < 8:
        return _select_packed(tensor, resolved)

    positions: list[Positions] = list(resolved.ranges)
    chunks = None if tensor.is_split else tensor.chunks
    if chunks and len(resolved.arrays) > 1:
        chunks = (_merge_points(chunks[0], resolved, positions),)
    _narrow(resolved, positions)
    if not chunks:
        chunks = tensor.chunks_where(lambda chunk: _holds_any(chunk, positions))
    counts = tuple(map(len, positions))
    width = tensor.dtype.bits // 8
    ranges = _ranges(tensor.name, chunks, positions, width)
    return Selection(shape, math.prod(counts) * width, ranges, _finisher(resolved, counts))


def select_grid(tensor: StoredTensor, grid: Grid) -> Selection:
    """What to read for the product of some positions on each axis."""
    chunks = tensor.chunks_where(lambda chunk: _holds_any(chunk, grid))
    width = tensor.dtype.bits // 8
    ranges = _ranges(tensor.name, chunks, grid, width)
    return Selection(shape_of(grid), size_of(grid) * width, ranges)


def _finisher(resolved: ResolvedIndex, counts: Shape, bits: int = 8) -> Finisher | None:
    """What reverses and picks from the values that were read, if the index does either."""
    if not (resolved.backwards or resolved.advanced):
        return None
    shape = tuple(resolved.shape)
    residual = tuple(resolved.residual)

    def finish(data: Bytes, item_size: int) -> Bytes:
        if bits < 8:
            values = packing.unpack(data, bits, math.prod(counts)).reshape(counts)
            return packing.pack(values[residual].ravel(), bits)
        read = data.view(f"u{item_size}").reshape(counts)
        out = host_memory.allocate(math.prod(shape) * item_size)
        out.view(read.dtype).reshape(shape)[...] = read[residual]
        return out

    return finish


def _select_computed(tensor: StoredTensor, whole: Expression, resolved: ResolvedIndex) -> Selection:
    positions: list[Positions] = list(resolved.ranges)
    _narrow(resolved, positions)
    grid = tuple(positions)
    dtype = tensor.dtype
    part = whole if whole.dtype is dtype else Reinterpreted(whole, dtype)
    if shape_of(grid) != whole.shape:
        part = moved(part, lambda source: Taken(source, grid))
    return Selection(
        shape=tuple(resolved.shape),
        nbytes=byte_size(dtype, part.shape),
        ranges=[],
        finish=_finisher(resolved, part.shape, dtype.bits),
        expression=part,
    )


def _holds_any(chunk: Chunk, positions: Sequence[Positions]) -> bool:
    return all(
        bisect.bisect_left(wanted, low) < bisect.bisect_left(wanted, low + size)
        for wanted, low, size in zip(positions, chunk.origin, chunk.shape, strict=True)
    )


def _narrow(resolved: ResolvedIndex, positions: list[Positions]) -> None:
    """Keep only the positions that index arrays name, and renumber the arrays to match."""
    for axis, place in resolved.arrays.items():
        array = resolved.residual[place]
        named = np.unique(array)
        if len(named) < len(positions[axis]):
            resolved.residual[place] = np.searchsorted(named, array)
            positions[axis] = named + positions[axis][0]


def _merge_points(chunk: Chunk, resolved: ResolvedIndex, positions: list[Positions]) -> Chunk:
    """Make one axis of offsets from index arrays that name points, such as a diagonal.

    Otherwise their whole grid would be read. This changes `resolved` and `positions` to fit the
    chunk that it returns.
    """
    shape = list(chunk.shape)
    strides = list(chunk.strides or row_major(chunk.shape))
    file_order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    for has_arrays, neighbours in itertools.groupby(file_order, resolved.arrays.__contains__):
        if not has_arrays:
            continue
        axes = list(neighbours)
        arrays = [resolved.residual[resolved.arrays[axis]] for axis in axes]
        points = math.prod(np.broadcast_shapes(*(array.shape for array in arrays)))
        grid_size = math.prod(len(np.unique(array)) for array in arrays)
        if grid_size <= points:
            continue
        offsets: Any = 0
        for axis, array in zip(axes, arrays, strict=True):
            offsets = offsets + (array + positions[axis][0]) * strides[axis]
            positions[axis] = range(1)
            resolved.residual[resolved.arrays[axis]] = np.zeros((), int)
        merged_axis = axes[0]
        lowest = int(offsets.min())
        shape[merged_axis] = int(offsets.max()) + 1
        strides[merged_axis] = 1
        positions[merged_axis] = range(lowest, shape[merged_axis])
        resolved.residual[resolved.arrays[merged_axis]] = offsets - lowest
    return msgspec.structs.replace(chunk, shape=tuple(shape), strides=tuple(strides))


def _ranges(
    name: str, chunks: Sequence[Chunk], positions: Sequence[Positions], width: int
) -> list[tuple[Chunk, RangeRequest]]:
    """What each chunk holds of the positions' product, and where that goes in the result."""
    ranges = []
    result_steps = row_major(tuple(map(len, positions)), width)
    for chunk in chunks:
        offset = chunk.offset
        position = 0
        axes: list[_Axis] = []
        strides = chunk.strides or row_major(chunk.shape)
        for wanted, low, size, stride, result_step in zip(
            positions, chunk.origin, chunk.shape, strides, result_steps, strict=True
        ):
            if wanted[0] < low or wanted[-1] >= low + size:  # other chunks hold the rest
                first = bisect.bisect_left(wanted, low)
                end = bisect.bisect_left(wanted, low + size)
                wanted = wanted[first:end]
                position += first * result_step
            offset += (int(wanted[0]) - low) * stride * width
            if len(wanted) <= 1:
                continue
            if isinstance(wanted, range):
                file_step: int | Picks = wanted.step * stride * width
            else:
                file_step = Picks(np.subtract(wanted, wanted[0]), stride * width)
            axes.append(_Axis(len(wanted), file_step, result_step))
        if chunk.strides is not None:
            axes.sort(key=_mean_file_step, reverse=True)
        ranges.append((chunk, _folded(name, offset, position, axes, width)))
    return ranges


def _mean_file_step(axis: _Axis) -> int:
    return reach_of(axis.count, axis.file_step) // (axis.count - 1)


def _folded(name: str, offset: int, position: int, axes: list[_Axis], width: int) -> RangeRequest:
    """A request in which axes that follow on from each other, in file and result, are one."""
    run = width
    while axes and axes[-1].file_step == run and axes[-1].result_step == run:
        run *= axes.pop().count

    kept: list[_Axis] = []
    size = run
    is_end_to_end = True  # in the result
    for axis in reversed(axes):
        if axis.result_step != size:
            is_end_to_end = False
        size *= axis.count
        inner = kept[0] if kept else None
        if (
            inner is not None
            and isinstance(inner.file_step, int)
            and axis.file_step == inner.count * inner.file_step
            and axis.result_step == inner.count * inner.result_step
        ):
            inner.count *= axis.count
        else:
            kept.insert(0, axis)
    repeats = tuple([(axis.count, axis.file_step) for axis in kept])
    scatter = () if is_end_to_end else tuple(axis.result_step for axis in kept)
    return RangeRequest(
        name, offset, run, target=0, position=position, repeats=repeats, scatter=scatter
    )


def _select_packed(tensor: StoredTensor, resolved: ResolvedIndex) -> Selection:
    """Select values under 8 bits. They are read in groups: the fewest that fill whole bytes."""
    (chunk,) = tensor.chunks
    bits = tensor.dtype.bits
    group = 8 // math.gcd(bits, 8)
    group_bytes = group * bits // 8

    # Once unpacked, the wanted values are a strided view of `counts` and `steps` after `lead`.
    axes = list(zip(resolved.ranges, row_major(tensor.shape), strict=True))
    first = sum(taken.start * stride for taken, stride in axes)
    counts = [len(taken) for taken, _ in axes]
    steps = [taken.step * stride for taken, stride in axes]
    lead = first % group
    extent = host_memory.extent(tuple(counts), tuple(steps))
    is_one_run = extent == math.prod(counts) and not (resolved.backwards or resolved.advanced)
    needs_no_finish = is_one_run and not lead
    rows_start_inside_bytes = tensor.shape[-1] % group != 0

    if needs_no_finish or rows_start_inside_bytes:  # read from end to end
        nbytes = ((lead + extent) * bits + 7) // 8
        offset = chunk.offset + first // group * group_bytes
        ranges = [(chunk, RangeRequest(tensor.name, offset, nbytes, target=0, position=0))]
    else:  # read as from a tensor whose values are the groups
        columns = resolved.ranges[-1]
        column_array = resolved.arrays.pop(len(axes) - 1, None)  # its place in the residual
        column_groups = range(columns[0] // group, columns[-1] // group + 1)
        positions: list[Positions] = [*resolved.ranges[:-1], column_groups]
        _narrow(resolved, positions)
        if column_array is not None:
            groups, within = np.divmod(resolved.residual[column_array] + columns[0], group)
            named = np.unique(groups)
            positions[-1] = named
            resolved.residual[column_array] = np.searchsorted(named, groups) * group + within
            counts[-1] = len(named) * group
            lead = 0
        read_shape = tuple(map(len, positions))
        counts[:-1] = read_shape[:-1]
        steps[:-1] = row_major(read_shape, group)[:-1]
        nbytes = math.prod(read_shape) * group_bytes
        shape_in_groups = (*chunk.shape[:-1], chunk.shape[-1] // group)
        grouped = msgspec.structs.replace(chunk, shape=shape_in_groups)
        ranges = _ranges(tensor.name, [grouped], positions, group_bytes)

    def finish(data: Bytes, _item_size: int) -> Bytes:
        values = packing.unpack(data, bits, nbytes * 8 // bits)
        wanted = np.ndarray(counts, np.uint8, buffer=values, offset=lead, strides=steps)
        return packing.pack(wanted[tuple(resolved.residual)].ravel(), bits)

    return Selection(tuple(resolved.shape), nbytes, ranges, None if needs_no_finish else finish)
