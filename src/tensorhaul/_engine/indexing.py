"""NumPy's indexing rules, turned into the bytes to read and a last step in memory."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tensorhaul import _bits, _memory
from tensorhaul._engine.plan import Picks, Repeats
from tensorhaul._tensors import Bytes, Shape, TensorInfo, row_major

_ALL, _BACKWARDS = slice(None), slice(None, None, -1)


class Selection(msgspec.Struct, gc=False):
    """`run` bytes at `offset` in the file and at each step of `repeats`: `nbytes` in all.

    They are the result, unless `finish` has to make it from them, given their item size.
    """

    shape: Shape
    nbytes: int
    offset: int
    run: int
    repeats: Repeats = ()
    finish: Callable[[Bytes, int], Bytes] | None = None

    @property
    def start(self) -> int | None:
        """Where the result lies in the file, if it lies there in one piece as it is."""
        return self.offset if self.run and not self.repeats and self.finish is None else None


class _Box(msgspec.Struct):
    """An ascending range on each axis, and the index that makes the result from their product."""

    ranges: list[range]
    residual: list[Any]
    shape: list[int]  # the result's, unless `advanced`
    reorders: bool = False
    advanced: bool = False
    arrays: dict[int, int] = {}  # by axis: where its index array is in `residual`


class _Axis(msgspec.Struct):
    """What is read along one axis: `count` even steps, or else the `picks` among such steps."""

    count: int
    stride: int
    picks: NDArray[np.int64] | None = None


def select(info: TensorInfo, strides: Shape | None, index: object) -> Selection:
    """`strides` count elements; None means row-major."""
    box = _resolve(info.shape, index)
    shape = tuple(box.shape)
    if box.advanced:
        shape = np.broadcast_to(np.uint8(0), [len(r) for r in box.ranges])[
            tuple(box.residual)
        ].shape
    if 0 in shape:
        return Selection(shape, 0, info.offset, 0)

    stored = list(zip(box.ranges, strides or row_major(info.shape), strict=True))
    first = sum(taken.start * stride for taken, stride in stored)
    axes = [_Axis(len(taken), taken.step * stride) for taken, stride in stored]
    if info.dtype.bits < 8:
        return _select_packed(info, first, axes, box, shape)

    width, order = info.dtype.bits // 8, list(range(len(axes)))
    if strides is not None:
        order.sort(key=lambda axis: -axes[axis].stride if axes[axis].count > 1 else 0)
    if box.arrays:
        first += _pick(box, axes, order)
    counts, residual = [axes[axis].count for axis in order], tuple(box.residual)
    run, repeats = _runs([axes[axis] for axis in order], width)
    selection = Selection(
        shape, math.prod(counts) * width, info.offset + first * width, run, repeats
    )

    long = [axis for axis in order if axes[axis].count > 1]
    if box.reorders or box.advanced or long != sorted(long):

        def finish(data: Bytes, item: int) -> Bytes:
            read = data.view(f"u{item}").reshape(counts)
            out = _memory.allocate(math.prod(shape) * item)
            out.view(read.dtype).reshape(shape)[...] = read.transpose(np.argsort(order))[residual]
            return out

        selection.finish = finish
    return selection


def _pick(box: _Box, axes: list[_Axis], order: list[int]) -> int:
    """Narrow the axes that have index arrays to what those name; give the elements skipped."""
    skipped = 0
    for has_arrays, group in itertools.groupby(order, box.arrays.__contains__):
        if not has_arrays:
            continue
        neighbours = list(group)
        arrays = [box.residual[box.arrays[axis]] for axis in neighbours]
        uniques = [np.unique(array) for array in arrays]
        if math.prod(map(len, uniques)) > math.prod(
            np.broadcast_shapes(*(a.shape for a in arrays))
        ):
            # They name points, such as a diagonal, and not a grid: together they are one axis.
            flat: Any = sum(
                a * axes[axis].stride for a, axis in zip(arrays, neighbours, strict=True)
            )
            skipped += (lowest := int(flat.min()))
            for axis in neighbours:
                axes[axis], box.residual[box.arrays[axis]] = _Axis(1, 1), 0
            neighbours, arrays = neighbours[:1], [flat - lowest]
            uniques = [np.unique(arrays[0])]
        for axis, array, unique in zip(neighbours, arrays, uniques, strict=True):
            is_even = unique[-1] + 1 == len(unique)
            axes[axis] = _Axis(len(unique), axes[axis].stride, None if is_even else unique)
            box.residual[box.arrays[axis]] = np.searchsorted(unique, array)
    return skipped


def _runs(axes: list[_Axis], width: int) -> tuple[int, Repeats]:
    """Fold axes that follow on from each other into as few as possible. Strides become bytes."""
    run = width
    repeats: list[tuple[int, int | Picks]] = []
    for axis in reversed(axes):
        count, stride = axis.count, axis.stride * width
        inner_count, inner = repeats[-1] if repeats else (0, 0)
        if count == 1:
            continue
        if axis.picks is not None:
            repeats.append((count, Picks(axis.picks, stride)))
        elif not repeats and stride == run:
            run *= count
        elif repeats and isinstance(inner, int) and stride == inner_count * inner:
            repeats[-1] = (inner_count * count, inner)
        else:
            repeats.append((count, stride))
    return run, tuple(reversed(repeats))


def _select_packed(
    info: TensorInfo, first: int, axes: list[_Axis], box: _Box, shape: Shape
) -> Selection:
    """Values under 8 bits. They are read in groups: the fewest that fill whole bytes."""
    bits = info.dtype.bits
    group = 8 // math.gcd(bits, 8)
    width, lead = group * bits // 8, first % group
    offset = info.offset + first // group * width
    counts, strides = [axis.count for axis in axes], [axis.stride for axis in axes]
    extent = _memory.extent(tuple(counts), tuple(strides))
    if not (lead or box.reorders or box.advanced or extent != math.prod(counts)):
        nbytes = (extent * bits + 7) // 8
        return Selection(shape, nbytes, offset, nbytes)

    repeats: Repeats
    if info.shape[-1] % group:  # rows start inside a byte, so all between the ends is read
        run, repeats = ((lead + extent) * bits + 7) // 8, ()
        nbytes, total = run, lead + extent
    else:
        rows = [_Axis(axis.count, axis.stride // group) for axis in axes[:-1]]
        last = box.arrays.pop(len(rows), None)
        offset += _pick(box, rows, list(range(len(rows)))) * width
        length = -(-(lead + (counts[-1] - 1) * strides[-1] + 1) // group)
        columns = _Axis(length, 1)
        if last is not None:
            groups, places = np.divmod(box.residual[last] + lead, group)
            columns = _Axis(len(unique := np.unique(groups)), 1, unique)
            box.residual[last] = np.searchsorted(unique, groups) * group + places
            counts[-1], lead = columns.count * group, 0
        run, repeats = _runs([*rows, columns], width)
        counts[:-1] = [axis.count for axis in rows]
        held = (*counts[:-1], columns.count * group)
        strides[:-1], total = row_major(held)[:-1], math.prod(held)
        nbytes = total * bits // 8

    def finish(data: Bytes, _item: int) -> Bytes:
        values = _bits.unpack(data, bits, total)
        chosen = np.ndarray(counts, np.uint8, values, lead, strides)[tuple(box.residual)]
        return _bits.pack(chosen.ravel(), bits)

    return Selection(shape, nbytes, offset, run, repeats, finish)


def _resolve(shape: Shape, index: object) -> _Box:
    items = [_item(item) for item in index] if isinstance(index, tuple) else [_item(index)]
    used = sum(map(_axes_used, items))
    if used > len(shape):
        raise IndexError(f"too many indices: the tensor has {len(shape)} dimensions, not {used}")
    ellipses = sum(item is Ellipsis for item in items)
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if not ellipses:
        items.append(Ellipsis)

    box = _Box([], [], [])
    for item in items:
        axis = len(box.ranges)
        if type(item) is slice:
            taken = range(*item.indices(shape[axis]))
            backwards = taken.step < 0 and len(taken) > 1
            box.ranges.append(taken[::-1] if backwards else taken)
            box.residual.append(_BACKWARDS if backwards else _ALL)
            box.shape.append(len(taken))
            box.reorders |= backwards
        elif type(item) is int:
            _check_bounds(item, item, axis, shape[axis])
            box.ranges.append(range(item % shape[axis], item % shape[axis] + 1))
            box.residual.append(0)
        elif item is Ellipsis:
            skipped = shape[axis : axis + len(shape) - used]
            box.ranges += map(range, skipped)
            box.residual.append(Ellipsis)
            box.shape += skipped
        elif item is None:
            box.residual.append(None)
            box.shape.append(1)
        else:
            _add_array(box, item, shape)
    return box


def _add_array(box: _Box, item: NDArray[Any], shape: Shape) -> None:
    box.advanced = True
    arrays: tuple[NDArray[Any], ...] = (item,)
    if item.dtype == bool:
        if not item.ndim:
            box.residual.append(item)
            return
        covered = shape[len(box.ranges) : len(box.ranges) + item.ndim]
        if item.shape != covered:
            raise IndexError(f"a boolean index of shape {item.shape} cannot index shape {covered}")
        arrays = item.nonzero()
    for array in arrays:
        axis = len(box.ranges)
        if not array.size:
            box.ranges.append(range(shape[axis]))
            box.residual.append(array)
            continue
        _check_bounds(int(array.min()), int(array.max()), axis, shape[axis])
        wrapped = array.astype(np.int64) % shape[axis]
        low, high = int(wrapped.min()), int(wrapped.max())
        box.ranges.append(range(low, high + 1))
        box.arrays[axis] = len(box.residual)
        box.residual.append(wrapped - low)


def _item(item: Any) -> Any:
    """One part of an index as a slice, an int, None, an ellipsis, or an array."""
    if item is None or item is Ellipsis or type(item) in (slice, int):
        return item
    if hasattr(item, "__index__") and not isinstance(item, bool) and not hasattr(item, "shape"):
        return int(item.__index__())
    array = np.asarray(item.tolist() if hasattr(item, "device") and not _is_numpy(item) else item)
    if not array.size and not _is_numpy(item):
        return array.astype(np.intp)
    if array.dtype.kind not in "iub":
        raise IndexError(
            "only integers, slices, ellipsis, None and integer or boolean arrays are valid "
            f"indices, not {type(item).__name__}"
        )
    return array if array.ndim or array.dtype == bool else int(array)


def _is_numpy(item: object) -> bool:
    return isinstance(item, np.ndarray | np.generic)


def _axes_used(item: Any) -> int:
    if item is None or item is Ellipsis:
        return 0
    return int(item.ndim) if isinstance(item, np.ndarray) and item.dtype == bool else 1


def _check_bounds(low: int, high: int, axis: int, size: int) -> None:
    if low < -size or high >= size:
        bad = low if low < -size else high
        raise IndexError(f"index {bad} is out of bounds for axis {axis} with size {size}")
