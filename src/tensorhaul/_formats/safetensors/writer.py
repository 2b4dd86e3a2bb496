"""Lays a safetensors file out."""

from collections.abc import Mapping, Sequence

import msgspec

from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import option, quote
from tensorhaul._common.values.tensors import MAX_RANK
from tensorhaul._formats.base import FormatWriter, Layout, TensorOutline
from tensorhaul._formats.safetensors.header import MAX_HEADER, METADATA, Entry, overflows

# A large file's header is padded to this, so that its data can be written before the header
# is known and still land where a save of the same tensors in one go would put it.
HEADER_BLOCK = 64 << 10
_LARGE = 16 << 20


def _alignment_kept(nbytes: int) -> int:
    """The alignment, up to 64, that data of this size passes on to what follows it."""
    nbytes |= 64
    return nbytes & -nbytes


def encode(
    tensors: Sequence[TensorOutline],
    order: Sequence[int],
    metadata: Mapping[str, str] | None,
    padding: int,
) -> bytes:
    """The length and header for data stored in `order`, padded to a multiple of `padding`."""
    header: dict[str, object] = {}
    if metadata is not None:
        header[METADATA] = dict(sorted(metadata.items()))
    begins = [0] * len(tensors)
    cursor = 0
    for index in order:
        begins[index] = cursor
        cursor += tensors[index].nbytes
    for tensor, begin in zip(tensors, begins, strict=True):
        header[tensor.name] = Entry(tensor.dtype, tensor.shape, (begin, begin + tensor.nbytes))
    text = msgspec.json.encode(header)
    length = len(text) + -(8 + len(text)) % padding
    if length > MAX_HEADER:
        length = len(text) + -(8 + len(text)) % min(padding, 64)
    if length > MAX_HEADER:
        raise ValueError(
            f"the header would have {length} bytes, over the limit of {MAX_HEADER}; "
            "save less metadata, or pass "
            + (option("max_shard_size") + " to spread the tensors over several files")
        )
    return length.to_bytes(8, "little") + text.ljust(length)


class SafetensorsWriter(FormatWriter):
    holds_metadata = True
    has_shards = True
    header_room = HEADER_BLOCK

    def check(self, tensor: TensorOutline) -> None:
        if tensor.name == METADATA:
            raise ValueError(
                f"{METADATA!r} is reserved by the safetensors format; rename that tensor"
            )
        if len(tensor.shape) > MAX_RANK or (not tensor.nbytes and overflows(tensor)):
            raise UnsupportedError(
                f"its shape, {quote(tensor.shape)}, is too large to read; reshape it"
            )

    def layout(
        self, tensors: Sequence[TensorOutline], metadata: Mapping[str, str] | None
    ) -> Layout:
        """Header and data in the given order, but odd sizes go last to keep all aligned."""
        order = self._data_order(tensors)
        large = sum(tensor.nbytes for tensor in tensors) >= _LARGE
        return [encode(tensors, order, metadata or None, HEADER_BLOCK if large else 64), *order]

    def _data_order(self, tensors: Sequence[TensorOutline]) -> list[int]:
        return sorted(range(len(tensors)), key=lambda i: -_alignment_kept(tensors[i].nbytes))

    def goes_first(self, nbytes: int) -> bool:
        return _alignment_kept(nbytes) == 64

    def for_paddle(self) -> FormatWriter:
        return _InHeadersOrder()


class _InHeadersOrder(SafetensorsWriter):
    """PaddleNLP and PaddleFormers refuse a file whose data has another order than its header."""

    def _data_order(self, tensors: Sequence[TensorOutline]) -> list[int]:
        offset = 0
        for tensor in tensors:
            if tensor.nbytes and offset * 8 % max(tensor.dtype.bits, 8):
                return super()._data_order(tensors)  # others refuse data that is not aligned
            offset += tensor.nbytes
        return list(range(len(tensors)))
