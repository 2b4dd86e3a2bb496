"""Safetensors files that each hold one rank's pieces, and say in metadata where those belong."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated

import msgspec

from tensorhaul._common.runtime.threads import for_each
from tensorhaul._common.text.messages import quote
from tensorhaul._common.values.tensors import MAX_RANK, Shape
from tensorhaul._formats import assembly, json_outline, shard_index
from tensorhaul._formats.base import Siblings, Table, bad_file
from tensorhaul._formats.safetensors import header
from tensorhaul._formats.stored_tensor import ByteSource, Chunk, StoredTensor

_PLACES = "DCP_SHARDING_INFO"
_VERSION = "DCP_VERSION"


class _Place(msgspec.Struct):
    saved_offsets: Annotated[
        tuple[Annotated[int, msgspec.Meta(ge=0)], ...], msgspec.Meta(max_length=MAX_RANK)
    ]


def parse(first: ByteSource, names: Sequence[str], folder: Siblings) -> Table:
    files = folder.parts(names)
    tables: dict[str, Table] = {}

    def read(name: str) -> None:
        file = files[name]
        if isinstance(file, OSError):
            raise file
        tables[name] = header.parse(file)

    for_each(names, lambda: read, folder.threads())
    pieces: dict[str, list[tuple[StoredTensor, Shape]]] = defaultdict(list)
    metadata: dict[str, str] = {}
    for name in names:
        metadata = (tables[name].metadata or {}) | metadata
        origins = _origins(tables[name], name)
        for tensor in tables[name].tensors.values():
            if tensor.name in pieces and tensor.name not in origins:
                cause = f"{quote(tensor.name)} is in several files, and {_PLACES} does not place it"
                raise bad_file(tensor.file, f"{cause}. Open one of the files.")
            pieces[tensor.name].append((tensor, origins.get(tensor.name, (0,) * len(tensor.shape))))
    tensors = {name: _whole(name, found, first.name) for name, found in pieces.items()}
    kept = {key: value for key, value in metadata.items() if key not in (_PLACES, _VERSION)}
    return Table(tensors, metadata=kept or None, size=first.size or 0, faults=_lost_files(names))


def _origins(table: Table, file: str) -> dict[str, Shape]:
    text = (table.metadata or {}).get(_PLACES, "{}").encode()
    try:
        if json_outline.has_long_list(text):
            raise msgspec.ValidationError(f"a rank is over the limit of {MAX_RANK}")
        places = msgspec.json.decode(text, type=dict[str, _Place])
    except (msgspec.DecodeError, RecursionError) as error:
        cause = f"its metadata {_PLACES} is damaged: {quote(str(error))}. Save it again."
        raise bad_file(file, cause) from None
    return {name: place.saved_offsets for name, place in places.items()}


def _whole(name: str, pieces: list[tuple[StoredTensor, Shape]], source: str) -> StoredTensor:
    dtype = pieces[0][0].dtype
    chunks = [Chunk(origin, piece.shape, piece.file, piece.offset) for piece, origin in pieces]
    shape = assembly.spanned_shape(chunks)
    if any(piece.dtype is not dtype for piece, _ in pieces):
        return assembly.inconsistent_tensor(
            name, dtype, shape, source, "has pieces of several dtypes"
        )
    return assembly.assemble(name, dtype, shape, chunks, source)


def _lost_files(names: Sequence[str]) -> list[str]:
    """A rank writes only the files that it has pieces for, but some rank writes each number."""
    numbers = {int(name.split("-")[3]) for name in names}
    count = max((shard[1] for name in names if (shard := shard_index.shard_of(name))), default=0)
    lost = next((number for number in range(1, count + 1) if number not in numbers), None)
    return [] if lost is None else [f"no rank's file model-{lost:05d}-of-{count:05d} is there."]
