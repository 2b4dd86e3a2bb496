"""Paddle's tensor stream: records end to end, with no names, index or padding."""

import functools
import itertools
import math
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import listing, printable, quote, warn
from tensorhaul._common.values.dtypes import DType, OtherDType
from tensorhaul._common.values.tensors import Shape, shape_overflows
from tensorhaul._formats.base import (
    Context,
    FormatWriter,
    Layout,
    Table,
    TensorOutline,
    bad_file,
    unsupported_tensor,
)
from tensorhaul._formats.diagnosis import PADDLE_RECORD, diagnose
from tensorhaul._formats.paddle import paddle_program
from tensorhaul._formats.paddle.paddle_program import MAX_DESCRIPTION, PADDLE_RANK, Described
from tensorhaul._formats.pickle.stand_ins import COMMON
from tensorhaul._formats.pickle.unpickler import Unpickler
from tensorhaul._formats.stored_tensor import ByteSource, StoredTensor

MAX_RECORDS = 2_000_000
_HEAD = struct.Struct("<IQIi")  # two versions around the count of LoD levels; descriptor's length
_PROGRAMS = (".json", ".pdmodel")
# Older exports that hold all parameters in one file, and the name of each one's program.
_COMBINED = {"__params__": "__model__", "params": "model"}
_RECORD_ROOM = 256  # bytes that hold a record's head and any usual descriptor


class _Program(NamedTuple):
    """The program that was exported with a stream, and gives its tensors their names."""

    file: str
    parameters: dict[str, Described]  # in the order of their records


def parse(reader: ByteSource, context: Context) -> Table:
    file = reader.name
    records = list(_records(reader))
    names = context.names
    notes: list[str] = []
    if names is None:
        names, notes = _find_names(file, [(dtype, shape) for dtype, shape, _ in records], context)
    elif len(names) != len(records):
        cause = f"it has {len(records)} tensors, but names= gives {len(names)}"
        if len(names) < len(records):
            cause += "; the bytes of the others would be left over"
        raise bad_file(file, f"{cause}.")
    tensors = {}
    for name, (dtype, shape, offset) in zip(names, records, strict=True):
        if isinstance(dtype, DType):
            nbytes = math.prod(shape) * dtype.bits // 8
            tensors[name] = StoredTensor(name, dtype, shape, nbytes, file, offset)
        else:
            tensors[name] = unsupported_tensor(name, dtype, shape, file)
    model_names = functools.partial(_state_dict_keys, context)
    return Table(
        tensors, metadata=None, size=reader.size or 0, notes=notes, model_names=model_names
    )


def _find_names(
    file: str, records: Sequence[Described], context: Context
) -> tuple[list[str], list[str]]:
    """The records' names, and notes to warn of.

    They come from the program, or else from the name of one variable's file, or else are positions.
    """
    base = os.path.basename(file)
    has_suffix = base.lower().endswith(".pdiparams")
    is_one_variable = len(records) == 1 and context.folder is not None and not has_suffix
    program = None
    if base in _COMBINED or not is_one_variable:
        program = _find_program(context)
    notes = []
    if program is not None:
        fault = _disagreement(program.parameters, records)
        if fault is None:
            return list(program.parameters), []
        cause = f"it disagrees with {printable(program.file)}: {fault}."
        if has_suffix:
            cure = "Use the program that was exported with it, or pass names=."
            raise bad_file(file, f"{cause} {cure}")
        notes.append(f"{cause} So no names come from that.")
    if is_one_variable:
        return [base], notes
    return [str(number) for number in range(len(records))], notes


def _state_dict_keys(context: Context) -> dict[str, str]:
    """The keys of the layer's state dict, which Paddle 2 records for each internal name."""
    if context.folder is None:
        return {}
    file = context.folder.find(f"{context.file}.info")
    if not file:
        return {}
    records = Unpickler(file, COMMON).load()
    if type(records) is not dict:
        return {}
    keys = {}
    for internal_name, record in records.items():
        if type(record) is dict and isinstance(record.get("structured_name"), str):
            keys[internal_name] = record["structured_name"]
    return keys


@functools.lru_cache(maxsize=64)  # a model's layers repeat a few shapes
def _describe(descriptor: bytes) -> tuple[DType | str, Shape, int]:
    """The dtype, the shape and the number of values that a record's descriptor gives."""
    dtype, shape = paddle_program.describe(memoryview(descriptor), itertools.count())
    if min(shape, default=0) < 0 or shape_overflows(shape):
        raise ValueError("it has an impossible shape")
    return dtype, shape, math.prod(shape)


def _records(reader: ByteSource) -> Iterator[tuple[DType | str, Shape, int]]:
    """Check each record, and give its dtype, its shape and the offset of its data."""
    size = reader.size or 0
    position = 0
    window = b""  # small records share a read
    window_start = 0
    for _ in range(MAX_RECORDS):
        at = position - window_start
        head = window[at : at + _RECORD_ROOM]
        if len(head) < _RECORD_ROOM:
            window = reader.read(position, 4096)
            window_start = position
            head = window[:_RECORD_ROOM]
        if len(head) < _HEAD.size:
            raise _damaged(reader, position, "is cut off")

        version, lod_levels, tensor_version, length = _HEAD.unpack_from(head)
        if version == 0 and 0 < lod_levels < 64:
            raise UnsupportedError(
                f"{printable(reader.name)}: the record at byte {position} has LoD levels, which "
                "other formats cannot hold; load it with Paddle, and save the levels as tensors"
            )
        if version or lod_levels or tensor_version or not 0 < length <= MAX_DESCRIPTION:
            raise _damaged(reader, position, "is not a Paddle tensor")

        descriptor = head[_HEAD.size : _HEAD.size + length]
        if len(descriptor) < length:
            descriptor = reader.read(position + _HEAD.size, length)
        try:
            dtype, shape, count = _describe(descriptor)
        except (LookupError, TypeError, ValueError) as error:
            raise _damaged(reader, position, f"has a bad or cut off description: {error}") from None

        bits = dtype.bits if isinstance(dtype, DType) else OtherDType(dtype).bits
        start = position + _HEAD.size + length
        end = start + count * bits // 8
        if end > size:
            cause = f"is cut off: it ends at {end}, and the file at {size}"
            raise _damaged(reader, position, cause)
        yield dtype, shape, start
        position = end
        if position == size:
            return
    raise bad_file(reader.name, f"it is over the limit of {MAX_RECORDS} tensors.")


def _damaged(reader: ByteSource, position: int, cause: str) -> Exception:
    """The error for a bad record. If it is the first, the file may be of another kind."""
    if position == 0:
        start = reader.read(0, 4096)
        if not PADDLE_RECORD.match(start) and (diagnosis := diagnose(start)):
            return bad_file(reader.name, diagnosis)
    where = f"the record at byte {position}, or what is left over there,"
    return bad_file(reader.name, f"{where} {cause}. Download or export the file again.")


def _find_program(context: Context) -> _Program | None:
    """The program beside a stream, if there is one."""
    if context.folder is None:
        return None
    stem, suffix = os.path.splitext(context.file)
    if suffix.lower() == ".pdiparams":
        names = [stem + program_suffix for program_suffix in _PROGRAMS]
    elif context.file in _COMBINED:
        names = [_COMBINED[context.file], "__model__"]
    else:
        names = ["__model__"]
    for name in dict.fromkeys(names):
        source = context.folder.find(name)
        if source is None:
            continue
        parameters = paddle_program.parameters(source)
        if parameters is not None:
            return _Program(source.name, parameters)
    return None


def _disagreement(expected: dict[str, Described], found: Sequence[Described]) -> str | None:
    """How the records differ from a program's parameters, in which -1 fits any size."""
    if len(expected) != len(found):
        return f"the program has {len(expected)} parameters, not {len(found)}"
    for name, (found_dtype, found_shape) in zip(expected, found, strict=True):
        dtype, shape = expected[name]
        shape_fits = len(shape) == len(found_shape) and all(
            size in (-1, found_size) for size, found_size in zip(shape, found_shape, strict=True)
        )
        if dtype != found_dtype or not shape_fits:
            return (
                f"the program's {quote(name)} is {dtype} {shape}, not {found_dtype} {found_shape}"
            )
    return None


def _order(tensors: Sequence[TensorOutline]) -> list[int]:
    """The tensors' positions in Paddle's order, which is that of the names as strings.

    If the names are just "0", "1" and so on, they go in the order of those numbers.
    """
    names = [tensor.name for tensor in tensors]
    positions = range(len(names))
    if set(names) == {str(position) for position in positions}:
        return sorted(positions, key=lambda position: int(names[position]))
    return sorted(positions, key=lambda position: names[position])


class PdiparamsWriter(FormatWriter):
    writes_loose_files = True

    def check(self, tensor: TensorOutline) -> None:
        if shape_overflows(tensor.shape):
            raise UnsupportedError("its shape is too large for Paddle; save it as safetensors")
        if tensor.dtype not in paddle_program.NUMBERS or len(tensor.shape) > PADDLE_RANK:
            raise UnsupportedError(
                f"Paddle has no {tensor.dtype} of rank {len(tensor.shape)}; save it as safetensors"
            )

    def check_fit(self, tensors: Sequence[TensorOutline], context: Context) -> None:
        """Refuse to put tensors beside a program that would then no longer run."""
        is_export = context.file.lower().endswith(".pdiparams") or context.file in _COMBINED
        program = _find_program(context) if is_export else None
        if program is None:
            if _order(tensors) != list(range(len(tensors))):
                warn(
                    "a Paddle tensor stream holds no names, and its records go in the order of the "
                    "sorted names; load it beside its program, or with names=sorted(names)"
                )
            return
        ordered = [tensors[position] for position in _order(tensors)]
        unknown = [
            tensor.name
            for position, tensor in enumerate(ordered)
            if tensor.name not in program.parameters and tensor.name != str(position)
        ]
        fault = _disagreement(
            program.parameters, [(tensor.dtype, tensor.shape) for tensor in ordered]
        )
        if unknown:
            fault = f"the program has no {listing(unknown)}"
        if fault:
            raise ValueError(
                f"the tensors do not fit {printable(program.file)}: {fault}. Save them under "
                "another name, or remove the program first."
            )

    def layout(
        self, tensors: Sequence[TensorOutline], metadata: Mapping[str, str] | None
    ) -> Layout:
        if not tensors:
            raise ValueError("there is nothing to save, and a Paddle tensor stream cannot be empty")
        if len(tensors) > MAX_RECORDS:
            raise ValueError(
                f"a tensor stream holds up to {MAX_RECORDS} tensors; save as safetensors"
            )
        parts: list[bytes | int] = []
        for number in _order(tensors):
            tensor = tensors[number]
            # A protobuf, in which field 1 is the dtype and field 2 is each size.
            descriptor = b"\x08" + paddle_program.varint(paddle_program.NUMBERS[tensor.dtype])
            descriptor += b"".join(b"\x10" + paddle_program.varint(size) for size in tensor.shape)
            parts += [_HEAD.pack(0, 0, 0, len(descriptor)) + descriptor, number]
        return parts
