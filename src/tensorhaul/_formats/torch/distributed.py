"""torch's distributed checkpoints: `.metadata`, and files that are runs of `torch.save` archives.

Each archive holds one piece of a tensor, or one plain value. With the safetensors serialisation, a
file has only its plain values as archives, and then all of its pieces as one safetensors file.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from tensorhaul._common.text.errors import Error, FormatError
from tensorhaul._common.text.messages import quote
from tensorhaul._common.values.dtypes import DType, byte_size
from tensorhaul._common.values.tensors import Shape
from tensorhaul._formats import assembly, shard_index, structure
from tensorhaul._formats.base import Siblings, Table, bad_file, damaged_tensor, unsupported_tensor
from tensorhaul._formats.pickle.objects import storable
from tensorhaul._formats.pickle.stand_ins import sizes
from tensorhaul._formats.pickle.unpickler import Unpickler
from tensorhaul._formats.safetensors import header
from tensorhaul._formats.stored_tensor import ByteSource, Chunk, StoredTensor
from tensorhaul._formats.structure import TensorRef
from tensorhaul._formats.torch import archive, compressed
from tensorhaul._formats.torch.stand_ins import ALLOWED, dtype_of

_EDGE = 2048  # bytes at each end of an archive, which hold all but its data
_VALUES_AT_ONCE = 256 << 10
_TRANSFORMED = (
    "was written through an extension other than ZStandard, and only torch's "
    "`format_utils.dcp_to_torch_save` reads that"
)


class _Archive(msgspec.Struct, frozen=True, gc=False):
    """Where one archive lies."""

    path: str  # within the folder
    start: int
    end: int
    extensions: tuple[str, ...]  # that it was written through


class _Described(msgspec.Struct, gc=False):
    """What the metadata says of a tensor."""

    dtype: DType | str
    shape: Shape
    pieces: list[tuple[Shape, Shape, _Archive | None]]  # each one's origin, shape and place


def parse(first: ByteSource, others: Sequence[str], folder: Siblings) -> Table:
    """The table of a checkpoint's metadata file. `others` are those of further ranks."""
    contents = _Contents()
    for source in (first, *folder.parts(others).values()):
        if isinstance(source, OSError):
            raise source
        with assembly.reading_metadata(source, "torch"):
            contents.add(source)
    files = _DataFiles(folder, contents.ends, contents.safetensors_starts)
    tensors = {}
    with assembly.reading_metadata(first, "torch"):
        for name, described in contents.tensors.items():
            tensors[name] = files.tensor(name, described, first.name)

    values: dict[str, str] = {}
    notes: list[str] = []
    faults: list[str] = []
    nestings: dict[str, Callable[[], Any] | None] = {}
    for name, place in contents.values.items():
        try:
            table = files.value(name, place)
        except (Error, FileNotFoundError) as error:
            if not faults:
                faults.append(f"{quote(name)}, and perhaps more values, are left out: {error}")
            continue
        tensors.update(table.tensors)
        values |= table.metadata or {}
        notes += table.notes
        nestings[name] = table.nesting

    def nesting() -> Any:
        flat = {}
        for name in contents.paths:
            if name in nestings:
                rebuild = nestings[name]
                flat[name] = None if rebuild is None else rebuild()
            elif name in tensors:
                flat[name] = TensorRef(name, "torch")
        return structure.from_paths(flat, contents.paths)

    return Table(
        tensors,
        metadata=values or None,
        size=first.size or 0,
        plain_values=list(values),
        notes=notes,
        faults=faults,
        nesting=nesting,
    )


class _Contents:
    """What the metadata files of all ranks list."""

    def __init__(self) -> None:
        self.tensors: dict[str, _Described] = {}
        self.values: dict[str, _Archive] = {}
        self.paths: dict[str, Any] = {}  # the keys that each name was joined from
        self.ends: dict[str, int] = defaultdict(int)  # how long each file should be
        self.safetensors_starts: dict[str, int] = {}  # in the files that end with safetensors

    def add(self, source: ByteSource) -> None:
        """Read one metadata file."""
        state = Unpickler(source, ALLOWED, max_opcodes=assembly.MAX_OPCODES).load().state
        archives = {self._key(key): self._archive(at) for key, at in state["storage_data"].items()}
        paths = state.get("planner_data")
        if type(paths) is dict:  # which has the state's own order
            own = (storable(key) for key in paths if key in state["state_dict_metadata"])
            self.paths |= dict.fromkeys(name for name in own if name not in self.paths)
        for path in self.ends:
            shard_index.inside(path, source.name)
        for key, item in state["state_dict_metadata"].items():
            name = storable(key)
            self.paths[name] = paths.get(key) if type(paths) is dict else None
            if item.name.endswith("BytesStorageMetadata"):
                if (name, None) in archives:
                    self.values.setdefault(name, archives[name, None])
                continue
            properties = item.state["properties"].state
            shape = sizes(item.state["size"])
            dtype = dtype_of(properties["dtype"] if type(properties) is dict else properties[0])
            described = self.tensors.setdefault(name, _Described(dtype, shape, pieces=[]))
            if (described.dtype, described.shape) != (dtype, shape):
                cause = f"its {quote(name)} differs from another rank's. {assembly.STALE}"
                raise bad_file(source.name, cause)
            for chunk in item.state["chunks"]:
                origin = sizes(chunk.state["offsets"], is_shape=False)
                size = sizes(chunk.state["sizes"], is_shape=False)
                place = archives.get((name, origin))
                described.pieces.append((origin, size, place))
                if place is not None and _is_bare(place, dtype, size):
                    self.safetensors_starts[place.path] = place.start

    def _key(self, key: Any) -> tuple[str, Shape | None]:
        """The name and the origin of a piece. A plain value has no origin."""
        name = storable(key.value.state["fqn"])
        origin = key.value.state.get("offset")
        if origin is None:
            return name, None
        return name, sizes(origin, is_shape=False)

    def _archive(self, place: Any) -> _Archive:
        """Check the record of an archive's place, and note how far its file reaches."""
        state = place.state
        path = state["relative_path"]
        start = state["offset"]
        length = state["length"]
        has_right_types = type(path) is str and type(start) is int and type(length) is int
        if not has_right_types or start < 0 or length < 0:
            raise TypeError("a piece has no file, or no place in it")
        end = start + length
        if end > self.ends[path]:
            self.ends[path] = end
        return _Archive(path, start, end, tuple(map(str, state.get("transform_descriptors") or ())))


def _is_bare(place: _Archive, dtype: DType | str, shape: Shape) -> bool:
    """With the safetensors serialisation, a piece's length is its data's, and not an archive's."""
    is_as_long = isinstance(dtype, DType) and place.end - place.start == byte_size(dtype, shape)
    return is_as_long and not place.extensions


class _DataFiles:
    """The `.distcp` files. One that is missing or stale is an error only for what it holds."""

    def __init__(
        self, folder: Siblings, ends: Mapping[str, int], safetensors_starts: Mapping[str, int]
    ) -> None:
        self._threads = folder.threads()
        self._sources: dict[str, ByteSource] = {}
        self._errors: dict[str, Exception] = {}
        self._values: dict[bytes, Table] = {}  # an optimizer repeats a few for each parameter
        self._recent: dict[str, _Prefetched] = {}
        self._safetensors: dict[str, tuple[int, Table]] = {}  # where each begins, and its table
        for path, source in folder.parts(list(ends)).items():
            if isinstance(source, OSError):
                self._errors[path] = source
            elif path in safetensors_starts:
                self._add_safetensors(path, source, safetensors_starts[path])
            elif source.size != ends[path]:
                cause = f"it has {source.size} bytes, and the metadata expects {ends[path]}."
                self._errors[path] = bad_file(source.name, f"{cause} {assembly.STALE}")
            else:
                self._sources[path] = source

    def _add_safetensors(self, path: str, source: ByteSource, start: int) -> None:
        try:
            self._safetensors[path] = start, header.parse(_Rest(source, start))
        except FormatError as error:
            self._errors[path] = error
        else:
            self._sources[path] = source

    def tensor(self, name: str, described: _Described, source: str) -> StoredTensor:
        """A tensor whose archives are visited only when their values are needed."""
        dtype = described.dtype
        shape = described.shape
        chunks = []
        archives: dict[Shape, _Archive] = {}
        for origin, size, place in described.pieces:
            if place is None or 0 in size:
                continue
            if place.path in self._errors:
                return damaged_tensor(name, dtype, shape, source, self._errors[place.path])
            if place.extensions not in ((), compressed.ZSTD):
                return unsupported_tensor(name, dtype, shape, source, _TRANSFORMED)
            chunks.append(Chunk(origin, size, self._sources[place.path].name, place.start))
            archives.setdefault(origin, place)

        def find(chunk: Chunk) -> Chunk:
            return self._piece(name, dtype, chunk, archives[chunk.origin])

        locate = assembly.on_demand(find, self._threads)
        return assembly.assemble(name, dtype, shape, chunks, source, locate)

    def _piece(self, name: str, dtype: DType | str, chunk: Chunk, place: _Archive) -> Chunk:
        """Where the values of a piece lie, once its archive agrees with the metadata."""
        if place.extensions and isinstance(dtype, DType):
            codec = compressed.tensor_codec(place.start, place.end, dtype, chunk.shape)
            return msgspec.structs.replace(chunk, offset=0, codec=codec)
        source = self._sources[place.path]
        where = f"the piece of {quote(name)} at {list(chunk.origin)}"
        start, table = self._safetensors.get(place.path, (0, None))
        found = self._archived(place, where) if table is None else table.tensors.get(name)
        if found is None or (found.dtype, found.shape) != (dtype, chunk.shape):
            held = "no tensor" if found is None else f"{found.dtype} {found.shape}"
            cause = f"{where} is {held}, and the metadata says {dtype} {chunk.shape}."
            raise bad_file(source.name, f"{cause} {assembly.STALE}")
        own = found.chunks[0]
        return msgspec.structs.replace(own, origin=chunk.origin, offset=start + own.offset)

    def _archived(self, place: _Archive, where: str) -> StoredTensor | None:
        last_edge = max(place.start, place.end - _EDGE)
        edges = {place.start: _EDGE, last_edge: _EDGE}
        source = _Prefetched(self._sources[place.path], edges, end=place.end)
        try:
            return archive.parse_zip(source, place.start, place.end).tensors.get("tensor")
        except FormatError:
            cause = f"there is no sound archive at byte {place.start}, for {where}."
            raise bad_file(source.name, f"{cause} {assembly.STALE}") from None

    def value(self, name: str, place: _Archive) -> Table:
        """The table of a plain value's archive, which may hold tensors too."""
        if place.path in self._errors:
            raise self._errors[place.path]
        if place.extensions == compressed.ZSTD:
            with assembly.reading_metadata(self._sources[place.path], "torch"):
                return compressed.value_table(
                    self._sources[place.path], place.start, place.end, name
                )
        if place.extensions:
            return Table({}, metadata={name: "<transformed>"}, size=0)
        length = place.end - place.start
        source = self._recent.get(place.path)
        if source is None or not source.has(place.start, length):
            source = self._read_ahead(place)
        if length > _EDGE:
            return archive.parse_zip(source, place.start, place.end, name)

        # Equal archives are parsed once, under the name ".", which then gives way to each real one.
        content = source.read(place.start, length)
        table = self._values.get(content)
        if table is None:
            table = archive.parse_zip(source, place.start, place.end, ".")
            self._values[content] = table
        if table.tensors or table.notes:
            return archive.parse_zip(source, place.start, place.end, name)
        texts = {name + key[1:]: text for key, text in (table.metadata or {}).items()}
        return Table({}, metadata=texts, size=0, nesting=table.nesting)

    def _read_ahead(self, place: _Archive) -> "_Prefetched":
        """Read many values at once, since a file's values come first and together."""
        length = min(_VALUES_AT_ONCE, place.start + _EDGE)  # it grows with the run
        file = self._sources[place.path]
        source = _Prefetched(file, {place.start: length}, end=file.size or 0)
        self._recent[place.path] = source
        return source


class _Rest:
    """A file from an offset on, as if it began there."""

    def __init__(self, source: ByteSource, start: int) -> None:
        self.name = source.name
        self.size = max(0, (source.size or 0) - start)
        self._source = source
        self._start = start

    def read(self, offset: int, length: int) -> bytes:
        return self._source.read(self._start + offset, length)


class _Prefetched:
    """A source of which some ranges were read beforehand, since many small reads will follow.

    `ranges` has their lengths by their offsets. None is read past `end`.
    """

    def __init__(self, source: ByteSource, ranges: dict[int, int], end: int) -> None:
        self.name = source.name
        self.size = source.size
        self._source = source
        self._held = {at: source.read(at, min(length, end - at)) for at, length in ranges.items()}

    def has(self, offset: int, length: int) -> bool:
        return any(at <= offset <= at + len(data) - length for at, data in self._held.items())

    def read(self, offset: int, length: int) -> bytes:
        for at, data in self._held.items():
            if at <= offset <= at + len(data) - length:
                return data[offset - at : offset - at + length]
        return self._source.read(offset, length)
