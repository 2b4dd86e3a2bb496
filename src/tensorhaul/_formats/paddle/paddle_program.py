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
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[at] & 127) << shift
        at += 1
        if data[at - 1] < 128:
            return value, at
    raise ValueError("a number is too long")


def _fields(data: memoryview, counter: Iterator[int]) -> Iterator[tuple[int, Any]]:
    at = 0
    while at < len(data):
        if next(counter) >= MAX_FIELDS:
            raise ValueError(f"it is over the limit of {MAX_FIELDS} fields")
        tag, at = _varint(data, at)
        if tag & 7 in (0, 2):
            value, at = _varint(data, at)
        elif tag & 7 in (1, 5):
            value = 8 if tag & 7 == 1 else 4
        else:
            raise ValueError("a field has an unknown type")
        if tag & 7 == 0:
            yield tag >> 3, value
            continue
        if at + value > len(data):
            raise ValueError("a field is cut off")
        yield tag >> 3, data[at : at + value]
        at += value


def describe(descriptor: memoryview, counter: Iterator[int]) -> Described:
    """A `TensorDesc`. Raises ValueError, LookupError or TypeError if it is not one."""
    number, shape = None, []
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
    return _BY_NUMBER[number], tuple(size - (size >> 63 << 64) for size in shape)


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
            name, result = _small(op.attributes)[3], _small(op.result)
        elif op.kind == "1.data" and _attribute(op.flags, "persistable", [{}])[0].get("D"):
            name, result = _attribute(op.attributes, "name", None), _small(op.result)[0]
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
