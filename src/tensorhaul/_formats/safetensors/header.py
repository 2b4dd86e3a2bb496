"""Reads and checks a safetensors header."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import msgspec
import numpy as np

from tensorhaul._common.runtime.host_memory import paused_collector
from tensorhaul._common.text.errors import Fault, FormatError
from tensorhaul._common.text.messages import printable, quote
from tensorhaul._common.values.dtypes import BITS, DType
from tensorhaul._common.values.tensors import MAX_RANK
from tensorhaul._formats import json_outline
from tensorhaul._formats.base import Table, TensorOutline, bad_file, trailing_fault, wrong_size
from tensorhaul._formats.diagnosis import diagnose
from tensorhaul._formats.stored_tensor import ByteSource, StoredTensor

MAX_HEADER = 100_000_000
MAX_KEYS = 2_000_000  # more tensors than the longest header can describe
METADATA = "__metadata__"
_FIRST_READ = 16 << 10
_DAMAGED = "The file is damaged or its writer is faulty; download or save it again."
_Size = Annotated[int, msgspec.Meta(ge=0)]


class Entry(msgspec.Struct, gc=False):
    dtype: DType
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=MAX_RANK)]
    data_offsets: tuple[_Size, _Size]


class _Key:
    """An object's key that equals no other, so that decoding keeps duplicates."""

    __slots__ = ("text",)

    def __init__(self, _type: type, text: Any) -> None:
        self.text: str = text


_decode_entries = msgspec.json.Decoder(dict[str, Entry]).decode
_decode_entry = msgspec.json.Decoder(Entry).decode
_decode_metadata = msgspec.json.Decoder(dict[str, str] | None).decode
_decode_few_fields = msgspec.json.Decoder(dict[_Key, msgspec.Raw], dec_hook=_Key).decode
_LEADING_METADATA = re.compile(
    rb'\{"__metadata__":(null|\{(?:[^"{}]++|"(?:[^"\\]++|\\.)*+")*+\}),(?=")'
)
_NEGATIVE_ZERO = re.compile(rb"-0\s*[,\]]")


def parse(reader: ByteSource, drops_trailing: bool = False) -> Table:
    """Read and check a header. A file that passes has every tensor inside its bounds."""
    file, size = reader.name, reader.size
    start = reader.read(0, 8 if size is None else _FIRST_READ)
    length = int.from_bytes(start[:8], "little")
    if len(start) < 8:
        cause = diagnose(start) or f"the file is cut off after {len(start)} bytes. {_DAMAGED}"
        raise bad_file(file, cause, Fault.HEADER_TOO_SMALL)
    if length > MAX_HEADER:
        cause = diagnose(start + reader.read(len(start), 1024)) or (
            f"its header would have {length} bytes, over the limit of {MAX_HEADER}. "
            "It is probably not a safetensors file; check what wrote it."
        )
        raise bad_file(file, cause, Fault.HEADER_TOO_LARGE)

    header = start[8 : 8 + length]
    if len(header) < length and (size is None or 8 + length <= size):
        header = reader.read(8, length)
    if len(header) < length:
        cause = diagnose(start + header) or (
            f"the file is cut off inside its header: it should have over {8 + length} bytes "
            f"but has {size or 8 + len(header)}. Download or copy it again."
        )
        raise bad_file(file, cause, Fault.HEADER_LENGTH)

    with paused_collector(length > 1 << 20):
        entries, metadata = _decode_usual(header) or _decode_any(header, file, start)
        del header
        end = 8 + length + _check_data(entries, file)
    tensors = _Tensors(entries, file, 8 + length)
    if size is None or size == end:
        return Table(tensors, metadata, end)
    if size < end or not drops_trailing:
        raise wrong_size(file, end, size)
    return Table(tensors, metadata, end, faults=[trailing_fault(reader, end)])


_Decoded = tuple[dict[str, Entry], dict[str, str] | None]


def _decode_usual(header: bytes) -> _Decoded | None:
    """Decode, in one call, what most writers write; None for anything else."""
    # The decoder builds a whole list before it checks its length.
    if json_outline.has_long_list(header):
        return None
    if b"-" in header and _NEGATIVE_ZERO.search(header):  # which the decoder takes for 0
        return None
    metadata = None
    try:
        if leading := _LEADING_METADATA.match(header):
            metadata = _decode_metadata(leading[1])
            header = b"{" + memoryview(header)[leading.end() :]
        entries = _decode_entries(header)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    # An entry is five strings. Any further quote may be a duplicate that the decoder dropped.
    if (
        np.count_nonzero(np.frombuffer(header, np.uint8) == ord('"')) != 10 * len(entries)
        or METADATA in entries
    ):
        return None
    return entries, metadata


def _decode_any(header: bytes, file: str, start: bytes) -> _Decoded:
    entries: dict[str, Entry] = {}
    metadata, seen_metadata, where = None, False, ""
    try:
        header.decode()
        for key, value in _decode_fields(header).items():
            name = key.text
            where = name
            if name in entries or (name == METADATA and seen_metadata):
                cause = f"the header has a duplicate name, {quote(name)}. {_DAMAGED}"
                raise bad_file(file, cause, Fault.JSON)
            if name == METADATA:
                metadata, seen_metadata = _decode_metadata(value), True
            else:
                entries[name] = _decode_odd_entry(bytes(value))
    except UnicodeDecodeError as error:
        cause = f"the header is not UTF-8 at byte {error.start}. {_DAMAGED}"
        raise bad_file(file, diagnose(start) or cause, Fault.UTF8) from None
    except (msgspec.DecodeError, RecursionError) as error:
        what = f"the header's entry {quote(where)}" if where else "the header's JSON"
        cause = f"{what} is not valid: {printable(str(error)[:300])}. {_DAMAGED}"
        raise bad_file(file, diagnose(start) or cause, Fault.JSON) from None
    return entries, metadata


def _decode_fields(text: bytes) -> dict[_Key, msgspec.Raw]:
    if len(text) <= json_outline.LARGE:
        return _decode_few_fields(text)
    counter = itertools.count()

    def key(kind: type, name: Any) -> _Key:
        if next(counter) == MAX_KEYS:
            raise ValueError(f"it is over the limit of {MAX_KEYS} keys")
        return _Key(kind, name)

    return msgspec.json.decode(text, type=dict[_Key, msgspec.Raw], dec_hook=key)


def _decode_odd_entry(text: bytes) -> Entry:
    if len(text) > 2 * MAX_RANK or text.count(b'"') != 8 or b"-" in text:
        fields = _decode_fields(text)
        names = [key.text for key in fields]
        for name in Entry.__struct_fields__:
            if names.count(name) > 1:
                raise msgspec.ValidationError(f"duplicate field `{name}`")
        for key, value in fields.items():
            if key.text == "shape" and bytes(value).count(b",") >= MAX_RANK:
                raise msgspec.ValidationError(f"its rank is over the limit of {MAX_RANK}")
            if key.text in ("shape", "data_offsets") and b"-" in bytes(value):
                raise msgspec.ValidationError(f"a negative number in `{key.text}`")
    return _decode_entry(text)


def _check_data(entries: dict[str, Entry], file: str) -> int:
    """Check that sizes fit shapes and that the tensors tile the data; give the data's size."""
    prod, bits = math.prod, BITS
    begins, ends, any_empty = [], [0], False
    for entry in entries.values():
        begin, end = entry.data_offsets
        if prod(entry.shape) * bits[entry.dtype] != (end - begin) * 8 or begin == end:
            if begin != end or 0 not in entry.shape or overflows(entry):
                raise _bad_size(file, next(n for n in entries if entries[n] is entry), entry)
            any_empty = True
        begins.append(begin)
        ends.append(end)
    # Ranges that are not empty tile exactly if each begins where one other ends.
    begins.sort()
    ends.sort()
    size = ends.pop()
    if any_empty or begins != ends:
        cursor = 0
        for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
            begin, end = entry.data_offsets
            if begin != cursor:
                what = "leaves a hole before it" if begin > cursor else "overlaps the one before"
                cause = f"tensor {quote(name)} starts at {begin}, not {cursor}, and {what}."
                raise bad_file(file, f"{cause} {_DAMAGED}", Fault.OFFSET, name)
            cursor = end
    return size


class _Tensors(Mapping[str, StoredTensor]):
    """Makes each `StoredTensor` when it is asked for; most callers want few."""

    __slots__ = ("_base", "_entries", "_file")

    def __init__(self, entries: dict[str, Entry], file: str, base: int) -> None:
        self._entries, self._file, self._base = entries, file, base

    def __getitem__(self, name: str) -> StoredTensor:
        entry = self._entries[name]
        begin, end = entry.data_offsets
        return StoredTensor(
            name, entry.dtype, entry.shape, end - begin, self._file, self._base + begin
        )

    def values(self) -> list[StoredTensor]:  # type: ignore[override]
        file, base = self._file, self._base  # as above, without a call for each
        return [
            StoredTensor(name, entry.dtype, entry.shape, end - begin, file, base + begin)
            for name, entry in self._entries.items()
            for begin, end in [entry.data_offsets]
        ]

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def overflows(entry: Entry | TensorOutline) -> bool:
    return math.prod(size for size in entry.shape if size) * max(8, entry.dtype.bits) >= 1 << 66


def _bad_size(file: str, name: str, entry: Entry) -> FormatError:
    begin, end = entry.data_offsets
    bits = math.prod(entry.shape) * entry.dtype.bits
    if end < begin:
        cause, fault = f"ends at {end}, before it starts", Fault.OFFSET
    elif overflows(entry) or bits >> 64:
        cause, fault = "has a size that overflows", Fault.OVERFLOW
    elif bits % 8:
        cause, fault = f"takes {bits} bits, which are not whole bytes", Fault.PARTIAL_BYTE
    else:
        cause, fault = f"takes {bits // 8} bytes, but its offsets span {end - begin}", Fault.SHAPE
    what = f"tensor {quote(name)} ({entry.dtype}, shape {quote(entry.shape)})"
    return bad_file(file, f"{what} {cause}. {_DAMAGED}", fault, name)
