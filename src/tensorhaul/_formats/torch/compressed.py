"""The archives of a distributed checkpoint that torch wrote through its ZStandard extension."""

import io
from typing import Any

import numpy as np

from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import printable
from tensorhaul._common.values.dtypes import CARRIERS, DType, byte_size
from tensorhaul._common.values.tensors import Shape
from tensorhaul._formats.base import Table
from tensorhaul._formats.stored_tensor import ByteSource, Codec
from tensorhaul._formats.torch import archive

ZSTD = ("stream.zstd/1",)
_AROUND_THE_DATA = 1 << 20  # what an archive has beside its tensor's bytes, at most
_LARGEST_VALUE = 200_000_000


def tensor_codec(start: int, end: int, dtype: DType, shape: Shape) -> Codec:
    """Gives the values of the archive's tensor, row-major."""
    nbytes = byte_size(dtype, shape)

    def decode(source: ByteSource) -> bytes:
        plain = _decompressed(source, start, end, nbytes + _AROUND_THE_DATA)
        tensor = archive.parse_zip(plain, 0, plain.size).tensors.get("tensor")
        if tensor is None or (tensor.dtype, tensor.shape) != (dtype, shape):
            raise ValueError(f"it is not the {dtype} {shape} that the metadata says")
        (chunk,) = tensor.chunks
        data = plain.data if chunk.codec is None else chunk.codec.decode(plain)
        item = CARRIERS[dtype]
        strides = chunk.strides and [stride * item.itemsize for stride in chunk.strides]
        values: Any = np.ndarray(shape, item, data, chunk.offset, strides)
        return bytes(values.tobytes())

    return Codec(start, nbytes, decode)


def value_table(source: ByteSource, start: int, end: int, name: str) -> Table:
    """The table of a plain value's archive. Its tensors would lie in no file."""
    plain = _decompressed(source, start, end, _LARGEST_VALUE)
    table = archive.parse_zip(plain, 0, plain.size, name)
    if table.tensors:
        cause = f"{printable(name)} is a compressed object with tensors inside"
        raise UnsupportedError(f"{printable(source.name)}: {cause}; save it without the extension")
    return table


def _decompressed(source: ByteSource, start: int, end: int, limit: int) -> archive.Inflated:
    try:
        import zstandard
    except ImportError:
        cause = 'it is compressed with ZStandard; pip install "tensorhaul[zstd]"'
        raise UnsupportedError(f"{printable(source.name)}: {cause}") from None
    packed = io.BytesIO(source.read(start, end - start))
    pieces = []
    size = 0
    try:
        with zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True) as reader:
            while size <= limit and (piece := reader.read(16 << 20)):
                pieces.append(piece)
                size += len(piece)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None
    if size > limit:
        raise ValueError("it expands to more than it can hold")
    return archive.Inflated(source.name, b"".join(pieces))
