"""Finds the sources that lie in the very memory which a fill is about to overwrite."""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.expression import Expression, Grid, as_array
from tensorhaul._common.runtime.host_memory import address_of
from tensorhaul._common.values.dtypes import byte_size
from tensorhaul._common.values.tensors import Tensor
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._frameworks.base import Framework, GpuFramework
from tensorhaul._read.leaves import InMemory, Stored
from tensorhaul._storage.buffer import BufferStore


class Span(NamedTuple):
    """The addresses from a tensor's first byte to its last. CUDA's never equal the host's."""

    start: int
    end: int


ANYWHERE = Span(0, 1 << 64)


def span_of(framework: Framework, tensor: Tensor) -> Span | None:
    """None for a tensor whose memory no fill can reach."""
    if (view := framework.view(tensor)) is not None:
        return _span_of_array(view)
    if not isinstance(framework, GpuFramework):
        return None
    if (memory := framework.gpu_memory(tensor)) is None:
        return ANYWHERE
    return Span(memory.address, memory.address + byte_size(*framework.describe(tensor)))


def _span_of_array(array: NDArray[Any]) -> Span | None:
    if not array.size:
        return None
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    first = address_of(array)
    backwards = sum(reach for reach in reaches if reach < 0)
    forwards = sum(reach for reach in reaches if reach > 0)
    return Span(first + backwards, first + forwards + array.itemsize)


class Targets:
    """The memory of all the tensors that are to be filled."""

    def __init__(self, spans: Iterable[Span | None]) -> None:
        known = [span for span in spans if span is not None]
        self._starts = sorted(span.start for span in known)
        self._ends = sorted(span.end for span in known)

    def count_in(self, span: Span) -> int:
        """How many of them share memory with the span."""
        begun = bisect.bisect_left(self._starts, span.end)
        ended = bisect.bisect_right(self._ends, span.start)
        return begun - ended


def may_be_overwritten(catalog: Catalog, tensor: StoredTensor) -> bool:
    """Whether any of it lies in the caller's memory. This is much quicker than `is_overwritten`."""
    if tensor.expression is not None:
        return tensor.expression.is_live
    return isinstance(catalog.stores.get(tensor.file), BufferStore)


def is_overwritten(
    catalog: Catalog, tensor: StoredTensor, own_target: Span | None, targets: Targets
) -> bool:
    """Whether a fill could change the source `tensor` before it has been read."""
    if tensor.expression is None:
        file = _span_of_file(catalog, tensor)
        return file is not None and targets.count_in(file) > 0
    # A computed tensor is made whole before its own target changes.
    own = Targets([own_target])
    spans = _spans_in(tensor.expression)
    return any(targets.count_in(span) > own.count_in(span) for span in spans if span is not None)


def _span_of_file(catalog: Catalog, tensor: StoredTensor) -> Span | None:
    store = catalog.stores[tensor.file]
    assert isinstance(store, BufferStore)
    return _span_of_array(store.peek(0, store.size or 0))


def _spans_in(root: Expression) -> Iterator[Span | None]:
    """The caller's memory that an expression reads."""
    waiting: list[tuple[Expression, Grid]] = [(root, tuple(map(range, root.shape)))]
    seen = {}
    while waiting:
        expression, grid = waiting.pop()
        axes = (axis if isinstance(axis, range) else as_array(axis).tobytes() for axis in grid)
        key = tuple(itertools.chain([id(expression)], axes))
        if key in seen or not expression.is_live or not all(map(len, grid)):
            continue
        seen[key] = expression  # which keeps its id from being used again
        if isinstance(expression, InMemory):
            yield span_of(expression._framework, expression._tensor)
        elif isinstance(expression, Stored):
            yield _span_of_file(expression.catalog, expression.tensor)
        else:
            waiting += expression.step(grid).inputs
