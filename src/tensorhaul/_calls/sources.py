"""Opens any source: files, an open checkpoint, or a mapping of tensors."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from tensorhaul._api.checkpoint import Checkpoint
from tensorhaul._catalog.catalog import Catalog
from tensorhaul._catalog.sources import open_catalog
from tensorhaul._common.text.messages import quote
from tensorhaul._common.text.patterns import Select, selected
from tensorhaul._common.text.renaming import Renamer, renamed
from tensorhaul._quantization import dequantized, with_their_parts
from tensorhaul._read.options import ReadOptions
from tensorhaul._read.session import LoadSession

if TYPE_CHECKING:
    from tensorhaul._lazy.tensor import LazyTensor


def open_source(
    source: object,
    format: str | None,
    names: Iterable[str] | None = None,
    select: Select = None,
    one_pass: bool = False,
    companions: Callable[[str], Iterable[str]] = lambda name: (),
    drops_trailing: bool = False,
    dequantize: bool | None = None,
    io: str = "read",
) -> Catalog:
    """The caller closes the result. An open checkpoint stays open."""
    if dequantize not in (None, True, False):
        raise TypeError(f"dequantize is True, False or None, not {quote(dequantize)}")
    if isinstance(source, Checkpoint):
        return _borrowed(source, dequantize)
    if isinstance(source, Mapping):
        from tensorhaul._lazy.tensor import catalog_of

        return dequantized(catalog_of(source), dequantize)
    needed = with_their_parts(select) if dequantize else select
    catalog = open_catalog(source, format, names, needed, one_pass, companions, drops_trailing)
    try:
        return dequantized(catalog, dequantize, "direct" if io in ("direct", "gds") else "read")
    except BaseException:
        catalog.close()
        raise


def _borrowed(checkpoint: Checkpoint[Any], dequantize: bool | None) -> Catalog:
    """As the handle shows it, with its cast, unless `dequantize` asks for the other form."""
    catalog, options = checkpoint._catalog.borrowed(), checkpoint._session.options
    if dequantize is not None:
        catalog = dequantized(catalog, True) if dequantize else catalog.as_stored()
    if not options.dtype.is_set:
        return catalog
    from tensorhaul._lazy.tensor import catalog_of

    cast = Checkpoint[Any](LoadSession(catalog, options)).lazy()
    uncast = lazy_tensors(catalog)
    cast.update({name: uncast[name] for name in counters_to_keep(checkpoint) if name in uncast})
    shown = catalog_of(cast)
    return catalog.showing(shown.tensors, shown.ties)


def counters_to_keep(checkpoint: Checkpoint[Any]) -> list[str]:
    """The step counts that the handle's cast would round, though it does not name them."""
    dtype = checkpoint._session.options.dtype
    if not dtype.is_set:
        return []
    from tensorhaul._write.facts import recorded_facts

    facts = recorded_facts(checkpoint._catalog)
    counters = (n for n, t in checkpoint._catalog.tensors.items() if facts.is_counter(n, t.shape))
    return [name for name in counters if name not in dtype.exact]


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
    view = catalog.showing(tensors, ties)
    view.stored_names = {new: old for new, old in names.items() if new != old}
    return view
