"""Paddle's tensor stream: records end to end, with no names, index or padding."""

import functools
import itertools
import math
import os
import struct
from collections.abc import Iterator, Mapping, Sequence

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
from tensorhaul._formats.diagnosis import diagnose
from tensorhaul._formats.paddle import COMBINED, RECORD, paddle_program
from tensorhaul._formats.paddle.paddle_program import MAX_DESCRIPTION, PADDLE_RANK, Described
from tensorhaul._formats.pickle.stand_ins import COMMON
from tensorhaul._formats.pickle.unpickler import Unpickler
from tensorhaul._formats.stored_tensor import ByteSource, StoredTensor

MAX_RECORDS = 2_000_000
_HEAD = struct.Struct("<IQIi")  # two versions around the count of LoD levels; descriptor's length
_PROGRAMS = (".json", ".pdmodel")


def parse(reader: ByteSource, context: Context) -> Table:
    file, records = reader.name, list(_records(reader))
    names, base, notes = context.names, os.path.basename(file), list[str]()
    has_suffix = base.lower().endswith(".pdiparams")
    alone = len(records) == 1 and context.folder is not None and not has_suffix
    if names is None and (base in COMBINED or not alone) and (found := _program(context)):
        program, expected = found
        fault = _disagreement(expected, [(dtype, shape) for dtype, shape, _ in records])
        cause = f"it disagrees with {printable(program)}: {fault}."
        if fault and has_suffix:
            raise bad_file(
                file, f"{cause} Use the program that was exported with it, or pass names=."
            )
        names = None if fault else list(expected)
        notes += [f"{cause} So no names come from that."] if fault else []
    if names is None:
        names = [base] if alone else [str(number) for number in range(len(records))]
    elif len(names) != len(records):
        left = "; the bytes of the others would be left over" if len(names) < len(records) else ""
        raise bad_file(file, f"it has {len(records)} tensors, but names= gives {len(names)}{left}.")
    info = {
        name: StoredTensor(name, dtype, shape, math.prod(shape) * dtype.bits // 8, file, offset)
        if isinstance(dtype, DType)
        else unsupported_tensor(name, dtype, shape, file)
        for name, (dtype, shape, offset) in zip(names, records, strict=True)
    }
    model_names = functools.partial(_layers_names, context)
    return Table(info, None, reader.size or 0, notes=notes, model_names=model_names)


def _layers_names(context: Context) -> dict[str, str]:
    """The keys of the layer's state dict, which Paddle 2 records for each internal name."""
    if context.folder is None or not (file := context.folder.find(f"{context.file}.info")):
        return {}
    records = Unpickler(file, COMMON).load()
    names = {
        internal: record.get("structured_name")
        for internal, record in (records.items() if type(records) is dict else ())
        if type(record) is dict
    }
    return {internal: name for internal, name in names.items() if isinstance(name, str)}


@functools.lru_cache(maxsize=64)  # a model's layers repeat a few shapes
def _describe(descriptor: bytes) -> tuple[DType | str, Shape, int]:
    dtype, shape = paddle_program.describe(memoryview(descriptor), itertools.count())
    if min(shape, default=0) < 0 or shape_overflows(shape):
        raise ValueError("it has an impossible shape")
    return dtype, shape, math.prod(shape)


def _records(reader: ByteSource) -> Iterator[tuple[DType | str, Shape, int]]:
    file, size, position = reader.name, reader.size or 0, 0

    def damaged(cause: str) -> Exception:
        start = b"" if position else reader.read(0, 4096)
        known = None if position or RECORD.match(start) else diagnose(start)
        where = f"the record at byte {position}, or what is left over there,"
        return bad_file(file, known or f"{where} {cause}. Download or export the file again.")

    window, base = b"", 0  # small records share a read
    for _ in range(MAX_RECORDS):
        if len(head := window[position - base : position - base + 256]) < 256:
            window, base = reader.read(position, 4096), position
            head = window[:256]
        if len(head) < _HEAD.size:
            raise damaged("is cut off")
        outer, levels, inner, length = _HEAD.unpack_from(head)
        if not outer and 0 < levels < 64:
            raise UnsupportedError(
                f"{printable(file)}: the record at byte {position} has LoD levels, which other "
                "formats cannot hold; load it with Paddle, and save the levels as tensors"
            )
        if outer or levels or inner or not 0 < length <= MAX_DESCRIPTION:
            raise damaged("is not a Paddle tensor")
        descriptor = head[_HEAD.size : _HEAD.size + length]
        if len(descriptor) < length:
            descriptor = reader.read(position + _HEAD.size, length)
        try:
            dtype, shape, count = _describe(descriptor)
        except (LookupError, TypeError, ValueError) as error:
            raise damaged(f"has a bad or cut off description: {error}") from None
        start = position + _HEAD.size + length
        end = start + count * (dtype if isinstance(dtype, DType) else OtherDType(dtype)).bits // 8
        if end > size:
            raise damaged(f"is cut off: it ends at {end}, and the file at {size}")
        yield dtype, shape, start
        position = end
        if position == size:
            return
    raise bad_file(file, f"it is over the limit of {MAX_RECORDS} tensors.")


def _program(context: Context) -> tuple[str, dict[str, Described]] | None:
    stem, suffix = os.path.splitext(context.file)
    names = [stem + other for other in _PROGRAMS]
    if suffix.lower() != ".pdiparams":
        names = [COMBINED[context.file]] if context.file in COMBINED else []
        names.append("__model__")
    for name in dict.fromkeys(names):
        program = None if context.folder is None else context.folder.find(name)
        if program is not None and (found := paddle_program.parameters(program)) is not None:
            return program.name, found
    return None


def _disagreement(expected: dict[str, Described], found: Sequence[Described]) -> str | None:
    if len(expected) != len(found):
        return f"the program has {len(expected)} parameters, not {len(found)}"
    for (name, (dtype, shape)), actual in zip(expected.items(), found, strict=True):
        sizes = zip(shape, actual[1], strict=False)
        if (
            dtype != actual[0]
            or len(shape) != len(actual[1])
            or any(-1 != a != b for a, b in sizes)
        ):
            return f"the program's {quote(name)} is {dtype} {shape}, not {actual[0]} {actual[1]}"
    return None


def _order(tensors: Sequence[TensorOutline]) -> list[int]:
    """Paddle's order is that of the names as strings. Positions stand for themselves."""
    names = [tensor.name for tensor in tensors]
    positional = set(names) == {str(number) for number in range(len(names))}
    return sorted(range(len(names)), key=lambda i: (len(names[i]) * positional, names[i]))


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
        is_export = context.file.lower().endswith(".pdiparams") or context.file in COMBINED
        if not is_export or (found := _program(context)) is None:
            if _order(tensors) != list(range(len(tensors))):
                warn(
                    "a Paddle tensor stream holds no names, and its records go in the order of the "
                    "sorted names; load it beside its program, or with names=sorted(names)"
                )
            return
        program, expected = found
        ordered = [tensors[i] for i in _order(tensors)]
        fault = _disagreement(expected, [(tensor.dtype, tensor.shape) for tensor in ordered])
        strangers = [
            t.name for i, t in enumerate(ordered) if t.name not in expected and t.name != str(i)
        ]
        if fault or strangers:
            fault = f"the program has no {listing(strangers)}" if strangers else fault
            raise ValueError(
                f"the tensors do not fit {printable(program)}: {fault}. Save them under another "
                "name, or remove the program first."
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
            descriptor = b"\x08" + paddle_program.varint(paddle_program.NUMBERS[tensor.dtype])
            descriptor += b"".join(b"\x10" + paddle_program.varint(size) for size in tensor.shape)
            parts += [_HEAD.pack(0, 0, 0, len(descriptor)) + descriptor, number]
        return parts
