"""Rearranges lazy tensors between Flax's layout and that of torch or Paddle."""

from typing import Any

from tensorhaul._frameworks.conventions import Kernel
from tensorhaul._lazy.joining import concatenate
from tensorhaul._lazy.tensor import LazyTensor


def to_flax(tensor: LazyTensor, kernel: Kernel, count: int) -> list[LazyTensor]:
    """Flax's `count` tensors for one of the others'. Raises ValueError if it does not fit."""
    parts = [tensor]
    if count > 1:
        if not tensor.shape or tensor.shape[0] % count:
            raise ValueError(f"has shape {tensor.shape}, which is not that of {count} projections")
        rows = tensor.shape[0] // count
        parts = [tensor[number * rows : (number + 1) * rows] for number in range(count)]
    results = []
    for part in parts:
        if kernel.axes is not None:
            part = _flipped(_permuted(part, kernel.axes), kernel.flipped)
        if kernel.shapes is not None:
            part = _reshaped(part, *kernel.shapes)
        results.append(part)
    return results


def from_flax(tensors: list[LazyTensor], kernel: Kernel) -> LazyTensor:
    """The reverse of `to_flax`."""
    parts = []
    for part in tensors:
        if kernel.shapes is not None:
            part = _reshaped(part, *kernel.shapes[::-1])
        if kernel.axes is not None:
            back = tuple(map(kernel.axes.index, range(len(kernel.axes))))
            _check_rank(part, len(back))
            part = _flipped(part, kernel.flipped).transpose(back)
        parts.append(part)
    return parts[0] if len(parts) == 1 else concatenate(parts)


def _check_rank(tensor: LazyTensor, rank: int) -> None:
    if len(tensor.shape) != rank:
        raise ValueError(f"has shape {tensor.shape}, where the layer needs {rank} dimensions")


def _permuted(tensor: LazyTensor, axes: tuple[int, ...]) -> LazyTensor:
    _check_rank(tensor, len(axes))
    return tensor.transpose(axes)


def _flipped(tensor: LazyTensor, count: int) -> LazyTensor:
    backwards: Any = (slice(None, None, -1),) * count
    return tensor[backwards] if count else tensor


def _reshaped(tensor: LazyTensor, old: tuple[int, ...], new: tuple[int, ...]) -> LazyTensor:
    """Another number of heads would reshape just as well, so the shape has to be the very one."""
    if tensor.shape != old:
        raise ValueError(f"comes to shape {tensor.shape}, where the layer needs {old}")
    return tensor.reshape(new)
