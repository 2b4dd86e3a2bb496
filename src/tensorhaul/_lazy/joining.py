"""`concatenate` and `stack`."""

from collections.abc import Iterable
from typing import Any

from tensorhaul._common.values.dtypes import DType
from tensorhaul._compute.arithmetic import converted
from tensorhaul._compute.moves import Joined
from tensorhaul._lazy.tensor import LazyTensor, _DTypeError, as_lazy, positive_axis


def concatenate(tensors: Iterable[Any], axis: int | None = 0) -> LazyTensor:
    """Join tensors along an axis that they have, lazily.

    Args:
        tensors: Lazy or real tensors of one dtype, whose shapes differ only along `axis`.
        axis: As in NumPy; None flattens them first.

    Raises:
        ValueError: There are none, or their shapes or dtypes do not fit.
    """
    lazy = _all_lazy(tensors)
    parts = [(part.reshape(-1) if axis is None else part)._expression for part in lazy]
    first = parts[0]
    along = positive_axis(axis or 0, len(first.shape))
    for part in parts:
        if part.dtype is not first.dtype:
            raise _DTypeError(f"{first.dtype} and {part.dtype} are not joined; call astype on one")
        outlines = [(len(s), s[:along], s[along + 1 :]) for s in (first.shape, part.shape)]
        if outlines[0] != outlines[1]:
            raise ValueError(
                f"the shapes {first.shape} and {part.shape} cannot be joined along axis {along}"
            )
    joined = Joined(parts, along)
    if widths := {part.exact.dtype for part in parts if part.exact is not None}:
        wide = DType.F64 if DType.F64 in widths else DType.F32
        joined.exact = Joined([converted(part, wide) for part in parts], along)
    return LazyTensor(joined)


def stack(tensors: Iterable[Any], axis: int = 0) -> LazyTensor:
    """Join tensors along a new axis, lazily.

    Args:
        tensors: Lazy or real tensors of one dtype and shape.
        axis: The new one's place, as in NumPy.

    Raises:
        ValueError: There are none, or their shapes or dtypes differ.
    """
    parts = _all_lazy(tensors)
    shape = parts[0].shape
    if others := [part.shape for part in parts if part.shape != shape]:
        raise ValueError(f"the shapes {shape} and {others[0]} differ, so they cannot be stacked")
    along = positive_axis(axis, len(shape) + 1)
    return concatenate([part.reshape(*shape[:along], 1, *shape[along:]) for part in parts], along)


def _all_lazy(tensors: Iterable[Any]) -> list[LazyTensor]:
    if not (parts := list(map(as_lazy, tensors))):
        raise ValueError("there are no tensors to join")
    return parts
