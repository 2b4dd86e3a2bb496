"""The parameters that a Paddle program lists, and the protobuf that it shares with the data."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import msgspec

from tensorhaul._common.text.messages import printable
from tensorhaul._common.values.dtypes import DType
from tensorhaul._common.values.tensors import MAX_RANK, Shape
from tensorhaul._formats.base import bad_file
from tensorhaul._formats.stored_tensor import ByteSource

MAX_PROGRAM = 100_000_000
MAX_FIELDS = 4_000_000  # of a protobuf, that are looked at; a variable takes about a dozen
MAX_DESCRIPTION = 64 << 10  # of one tensor, in bytes
PADDLE_RANK = 9
# `VarDesc.VarType`'s number for each dtype, and its name in a .json program.
_TYPES: dict[DType | str, tuple[int, str]] = {
    DType.BOOL: (0, "bool"),
    DType.I16: (1, "i16"),
    DType.I32: (2, "i32"),
    DType.I64: (3, "i64"),
    DType.F16: (4, "f16"),
    DType.F32: (5, "f32"),
    DType.F64: (6, "f64"),
    DType.U8: (20, "ui8"),
    DType.I8: (21, "i8"),
    DType.BF16: (22, "bf16"),
    DType.C64: (23, "c64"),
    "complex128": (24, "c128"),
    DType.F8_E4M3: (32, "f8e4m3fn"),
    DType.F8_E5M2: (33, "f8e5m2"),
    DType.U16: (36, "ui16"),
    DType.U32: (37, "ui32"),
    DType.U64: (38, "ui64"),
}
NUMBERS = {dtype: number for dtype, (number, _) in _TYPES.items()}
_BY_NUMBER = {number: dtype for dtype, number in NUMBERS.items()}
_BY_NAME = {f"0.t_{name}": dtype for dtype, (_, name) in _TYPES.items()}
_DENSE_TENSOR = 7
# Protobuf's wire types.
_VARINT = 0
_LENGTH_FIRST = 2
_FIXED_LENGTHS = {1: 8, 5: 4}

Described = tuple[DType | str, Shape]
_EMPTY = msgspec.Raw(b"[]")


# Only the way to the parameters is decoded: the whole could take thirty times the file's size.
class _Op(msgspec.Struct, gc=False):
    kind: str = msgspec.field(name="#")
    attributes: msgspec.Raw = msgspec.field(name="A", default=_EMPTY)
    result: msgspec.Raw = msgspec.field(name="O", default=_EMPTY)
    flags: msgspec.Raw = msgspec.field(name="OA", default=_EMPTY)


class _Block(msgspec.Struct, gc=False):
    ops: tuple[_Op, ...]


class _Region(msgspec.Struct, gc=False):
    blocks: tuple[_Block, ...]


class _Program(msgspec.Struct):
    regions: tuple[_Region, ...]


class _Document(msgspec.Struct):
    program: _Program | None = None


def varint(value: int) -> bytes:
    out = bytearray()
    while value > 127:
        out.append(value & 127 | 128)
        value >>= 7
    return bytes([*out, value])


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """The number that starts at `at`, and where it ends."""
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[at] & 127) << shift
        at += 1
        if data[at - 1] < 128:
            return value, at
    raise ValueError("a number is too long")


def _fields(data: memoryview, counter: Iterator[int]) -> Iterator[tuple[int, Any]]:
    """The number and the value of each field of a protobuf message. `counter` spans messages."""
    at = 0
    while at < len(data):
        if next(counter) >= MAX_FIELDS:
            raise ValueError(f"it is over the limit of {MAX_FIELDS} fields")
        tag, at = _varint(data, at)
        field = tag >> 3
        wire_type = tag & 7
        if wire_type == _VARINT:
            value, at = _varint(data, at)
            yield field, value
            continue
        if wire_type == _LENGTH_FIRST:
            length, at = _varint(data, at)
        elif wire_type in _FIXED_LENGTHS:
            length = _FIXED_LENGTHS[wire_type]
        else:
            raise ValueError("a field has an unknown type")
        if at + length > len(data):
            raise ValueError("a field is cut off")
        yield field, data[at : at + length]
        at += length


def describe(descriptor: memoryview, counter: Iterator[int]) -> Described:
    """A `TensorDesc`. Raises ValueError, LookupError or TypeError if it is not one."""
    number = None
    shape = []
    for field, value in _fields(descriptor, counter):
        if field == 1:
            number = int(value) if isinstance(value, int) else None
        elif field == 2 and isinstance(value, int):
            shape.append(value)
        elif field == 2:
            at = 0
            while at < len(value) and len(shape) <= MAX_RANK:
                size, at = _varint(value, at)
                shape.append(size)
        if len(shape) > MAX_RANK:
            raise ValueError(f"its rank is over the limit of {MAX_RANK}")
    if number not in _BY_NUMBER:
        raise ValueError(f"its dtype, {number}, is unknown")
    signed_sizes = tuple(size - (size >> 63 << 64) for size in shape)  # from two's complement
    return _BY_NUMBER[number], signed_sizes


def parameters(program: ByteSource) -> dict[str, Described] | None:
    """By name, in the order of their records. None if the file is JSON of another kind."""
    if (program.size or 0) > MAX_PROGRAM:
        raise bad_file(program.name, f"it is over the limit of {MAX_PROGRAM} bytes for a program.")
    data = program.read(0, MAX_PROGRAM)
    try:
        if not (program.name.endswith(".json") or data.startswith(b'{"')):
            return dict(sorted(_from_protobuf(memoryview(data))))
        if not data.lstrip().startswith(b"{"):
            msgspec.json.decode(data, type=msgspec.Raw)  # raises unless it is JSON
            return None
        found = msgspec.json.decode(data, type=_Document).program
        return None if found is None else dict(sorted(_from_json(found)))
    except (
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
        msgspec.DecodeError,
    ) as error:
        cause = f"it is not a Paddle program that can be read: {printable(repr(error)[:200])}."
        raise bad_file(program.name, f"{cause} Export it again, or pass names=.") from None


def _from_json(program: _Program) -> Iterator[tuple[str, Described]]:
    for op in program.regions[0].blocks[0].ops:
        # A program that was saved with `trainable=False` has no flags.
        if op.kind == "p" and (_small(op.flags) or [True])[0]:
            name = _small(op.attributes)[3]
            result = _small(op.result)
        elif op.kind == "1.data" and _attribute(op.flags, "persistable", [{}])[0].get("D"):
            name = _attribute(op.attributes, "name", None)
            result = _small(op.result)[0]
        else:
            continue
        dtype, shape = result["TT"]["D"][:2]
        if not isinstance(name, str) or not all(type(size) is int for size in shape):
            raise TypeError("a parameter has no name or no shape")
        yield name, (_BY_NAME[dtype["#"]], tuple(shape))


def _small(text: msgspec.Raw) -> Any:
    if len(text) > MAX_DESCRIPTION:
        raise ValueError(f"a parameter's description is over the limit of {MAX_DESCRIPTION} bytes")
    return msgspec.json.decode(text)


def _attribute(attributes: msgspec.Raw, name: str, default: Any) -> Any:
    return next((item["AT"]["D"] for item in _small(attributes) if item["N"] == name), default)


def _from_protobuf(program: memoryview) -> Iterator[tuple[str, Described]]:
    counter = itertools.count()
    fields = functools.partial(_fields, counter=counter)
    for block in (value for field, value in fields(program) if field == 1):
        for variable in (dict(fields(value)) for field, value in fields(block) if field == 3):
            kind = dict(fields(variable[2]))
            if variable.get(3) and kind[1] == _DENSE_TENSOR:
                yield str(variable[1], "utf-8"), describe(dict(fields(kind[3]))[1], counter)
