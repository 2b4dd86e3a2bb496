"""Opens any source: files, an open checkpoint, or a mapping of tensors."""

import re
from collections.abc import Callable, Iterable, Mapping

import msgspec

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._catalog.files import Wants
from tensorhaul._catalog.sources import open_catalog
from tensorhaul._common.text.messages import option, quote
from tensorhaul._common.text.patterns import Select
from tensorhaul._quantization import dequantized, with_their_parts
from tensorhaul._read.leaves import stored_io
from tensorhaul._read.session import Handle, LoadSession


class SourceOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The public functions' keywords that say how to open a source."""

    format: str | None = None
    names: Iterable[str] | None = None
    variant: str | None = None
    dequantize: bool | None = None
    io: str = "auto"
    verify: bool = False
    wants: Wants = Wants.MODEL

    def __post_init__(self) -> None:
        if self.dequantize not in (None, True, False):
            raise TypeError(f"dequantize is True, False or None, not {quote(self.dequantize)}")
        if self.variant is not None and not re.fullmatch(r"[\w-]+", self.variant):
            cause = f' is a word such as "fp16", not {quote(self.variant)}'
            raise ValueError(option("variant") + cause)


def open_source(
    source: object,
    options: SourceOptions,
    *,
    select: Select = None,
    one_pass: bool = False,
    companions: Callable[[str], Iterable[str]] = lambda name: (),
    drops_trailing: bool = False,
) -> Catalog:
    """Open a source as a catalog, which the caller closes. An open checkpoint stays open.

    The keywords are those of `open_catalog`.
    """
    if isinstance(source, Handle):
        return _borrowed(source, options.dequantize, options.verify)
    if isinstance(source, Mapping):
        from tensorhaul._lazy.tensor import catalog_of

        return dequantized(catalog_of(source), options.dequantize)
    catalog = open_catalog(
        source,
        options.format,
        names=options.names,
        variant=options.variant,
        select=with_their_parts(select) if options.dequantize else select,
        one_pass=one_pass,
        companions=companions,
        drops_trailing=drops_trailing,
        wants=options.wants,
    )
    try:
        if options.verify:
            catalog.keep_ledger(observes=options.io != "gds")
        return dequantized(catalog, options.dequantize, stored_io(options.io))
    except BaseException:
        catalog.close()
        raise


def _borrowed(handle: Handle, dequantize: bool | None, verify: bool) -> Catalog:
    """As the handle shows it, with its cast, unless `dequantize` asks for the other form."""
    catalog = handle._catalog.borrowed()
    if verify:
        catalog.keep_ledger()
    if dequantize is not None:
        catalog = dequantized(catalog, True) if dequantize else catalog.as_stored()
    options = handle._session.options
    if not options.dtype.is_set:
        return catalog
    from tensorhaul._lazy.tensor import catalog_of, lazy_tensors, lazy_tensors_of

    cast = lazy_tensors_of(LoadSession(catalog, options))
    uncast = lazy_tensors(catalog)
    cast.update({name: uncast[name] for name in counters_to_keep(handle) if name in uncast})
    shown = catalog_of(cast)
    return catalog.showing(shown.tensors, shown.ties)


def counters_to_keep(handle: Handle) -> list[str]:
    """The step counts that the handle's cast would round, though it does not name them."""
    dtype = handle._session.options.dtype
    if not dtype.is_set:
        return []
    from tensorhaul._write.facts import recorded_facts

    facts = recorded_facts(handle._catalog)
    counters = (n for n, t in handle._catalog.tensors.items() if facts.is_counter(n, t.shape))
    return [name for name in counters if name not in dtype.exact]
