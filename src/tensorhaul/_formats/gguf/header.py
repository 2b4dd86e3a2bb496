"""Parses and checks a GGUF header. A quantised tensor is listed as the rows of bytes that it is."""

import math
from collections.abc import Callable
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
_MAX_ENTRIES, _MAX_RANK = 1_000_000, 8
# ComfyUI's converter reshapes tensors whose rows are not whole blocks, and records their shapes.
_COMFY_SHAPE = "comfy.gguf.orig_shape."
_RecordedShape = Annotated[
    tuple[Annotated[int, msgspec.Meta(gt=0)], ...], msgspec.Meta(max_length=_MAX_RANK)
]


def parse(source: ByteSource) -> Table:
    _check_start(source)
    fields = Fields(source)
    _, _, tensor_count, key_count = fields.numbers("4sIQQ")
    if max(tensor_count, key_count) > _MAX_ENTRIES:
        raise fields.damage(f"it is over the limit of {_MAX_ENTRIES} tensors or keys")
    values: dict[str, str | Callable[[], str]] = {}
    for _ in range(key_count):
        if (key := fields.text()) in values:
            raise fields.damage(f"it has the key {quote(key)} twice")
        values[key] = fields.value()
    entries = [_entry(fields) for _ in range(tensor_count)]
    alignment = _whole_number(values.get("general.alignment", "32"))
    if alignment.bit_count() != 1:
        raise fields.damage("its general.alignment is not a power of two")
    start = fields.position + -fields.position % alignment
    tensors: dict[str, StoredTensor] = {}
    blocks: dict[str, BlockType] = {}
    block_shapes: dict[str, Shape] = {}
    for name, shape, number, offset in entries:
        if name in tensors:
            raise fields.damage(f"it has the tensor {quote(name)} twice")
        true_shape = _true_shape(values.get(_COMFY_SHAPE + name), shape)
        if true_shape is None:
            cause = f"has a {_COMFY_SHAPE[:-1]} that is no shape of its {math.prod(shape)} values"
            tensors[name] = unsupported_tensor(name, "unknown", shape, source.name, cause)
        elif number in _PLAIN:
            tensors[name] = _stored(name, _PLAIN[number], true_shape, source, start + offset)
        elif number in BLOCK_TYPES:
            kind = blocks[name] = BLOCK_TYPES[number]
            if not shape or shape[-1] % kind.values:
                raise fields.damage(f"the rows of {quote(name)} are not whole {kind.name} blocks")
            rows = (*shape[:-1], shape[-1] // kind.values * kind.nbytes)
            tensors[name] = _stored(name, DType.U8, rows, source, start + offset)
            if true_shape != shape:
                block_shapes[name] = true_shape
        else:
            cause = f"has the GGUF type {number}, which is not known"
            tensors[name] = unsupported_tensor(name, "unknown", true_shape, source.name, cause)
    _check_places(source, fields, [t for t in tensors.values() if t.is_plain and t.nbytes])
    kept = {k: v for k, v in values.items() if not k.startswith(("split.", annotations.PREFIX))}
    return Table(
        tensors,
        {key: value for key, value in kept.items() if isinstance(value, str)},
        source.size or 0,
        deferred={key: value for key, value in kept.items() if not isinstance(value, str)},
        blocks=blocks,
        block_shapes=block_shapes,
        splits=_whole_number(values.get("split.count")) or 1,
    )


def _stored(name: str, dtype: DType, shape: Shape, source: ByteSource, offset: int) -> StoredTensor:
    nbytes = byte_size(dtype, shape)
    return StoredTensor(name, dtype, shape, nbytes, source.name, offset if nbytes else 0)


def _true_shape(recorded: str | Callable[[], str] | None, stored: Shape) -> Shape | None:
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


def _entry(fields: Fields) -> tuple[str, Shape, int, int]:
    name, (rank,) = fields.text(), fields.numbers("I")
    if rank > _MAX_RANK:
        raise fields.damage(f"tensor {quote(name)} has {rank} dimensions")
    *sizes, number, offset = fields.numbers(f"{rank}QIQ")
    if math.prod(filter(None, sizes)) >= 1 << 56:
        raise fields.damage(f"tensor {quote(name)} has a size that overflows")
    return name, tuple(reversed(sizes)), number, offset


def _check_places(source: ByteSource, fields: Fields, tensors: list[StoredTensor]) -> None:
    end = 0
    for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
        if tensor.offset < end:
            raise fields.damage(f"tensor {quote(tensor.name)} overlaps the one before it")
        end = tensor.offset + tensor.nbytes
    if end > (source.size or 0):
        raise wrong_size(source.name, end, source.size)


def _whole_number(value: object) -> int:
    """0 for anything else."""
    is_number = isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 12
    return int(str(value)) if is_number else 0
