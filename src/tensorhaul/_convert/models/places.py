"""Where a parameter's values lie among the stored tensors.

A library may stack, join, cut or transpose stored tensors as it loads them. A `Place` is such a
chain of moves, and runs both ways: forwards to read, and backwards to change the stored tensors.
"""

import abc
from collections.abc import Callable, Sequence

from tensorhaul._common.values.dtypes import CASTABLE, DType, byte_size
from tensorhaul._common.values.tensors import Shape
from tensorhaul._compute.arithmetic import converted, rounded, working_dtype
from tensorhaul._compute.moves import Reinterpreted, moved
from tensorhaul._convert.models.model import Change
from tensorhaul._lazy.joining import concatenate
from tensorhaul._lazy.tensor import LazyTensor, LazyTensors

_BYTES_AT_ONCE = 16 << 20


class Place(abc.ABC):
    shape: Shape

    @abc.abstractmethod
    def read(self, stored: LazyTensors) -> LazyTensor: ...

    @abc.abstractmethod
    def write(self, stored: LazyTensors, change: Change) -> None: ...


class Whole(Place):
    """A stored tensor."""

    def __init__(self, name: str, shape: Shape) -> None:
        self.name = name
        self.shape = shape

    def read(self, stored: LazyTensors) -> LazyTensor:
        return stored[self.name]

    def write(self, stored: LazyTensors, change: Change) -> None:
        stored[self.name] = changed(stored[self.name], change)


class Reshaped(Place):
    def __init__(self, source: Place, shape: Shape) -> None:
        self._source = source
        self.shape = shape

    def read(self, stored: LazyTensors) -> LazyTensor:
        return self._source.read(stored).reshape(self.shape)

    def write(self, stored: LazyTensors, change: Change) -> None:
        self._source.write(stored, _moved(change, lambda new: new.reshape(self._source.shape)))


class Permuted(Place):
    def __init__(self, source: Place, axes: Sequence[int]) -> None:
        self._source = source
        self._axes = axes
        self.shape = tuple(source.shape[axis] for axis in axes)

    def read(self, stored: LazyTensors) -> LazyTensor:
        return self._source.read(stored).transpose(self._axes)

    def write(self, stored: LazyTensors, change: Change) -> None:
        back = [self._axes.index(axis) for axis in range(len(self._axes))]
        self._source.write(stored, _moved(change, lambda new: new.transpose(back)))


class Joined(Place):
    def __init__(self, parts: Sequence[Place], axis: int) -> None:
        self._parts = parts
        self._axis = axis
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        self.shape = tuple(shape)

    def read(self, stored: LazyTensors) -> LazyTensor:
        tensors = [part.read(stored) for part in self._parts]
        if len({tensor.dtype for tensor in tensors}) > 1:
            wide = working_dtype([tensor._expression for tensor in tensors])
            tensors = [tensor.astype(wide) for tensor in tensors]
        return concatenate(tensors, self._axis)

    def write(self, stored: LazyTensors, change: Change) -> None:
        start = 0
        for part in self._parts:
            stop = start + part.shape[self._axis]
            part.write(stored, change._replace(tensor=cut(change.tensor, self._axis, start, stop)))
            start = stop


class Cut(Place):
    def __init__(self, source: Place, axis: int, start: int, stop: int) -> None:
        self._source = source
        self._axis = axis
        self._start = start
        self._stop = stop
        shape = list(source.shape)
        shape[axis] = stop - start
        self.shape = tuple(shape)

    def read(self, stored: LazyTensors) -> LazyTensor:
        return cut(self._source.read(stored), self._axis, self._start, self._stop)

    def write(self, stored: LazyTensors, change: Change) -> None:
        whole = self._source.read(stored)
        parts = [
            cut(whole, self._axis, 0, self._start),
            changed(cut(whole, self._axis, self._start, self._stop), change),
            cut(whole, self._axis, self._stop, whole.shape[self._axis]),
        ]
        filled = [part for part in parts if part.shape[self._axis]]
        self._source.write(stored, Change(concatenate(filled, self._axis)))


def _moved(change: Change, move: Callable[[LazyTensor], LazyTensor]) -> Change:
    return change._replace(tensor=move(change.tensor))


def cut(tensor: LazyTensor, axis: int, start: int, stop: int) -> LazyTensor:
    return tensor[(slice(None),) * axis + (slice(start, stop),)]


def changed(old: LazyTensor | None, change: Change) -> LazyTensor:
    """The new value, in the old one's dtype."""
    if old is None:
        return change.tensor
    if change.is_added:
        return old + change.tensor
    return in_dtype(change.tensor, old.dtype)


def in_dtype(tensor: LazyTensor, dtype: DType) -> LazyTensor:
    """Floats are rounded to `dtype`, but a cast of the result starts from their own values."""
    if tensor.dtype is dtype or not {tensor.dtype, dtype} <= CASTABLE:
        return tensor
    values = tensor._expression
    return LazyTensor(rounded(converted(values, working_dtype([values])), dtype))


class Written:
    """The stored tensors while they are being changed. Tied ones that change alike stay tied."""

    def __init__(self, before: LazyTensors) -> None:
        self.tensors = dict(before)
        self._results: dict[object, LazyTensor] = {}

    def put(self, name: str, old: LazyTensor | None, change: Change | None) -> None:
        """Store the changed value under a name, which may be new."""
        if change is None:
            assert old is not None
            self.tensors[name] = old
            return
        key = None if old is None else old._expression.identity(), change
        if key not in self._results:
            self._results[key] = changed(old, change)
        self.tensors[name] = self._results[key]

    def change(self, place: Place, change: Change) -> None:
        if isinstance(place, Whole):
            self.put(place.name, self.tensors[place.name], change)
        else:
            place.write(self.tensors, change)


def without_ties(tensors: LazyTensors) -> LazyTensors:
    """The same values, of which no two count as one tensor, so that `dedupe` stores each."""
    seen = set()
    result = {}
    for name, tensor in tensors.items():
        values = tensor._expression
        if values.identity() in seen:
            tensor = LazyTensor(moved(values, lambda source: Reinterpreted(source, source.dtype)))
        seen.add(values.identity())
        result[name] = tensor
    return result


def are_equal(one: LazyTensor, other: LazyTensor) -> bool:
    """Whether they have the same bits. It reads them, but only up to the first difference."""
    if one._expression.identity() == other._expression.identity():
        return True
    if one.shape != other.shape or one.dtype is not other.dtype:
        return False
    if not one.shape:
        return bool(one.read().tobytes() == other.read().tobytes())
    row_bytes = max(1, byte_size(one.dtype, one.shape[1:]))
    step = max(1, _BYTES_AT_ONCE // row_bytes)
    for start in range(0, one.shape[0], step):
        rows = slice(start, start + step)
        if one[rows].read().tobytes() != other[rows].read().tobytes():
            return False
    return True
