"""From whatever names a checkpoint to an open catalog."""

import os

from tensorhaul import _formats
from tensorhaul._engine.catalog import Catalog
from tensorhaul._formats import shard_index
from tensorhaul._rules import Select
from tensorhaul._sources.files import File, finish_streams, join, read_table, spool_streams
from tensorhaul._sources.shards import open_folder
from tensorhaul._storage import opening
from tensorhaul._storage.folder import LocalFolder
from tensorhaul._text import quote

__all__ = ["finish_streams", "open_catalog", "spool_streams"]


def open_catalog(
    source: object, format: str | None, select: Select = None, one_pass: bool = False
) -> Catalog:
    """With `select`, shards that hold none of it may stay unopened.

    With `one_pass`, streams are left as they are, to `spool_streams` or `finish_streams`.
    """
    _formats.choose("", format)
    if isinstance(source, list | tuple):
        name, files = _open_list(source, format)
    else:
        name, files = _open(source, format, select)
    catalog = join(name, files)
    if not one_pass:
        spool_streams(catalog)
    return catalog


def _open_list(
    sources: list[object] | tuple[object, ...], format: str | None
) -> tuple[str, list[File]]:
    if not sources:
        raise ValueError("the list of sources is empty; if a glob made it, check its pattern")
    files: dict[str, File] = {}
    for number, source in enumerate(sources, 1):
        for store, table in _open(source, format, None, f" (source {number})")[1]:
            if store.name in files:
                raise ValueError(f"the list of sources has {quote(store.name)} twice")
            store.share_descriptors(len(sources))
            files[store.name] = store, table
    first = next(iter(files), "")
    return first if len(files) < 2 else f"{first} and {len(files) - 1} more", list(files.values())


def _open(
    source: object, format: str | None, select: Select, suffix: str = ""
) -> tuple[str, list[File]]:
    path = opening.as_path(source)
    if path is None:
        store = opening.open_object(source, suffix)
        format = _formats.choose(opening.object_name(source), format)
        return store.name, [read_table(store, format)]
    parent, name = os.path.split(path)
    if shard_index.is_index(name) and not os.path.isdir(path):
        return path, open_folder(LocalFolder(parent), name, format, select)
    try:
        store = opening.open_path(path)
    except (IsADirectoryError, PermissionError):  # the latter is what Windows says
        if not os.path.isdir(path):
            raise
        return path, open_folder(LocalFolder(path).snapshot(), None, format, select)
    except FileNotFoundError:
        # A save with `max_shard_size` to this name leaves an index in its place.
        if not os.path.exists(path + shard_index.SUFFIX):
            raise
        return path, open_folder(LocalFolder(parent), name + shard_index.SUFFIX, format, select)
    return path, [read_table(store, format)]
