"""How a tensor lies in storage: as chunks, each of which holds one box of it."""

import copy
from collections.abc import Callable, Sequence
from typing import Protocol

import msgspec

from tensorhaul._common.expression import Expression
from tensorhaul._common.values.dtypes import DType, OtherDType, byte_size
from tensorhaul._common.values.tensors import Shape, TensorInfo


class ByteSource(Protocol):
    """The bytes of one file. `size` is None for a stream whose end is not known yet."""

    name: str

    @property
    def size(self) -> int | None: ...

    def read(self, offset: int, length: int) -> bytes:
        """Up to `length` bytes; fewer only at the end."""


class Codec(msgspec.Struct, frozen=True, eq=False):
    """Makes `nbytes` of plain data from what a file holds at `offset`. Chunks may share one."""

    offset: int
    nbytes: int
    decode: Callable[[ByteSource], bytes]  # raises ValueError for damage


class Crc(msgspec.Struct, frozen=True):
    """An archive's own CRC-32 of a range of the file."""

    offset: int
    nbytes: int
    value: int


class Chunk(msgspec.Struct, frozen=True, gc=False):
    """The box at `origin`. It begins `offset` bytes into the file, or into the codec's data."""

    origin: Shape
    shape: Shape
    file: str
    offset: int
    strides: Shape | None = None  # in elements; None for row-major
    codec: Codec | None = None
    crc: Crc | None = None


class Refusal(msgspec.Struct, frozen=True):
    """Why a tensor that is listed cannot be read."""

    error: Exception
    cause: str
    dtype: DType | OtherDType


# Gives the same boxes with their true offsets, strides and codecs, which may take reads.
Locate = Callable[[Sequence[Chunk]], Sequence[Chunk]]


class StoredTensor(msgspec.Struct, frozen=True, gc=False):
    """Made directly, it is a plain range: `nbytes` of row-major values at `offset` of `file`."""

    name: str
    dtype: DType
    shape: Shape
    nbytes: int
    file: str
    offset: int
    is_plain: bool = True
    _chunks: tuple[Chunk, ...] = ()
    _locate: Locate | None = None
    refusal: Refusal | None = None
    expression: Expression | None = None  # in the place of chunks, if its values are computed

    @classmethod
    def computed(
        cls, name: str, expression: Expression, file: str, offset: int = 0
    ) -> "StoredTensor":
        dtype = expression.dtype
        shape = expression.shape
        nbytes = byte_size(dtype, shape)
        return cls(name, dtype, shape, nbytes, file, offset, is_plain=False, expression=expression)

    @classmethod
    def of_chunks(
        cls,
        name: str,
        dtype: DType,
        shape: Shape,
        chunks: Sequence[Chunk],
        locate: Locate | None = None,
    ) -> "StoredTensor":
        """The chunks cover it exactly once. Values under 8 bits need one row-major chunk."""
        first = chunks[0]
        is_plain = len(chunks) == 1 and not (first.strides or first.codec or locate)
        offset = first.offset if first.codec is None else first.codec.offset
        nbytes = byte_size(dtype, shape)
        return cls(name, dtype, shape, nbytes, first.file, offset, is_plain, tuple(chunks), locate)

    def check(self) -> None:
        """Raise if it cannot be read. Whoever asks for its values calls this first."""
        if self.refusal is not None:
            raise copy.copy(self.refusal.error)

    @property
    def chunks(self) -> Sequence[Chunk]:
        return self.chunks_where(None)

    def chunks_where(self, is_wanted: Callable[[Chunk], bool] | None) -> Sequence[Chunk]:
        """`is_wanted` may look at a chunk's box alone."""
        self.check()
        chunks = self._chunks or [Chunk((0,) * len(self.shape), self.shape, self.file, self.offset)]
        if is_wanted is not None and len(chunks) > 1:
            chunks = list(filter(is_wanted, chunks))
        return chunks if self._locate is None else self._locate(chunks)

    @property
    def files(self) -> list[str]:
        return [chunk.file for chunk in self._chunks] or [self.file]

    @property
    def is_split(self) -> bool:
        return len(self._chunks) > 1

    @property
    def is_row_major(self) -> bool:
        """Whether its values lie end to end, at least once they are decoded."""
        return self.is_plain or (len(self._chunks) == 1 and self.chunks[0].strides is None)

    def flattened(self) -> "StoredTensor":
        """A row-major tensor as one dimension; of bytes, if its values are smaller than that."""
        dtype = self.dtype if self.dtype.bits >= 8 else DType.U8
        shape = (self.nbytes * 8 // dtype.bits,)
        chunk = msgspec.structs.replace(self.chunks[0], origin=(0,), shape=shape)
        return self.of_chunks(self.name, dtype, shape, [chunk])

    def info(self) -> TensorInfo:
        dtype: DType | OtherDType = self.dtype
        cause = None
        if self.refusal is not None:
            dtype = self.refusal.dtype
            cause = self.refusal.cause
        return TensorInfo(self.name, dtype, self.shape, self.nbytes, self.file, self.offset, cause)
