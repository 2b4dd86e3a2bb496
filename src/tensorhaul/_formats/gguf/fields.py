"""Reads the typed values of a GGUF header. Long arrays are skipped, to be decoded on demand."""

import functools
import json
import struct
from collections.abc import Callable
from typing import Any

from tensorhaul._formats.base import bad_file
from tensorhaul._formats.stored_tensor import ByteSource

MAX_HEADER = 100_000_000
_MAX_VALUES = 20_000_000
_MAX_ARRAYS = 100_000
_DEEPEST = 8
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING = 8
_ARRAY = 9
_SHORT = 256  # items of an array that is decoded at once
_length_at = struct.Struct("<Q").unpack_from


class Fields:
    """Reads a header from its start, and fetches more of the file as it goes."""

    def __init__(self, source: ByteSource) -> None:
        self.position = 0
        self._source = source
        self._data = bytearray()
        self._values = 0
        self._arrays = 0

    def numbers(self, codes: str) -> tuple[Any, ...]:
        layout = "<" + codes
        start = self._advance(struct.calcsize(layout))
        return struct.unpack_from(layout, self._data, start)

    def text(self) -> str:
        (length,) = self.numbers("Q")
        start = self._advance(length)
        return self._data[start : self.position].decode(errors="backslashreplace")

    def value(self) -> str | Callable[[], str]:
        """A string as it is, and anything else as JSON; for a long array, a way to get that."""
        (kind,) = self.numbers("I")
        if kind == _STRING:
            return self.text()
        start = self.position
        before = self._values
        self._skip(kind, count=1, depth=0)
        as_json = functools.partial(_as_json, self._data, start, kind)
        return as_json() if self._values - before <= _SHORT else functools.cache(as_json)

    def _skip(self, kind: int, count: int, depth: int) -> None:
        self._values += count
        if kind == _ARRAY:
            self._arrays += count
        if self._values > _MAX_VALUES or self._arrays > _MAX_ARRAYS or depth > _DEEPEST:
            raise self.damage(f"its metadata is over the limit of {_MAX_VALUES} values, or nested")
        if kind in _NUMBERS:
            self._advance(count * struct.calcsize(_NUMBERS[kind]))
        elif kind == _STRING:
            self._skip_strings(count)
        elif kind == _ARRAY:
            for _ in range(count):
                inner, length = self.numbers("IQ")
                self._skip(inner, length, depth + 1)
        else:
            raise self.damage(f"a metadata value has the unknown type {kind}")

    def _skip_strings(self, count: int) -> None:
        """A vocabulary has no index, so each of its lengths is visited."""
        position = self.position
        data = self._data
        for _ in range(count):
            try:
                position += 8 + _length_at(data, position)[0]
            except (struct.error, OverflowError):
                self._need(position + 8)
                position += 8 + _length_at(data, position)[0]
        self._advance(position - self.position)

    def _advance(self, nbytes: int) -> int:
        start = self.position
        self.position += nbytes
        self._need(self.position)
        return start

    def _need(self, end: int) -> None:
        """Fetch the header up to `end`, and some way beyond."""
        held = len(self._data)
        if end > held:
            if end > (self._source.size or 0):
                raise self.damage("the file is cut off inside its header")
            if end > MAX_HEADER:
                raise self.damage(f"its header is over the limit of {MAX_HEADER} bytes")
            ahead = min(4 * held, held + (8 << 20), MAX_HEADER)
            self._data += self._source.read(held, max(end, ahead, 1 << 16) - held)
            if end > len(self._data):
                raise self.damage("the file was shortened while it was read")

    def damage(self, cause: str) -> Exception:
        return bad_file(self._source.name, f"{cause}. Download or write it again.")


def _as_json(data: bytearray, position: int, kind: int) -> str:
    """The value has been checked. Bytes that are not UTF-8 become lone surrogates, escaped."""

    def items(kind: int, count: int) -> list[Any]:
        nonlocal position
        if kind in _NUMBERS:
            layout = struct.Struct(f"<{count}{_NUMBERS[kind]}")
            position += layout.size
            return list(layout.unpack_from(data, position - layout.size))
        found: list[Any] = []
        for _ in range(count):
            if kind == _ARRAY:
                position += 12
                found.append(items(*struct.unpack_from("<IQ", data, position - 12)))
            else:
                start = position + 8
                position = start + _length_at(data, position)[0]
                found.append(data[start:position].decode(errors="surrogateescape"))
        return found

    return json.dumps(items(kind, 1)[0])
