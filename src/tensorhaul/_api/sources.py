"""Opens any source: files, an open checkpoint, or a mapping of tensors."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from tensorhaul._api.checkpoint import Checkpoint
from tensorhaul._catalog.catalog import Catalog
from tensorhaul._catalog.sources import open_catalog
from tensorhaul._common.patterns import Select, selected
from tensorhaul._common.renaming import Renamer, renamed
from tensorhaul._read.options import ReadOptions
from tensorhaul._read.session import LoadSession

if TYPE_CHECKING:
    from tensorhaul._read.lazy import LazyTensor


def open_source(
    source: object,
    format: str | None,
    names: Iterable[str] | None = None,
    select: Select = None,
    one_pass: bool = False,
    companions: Callable[[str], Iterable[str]] = lambda name: (),
    drops_trailing: bool = False,
) -> Catalog:
    """The caller closes the result. An open checkpoint stays open."""
    if not isinstance(source, Mapping):
        return open_catalog(source, format, names, select, one_pass, companions, drops_trailing)
    if isinstance(source, Checkpoint) and not source._session.options.dtype.is_set:
        return source._catalog.borrowed()
    from tensorhaul._read.lazy import catalog_of

    if isinstance(source, Checkpoint):
        cast = catalog_of(source.lazy())
        return source._catalog.borrowed().showing(cast.tensors, cast.ties)
    return catalog_of(source)


def lazy_tensors(catalog: Catalog) -> "dict[str, LazyTensor]":
    return Checkpoint[Any](LoadSession(catalog, ReadOptions.parse("raw"))).lazy()


def narrowed(catalog: Catalog, select: Select, rename: Renamer | None) -> Catalog:
    """The selected tensors, under their new names."""
    if select is None and rename is None:
        return catalog
    names = renamed(selected(select, catalog.tensors, catalog.name), rename, catalog.name)
    tensors, ties, firsts = {}, {}, dict[str, str]()
    for new, old in names.items():
        tensor = catalog.tensors[old]
        tensors[new] = tensor if new == old else msgspec.structs.replace(tensor, name=new)
        if (first := firsts.setdefault(catalog.ties.get(old, old), new)) != new:
            ties[new] = first
    return catalog.showing(tensors, ties)
