"""From whatever names a checkpoint to an open catalog."""

from tensorhaul import _formats
from tensorhaul._engine.catalog import Catalog
from tensorhaul._formats.base import Table, wrong_size
from tensorhaul._storage import opening
from tensorhaul._storage.base import Store
from tensorhaul._storage.fileobj import PipeStore


def open_catalog(source: object, format: str | None, one_pass: bool = False) -> Catalog:
    """`one_pass` promises a single read in file order, and a call of `finish_streams`."""
    path = opening.as_path(source)
    format = _formats.choose(path or opening.object_name(source), format)
    store = opening.open_object(source) if path is None else opening.open_path(path)
    store, table = read_table(store, format, one_pass)
    return Catalog(store.name, table.info, {store.name: store}, table.metadata, table.strides)


def read_table(store: Store, format: str, one_pass: bool = False) -> tuple[Store, Table]:
    """The file's table, and the store to read it from. Closes the store if it fails."""
    try:
        table: Table = _formats.module(format).parse(store)
        if isinstance(store, PipeStore):
            store.size = table.size
            if not one_pass:
                pipe, store = store, store.spool()
                pipe.close()
                if store.size != table.size:
                    size = store.size if store.size < table.size else None
                    raise wrong_size(store.name, table.size, size)
    except BaseException:
        store.close()
        raise
    return store, table


def finish_streams(catalog: Catalog) -> None:
    """A stream's length can only be checked at its end."""
    for store in catalog.stores.values():
        if isinstance(store, PipeStore) and not store.ends_in_time():
            raise wrong_size(store.name, store.size or 0, None)
