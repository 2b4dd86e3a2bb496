"""Paddle's distributed checkpoints: `N.metadata`, and a state dict of pieces from each rank."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from tensorhaul._common.text.messages import listing, quote
from tensorhaul._common.values.dtypes import BY_LABEL, DType
from tensorhaul._common.values.tensors import Shape
from tensorhaul._formats import assembly, shard_index, structure
from tensorhaul._formats.base import Context, Siblings, Table, bad_file, damaged_tensor
from tensorhaul._formats.paddle import pdparams
from tensorhaul._formats.pickle.stand_ins import COMMON, sizes
from tensorhaul._formats.pickle.unpickler import Unpickler, storable
from tensorhaul._formats.safetensors import header
from tensorhaul._formats.stored_tensor import ByteSource, Chunk, StoredTensor
from tensorhaul._formats.structure import TensorRef


class _Piece(msgspec.Struct, frozen=True, gc=False):
    origin: Shape
    shape: Shape
    flat: Shape | None  # the range of the raveled box that it holds, if not all
    path: str

    def boxes(self) -> Iterator[tuple[Shape, Shape, int]]:
        """The origin and shape of each, and the count of the piece's values before it."""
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
        files = _Files(folder, list(dict.fromkeys(paths.values())), set(described))
        tensors = {
            name: files.tensor(name, [piece.state for piece in pieces], paths, source.name)
            for name, pieces in described.items()
        }
        paths_of_names = {
            storable(key): at for key, at in (state.get("flat_mapping") or {}).items()
        }
    flat = {name: TensorRef(name, "paddle") for name in tensors}
    nesting = functools.partial(structure.from_paths, flat, paths_of_names)
    return Table(tensors, None, source.size or 0, nesting=nesting)


def _key(name: Any, fields: Any) -> tuple[str, Shape, Shape | None]:
    flat = sizes(fields["flattened_range"], False) if fields.get("is_flattened") else None
    return storable(name), sizes(fields["global_offset"], False), flat


class _Files:
    def __init__(self, folder: Siblings, paths: list[str], names: set[str]) -> None:
        self._sources, self._threads, self._names = folder.parts(paths), folder.threads(), names
        self._tables: dict[str, Mapping[str, StoredTensor]] = {}

    def tensor(
        self, name: str, records: list[Any], paths: Mapping[object, str], source: str
    ) -> StoredTensor:
        keys = [_key(name, record) for record in records]
        pieces = [
            _Piece(key[1], sizes(record["local_shape"]), key[2], paths[key])
            for key, record in zip(keys, records, strict=True)
            if key in paths
        ]
        dtypes = {_dtype(record.get("dtype")) for record in records}
        shapes = {sizes(s) for record in records if (s := record.get("global_shape")) is not None}
        shape = (
            min(shapes)
            if shapes
            else assembly.reach([Chunk(p.origin, p.shape, "", 0) for p in pieces])
        )
        dtype = min(dtypes)
        chunks, places = [], defaultdict(list)
        for piece in pieces:
            for origin, size, skip in piece.boxes() if 0 not in piece.shape else ():
                if isinstance(file := self._sources[piece.path], OSError):
                    return damaged_tensor(name, dtype or "unknown", shape, source, file)
                chunks.append(Chunk(origin, size, file.name, 0))
                places[origin].append((piece, skip))
        if len(dtypes) > 1 or len(shapes) > 1:
            return assembly.mixed_up(name, dtype, shape, source, "differs between ranks")
        dtype = dtype or self._stored(name, pieces[0]).dtype  # Paddle 2 records none

        def find(chunk: Chunk) -> Chunk:
            assert isinstance(dtype, DType)
            return self._piece(name, dtype, chunk, *places[chunk.origin][0])

        locate = assembly.on_demand(find, self._threads)
        return assembly.assemble(name, dtype, shape, chunks, source, locate)

    def _stored(self, name: str, piece: _Piece) -> StoredTensor:
        if isinstance(file := self._sources[piece.path], OSError):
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

    def _piece(self, name: str, dtype: DType, box: Chunk, piece: _Piece, skip: int) -> Chunk:
        stored = self._stored(name, piece)
        (chunk,) = stored.chunks
        if piece.flat is None:
            fits = stored.shape == piece.shape or math.prod(stored.shape) == 1 == math.prod(
                piece.shape
            )
        else:
            fits = stored.is_row_major and math.prod(stored.shape) == piece.flat[1] - piece.flat[0]
        if not fits or stored.dtype not in (dtype, _STORED_AS.get(dtype)):
            cause = f"its piece of {quote(name)} is {stored.dtype} {stored.shape}, and the metadata"
            raise bad_file(stored.file, f"{cause} says {dtype} {piece.shape}. {assembly.STALE}")
        offset = chunk.offset + skip * dtype.bits // 8
        return msgspec.structs.replace(chunk, origin=box.origin, shape=box.shape, offset=offset)


_STORED_AS = {DType.BF16: DType.U16, DType.F8_E4M3: DType.I8, DType.F8_E5M2: DType.I8}


def _dtype(label: Any) -> DType | str:
    """Empty if there is none."""
    label = "" if label is None else str.lower(label)
    return DType.BF16 if label == "uint16" else BY_LABEL.get(label, label)
