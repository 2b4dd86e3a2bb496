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
    if type(index) is not tuple:
        index = (index,)
    items = [_item(item, position) for position, item in enumerate(index)]
    if items.count(Ellipsis) > 1:
        raise failure("Only one ellipsis (...) is allowed in slice index")
    _check_bounds(_by_axis(items, shape), shape)
    return tuple(items)


def _by_axis(items: list[Any], shape: Shape) -> list[Any]:
    """A slice or a position from the start, for each axis that the items reach."""
    axes = [item for item in items if item is not None]
    if Ellipsis in axes:
        at = axes.index(Ellipsis)
        axes[at : at + 1] = [_ALL] * (len(shape) - len(axes) + 1)
    for axis, (item, size) in enumerate(zip(axes, shape, strict=False)):
        if type(item) is int and item < 0:
            if item < -size:
                raise failure(f"Invalid index {item} for dimension {axis} of size {size}")
            axes[axis] += size
    return axes


def _check_bounds(axes: list[Any], shape: Shape) -> None:
    """Unlike NumPy, the original refuses a slice that runs past the end of its axis."""
    if len(axes) > len(shape):
        raise _refusal(axes, shape, "more slicing indexes than dimensions in tensor")
    for axis, (item, size) in enumerate(zip(axes, shape, strict=False)):
        if type(item) is slice:
            if item.stop is None or item.stop <= size or (item.step or 1) < 0:
                continue
            start = item.start or 0
            culprit = start if start >= size else item.stop - 1
        elif item >= size:
            culprit = item
        else:
            continue
        cause = f"index {culprit} out of bounds for tensor dimension #{axis} of size {size}"
        raise _refusal(axes, shape, cause)


def _item(item: Any, position: int) -> Any:
    """One item of an index: a slice, an `int`, None or an ellipsis."""
    if type(item) is slice:
        if item.step == 0:
            raise failure("Slice step must be a positive integer, got 0")
        for bound in (item.start, item.stop, item.step):
            if bound is not None:
                operator.index(bound)  # raises TypeError unless it is an integer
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
    index = ", ".join(map(_spelled, axes))
    return failure(f"Error during slicing [{index}] with shape {list(shape)}: {cause}")


def _spelled(item: Any) -> str:
    """One axis's index, as it is written between brackets."""
    if type(item) is not slice:
        return str(item)
    bounds = [item.start, item.stop]
    if item.step not in (None, 1):
        bounds.append(item.step)
    return ":".join("" if bound is None else str(bound) for bound in bounds)
