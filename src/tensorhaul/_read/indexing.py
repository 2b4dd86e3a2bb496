"""NumPy's indexing rules, turned into positions along each axis and a last step in memory."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tensorhaul._common.values.tensors import Shape

_ALL = slice(None)
_BACKWARDS = slice(None, None, -1)


class ResolvedIndex(msgspec.Struct):
    """An ascending range on each axis, and the index that makes the result from their product."""

    ranges: list[range]
    residual: list[Any]
    shape: list[int]  # the result's
    backwards: set[int] = set()  # the axes that are taken from the end
    advanced: bool = False
    arrays: dict[int, int] = {}  # by axis: where its index array is in `residual`


def resolve(shape: Shape, index: object) -> ResolvedIndex:
    """Apply an index to a shape. Raises `IndexError` where NumPy would."""
    items = [_item(item) for item in index] if isinstance(index, tuple) else [_item(index)]
    used = sum(map(_axes_used, items))
    if used > len(shape):
        raise IndexError(f"too many indices: the tensor has {len(shape)} dimensions, not {used}")
    ellipses = sum(item is Ellipsis for item in items)
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if not ellipses:
        items.append(Ellipsis)

    resolved = ResolvedIndex(ranges=[], residual=[], shape=[])
    for item in items:
        axis = len(resolved.ranges)
        if type(item) is slice:
            taken = range(*item.indices(shape[axis]))
            backwards = taken.step < 0 and len(taken) > 1
            resolved.ranges.append(taken[::-1] if backwards else taken)
            resolved.residual.append(_BACKWARDS if backwards else _ALL)
            resolved.shape.append(len(taken))
            if backwards:
                resolved.backwards.add(axis)
        elif type(item) is int:
            _check_bounds(item, item, axis, shape[axis])
            resolved.ranges.append(range(item % shape[axis], item % shape[axis] + 1))
            resolved.residual.append(0)
        elif item is Ellipsis:
            skipped = shape[axis : axis + len(shape) - used]
            resolved.ranges += map(range, skipped)
            resolved.residual.append(Ellipsis)
            resolved.shape += skipped
        elif item is None:
            resolved.residual.append(None)
            resolved.shape.append(1)
        else:
            _add_array(resolved, item, shape)
    if resolved.advanced:
        product = np.broadcast_to(np.uint8(0), list(map(len, resolved.ranges)))
        resolved.shape = list(product[tuple(resolved.residual)].shape)
    return resolved


def _add_array(resolved: ResolvedIndex, item: NDArray[Any], shape: Shape) -> None:
    resolved.advanced = True
    arrays: tuple[NDArray[Any], ...] = (item,)
    if item.dtype == bool:
        if not item.ndim:
            resolved.residual.append(item)
            return
        covered = shape[len(resolved.ranges) : len(resolved.ranges) + item.ndim]
        if item.shape != covered:
            raise IndexError(f"a boolean index of shape {item.shape} cannot index shape {covered}")
        arrays = item.nonzero()
    for array in arrays:
        axis = len(resolved.ranges)
        if not array.size:
            resolved.ranges.append(range(shape[axis]))
            resolved.residual.append(array)
            continue
        _check_bounds(int(array.min()), int(array.max()), axis, shape[axis])
        wrapped = array.astype(np.int64) % shape[axis]
        low = int(wrapped.min())
        high = int(wrapped.max())
        resolved.ranges.append(range(low, high + 1))
        resolved.arrays[axis] = len(resolved.residual)
        resolved.residual.append(wrapped - low)


def _item(item: Any) -> Any:
    """One part of an index as a slice, an int, None, an ellipsis, or an array."""
    if item is None or item is Ellipsis or type(item) in (slice, int):
        return item
    if hasattr(item, "__index__") and not isinstance(item, bool) and not hasattr(item, "shape"):
        return int(item.__index__())
    is_frameworks_tensor = hasattr(item, "device") and not _is_numpy(item)
    array = np.asarray(item.tolist() if is_frameworks_tensor else item)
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
    if isinstance(item, np.ndarray) and item.dtype == bool:
        return int(item.ndim)
    return 1


def _check_bounds(low: int, high: int, axis: int, size: int) -> None:
    if low < -size or high >= size:
        bad = low if low < -size else high
        raise IndexError(f"index {bad} is out of bounds for axis {axis} with size {size}")
