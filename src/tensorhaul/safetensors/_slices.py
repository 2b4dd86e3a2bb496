"""The indices that the original refuses on purpose when it slices bytes itself."""

import operator
from typing import Any

from tensorhaul._common.values.tensors import Shape
from tensorhaul.safetensors._errors import failure

_ALL = slice(None)


def check_index(index: Any, shape: Shape) -> tuple[Any, ...]:
    """The index to read by NumPy's rules, if the original does not refuse it."""
    if isinstance(index, list):
        if index:
            raise failure("Non empty lists are not implemented")
        index = slice(0, 0)
    items = [_item(item, i) for i, item in enumerate(index if type(index) is tuple else (index,))]
    if items.count(Ellipsis) > 1:
        raise failure("Only one ellipsis (...) is allowed in slice index")
    axes = [item for item in items if item is not None]
    if Ellipsis in axes:
        at = axes.index(Ellipsis)
        axes[at : at + 1] = [_ALL] * (len(shape) - len(axes) + 1)
    for axis, (item, size) in enumerate(zip(axes, shape, strict=False)):
        if type(item) is int and item < 0:
            if item < -size:
                raise failure(f"Invalid index {item} for dimension {axis} of size {size}")
            axes[axis] += size
    if len(axes) > len(shape):
        raise _refusal(axes, shape, "more slicing indexes than dimensions in tensor")
    for axis, (item, size) in enumerate(zip(axes, shape, strict=False)):
        first, last = item, item
        if type(item) is slice:
            if item.stop is None or item.stop <= size or (item.step or 1) < 0:
                continue
            first, last = item.start or 0, item.stop - 1
        if last >= size:
            culprit = first if first >= size else last
            cause = f"index {culprit} out of bounds for tensor dimension #{axis} of size {size}"
            raise _refusal(axes, shape, cause)
    return tuple(items)


def _item(item: Any, position: int) -> Any:
    if type(item) is slice:
        if item.step == 0:
            raise failure("Slice step must be a positive integer, got 0")
        for bound in (item.start, item.stop, item.step):
            if bound is not None:
                operator.index(bound)
        return item
    if item is None or item is Ellipsis:
        return item
    try:
        return int(operator.index(item))
    except TypeError:
        raise failure(
            f"Unsupported slice index at position {position}: expected slice, int, or ellipsis"
        ) from None


def _refusal(axes: list[Any], shape: Shape, cause: str) -> Exception:
    def spelled(item: Any) -> str:
        if type(item) is not slice:
            return str(item)
        bounds = [item.start, item.stop] + ([] if item.step in (None, 1) else [item.step])
        return ":".join("" if bound is None else str(bound) for bound in bounds)

    index = ", ".join(map(spelled, axes))
    return failure(f"Error during slicing [{index}] with shape {list(shape)}: {cause}")
