"""Parses and checks a GGUF header. A quantised tensor is listed as the rows of bytes that it is."""

import math
from collections.abc import Callable, Iterable
from typing import Annotated

import msgspec

from tensorhaul._common.text.errors import Fault
from tensorhaul._common.text.messages import quote
from tensorhaul._common.values.block_types import BLOCK_TYPES, BlockType
from tensorhaul._common.values.dtypes import DType, byte_size
from tensorhaul._common.values.tensors import Shape
from tensorhaul._formats import annotations
from tensorhaul._formats.base import Table, bad_file, unsupported_tensor, wrong_size
from tensorhaul._formats.diagnosis import diagnose
from tensorhaul._formats.gguf.fields import Fields
from tensorhaul._formats.stored_tensor import ByteSource, StoredTensor

_PLAIN = {0: DType.F32, 1: DType.F16, 28: DType.F64, 30: DType.BF16}
_PLAIN |= {24: DType.I8, 25: DType.I16, 26: DType.I32, 27: DType.I64}
_MAX_ENTRIES = 1_000_000
_MAX_RANK = 8
# ComfyUI's converter reshapes tensors whose rows are not whole blocks, and records their shapes.
_COMFY_SHAPE = "comfy.gguf.orig_shape."
_RecordedShape = Annotated[
    tuple[Annotated[int, msgspec.Meta(gt=0)], ...], msgspec.Meta(max_length=_MAX_RANK)
]
_Value = str | Callable[[], str]  # a long array is decoded only when it is called


class _Entry(msgspec.Struct, frozen=True, gc=False):
    """What the header says of one tensor."""

    name: str
    shape: Shape
    type_number: int
    offset: int  # from the start of the data


class _Contents(msgspec.Struct, frozen=True):
    """The fields of a `Table` that describe its tensors."""

    tensors: dict[str, StoredTensor] = {}
    blocks: dict[str, BlockType] = {}
    block_shapes: dict[str, Shape] = {}


def parse(source: ByteSource) -> Table:
    _check_start(source)
    fields = Fields(source)
    _magic, _version, tensor_count, key_count = fields.numbers("4sIQQ")
    if max(tensor_count, key_count) > _MAX_ENTRIES:
        raise fields.damage(f"it is over the limit of {_MAX_ENTRIES} tensors or keys")
    values = _read_values(fields, key_count)
    entries = [_read_entry(fields) for _ in range(tensor_count)]
    contents = _list_tensors(source, fields, entries, values)
    _check_places(source, fields, contents.tensors.values())

    metadata = {}
    deferred = {}
    for key, value in values.items():
        if key.startswith(("split.", annotations.PREFIX)):
            continue
        if isinstance(value, str):
            metadata[key] = value
        else:
            deferred[key] = value
    return Table(
        contents.tensors,
        metadata=metadata,
        size=source.size or 0,
        deferred=deferred,
        blocks=contents.blocks,
        block_shapes=contents.block_shapes,
        splits=_whole_number(values.get("split.count")) or 1,
    )


def _read_values(fields: Fields, count: int) -> dict[str, _Value]:
    values: dict[str, _Value] = {}
    for _ in range(count):
        key = fields.text()
        if key in values:
            raise fields.damage(f"it has the key {quote(key)} twice")
        values[key] = fields.value()
    return values


def _data_start(fields: Fields, values: dict[str, _Value]) -> int:
    """The first aligned offset after the header, which has been read to its end."""
    alignment = _whole_number(values.get("general.alignment", "32"))
    if alignment.bit_count() != 1:
        raise fields.damage("its general.alignment is not a power of two")
    padding = -fields.position % alignment
    return fields.position + padding


def _list_tensors(
    source: ByteSource, fields: Fields, entries: list[_Entry], values: dict[str, _Value]
) -> _Contents:
    data_start = _data_start(fields, values)
    contents = _Contents()
    for entry in entries:
        name = entry.name
        shape = entry.shape
        offset = data_start + entry.offset
        if name in contents.tensors:
            raise fields.damage(f"it has the tensor {quote(name)} twice")
        true_shape = _true_shape(values.get(_COMFY_SHAPE + name), shape)
        if true_shape is None:
            cause = f"has a {_COMFY_SHAPE[:-1]} that is no shape of its {math.prod(shape)} values"
            tensor = unsupported_tensor(name, "unknown", shape, source.name, cause)
        elif entry.type_number in _PLAIN:
            tensor = _stored(name, _PLAIN[entry.type_number], true_shape, source, offset)
        elif entry.type_number in BLOCK_TYPES:
            kind = BLOCK_TYPES[entry.type_number]
            if not shape or shape[-1] % kind.values:
                raise fields.damage(f"the rows of {quote(name)} are not whole {kind.name} blocks")
            row_bytes = shape[-1] // kind.values * kind.nbytes
            tensor = _stored(name, DType.U8, (*shape[:-1], row_bytes), source, offset)
            contents.blocks[name] = kind
            if true_shape != shape:
                contents.block_shapes[name] = true_shape
        else:
            cause = f"has the GGUF type {entry.type_number}, which is not known"
            tensor = unsupported_tensor(name, "unknown", true_shape, source.name, cause)
        contents.tensors[name] = tensor
    return contents


def _stored(name: str, dtype: DType, shape: Shape, source: ByteSource, offset: int) -> StoredTensor:
    nbytes = byte_size(dtype, shape)
    return StoredTensor(name, dtype, shape, nbytes, source.name, offset if nbytes else 0)


def _true_shape(recorded: _Value | None, stored: Shape) -> Shape | None:
    """The shape that ComfyUI recorded, or else the stored one. None if the record does not fit."""
    if recorded is None:
        return stored
    if not isinstance(recorded, str):  # a long array
        return None
    try:
        shape: Shape = msgspec.json.decode(recorded, type=_RecordedShape)
    except msgspec.DecodeError:
        return None
    return shape if math.prod(shape) == math.prod(stored) else None


def _check_start(source: ByteSource) -> None:
    start = source.read(0, 8)
    if not start.startswith(b"GGUF"):
        cause = diagnose(source.read(0, 4096)) or "it does not begin with GGUF. Check its format."
        raise bad_file(source.name, cause)
    version = int.from_bytes(start[4:], "little")
    if len(start) == 8 and version not in (2, 3):
        kind = "big-endian" if version and not version & 0xFFFF else f"of version {version}"
        cure = "Convert it with llama.cpp's tools, or get another release."
        cause = f"this GGUF file is {kind}; little-endian versions 2 and 3 are read. {cure}"
        raise bad_file(source.name, cause, Fault.NOT_DAMAGE)


def _read_entry(fields: Fields) -> _Entry:
    name = fields.text()
    (rank,) = fields.numbers("I")
    if rank > _MAX_RANK:
        raise fields.damage(f"tensor {quote(name)} has {rank} dimensions")
    *sizes, type_number, offset = fields.numbers(f"{rank}QIQ")
    if math.prod(filter(None, sizes)) >= 1 << 56:
        raise fields.damage(f"tensor {quote(name)} has a size that overflows")
    shape = tuple(reversed(sizes))  # the file gives the innermost size first
    return _Entry(name, shape, type_number, offset)


def _check_places(source: ByteSource, fields: Fields, tensors: Iterable[StoredTensor]) -> None:
    """Check that the readable tensors lie apart, and inside the file."""
    with_data = [tensor for tensor in tensors if tensor.is_plain and tensor.nbytes]
    end = 0
    for tensor in sorted(with_data, key=lambda tensor: tensor.offset):
        if tensor.offset < end:
            raise fields.damage(f"tensor {quote(tensor.name)} overlaps the one before it")
        end = tensor.offset + tensor.nbytes
    if end > (source.size or 0):
        raise wrong_size(source.name, end, source.size)


def _whole_number(value: object) -> int:
    """The number that a metadata value is, or 0 for anything else."""
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 12:
        return int(value)
    return 0
