"""Nested state made flat: tensors go in the table, and plain values in its metadata."""

import functools
import json
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec

from tensorhaul._common.runtime.host_memory import extent
from tensorhaul._common.text.messages import listing, quote
from tensorhaul._common.values.dtypes import DType
from tensorhaul._common.values.tensors import row_major
from tensorhaul._formats.base import Table, bad_file, damaged_tensor, unsupported_tensor
from tensorhaul._formats.pickle.graph import Children, Graph, children
from tensorhaul._formats.pickle.nesting import Nesting
from tensorhaul._formats.pickle.stand_ins import Array, Bytestring, Data, Scalar
from tensorhaul._formats.pickle.unpickler import Blob, Global, OddKey, Placeholder, storable
from tensorhaul._formats.stored_tensor import ByteSource, Chunk, Codec, Crc, StoredTensor
from tensorhaul._formats.structure import TensorRef

MAX_DEPTH = 64
MAX_VALUES = 2_000_000
MAX_TEXT = 100_000_000
# Views that repeat their data may add this much in all, or this many times the file's size.
MAX_REPEATED, MAX_REPEATS = 256 << 20, 64


class Unpickled(msgspec.Struct, frozen=True):
    root: Any
    unknown: Sequence[str]  # the globals that became placeholders
    nameless: Sequence[Any]  # what else was read, in which no tensor is to go unnoticed


class Dialect(msgspec.Struct, frozen=True):
    """How one framework's pickles differ."""

    framework: Callable[[Array], str]  # that its own loader gives a tensor in
    as_tensor: Callable[[Any], Array | None]
    # The tensors and submodules in a module's state dict; None for any other object.
    module_parts: Callable[[Placeholder], Children | None] = lambda value: None
    wrappers: Sequence[str] = ()  # the first of these top-level keys is left out of names


def flatten(reader: ByteSource, state: Unpickled, dialect: Dialect, name: str = "") -> Table:
    """`name` is that of the whole state."""
    return _Flattener(reader, state, dialect).table(name)


class _Flattener:
    def __init__(self, reader: ByteSource, state: Unpickled, dialect: Dialect) -> None:
        self._reader, self._state, self._dialect = reader, state, dialect
        self._tensors: dict[str, StoredTensor] = {}
        self._values: dict[str, str] = {}
        self._ties: dict[str, str] = {}
        self._firsts: dict[object, str] = {}
        self._codecs: dict[Data, Codec] = {}
        self._listed: set[int] = set()
        self._references: dict[int, TensorRef] = {}
        self._visits = self._text = self._repeated = 0
        self._graph = Graph([state.root, *state.nameless], lambda: self._count(0))
        self._visits = 0

    def table(self, name: str) -> Table:
        for root in [self._state.root] if name else self._unwrapped(self._state.root):
            is_tensor = self._dialect.as_tensor(root) is not None
            self._walk(name or ("tensor" if is_tensor else ""), root, 0, None)
        notes = []
        if unknown := sorted(self._state.unknown, key=lambda name: name.startswith("torch.")):
            notes.append(
                f"nothing in a file is ever run, so it is read without {listing(unknown, 30)}."
            )
        if left_out := self._graph.paths(but=self._listed):
            notes.append(
                f"the tensors at {listing(left_out)} are in no state dict, and are left out."
            )
        values, size = self._values, self._reader.size or 0
        nesting = Nesting(self._reader, self._graph, self._references, self._dialect.module_parts)
        nested = functools.partial(nesting.of, self._state.root)
        return Table(
            self._tensors, values or None, size, self._ties, list(values), notes, nesting=nested
        )

    def _unwrapped(self, root: Any) -> list[Any]:
        top: Any = root.pairs if type(root) is Placeholder else root
        for wrapper in self._dialect.wrappers if type(top) is dict else ():
            inner = top.get(wrapper)
            if type(inner) is dict or (
                type(inner) is Placeholder and self._graph.holds_tensor(inner)
            ):
                return [inner, {key: top[key] for key in top if key != wrapper}]
        return [root]

    def _bad(self, cause: str) -> Exception:
        return bad_file(self._reader.name, f"{cause}. The file is damaged, or was made to harm.")

    def _count(self, depth: int, text: int = 0) -> None:
        self._visits, self._text = self._visits + 1, self._text + text
        if depth > MAX_DEPTH:
            raise self._bad(f"its keys or values are nested over the limit of {MAX_DEPTH} levels")
        if self._visits > MAX_VALUES or self._text > MAX_TEXT:
            raise self._bad(
                f"its state expands past {MAX_VALUES} values or {MAX_TEXT} bytes of text"
            )

    def _walk(self, name: str, value: Any, depth: int, seen: set[int] | None) -> None:
        """Inside an object, `seen` has the parts that were entered; they often refer back."""
        self._count(depth, len(name))
        holds_tensor = self._graph.holds_tensor(value) and not isinstance(value, Array)
        if (array := self._dialect.as_tensor(value)) is not None:
            self._listed.update([id(value), *(id(part) for _, part in children(value))])
            self._references.setdefault(id(value), TensorRef(name, self._dialect.framework(array)))
            self._add(name, array)
        elif seen is None and (type(value) is dict or type(value) in (list, tuple)):
            if holds_tensor or type(value) is dict:
                self._enter(name, children(value), depth, None)
            else:
                self._keep(name, value, depth)
        elif not holds_tensor:
            if seen is None or isinstance(value, str | int | float):
                self._keep(name, value, depth)
        elif seen is not None and depth == MAX_DEPTH:
            return  # it is reported as left out
        elif type(value) is Placeholder and (parts := self._dialect.module_parts(value)):
            self._enter(name, parts, depth, seen)
        elif seen is None or id(value) not in seen:
            (seen := seen or set()).add(id(value))
            self._enter(name, children(value), depth, seen)

    def _enter(self, name: str, parts: Children, depth: int, seen: set[int] | None) -> None:
        for key, item in self._named(parts, depth):
            key = storable(key)
            self._walk(f"{name}.{key}" if name else key, item, depth + 1, seen)

    def _named(self, parts: Children, depth: int) -> Iterable[tuple[str, Any]]:
        """A key that is an object, such as an optimizer's parameter, gives way to its position."""
        for position, (key, item) in enumerate(parts):
            if type(key) is OddKey:
                plain = self._plain(key.value, depth + 1)
                key = plain if isinstance(key.value, Scalar | Global | int) else position
            yield str(key), item

    def _keep(self, name: str, value: Any, depth: int) -> None:
        if (plain := self._plain(value, depth)) != [] or name:
            text = storable(plain) if isinstance(plain, str) else json.dumps(plain)
            name = name or "value"
            self._values[f"{name} ({self._visits})" if name in self._values else name] = text

    def _plain(self, value: Any, depth: int) -> Any:
        self._count(depth, len(value) if isinstance(value, str) else 20)
        if type(value) is dict:
            pairs = list(self._named(value.items(), depth))
            self._count(depth, sum(len(key) for key, _ in pairs))
            return {key: self._plain(item, depth + 1) for key, item in pairs}
        if type(value) in (list, tuple):
            return [self._plain(item, depth + 1) for item in value]
        if isinstance(value, Scalar):
            item = value.item(self._reader)
            return str(item) if isinstance(item, complex) else item
        if isinstance(value, Bytestring):
            return self._plain(value.payload, depth)
        if isinstance(value, complex):
            return [value.real, value.imag]
        if isinstance(value, Blob) and value.text and value.length < 1 << 20:
            self._count(depth, value.length)
            return value.read_text(self._reader)
        if isinstance(value, Blob):
            return f"<{value.length} bytes>"
        if isinstance(value, Global | Placeholder):
            self._count(depth, len(value.name))
            return value.name if isinstance(value, Global) else f"<{value.name}>"
        return value if value is None or isinstance(value, str | int | float) else "<object>"

    def _add(self, name: str, array: Array) -> None:
        dtype, shape, file = array.dtype or "", array.shape, self._reader.name
        if name in self._tensors:
            cause = f"two of its nested keys both make {quote(name)}. Select the other tensors."
            self._tensors[name] = damaged_tensor(name, dtype, shape, file, bad_file(file, cause))
            self._ties = {a: b for a, b in self._ties.items() if name not in (a, b)}
        elif array.refusal or not isinstance(dtype, DType):
            self._tensors[name] = unsupported_tensor(name, dtype, shape, file, array.refusal)
        else:
            chunk = self._chunk(name, dtype, array)
            self._tensors[name] = StoredTensor.of_chunks(name, dtype, shape, [chunk])
            key = chunk.codec, chunk.offset, dtype, shape, chunk.strides
            if (first := self._firsts.setdefault(key, name)) != name and 0 not in shape:
                self._ties[name] = first

    def _chunk(self, name: str, dtype: DType, array: Array) -> Chunk:
        shape, data = array.shape, array.data
        count, dense = math.prod(shape), row_major(shape)
        strides = array.strides or dense
        if data is None or len(strides) != len(shape):
            raise self._bad(f"tensor {quote(name)} has no data, or strides that do not fit")
        nbytes, start = count * dtype.bits // 8, array.start * dtype.bits // 8 if count else 0
        if start + extent(shape, strides) * dtype.bits // 8 > data.nbytes:
            raise self._bad(f"tensor {quote(name)} reaches past its {data.nbytes} bytes of data")
        self._repeated += max(0, nbytes - data.nbytes)
        if self._repeated > max(MAX_REPEATED, MAX_REPEATS * (self._reader.size or 0)):
            raise self._bad(f"tensor {quote(name)} expands {data.nbytes} bytes to {nbytes}")
        codec = crc = None
        if data.decode is None:
            start += data.offset
            crc = Crc(data.offset, data.nbytes, data.crc) if data.crc else None
        else:
            codec = self._codecs.setdefault(data, Codec(data.offset, data.nbytes, data.decode))
        axes = zip(shape, strides, dense, strict=True)
        is_strided = count > 0 and any(size > 1 and own != usual for size, own, usual in axes)
        origin, file = (0,) * len(shape), self._reader.name
        return Chunk(origin, shape, file, start, strides if is_strided else None, codec, crc)
