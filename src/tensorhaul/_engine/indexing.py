"""NumPy's indexing rules, turned into the bytes to read and a last step in memory."""

import math
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tensorhaul import _bits, _memory
from tensorhaul._engine.plan import Repeats
from tensorhaul._tensors import Bytes, Shape, TensorInfo, row_major

_ALL, _BACKWARDS = slice(None), slice(None, None, -1)


class Selection(msgspec.Struct, gc=False):
    """Equal blocks at `offsets` in the file, which put end to end make `nbytes`.

    They are the result, unless `finish` has to make it from them, given their item size.
    """

    shape: Shape
    nbytes: int
    offsets: list[int]
    run: int
    repeats: Repeats = ()
    finish: Callable[[Bytes, int], Bytes] | None = None

    @property
    def start(self) -> int | None:
        """Where the result lies in the file, if it lies there in one piece as it is."""
        whole = len(self.offsets) == 1 and not self.repeats and self.finish is None
        return self.offsets[0] if whole else None


class _Box(msgspec.Struct):
    """An ascending range on each axis, and the index that makes the result from their product."""

    ranges: list[range]
    residual: list[Any]
    shape: list[int]  # the result's, unless `advanced`
    reorders: bool = False
    advanced: bool = False
    rows: NDArray[Any] | None = None  # stands in for the first range


def select(info: TensorInfo, strides: Shape | None, index: object) -> Selection:
    """`strides` count elements; None means row-major."""
    bits = info.dtype.bits
    box = _resolve(info.shape, index, sparse=strides is None and bits >= 8)
    counts = [len(axis) for axis in box.ranges]
    if box.rows is not None:
        counts[0] = len(box.rows)
    shape, residual = tuple(box.shape), tuple(box.residual)
    if box.advanced:
        shape = np.broadcast_to(np.uint8(0), counts)[residual].shape
    if 0 in shape:
        return Selection(shape, 0, [], 0)

    stored = strides or row_major(info.shape)
    first, steps = 0, []
    for axis, stride in zip(box.ranges, stored, strict=True):
        first += axis.start * stride
        steps.append(axis.step * stride)
    if bits < 8:
        return _select_packed(info, first, counts, steps, box, shape)

    width, order = bits // 8, list(range(len(counts)))
    if strides is not None:
        order.sort(key=lambda axis: -steps[axis] if counts[axis] > 1 else 0)
    axes = [(counts[axis], steps[axis] * width) for axis in order]
    offsets = [info.offset + first * width]
    if box.rows is not None:
        offsets = (offsets[0] + box.rows * axes.pop(0)[1]).tolist()
    run, repeats = _runs(axes, width)
    selection = Selection(shape, math.prod(counts) * width, offsets, run, repeats)

    long = [axis for axis in order if counts[axis] > 1]
    if box.reorders or box.advanced or long != sorted(long):

        def finish(data: Bytes, item: int) -> Bytes:
            read = data.view(f"u{item}").reshape([counts[axis] for axis in order])
            out = _memory.allocate(math.prod(shape) * item)
            out.view(read.dtype).reshape(shape)[...] = read.transpose(np.argsort(order))[residual]
            return out

        selection.finish = finish
    return selection


def _runs(axes: list[tuple[int, int]], run: int) -> tuple[int, Repeats]:
    """Fold (count, stride) axes that follow on from each other into as few as possible."""
    repeats: list[tuple[int, int]] = []
    for count, stride in reversed(axes):
        if count == 1:
            continue
        if not repeats and stride == run:
            run *= count
        elif repeats and stride == repeats[-1][0] * repeats[-1][1]:
            repeats[-1] = (repeats[-1][0] * count, repeats[-1][1])
        else:
            repeats.append((count, stride))
    return run, tuple(reversed(repeats))


def _select_packed(
    info: TensorInfo, first: int, counts: list[int], steps: list[int], box: _Box, shape: Shape
) -> Selection:
    """Values under 8 bits: read from the first byte to the last that holds one."""
    bits, extent = info.dtype.bits, _memory.extent(tuple(counts), tuple(steps))
    lead = first % (8 // math.gcd(bits, 8))
    nbytes = ((lead + extent) * bits + 7) // 8
    selection = Selection(shape, nbytes, [info.offset + (first - lead) * bits // 8], nbytes)
    if lead or box.reorders or box.advanced or extent != math.prod(counts):

        def finish(data: Bytes, _item: int) -> Bytes:
            values = _bits.unpack(data, bits, lead + extent)
            chosen = np.ndarray(counts, np.uint8, values, lead, steps)[tuple(box.residual)]
            return _bits.pack(chosen.ravel(), bits)

        selection.finish = finish
    return selection


def _resolve(shape: Shape, index: object, sparse: bool) -> _Box:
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
            _add_array(box, item, shape, sparse)
    return box


def _add_array(box: _Box, item: NDArray[Any], shape: Shape, sparse: bool) -> None:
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
        if sparse and axis == 0 and 2 * len(rows := np.unique(wrapped)) < high - low:
            box.rows = rows - low
            box.residual.append(np.searchsorted(rows, wrapped))
        else:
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
