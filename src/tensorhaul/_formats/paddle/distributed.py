"""Paddle's distributed checkpoints: `N.metadata`, and a state dict of pieces from each rank."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from tensorhaul._common.text.messages import listing, quote
from tensorhaul._common.values.dtypes import BY_LABEL, DType
from tensorhaul._common.values.tensors import Shape
from tensorhaul._formats import assembly, shard_index, structure
from tensorhaul._formats.base import Context, Siblings, Table, bad_file, damaged_tensor
from tensorhaul._formats.paddle import pdparams
from tensorhaul._formats.pickle.objects import storable
from tensorhaul._formats.pickle.stand_ins import COMMON, sizes
from tensorhaul._formats.pickle.unpickler import Unpickler
from tensorhaul._formats.safetensors import header
from tensorhaul._formats.stored_tensor import ByteSource, Chunk, StoredTensor
from tensorhaul._formats.structure import TensorRef


class _Piece(msgspec.Struct, frozen=True, gc=False):
    """The part of a tensor that one rank saved."""

    origin: Shape
    shape: Shape
    flat: Shape | None  # the range of the raveled box that it holds, if not all
    path: str

    def boxes(self) -> Iterator[tuple[Shape, Shape, int]]:
        """The boxes that it fills: each one's origin, shape, and count of values before it."""
        if self.flat is None or not self.shape:
            yield self.origin, self.shape, 0
            return
        start, stop = self.flat
        if stop > math.prod(self.shape):
            raise ValueError("a flattened range is longer than its box")
        for origin, shape, skip in assembly.flat_boxes(self.shape, start, stop):
            yield tuple(a + b for a, b in zip(self.origin, origin, strict=True)), shape, skip


def parse(source: ByteSource, folder: Siblings) -> Table:
    with assembly.reading_metadata(source, "Paddle"):
        state = Unpickler(source, COMMON, max_opcodes=assembly.MAX_OPCODES).load().state
        paths: dict[object, str] = {}
        for index, path in state["storage_metadata"].items():
            fields = index.value.state
            paths.setdefault(_key(fields["tensor_key"], fields), str.__str__(path))
        for path in set(paths.values()):
            shard_index.inside(path, source.name)
        described = {storable(key): item for key, item in state["state_dict_metadata"].items()}
        files = _DataFiles(folder, paths=list(dict.fromkeys(paths.values())), names=set(described))
        tensors = {}
        for name, pieces in described.items():
            records = [piece.state for piece in pieces]
            tensors[name] = files.tensor(name, records, paths, source.name)
        flat_mapping = state.get("flat_mapping") or {}
        nested_keys = {storable(name): keys for name, keys in flat_mapping.items()}
    flat = {name: TensorRef(name, "paddle") for name in tensors}
    nesting = functools.partial(structure.from_paths, flat, nested_keys)
    return Table(tensors, metadata=None, size=source.size or 0, nesting=nesting)


def _key(name: Any, fields: Any) -> tuple[str, Shape, Shape | None]:
    """What identifies a piece: its tensor's name, its origin, and its flattened range."""
    flat = None
    if fields.get("is_flattened"):
        flat = sizes(fields["flattened_range"], is_shape=False)
    return storable(name), sizes(fields["global_offset"], is_shape=False), flat


def _stored_pieces(name: str, records: list[Any], paths: Mapping[object, str]) -> list[_Piece]:
    """Those of a tensor's recorded pieces that some file is said to hold."""
    keys = [_key(name, record) for record in records]
    pieces = []
    for key, record in zip(keys, records, strict=True):
        if key in paths:
            _, origin, flat = key
            pieces.append(_Piece(origin, sizes(record["local_shape"]), flat, paths[key]))
    return pieces


class _DataFiles:
    """The ranks' files, each of which is parsed when one of its pieces is first needed."""

    def __init__(self, folder: Siblings, paths: list[str], names: set[str]) -> None:
        self._sources = folder.parts(paths)
        self._threads = folder.threads()
        self._names = names
        self._tables: dict[str, Mapping[str, StoredTensor]] = {}

    def tensor(
        self, name: str, records: list[Any], paths: Mapping[object, str], source: str
    ) -> StoredTensor:
        """A tensor from the metadata's `records` of its pieces. `paths` has each piece's file."""
        pieces = _stored_pieces(name, records, paths)
        dtypes = {_dtype(record.get("dtype")) for record in records}
        recorded_shapes = [record.get("global_shape") for record in records]
        shapes = {sizes(shape) for shape in recorded_shapes if shape is not None}
        if shapes:
            shape = min(shapes)
        else:
            shape = assembly.spanned_shape(
                [Chunk(piece.origin, piece.shape, "", 0) for piece in pieces]
            )
        dtype = min(dtypes)

        chunks = []
        places: dict[Shape, tuple[_Piece, int]] = {}  # of each box, by its origin
        for piece in pieces:
            if 0 in piece.shape:
                continue
            file = self._sources[piece.path]
            for origin, size, skip in piece.boxes():
                if isinstance(file, OSError):
                    return damaged_tensor(name, dtype or "unknown", shape, source, file)
                chunks.append(Chunk(origin, size, file.name, 0))
                places.setdefault(origin, (piece, skip))
        if len(dtypes) > 1 or len(shapes) > 1:
            return assembly.inconsistent_tensor(name, dtype, shape, source, "differs between ranks")
        dtype = dtype or self._stored(name, pieces[0]).dtype  # Paddle 2 records none

        def find(chunk: Chunk) -> Chunk:
            assert isinstance(dtype, DType)
            piece, skip = places[chunk.origin]
            return self._located(name, dtype, chunk, piece, skip)

        locate = assembly.on_demand(find, self._threads)
        return assembly.assemble(name, dtype, shape, chunks, source, locate)

    def _stored(self, name: str, piece: _Piece) -> StoredTensor:
        """A piece as its own file lists it."""
        file = self._sources[piece.path]
        if isinstance(file, OSError):
            raise file
        if piece.path not in self._tables:
            is_pickle = not piece.path.endswith(".safetensors")
            table = pdparams.parse(file, Context()) if is_pickle else header.parse(file)
            if extra := [name for name in table.tensors if name not in self._names]:
                cause = f"it holds {listing(extra)}, which the metadata does not list."
                raise bad_file(file.name, f"{cause} {assembly.STALE}")
            self._tables[piece.path] = table.tensors
        if name not in self._tables[piece.path]:
            raise bad_file(file.name, f"it lacks its piece of {quote(name)}. {assembly.STALE}")
        return self._tables[piece.path][name]

    def _located(self, name: str, dtype: DType, box: Chunk, piece: _Piece, skip: int) -> Chunk:
        """Where a box's values lie, once its piece agrees with the metadata."""
        stored = self._stored(name, piece)
        (chunk,) = stored.chunks
        count = math.prod(stored.shape)
        if piece.flat is None:
            is_one_value = count == 1 and math.prod(piece.shape) == 1
            fits = stored.shape == piece.shape or is_one_value
        else:
            fits = stored.is_row_major and count == piece.flat[1] - piece.flat[0]
        if not fits or stored.dtype not in (dtype, _STORED_AS.get(dtype)):
            cause = f"its piece of {quote(name)} is {stored.dtype} {stored.shape}, and the metadata"
            raise bad_file(stored.file, f"{cause} says {dtype} {piece.shape}. {assembly.STALE}")
        offset = chunk.offset + skip * dtype.bits // 8
        return msgspec.structs.replace(chunk, origin=box.origin, shape=box.shape, offset=offset)


_STORED_AS = {DType.BF16: DType.U16, DType.F8_E4M3: DType.I8, DType.F8_E5M2: DType.I8}


def _dtype(label: Any) -> DType | str:
    """The dtype that the metadata records. Empty if there is none."""
    if label is None:
        return ""
    label = str.lower(label)
    if label == "uint16":  # Paddle's name for it
        return DType.BF16
    return BY_LABEL.get(label, label)
