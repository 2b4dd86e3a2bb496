"""Opens files, and joins their tables into one catalog."""

import functools
import os
from collections.abc import Mapping, Sequence

import msgspec

from tensorhaul import _formats
from tensorhaul._engine.catalog import Catalog
from tensorhaul._formats import annotations
from tensorhaul._formats.base import Context, Table, bad_file, wrong_size
from tensorhaul._storage.base import Store
from tensorhaul._storage.decoded import DecodedStore, Recent
from tensorhaul._storage.fileobj import PipeStore
from tensorhaul._storage.folder import Folder, is_url
from tensorhaul._tensors import TensorInfo
from tensorhaul._text import printable, quote, warn

File = tuple[Store, Table]
_NO_CONTEXT = Context()


class Hints(msgspec.Struct, frozen=True):
    """The caller's `format=` and `names=`."""

    format: str | None = None
    names: Sequence[str] | None = None


AS_SAFETENSORS = Hints(_formats.SAFETENSORS)


def read_table(store: Store, hints: Hints, folder: Folder | None = None, name: str = "") -> File:
    """`name` is the file's within `folder`. Closes the store if it fails."""
    try:
        format = _formats.for_file(name or store.name, hints.format)
        if hints.names is not None and format != _formats.PDIPARAMS:
            raise ValueError(f"names= is for pdiparams files; {format} files have their own")
        if format == _formats.SAFETENSORS:
            context = _NO_CONTEXT
        else:
            context = context_of(folder, name, hints.names)
            if isinstance(store, PipeStore):  # these formats have no header to go by
                pipe, store = store, store.spool()
                pipe.close()
        table: Table = _formats.module(format).parse(store, context)
    except BaseException as error:
        store.close()
        if isinstance(error, MemoryError):
            error.add_note(f"{printable(store.name)}: listing it needs more memory than is allowed")
        raise
    store.size = table.size
    return store, table


def context_of(folder: Folder | None, name: str, names: Sequence[str] | None = None) -> Context:
    def beside(suffix: str) -> Store | None:
        stem, own = os.path.splitext(name)
        if folder is None or _formats.by_suffix(own) is None:
            return None
        try:
            return folder.open(stem + suffix)
        except FileNotFoundError:
            return None
        except PermissionError:
            if not is_url(folder.name):
                raise
            # A link that is signed for one file opens no other.
            warn(f"the server refuses {quote(stem + suffix)}, so no names come from it")
            return None

    return Context(names, beside, folder is not None)


def join(name: str, files: Sequence[File], with_ties: bool = True, unique: bool = True) -> Catalog:
    """Unless `unique`, a name may be in several files, and means the first."""
    if len(files) == 1 and annotations.TIES not in (files[0][1].metadata or ()):
        store, table = files[0]
        stores, tables = _stores(store, table), {store.name: table}
        return Catalog(name, table.info, stores, table.metadata, table.strides, table.ties, tables)

    stored: dict[str, TensorInfo] = {}
    catalog = Catalog(name, stored, {})
    for store, table in files:
        catalog.stores.update(_stores(store, table))
        catalog.tables[store.name] = table
        catalog.ties.update(table.ties)
        catalog.strides.update(table.strides)
        if table.metadata is not None:
            catalog.metadata = {**table.metadata, **(catalog.metadata or {})}
        for info in table.info.values():
            if (first := stored.setdefault(info.name, info)) is not info and unique:
                both = f"{printable(first.file)} and {printable(info.file)}"
                raise bad_file(name, f"tensor {quote(info.name)} is in both {both}. Keep one.")
    ties = {s.name: annotations.ties(table.metadata, s.name) for s, table in files if with_ties}
    if any(ties.values()):
        catalog.info = _with_aliases(catalog, ties)
    return catalog


def _stores(store: Store, table: Table) -> dict[str, Store]:
    stores = {store.name: store}
    if table.decoded:
        recent = Recent()
        for name, (size, decode) in table.decoded.items():
            stores[name] = DecodedStore(name, size, functools.partial(decode, store), recent)
    return stores


def _with_aliases(
    catalog: Catalog, ties: Mapping[str, list[annotations.Tie]]
) -> dict[str, TensorInfo]:
    stored = catalog.info
    info: dict[str, TensorInfo] = {}
    for file, table in catalog.tables.items():
        # Another tool may have kept the record while it added or dropped tensors.
        aliases = [tie for tie in ties[file] if tie.alias not in stored]
        usable = [tie for tie in aliases if tie.target in stored]
        catalog.lost_ties += [(file, tie) for tie in aliases if tie.target not in stored]
        names = iter(table.info)
        start = len(info)
        for tie in sorted(usable, key=lambda tie: tie.position):
            while len(info) - start < tie.position and (name := next(names, None)) is not None:
                info[name] = stored[name]
            info[tie.alias] = msgspec.structs.replace(stored[tie.target], name=tie.alias)
            catalog.ties[tie.alias] = tie.target
        info.update((name, stored[name]) for name in names)
    return info


def spool_streams(catalog: Catalog) -> None:
    """Copy streams to temporary files, for reads that are not one pass in file order."""
    for file, pipe in catalog.stores.items():
        if isinstance(pipe, PipeStore):
            store, expected = pipe.spool(), pipe.size or 0
            pipe.close()
            catalog.stores[file] = store
            if store.size != expected:
                raise wrong_size(file, expected, store.size if store.size < expected else None)


def finish_streams(catalog: Catalog) -> None:
    """A stream's length can only be checked at its end."""
    for store in catalog.stores.values():
        if isinstance(store, PipeStore) and not store.ends_in_time():
            raise wrong_size(store.name, store.size or 0, None)
