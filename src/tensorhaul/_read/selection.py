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

_Axis = tuple[int, int | Picks, int]  # a count, and its steps in the file and in the result


class Selection(msgspec.Struct, frozen=True, gc=False):
    """Ranges that together fill `nbytes`, as if for no cast and position 0 of destination 0.

    Those bytes are the result, unless `finish` has to make it from them, given their item size.
    """

    shape: Shape
    nbytes: int
    ranges: list[tuple[Chunk, RangeRequest]]
    finish: Callable[[Bytes, int], Bytes] | None = None
    expression: Expression | None = None  # which gives those bytes, in the place of ranges


def select(tensor: StoredTensor, index: object) -> Selection:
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
    chunks = chunks or tensor.chunks_where(lambda chunk: _holds_any(chunk, positions))
    counts, width = tuple(map(len, positions)), tensor.dtype.bits // 8
    ranges = _ranges(tensor.name, chunks, positions, width)
    return Selection(shape, math.prod(counts) * width, ranges, _finisher(resolved, counts))


def select_grid(tensor: StoredTensor, grid: Grid) -> Selection:
    chunks, width = tensor.chunks_where(lambda c: _holds_any(c, grid)), tensor.dtype.bits // 8
    ranges = _ranges(tensor.name, chunks, grid, width)
    return Selection(shape_of(grid), size_of(grid) * width, ranges)


def _finisher(
    resolved: ResolvedIndex, counts: Shape, bits: int = 8
) -> Callable[[Bytes, int], Bytes] | None:
    shape, residual = tuple(resolved.shape), tuple(resolved.residual)

    def finish(data: Bytes, item: int) -> Bytes:
        if bits < 8:
            values = packing.unpack(data, bits, math.prod(counts)).reshape(counts)
            return packing.pack(values[residual].ravel(), bits)
        read, out = data.view(f"u{item}"), host_memory.allocate(math.prod(shape) * item)
        out.view(read.dtype).reshape(shape)[...] = read.reshape(counts)[residual]
        return out

    return finish if resolved.backwards or resolved.advanced else None


def _select_computed(tensor: StoredTensor, whole: Expression, resolved: ResolvedIndex) -> Selection:
    positions: list[Positions] = list(resolved.ranges)
    _narrow(resolved, positions)
    grid, dtype = tuple(positions), tensor.dtype
    part = whole if whole.dtype is dtype else Reinterpreted(whole, dtype)
    if shape_of(grid) != whole.shape:
        part = moved(part, lambda source: Taken(source, grid))
    finish = _finisher(resolved, part.shape, dtype.bits)
    return Selection(tuple(resolved.shape), byte_size(dtype, part.shape), [], finish, part)


def _holds_any(chunk: Chunk, positions: Sequence[Positions]) -> bool:
    return all(
        bisect.bisect_left(held, low) < bisect.bisect_left(held, low + size)
        for held, low, size in zip(positions, chunk.origin, chunk.shape, strict=True)
    )


def _narrow(resolved: ResolvedIndex, positions: list[Positions]) -> None:
    """Keep only the positions that index arrays name."""
    for axis, place in resolved.arrays.items():
        named = np.unique(array := resolved.residual[place])
        if len(named) < len(positions[axis]):
            resolved.residual[place] = np.searchsorted(named, array)
            positions[axis] = named + positions[axis][0]


def _merge_points(chunk: Chunk, resolved: ResolvedIndex, positions: list[Positions]) -> Chunk:
    """Arrays that name points, such as a diagonal, and not a grid, become one axis of offsets."""
    shape, strides = list(chunk.shape), list(chunk.strides or row_major(chunk.shape))
    in_file = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    for has_arrays, group in itertools.groupby(in_file, resolved.arrays.__contains__):
        axes = list(group)
        arrays = [resolved.residual[resolved.arrays[axis]] for axis in axes if has_arrays]
        points = math.prod(np.broadcast_shapes(*(array.shape for array in arrays)))
        if math.prod(len(np.unique(array)) for array in arrays) <= points:
            continue
        offsets: Any = 0
        for axis, array in zip(axes, arrays, strict=True):
            offsets = offsets + (array + positions[axis][0]) * strides[axis]
            positions[axis], resolved.residual[resolved.arrays[axis]] = range(1), np.zeros((), int)
        first, lowest = axes[0], int(offsets.min())
        shape[first], strides[first] = int(offsets.max()) + 1, 1
        positions[first] = range(lowest, shape[first])
        resolved.residual[resolved.arrays[first]] = offsets - lowest
    return msgspec.structs.replace(chunk, shape=tuple(shape), strides=tuple(strides))


def _ranges(
    name: str, chunks: Sequence[Chunk], positions: Sequence[Positions], width: int
) -> list[tuple[Chunk, RangeRequest]]:
    """What each chunk holds of the positions' product, and where that goes in the result."""
    ranges = []
    places = row_major(tuple(map(len, positions)), width)
    for chunk in chunks:
        offset, position = chunk.offset, 0
        axes: list[_Axis] = []
        strides = chunk.strides or row_major(chunk.shape)
        for held, low, size, stride, place in zip(
            positions, chunk.origin, chunk.shape, strides, places, strict=True
        ):
            if held[0] < low or held[-1] >= low + size:
                first, end = bisect.bisect_left(held, low), bisect.bisect_left(held, low + size)
                held, position = held[first:end], position + first * place
            offset += (int(held[0]) - low) * stride * width
            if len(held) > 1 and isinstance(held, range):
                axes.append((len(held), held.step * stride * width, place))
            elif len(held) > 1:
                axes.append((len(held), Picks(np.subtract(held, held[0]), stride * width), place))
        if chunk.strides is not None:
            axes.sort(key=lambda axis: reach_of(*axis[:2]) // (axis[0] - 1), reverse=True)
        ranges.append((chunk, _folded(name, offset, position, axes, width)))
    return ranges


def _folded(name: str, offset: int, position: int, axes: list[_Axis], run: int) -> RangeRequest:
    """Axes that follow on from each other, in the file and in the result, become one."""
    while axes and axes[-1][1:] == (run, run):
        run *= axes.pop()[0]
    kept: list[_Axis] = []
    size, end_to_end = run, True
    for count, step, place in reversed(axes):
        end_to_end, size = end_to_end and place == size, size * count
        inner_count, inner_step, inner_place = kept[0] if kept else (0, 0, 0)
        if isinstance(inner_step, int) and (step, place) == (
            inner_count * inner_step,
            inner_count * inner_place,
        ):
            kept[0] = count * inner_count, inner_step, inner_place
        else:
            kept.insert(0, (count, step, place))
    repeats = tuple([(count, step) for count, step, _ in kept])
    scatter = () if end_to_end else tuple(place for _, _, place in kept)
    return RangeRequest(name, offset, run, 0, position, None, repeats, scatter)


def _select_packed(tensor: StoredTensor, resolved: ResolvedIndex) -> Selection:
    """Values under 8 bits. They are read in groups: the fewest that fill whole bytes."""
    bits, shape, (chunk,) = tensor.dtype.bits, tuple(resolved.shape), tensor.chunks
    group = 8 // math.gcd(bits, 8)
    width = group * bits // 8
    axes = list(zip(resolved.ranges, row_major(tensor.shape), strict=True))
    first = sum(taken.start * stride for taken, stride in axes)
    counts, steps = (
        [len(taken) for taken, _ in axes],
        [taken.step * stride for taken, stride in axes],
    )
    lead, extent = first % group, host_memory.extent(tuple(counts), tuple(steps))
    is_result = not (lead or resolved.backwards or resolved.advanced or extent != math.prod(counts))

    if is_result or tensor.shape[-1] % group:  # rows start inside a byte: read from end to end
        nbytes = ((lead + extent) * bits + 7) // 8
        ranges = [
            (chunk, RangeRequest(tensor.name, chunk.offset + first // group * width, nbytes, 0, 0))
        ]
    else:
        last, place = resolved.ranges[-1], resolved.arrays.pop(len(axes) - 1, None)
        positions: list[Positions] = [
            *resolved.ranges[:-1],
            range(last[0] // group, last[-1] // group + 1),
        ]
        _narrow(resolved, positions)
        if place is not None:
            groups, within = np.divmod(resolved.residual[place] + last[0], group)
            positions[-1] = named = np.unique(groups)
            resolved.residual[place] = np.searchsorted(named, groups) * group + within
            counts[-1], lead = len(named) * group, 0
        counts[:-1] = map(len, positions[:-1])
        steps[:-1] = row_major(tuple(map(len, positions)), group)[:-1]
        nbytes = math.prod(map(len, positions)) * width
        grouped = msgspec.structs.replace(
            chunk, shape=(*chunk.shape[:-1], chunk.shape[-1] // group)
        )
        ranges = _ranges(tensor.name, [grouped], positions, width)

    def finish(data: Bytes, _item: int) -> Bytes:
        values = packing.unpack(data, bits, nbytes * 8 // bits)
        chosen = np.ndarray(counts, np.uint8, values, lead, steps)[tuple(resolved.residual)]
        return packing.pack(chosen.ravel(), bits)

    return Selection(shape, nbytes, ranges, None if is_result else finish)
