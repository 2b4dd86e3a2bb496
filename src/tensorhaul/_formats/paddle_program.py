"""The parameters that a Paddle program lists, and the protobuf that it shares with the data."""

from collections.abc import Iterator
from typing import Any

import msgspec

from tensorhaul._dtypes import DType
from tensorhaul._formats.base import Reader, bad_file
from tensorhaul._tensors import Shape
from tensorhaul._text import printable

MAX_PROGRAM = 100_000_000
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


def _fields(data: memoryview) -> Iterator[tuple[int, Any]]:
    at = 0
    while at < len(data):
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


def describe(descriptor: memoryview) -> Described:
    """A `TensorDesc`. Raises ValueError, LookupError or TypeError if it is not one."""
    number, shape = None, []
    for field, value in _fields(descriptor):
        if field == 1:
            number = int(value) if isinstance(value, int) else None
        elif field == 2 and isinstance(value, int):
            shape.append(value)
        elif field == 2:
            at = 0
            while at < len(value) and len(shape) < 100:
                size, at = _varint(value, at)
                shape.append(size)
    if number not in _BY_NUMBER:
        raise ValueError(f"its dtype, {number}, is unknown")
    return _BY_NUMBER[number], tuple(size - (size >> 63 << 64) for size in shape)


def parameters(program: Reader) -> dict[str, Described] | None:
    """By name, in the order of their records. None if the file is JSON of another kind."""
    if (program.size or 0) > MAX_PROGRAM:
        raise bad_file(program.name, f"it is over the limit of {MAX_PROGRAM} bytes for a program.")
    data = program.read(0, MAX_PROGRAM)
    try:
        if not program.name.endswith(".json"):
            return dict(sorted(_from_protobuf(memoryview(data))))
        document = msgspec.json.decode(data)
        if not isinstance(document, dict) or "program" not in document:
            return None
        return dict(sorted(_from_json(document["program"])))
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


def _from_json(program: Any) -> Iterator[tuple[str, Described]]:
    for op in program["regions"][0]["blocks"][0]["ops"]:
        if op["#"] == "p" and op["OA"][0]:
            name, result = op["A"][3], op["O"]
        elif op["#"] == "1.data" and _attribute(op.get("OA", ()), "persistable", [{}])[0].get("D"):
            name, result = _attribute(op["A"], "name", None), op["O"][0]
        else:
            continue
        dtype, shape = result["TT"]["D"][:2]
        if not isinstance(name, str) or not all(type(size) is int for size in shape):
            raise TypeError("a parameter has no name or no shape")
        yield name, (_BY_NAME[dtype["#"]], tuple(shape))


def _attribute(attributes: Any, name: str, default: Any) -> Any:
    return next((item["AT"]["D"] for item in attributes if item["N"] == name), default)


def _from_protobuf(program: memoryview) -> Iterator[tuple[str, Described]]:
    for block in (value for field, value in _fields(program) if field == 1):
        for variable in (dict(_fields(value)) for field, value in _fields(block) if field == 3):
            kind = dict(_fields(variable[2]))
            if variable.get(3) and kind[1] == _DENSE_TENSOR:
                yield str(variable[1], "utf-8"), describe(dict(_fields(kind[3]))[1])
