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
    file = reader.name
    size = reader.size
    start = reader.read(0, 8 if size is None else _FIRST_READ)
    header = _read_header(reader, start)
    data_start = 8 + len(header)
    with paused_collector(len(header) > 1 << 20):
        entries, metadata = _decode_usual(header) or _decode_any(header, file, start)
        del header  # it may be large
        end = data_start + _check_data(entries, file)
    tensors = _Tensors(entries, file, data_start)
    if size is None or size == end:
        return Table(tensors, metadata, end)
    if size < end or not drops_trailing:
        raise wrong_size(file, end, size)
    return Table(tensors, metadata, end, faults=[trailing_fault(reader, end)])


def _read_header(reader: ByteSource, start: bytes) -> bytes:
    """The whole JSON text, given the file's first bytes."""
    file = reader.name
    size = reader.size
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
    return header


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
    """Decode entry by entry, so that a fault is found and named. `start` is the file's."""
    entries: dict[str, Entry] = {}
    metadata = None
    seen_metadata = False
    name = ""  # of the entry being decoded
    try:
        header.decode()  # raises unless it is UTF-8
        for key, value in _decode_fields(header).items():
            name = key.text
            if name in entries or (name == METADATA and seen_metadata):
                cause = f"the header has a duplicate name, {quote(name)}. {_DAMAGED}"
                raise bad_file(file, cause, Fault.JSON)
            if name == METADATA:
                metadata = _decode_metadata(value)
                seen_metadata = True
            else:
                entries[name] = _decode_odd_entry(bytes(value))
    except UnicodeDecodeError as error:
        cause = f"the header is not UTF-8 at byte {error.start}. {_DAMAGED}"
        raise bad_file(file, diagnose(start) or cause, Fault.UTF8) from None
    except (msgspec.DecodeError, RecursionError) as error:
        what = f"the header's entry {quote(name)}" if name else "the header's JSON"
        cause = f"{what} is not valid: {printable(str(error)[:300])}. {_DAMAGED}"
        raise bad_file(file, diagnose(start) or cause, Fault.JSON) from None
    return entries, metadata


def _decode_fields(text: bytes) -> dict[_Key, msgspec.Raw]:
    """An object's keys, duplicates included, with their values still as text."""
    if len(text) <= json_outline.LARGE:
        return _decode_few_fields(text)
    counter = itertools.count()

    def key(kind: type, name: Any) -> _Key:
        if next(counter) == MAX_KEYS:
            raise ValueError(f"it is over the limit of {MAX_KEYS} keys")
        return _Key(kind, name)

    return msgspec.json.decode(text, type=dict[_Key, msgspec.Raw], dec_hook=key)


def _decode_odd_entry(text: bytes) -> Entry:
    """Decode one entry, after the checks that the decoder does not make, or makes too late."""
    # A short text of just four strings and no minus sign cannot fail them.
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
    prod = math.prod  # these are local for speed, as the loop runs for each tensor
    bits = BITS
    begins = []
    ends = [0]
    any_empty = False
    for entry in entries.values():
        begin, end = entry.data_offsets
        if prod(entry.shape) * bits[entry.dtype] != (end - begin) * 8 or begin == end:
            is_rightly_empty = begin == end and 0 in entry.shape and not overflows(entry)
            if not is_rightly_empty:
                name = next(name for name in entries if entries[name] is entry)
                raise _bad_size(file, name, entry)
            any_empty = True
        begins.append(begin)
        ends.append(end)
    # Ranges that are not empty tile exactly if each begins where one other ends.
    begins.sort()
    ends.sort()
    size = ends.pop()
    if any_empty or begins != ends:
        _check_tiling(entries, file)
    return size


def _check_tiling(entries: dict[str, Entry], file: str) -> None:
    """Go through the tensors in the data's order, and raise for the first hole or overlap."""
    cursor = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        begin, end = entry.data_offsets
        if begin != cursor:
            what = "leaves a hole before it" if begin > cursor else "overlaps the one before"
            cause = f"tensor {quote(name)} starts at {begin}, not {cursor}, and {what}."
            raise bad_file(file, f"{cause} {_DAMAGED}", Fault.OFFSET, name)
        cursor = end


class _Tensors(Mapping[str, StoredTensor]):
    """Makes each `StoredTensor` when it is asked for; most callers want few."""

    __slots__ = ("_base", "_entries", "_file")

    def __init__(self, entries: dict[str, Entry], file: str, base: int) -> None:
        self._entries = entries
        self._file = file
        self._base = base

    def __getitem__(self, name: str) -> StoredTensor:
        entry = self._entries[name]
        begin, end = entry.data_offsets
        return StoredTensor(
            name, entry.dtype, entry.shape, end - begin, self._file, self._base + begin
        )

    def values(self) -> list[StoredTensor]:  # type: ignore[override]
        """All of them, as `__getitem__` makes them but without a call for each."""
        file = self._file
        base = self._base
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
    """Whether the sizes other than 0 make 2**63 bytes or more, at a byte a value at least."""
    return math.prod(size for size in entry.shape if size) * max(8, entry.dtype.bits) >= 1 << 66


def _bad_size(file: str, name: str, entry: Entry) -> FormatError:
    begin, end = entry.data_offsets
    bits = math.prod(entry.shape) * entry.dtype.bits
    if end < begin:
        cause = f"ends at {end}, before it starts"
        fault = Fault.OFFSET
    elif overflows(entry) or bits >> 64:
        cause = "has a size that overflows"
        fault = Fault.OVERFLOW
    elif bits % 8:
        cause = f"takes {bits} bits, which are not whole bytes"
        fault = Fault.PARTIAL_BYTE
    else:
        cause = f"takes {bits // 8} bytes, but its offsets span {end - begin}"
        fault = Fault.SHAPE
    what = f"tensor {quote(name)} ({entry.dtype}, shape {quote(entry.shape)})"
    return bad_file(file, f"{what} {cause}. {_DAMAGED}", fault, name)
