"""Nested state made flat: tensors go in the table, and plain values in its metadata."""

import functools
import json
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec

from tensorhaul._common.runtime.host_memory import extent
from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import listing, printable, quote
from tensorhaul._common.values.dtypes import DType
from tensorhaul._common.values.tensors import Shape, row_major
from tensorhaul._formats.assembly import assemble
from tensorhaul._formats.base import Table, bad_file, damaged_tensor, unsupported_tensor
from tensorhaul._formats.pickle.graph import Children, Graph, children
from tensorhaul._formats.pickle.nesting import Nesting
from tensorhaul._formats.pickle.objects import Blob, Global, OddKey, Placeholder, storable
from tensorhaul._formats.pickle.stand_ins import Array, Bytestring, Data, Scalar
from tensorhaul._formats.stored_tensor import ByteSource, Chunk, Codec, Crc, StoredTensor
from tensorhaul._formats.structure import TensorRef

MAX_DEPTH = 64
MAX_VALUES = 2_000_000
MAX_TEXT = 100_000_000
# Views that repeat their data may add this much in all, or this many times the file's size.
MAX_REPEATED = 256 << 20
MAX_REPEATS = 64


class Unpickled(msgspec.Struct, frozen=True):
    """What a file's pickles gave."""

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
    """The table of a state, whose nested keys are joined with dots. `name` comes before them."""
    return _Flattener(reader, state, dialect).table(name)


class _Flattener:
    """One walk over a state, which counts its work so that no file can make it endless."""

    def __init__(self, reader: ByteSource, state: Unpickled, dialect: Dialect) -> None:
        self._reader = reader
        self._state = state
        self._dialect = dialect
        self._tensors: dict[str, StoredTensor] = {}
        self._pieces: dict[str, list[Chunk]] = {}
        self._values: dict[str, str] = {}
        self._ties: dict[str, str] = {}
        self._first_names: dict[object, str] = {}  # of each view of the data, to find ties
        self._codecs: dict[Data, Codec] = {}
        self._listed: set[int] = set()  # the ids of what became tensors
        self._references: dict[int, TensorRef] = {}
        self._visits = 0
        self._text_length = 0
        self._repeated_bytes = 0
        self._graph = Graph([state.root, *state.nameless], count=lambda: self._count(0))
        self._visits = 0  # the walk gets the whole limit too

    def table(self, name: str) -> Table:
        root = self._state.root
        if name:
            self._walk(name, root, depth=0, entered=None)
        else:
            for part in self._unwrapped(root):
                is_tensor = self._dialect.as_tensor(part) is not None
                self._walk("tensor" if is_tensor else "", part, depth=0, entered=None)
        nesting = Nesting(self._reader, self._graph, self._references, self._dialect.module_parts)
        return Table(
            tensors=self._tensors,
            metadata=self._values or None,
            size=self._reader.size or 0,
            ties=self._ties,
            pieces=self._pieces,
            plain_values=list(self._values),
            notes=self._notes(),
            nesting=functools.partial(nesting.of, root),
        )

    def _notes(self) -> list[str]:
        """Warnings of what the table lacks."""
        notes = []
        if unknown := sorted(self._state.unknown, key=lambda name: name.startswith("torch.")):
            notes.append(
                f"nothing in a file is ever run, so it is read without {listing(unknown, 30)}."
            )
        if left_out := self._graph.paths(excluded=self._listed):
            notes.append(
                f"the tensors at {listing(left_out)} are in no state dict, and are left out."
            )
        return notes

    def _unwrapped(self, root: Any) -> list[Any]:
        """What lies under a key such as "state_dict", and then the rest; or just the root."""
        top = root.pairs if type(root) is Placeholder else root
        if type(top) is not dict:
            return [root]
        for wrapper in self._dialect.wrappers:
            inner = top.get(wrapper)
            is_holder = type(inner) is Placeholder and self._graph.holds_tensor(inner)
            if type(inner) is dict or is_holder:
                rest = {key: top[key] for key in top if key != wrapper}
                return [inner, rest]
        return [root]

    def _bad(self, cause: str) -> Exception:
        return bad_file(self._reader.name, f"{cause}. The file is damaged, or was made to harm.")

    def _count(self, depth: int, text_length: int = 0) -> None:
        """Count one visit, and raise if the state is over a limit."""
        self._visits += 1
        self._text_length += text_length
        if depth > MAX_DEPTH:
            raise self._bad(f"its keys or values are nested over the limit of {MAX_DEPTH} levels")
        if self._visits > MAX_VALUES or self._text_length > MAX_TEXT:
            raise self._bad(
                f"its state expands past {MAX_VALUES} values or {MAX_TEXT} bytes of text"
            )

    def _walk(self, name: str, value: Any, depth: int, entered: set[int] | None) -> None:
        """List the tensors and plain values in `value`.

        Inside an object, `entered` has the parts that were visited; they often refer back.
        """
        self._count(depth, len(name))
        holds_tensor = self._graph.holds_tensor(value) and not isinstance(value, Array)
        is_in_object = entered is not None
        array = self._dialect.as_tensor(value)
        if array is not None:
            self._listed.update([id(value), *(id(part) for _, part in children(value))])
            self._references.setdefault(id(value), TensorRef(name, self._dialect.framework(array)))
            self._add_tensor(name, array)
        elif not is_in_object and type(value) in (dict, list, tuple):
            if holds_tensor or type(value) is dict:
                self._walk_parts(name, children(value), depth, None)
            else:
                self._add_value(name, value, depth)
        elif holds_tensor:
            self._walk_object(name, value, depth, entered)
        elif not is_in_object or isinstance(value, str | int | float):
            self._add_value(name, value, depth)

    def _walk_object(self, name: str, value: Any, depth: int, entered: set[int] | None) -> None:
        """Walk an object that holds tensors, or such a part of one."""
        if entered is not None and depth == MAX_DEPTH:
            return  # it is reported as left out
        if type(value) is Placeholder and (parts := self._dialect.module_parts(value)):
            self._walk_parts(name, parts, depth, entered)
            return
        if entered is None:
            entered = set()
        if id(value) not in entered:
            entered.add(id(value))
            self._walk_parts(name, children(value), depth, entered)

    def _walk_parts(self, name: str, parts: Children, depth: int, entered: set[int] | None) -> None:
        for key, item in self._named(parts, depth):
            key = storable(key)
            self._walk(f"{name}.{key}" if name else key, item, depth + 1, entered)

    def _named(self, parts: Children, depth: int) -> Iterable[tuple[str, Any]]:
        """The parts, with their keys as text.

        A key that is an object, such as an optimizer's parameter, gives way to its position.
        """
        for position, (key, item) in enumerate(parts):
            if type(key) is OddKey:
                plain = self._plain(key.value, depth + 1)
                key = plain if isinstance(key.value, Scalar | Global | int) else position
            yield str(key), item

    def _add_value(self, name: str, value: Any, depth: int) -> None:
        """Put a plain value in the metadata, as text."""
        plain = self._plain(value, depth)
        if not name:
            if plain == []:
                return
            name = "value"
        if name in self._values:
            name = f"{name} ({self._visits})"
        self._values[name] = storable(plain) if isinstance(plain, str) else json.dumps(plain)

    def _plain(self, value: Any, depth: int) -> Any:
        """The value in the types that JSON has, or a text that describes it."""
        self._count(depth, len(value) if isinstance(value, str) else 20)
        if value is None or isinstance(value, str | int | float):
            return value
        if type(value) is dict:
            pairs = list(self._named(value.items(), depth))
            self._count(depth, sum(len(key) for key, _ in pairs))
            return {key: self._plain(item, depth + 1) for key, item in pairs}
        if type(value) in (list, tuple):
            return [self._plain(item, depth + 1) for item in value]
        if isinstance(value, Bytestring):
            return self._plain(value.payload, depth)
        if isinstance(value, complex):
            return [value.real, value.imag]
        return self._plain_stand_in(value, depth)

    def _plain_stand_in(self, value: Any, depth: int) -> Any:
        if isinstance(value, Scalar):
            item = value.item(self._reader)
            return str(item) if isinstance(item, complex) else item
        if isinstance(value, Blob) and value.text and value.length < 1 << 20:
            self._count(depth, value.length)
            return value.read_text(self._reader)
        if isinstance(value, Blob):
            return f"<{value.length} bytes>"
        if isinstance(value, Global | Placeholder):
            self._count(depth, len(value.name))
            return value.name if isinstance(value, Global) else f"<{value.name}>"
        return "<object>"

    def _add_tensor(self, name: str, array: Array) -> None:
        dtype = array.dtype or ""
        shape = array.shape
        file = self._reader.name
        if name in self._tensors:
            cause = f"two of its nested keys both make {quote(name)}. Select the other tensors."
            self._tensors[name] = damaged_tensor(name, dtype, shape, file, bad_file(file, cause))
            self._ties = {
                alias: first for alias, first in self._ties.items() if name not in (alias, first)
            }
        elif array.refusal or not isinstance(dtype, DType):
            self._tensors[name] = unsupported_tensor(name, dtype, shape, file, array.refusal)
        elif array.pieces is not None:
            self._add_pieces(name, dtype, shape, array.pieces)
        else:
            chunk = self._chunk(name, dtype, array)
            self._tensors[name] = StoredTensor.of_chunks(name, dtype, shape, [chunk])
            view = (chunk.codec, chunk.offset, dtype, shape, chunk.strides)
            first = self._first_names.setdefault(view, name)
            if first != name and 0 not in shape:
                self._ties[name] = first

    def _add_pieces(
        self, name: str, dtype: DType, shape: Shape, pieces: list[tuple[Shape, Array]]
    ) -> None:
        file = self._reader.name
        if any(values.dtype is not dtype for _, values in pieces):
            raise self._bad(f"tensor {quote(name)} has pieces of another dtype")
        chunks = [
            msgspec.structs.replace(self._chunk(name, dtype, values), origin=origin)
            for origin, values in pieces
        ]
        self._pieces[name] = chunks
        if sum(math.prod(chunk.shape) for chunk in chunks) == math.prod(shape):
            self._tensors[name] = assemble(name, dtype, shape, chunks, file)
            return
        cause = "has only one rank's part here"
        cure = "open the folder of all ranks' files, or pass a list of them"
        error = UnsupportedError(f"{printable(file)}: tensor {quote(name)} {cause}; {cure}")
        self._tensors[name] = damaged_tensor(name, dtype, shape, file, error, f"it {cause}")

    def _chunk(self, name: str, dtype: DType, array: Array) -> Chunk:
        """Where an array's values lie. Raises unless they are all inside its data."""
        shape = array.shape
        data = array.data
        dense_strides = row_major(shape)
        strides = array.strides or dense_strides
        if data is None or len(strides) != len(shape):
            raise self._bad(f"tensor {quote(name)} has no data, or strides that do not fit")

        count = math.prod(shape)
        start = array.start * dtype.bits // 8 if count else 0
        if start + extent(shape, strides) * dtype.bits // 8 > data.nbytes:
            raise self._bad(f"tensor {quote(name)} reaches past its {data.nbytes} bytes of data")
        nbytes = count * dtype.bits // 8
        self._repeated_bytes += max(0, nbytes - data.nbytes)
        if self._repeated_bytes > max(MAX_REPEATED, MAX_REPEATS * (self._reader.size or 0)):
            raise self._bad(f"tensor {quote(name)} expands {data.nbytes} bytes to {nbytes}")

        codec = None
        crc = None
        if data.decode is not None:
            codec = self._codecs.setdefault(data, Codec(data.offset, data.nbytes, data.decode))
        else:
            start += data.offset
            if data.crc:
                crc = Crc(data.offset, data.nbytes, data.crc)
        axes = zip(shape, strides, dense_strides, strict=True)
        is_strided = count > 0 and any(size > 1 and stride != dense for size, stride, dense in axes)
        return Chunk(
            origin=(0,) * len(shape),
            shape=shape,
            file=self._reader.name,
            offset=start,
            strides=strides if is_strided else None,
            codec=codec,
            crc=crc,
        )
