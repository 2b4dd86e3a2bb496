"""The safetensors format: a u64 length, a JSON header, and data that the header fully covers."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from tensorhaul._dtypes import BITS, DType
from tensorhaul._formats import json_outline
from tensorhaul._formats.base import Context, Declared, Layout, Reader, Table, bad_file, wrong_size
from tensorhaul._formats.diagnosis import diagnose
from tensorhaul._memory import paused_collector
from tensorhaul._tensors import MAX_RANK, TensorInfo
from tensorhaul._text import option, printable, quote
from tensorhaul.errors import FormatError, UnsupportedError

MAX_HEADER = 100_000_000
MAX_KEYS = 2_000_000  # more tensors than the longest header can describe
METADATA = "__metadata__"
# A large file's header is padded to this, so that its data can be written before the header
# is known and still land where a save of the same tensors in one go would put it.
HEADER_BLOCK = 64 << 10
_LARGE = 16 << 20

_FIRST_READ = 16 << 10
_DAMAGED = "The file is damaged or its writer is faulty; download or save it again."
_Size = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct, gc=False):
    dtype: DType
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=MAX_RANK)]
    data_offsets: tuple[_Size, _Size]


class _Key:
    """An object's key that equals no other, so that decoding keeps duplicates."""

    __slots__ = ("text",)

    def __init__(self, _type: type, text: Any) -> None:
        self.text: str = text


_decode_entries = msgspec.json.Decoder(dict[str, _Entry]).decode
_decode_entry = msgspec.json.Decoder(_Entry).decode
_decode_metadata = msgspec.json.Decoder(dict[str, str] | None).decode
_decode_few_fields = msgspec.json.Decoder(dict[_Key, msgspec.Raw], dec_hook=_Key).decode
_LEADING_METADATA = re.compile(
    rb'\{"__metadata__":(null|\{(?:[^"{}]++|"(?:[^"\\]++|\\.)*+")*+\}),(?=")'
)
_NEGATIVE_ZERO = re.compile(rb"-0\s*[,\]]")


def parse(reader: Reader, context: Context) -> Table:
    """Read and check a header. A file that passes has every tensor inside its bounds."""
    file, size = reader.name, reader.size
    start = reader.read(0, 8 if size is None else _FIRST_READ)
    length = int.from_bytes(start[:8], "little")
    if len(start) < 8:
        cause = diagnose(start) or f"the file is cut off after {len(start)} bytes. {_DAMAGED}"
        raise bad_file(file, cause, "too small")
    if length > MAX_HEADER:
        cause = diagnose(start + reader.read(len(start), 1024)) or (
            f"its header would have {length} bytes, over the limit of {MAX_HEADER}. "
            "It is probably not a safetensors file; check what wrote it."
        )
        raise bad_file(file, cause, "too large")

    header = start[8 : 8 + length]
    if len(header) < length and (size is None or 8 + length <= size):
        header = reader.read(8, length)
    if len(header) < length:
        cause = diagnose(start + header) or (
            f"the file is cut off inside its header: it should have over {8 + length} bytes "
            f"but has {size or 8 + len(header)}. Download or copy it again."
        )
        raise bad_file(file, cause, "length")

    with paused_collector(length > 1 << 20):
        entries, metadata = _decode_usual(header) or _decode_any(header, file, start)
        del header
        end = 8 + length + _check_data(entries, file)
    if size is not None and size != end:
        raise wrong_size(file, end, size)
    return Table(_Infos(entries, file, 8 + length), metadata, end, mappable=True)


_Decoded = tuple[dict[str, _Entry], dict[str, str] | None]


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
    entries: dict[str, _Entry] = {}
    metadata, seen_metadata, where = None, False, ""
    try:
        header.decode()
        for key, value in _decode_fields(header).items():
            name = key.text
            where = name
            if name in entries or (name == METADATA and seen_metadata):
                cause = f"the header has a duplicate name, {quote(name)}. {_DAMAGED}"
                raise bad_file(file, cause, "json")
            if name == METADATA:
                metadata, seen_metadata = _decode_metadata(value), True
            else:
                entries[name] = _decode_odd_entry(bytes(value))
    except UnicodeDecodeError as error:
        cause = f"the header is not UTF-8 at byte {error.start}. {_DAMAGED}"
        raise bad_file(file, diagnose(start) or cause, "utf-8") from None
    except (msgspec.DecodeError, RecursionError) as error:
        what = f"the header's entry {quote(where)}" if where else "the header's JSON"
        cause = f"{what} is not valid: {printable(str(error)[:300])}. {_DAMAGED}"
        raise bad_file(file, diagnose(start) or cause, "json") from None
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


def _decode_odd_entry(text: bytes) -> _Entry:
    if len(text) > 2 * MAX_RANK or text.count(b'"') != 8 or b"-" in text:
        fields = _decode_fields(text)
        names = [key.text for key in fields]
        for name in _Entry.__struct_fields__:
            if names.count(name) > 1:
                raise msgspec.ValidationError(f"duplicate field `{name}`")
        for key, value in fields.items():
            if key.text == "shape" and bytes(value).count(b",") >= MAX_RANK:
                raise msgspec.ValidationError(f"its rank is over the limit of {MAX_RANK}")
            if key.text in ("shape", "data_offsets") and b"-" in bytes(value):
                raise msgspec.ValidationError(f"a negative number in `{key.text}`")
    return _decode_entry(text)


def _check_data(entries: dict[str, _Entry], file: str) -> int:
    """Check that sizes fit shapes and that the tensors tile the data; give the data's size."""
    prod, bits = math.prod, BITS
    begins, ends, any_empty = [], [0], False
    for entry in entries.values():
        begin, end = entry.data_offsets
        if prod(entry.shape) * bits[entry.dtype] != (end - begin) * 8 or begin == end:
            if begin != end or 0 not in entry.shape or _overflows(entry):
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
                raise bad_file(file, f"{cause} {_DAMAGED}", f"offset:{name}")
            cursor = end
    return size


class _Infos(Mapping[str, TensorInfo]):
    """Makes each `TensorInfo` when it is asked for; most callers want few."""

    __slots__ = ("_base", "_entries", "_file")

    def __init__(self, entries: dict[str, _Entry], file: str, base: int) -> None:
        self._entries, self._file, self._base = entries, file, base

    def __getitem__(self, name: str) -> TensorInfo:
        entry = self._entries[name]
        begin, end = entry.data_offsets
        return TensorInfo(
            name, entry.dtype, entry.shape, end - begin, self._file, self._base + begin
        )

    def values(self) -> list[TensorInfo]:  # type: ignore[override]
        file, base = self._file, self._base  # as above, without a call for each
        return [
            TensorInfo(name, entry.dtype, entry.shape, end - begin, file, base + begin)
            for name, entry in self._entries.items()
            for begin, end in [entry.data_offsets]
        ]

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def _overflows(entry: _Entry | Declared) -> bool:
    return math.prod(size for size in entry.shape if size) * max(8, entry.dtype.bits) >= 1 << 66


def _bad_size(file: str, name: str, entry: _Entry) -> FormatError:
    begin, end = entry.data_offsets
    bits = math.prod(entry.shape) * entry.dtype.bits
    if end < begin:
        cause, fault = f"ends at {end}, before it starts", f"offset:{name}"
    elif _overflows(entry) or bits >> 64:
        cause, fault = "has a size that overflows", "overflow"
    elif bits % 8:
        cause, fault = f"takes {bits} bits, which are not whole bytes", "partial byte"
    else:
        cause, fault = f"takes {bits // 8} bytes, but its offsets span {end - begin}", "shape"
    what = f"tensor {quote(name)} ({entry.dtype}, shape {quote(entry.shape)})"
    return bad_file(file, f"{what} {cause}. {_DAMAGED}", fault)


def check(tensor: Declared) -> None:
    if tensor.name == METADATA:
        raise ValueError(f"{METADATA!r} is reserved by the safetensors format; rename that tensor")
    if len(tensor.shape) > MAX_RANK or (not tensor.nbytes and _overflows(tensor)):
        raise UnsupportedError(
            f"its shape, {quote(tensor.shape)}, is too large to read; reshape it"
        )


def layout(tensors: Sequence[Declared], metadata: Mapping[str, str] | None) -> Layout:
    """Header in the given order. Data too, except that odd sizes go last to keep all aligned."""
    order = sorted(range(len(tensors)), key=lambda i: -alignment_kept(tensors[i].nbytes))
    large = sum(tensor.nbytes for tensor in tensors) >= _LARGE
    return [encode(tensors, order, metadata or None, HEADER_BLOCK if large else 64), *order]


def alignment_kept(nbytes: int) -> int:
    """The alignment, up to 64, that data of this size passes on to what follows it."""
    nbytes |= 64
    return nbytes & -nbytes


def encode(
    tensors: Sequence[Declared],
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
        header[tensor.name] = _Entry(tensor.dtype, tensor.shape, (begin, begin + tensor.nbytes))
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
