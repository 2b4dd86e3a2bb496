"""Descriptions of tensors that need no framework."""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tensorhaul._common.values.dtypes import DType, OtherDType, parse_dtype

Bytes = NDArray[np.uint8]
Shape = tuple[int, ...]
Tensor = Any
Box = tuple[range, ...]  # the positions that a part of a tensor covers along each axis

MAX_RANK = 64


class TensorInfo(msgspec.Struct, frozen=True, gc=False, repr_omit_defaults=True):
    """What is stored under a name, and where.

    Attributes:
        name: The tensor's name.
        dtype: The stored dtype, before any cast; its plain name if safetensors lacks it.
        shape: The size of each dimension.
        nbytes: The size of its values, laid end to end.
        file: The file or URL that holds it, or its first piece.
        offset: Where its data begins in `file`, in bytes. In safetensors it lies there in one
            piece. In a pickle it may be strided, compressed or encoded.
        unreadable: Why asking for its values raises, or None.
    """

    name: str
    dtype: DType | OtherDType
    shape: Shape
    nbytes: int
    file: str
    offset: int
    unreadable: str | None = None


class RawTensor:
    """A dtype, a shape and row-major little-endian bytes, viewed without a copy.

    Args:
        dtype: A `DType`, its code or name, or any framework's dtype.
        shape: The size of each dimension.
        data: Any contiguous buffer of exactly that many bytes.

    Raises:
        ValueError: The size does not fit, or the buffer is strided or big-endian.

    >>> RawTensor("F16", [2], b"\\x00\\x3c\\x00\\x40")
    RawTensor('F16', (2,), <4 bytes>)
    """

    __slots__ = ("__weakref__", "_data", "_dtype", "_shape")

    def __init__(self, dtype: object, shape: Iterable[int], data: Any) -> None:
        self._dtype = parse_dtype(dtype)
        self._shape = tuple(operator.index(size) for size in shape)
        if len(self._shape) > MAX_RANK or min(self._shape, default=0) < 0:
            raise ValueError(f"a shape is up to {MAX_RANK} sizes, none negative: {self._shape}")
        for kind in (dtype, getattr(data, "dtype", None)):
            if isinstance(kind, np.dtype) and not kind.isnative:
                raise ValueError("the data is big-endian; save the array itself, or swap its bytes")
        self._data = byte_view(data)
        bits = math.prod(self._shape) * self._dtype.bits
        if bits != self._data.nbytes * 8:
            needs = f"{bits // 8} bytes" if bits % 8 == 0 else f"{bits} bits, not whole bytes"
            raise ValueError(
                f"a {self._dtype} tensor of shape {self._shape} takes {needs}, "
                f"but data has {self._data.nbytes} bytes"
            )

    @property
    def dtype(self) -> DType:
        """What the bytes mean."""
        return self._dtype

    @property
    def shape(self) -> Shape:
        """The size of each dimension."""
        return self._shape

    @property
    def data(self) -> memoryview:
        """The bytes, flat; writable if the buffer is."""
        return self._data

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RawTensor):
            return NotImplemented
        return (self.dtype, self.shape, self.data) == (other.dtype, other.shape, other.data)

    def __reduce__(self) -> tuple[object, ...]:
        return RawTensor, (self._dtype.value, self._shape, bytearray(self._data))

    def __repr__(self) -> str:
        return f"RawTensor({self._dtype.value!r}, {self._shape}, <{self._data.nbytes} bytes>)"


def byte_view(data: Any) -> memoryview:
    """Any contiguous buffer as flat bytes."""
    if isinstance(data, np.ndarray) and data.flags.c_contiguous and not data.dtype.hasobject:
        data = flat_bytes(data)  # the buffer protocol has no codes for ml_dtypes
    view = memoryview(data)
    if not view.c_contiguous:
        raise ValueError("the buffer is not contiguous; pass a contiguous copy")
    return view.cast("B") if view.nbytes else memoryview(bytearray())


def flat_bytes(array: NDArray[Any]) -> Bytes:
    """An array's row-major bytes; a view if the array is contiguous."""
    return array.ravel().view(np.uint8)


def shape_overflows(shape: Shape) -> bool:
    """Whether NumPy could not describe it, even with no elements."""
    return bool(math.prod(filter(None, shape)) >> 59)


def row_major(shape: Shape, step: int = 1) -> Shape:
    """The strides of a contiguous tensor whose elements are `step` apart."""
    strides = []
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))


def blocks(shape: Shape, limit: int) -> Iterator[tuple[int | slice, ...]]:
    """Indices that cut a tensor, in row-major order, into blocks of at most `limit` elements."""
    inner = 1
    axis = len(shape)
    while axis and inner * shape[axis - 1] <= limit:
        axis -= 1
        inner *= shape[axis]
    if not axis or 0 in shape:
        yield ()
        return
    size = shape[axis - 1]
    step = limit // inner
    for outer in itertools.product(*map(range, shape[: axis - 1])):
        for start in range(0, size, step):
            yield (*outer, slice(start, min(start + step, size)))


def box_of(index: tuple[int | slice, ...], shape: Shape) -> Box:
    slices = [i if isinstance(i, slice) else slice(i, i + 1) for i in index]
    slices += [slice(None)] * (len(shape) - len(index))
    return tuple(range(size)[part] for size, part in zip(shape, slices, strict=True))


def overlap(first: Box, second: Box) -> Box:
    """It is empty unless `all` of its ranges hold something."""
    pairs = zip(first, second, strict=True)
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)


def index_in(outer: Box, inner: Box) -> tuple[slice, ...]:
    """Where `inner` lies in an array that holds `outer`."""
    pairs = zip(outer, inner, strict=True)
    return tuple(slice(i.start - o.start, i.stop - o.start) for o, i in pairs)
