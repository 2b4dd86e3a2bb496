"""Opens files, and joins their tables into one catalog."""

from collections.abc import Mapping, Sequence

import msgspec

from tensorhaul import _formats
from tensorhaul._engine.catalog import Catalog
from tensorhaul._formats import annotations
from tensorhaul._formats.base import Table, bad_file, wrong_size
from tensorhaul._storage.base import Store
from tensorhaul._storage.fileobj import PipeStore
from tensorhaul._tensors import TensorInfo
from tensorhaul._text import printable, quote

File = tuple[Store, Table]


def read_table(store: Store, format: str | None) -> File:
    """Closes the store if it fails."""
    try:
        table: Table = _formats.module(_formats.choose(store.name, format)).parse(store)
    except BaseException:
        store.close()
        raise
    store.size = table.size
    return store, table


def join(name: str, files: Sequence[File], with_ties: bool = True) -> Catalog:
    if len(files) == 1 and annotations.TIES not in (files[0][1].metadata or ()):
        store, table = files[0]
        stores, tables = {store.name: store}, {store.name: table}
        return Catalog(name, table.info, stores, table.metadata, table.strides, {}, tables)

    stored: dict[str, TensorInfo] = {}
    catalog = Catalog(name, stored, {})
    for store, table in files:
        catalog.stores[store.name], catalog.tables[store.name] = store, table
        catalog.strides.update(table.strides)
        if table.metadata is not None:
            catalog.metadata = {**table.metadata, **(catalog.metadata or {})}
        for info in table.info.values():
            if (first := stored.setdefault(info.name, info)) is not info:
                both = f"{printable(first.file)} and {printable(info.file)}"
                raise bad_file(name, f"tensor {quote(info.name)} is in both {both}. Keep one.")
    ties = {s.name: annotations.ties(table.metadata, s.name) for s, table in files if with_ties}
    if any(ties.values()):
        catalog.info = _with_aliases(catalog, ties)
    return catalog


def _with_aliases(
    catalog: Catalog, ties: Mapping[str, list[annotations.Tie]]
) -> dict[str, TensorInfo]:
    stored = catalog.info
    info: dict[str, TensorInfo] = {}
    for file, table in catalog.tables.items():
        # Another tool may have kept the record while it added or dropped tensors.
        usable = [tie for tie in ties[file] if tie.alias not in stored and tie.target in stored]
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
