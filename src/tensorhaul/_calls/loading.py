"""What `load` and `stream` share: from their arguments to a session and its requests."""

import contextlib
from collections.abc import Generator, Iterable
from typing import Any

from tensorhaul._calls.name_rules import NameRules
from tensorhaul._calls.sources import SourceOptions, open_source
from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.runtime.progress import ProgressOption
from tensorhaul._common.text.messages import listing, printable, warn
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._read.executor import Ranks
from tensorhaul._read.options import ReadOptions
from tensorhaul._read.request import TensorRequest
from tensorhaul._read.scales import possible_weights
from tensorhaul._read.session import LoadSession


def begin(
    source: object, opening: SourceOptions, rules: NameRules, options: ReadOptions, ranks: Ranks
) -> tuple[LoadSession, list[TensorRequest]]:
    """Open the source, and request each chosen tensor. The caller closes the session's catalog."""
    catalog = open_source(
        source,
        opening,
        select=rules.shards_to_open(),
        one_pass=ranks.rank is None,
        # A cast has to see a scale's weight, to know that it is one.
        companions=possible_weights if options.dtype.is_set else lambda name: [],
    )
    try:
        chosen = rules.applied(catalog)
        options.warn_of_idle_patterns(chosen)
        session = LoadSession(chosen, options, ranks)
        requests = session.requests(chosen.tensors.values())
        if rules.select is None:
            _warn_of_what_is_not_loaded(catalog)
        else:
            catalog.warn()
        return session, requests
    except BaseException:
        catalog.close()
        raise


def _warn_of_what_is_not_loaded(catalog: Catalog) -> None:
    if lost := [tie.alias for _, tie in catalog.lost_ties]:
        warn(f"{printable(catalog.name)}: {listing(lost)} are tied to tensors that it lacks")
    notes = []
    if plain := [key for file in catalog.files for key in file.table.plain_values]:
        where = "find them in `tensorhaul.open(...).metadata`"
        notes.append(f"{listing(plain)} are not tensors, and are not loaded; {where}.")
    catalog.warn(*notes)


def read_all(
    session: LoadSession, requests: list[TensorRequest], progress: ProgressOption
) -> dict[str, Any]:
    """The tensors by name. Tied names that ask for the very same result are read once."""
    names = [request.tensor.name for request in requests]
    ties = session.catalog.ties
    if not ties:
        return dict(zip(names, session.read(requests, progress), strict=True))
    keys = [
        (ties.get(name, name), request.dtype, repr(request.device), request.dim)
        for name, request in zip(names, requests, strict=True)
    ]
    distinct: dict[object, TensorRequest] = {}
    for key, request in zip(keys, requests, strict=True):
        distinct.setdefault(key, request)
    loaded = dict(zip(distinct, session.read(list(distinct.values()), progress), strict=True))
    return {name: loaded[key] for name, key in zip(names, keys, strict=True)}


def confirm(
    catalog: Catalog, tensors: Iterable[StoredTensor], ranks: Ranks, io: str = "read"
) -> None:
    """Raise if a tensor that is asked for does not match its checksum. It is collective."""
    from tensorhaul._read.checking import Checking

    ranks = ranks.for_long_waits()
    with ranks.together(), ranks.busy():
        Checking(io).confirm_tensors(catalog, tensors, ranks)


def confirming(
    catalog: Catalog, requests: list[TensorRequest], pairs: Generator[tuple[str, Any], None, None]
) -> Generator[tuple[str, Any], None, None]:
    """The same pairs, each once it is known to match its checksum."""
    from tensorhaul._read.checking import Checking

    checking = Checking(io="auto")
    with contextlib.closing(pairs):
        for request in requests:
            held = [next(pairs)]
            checking.confirm_tensors(catalog, [request.tensor])
            yield held.pop()  # and so no longer held here
        next(pairs, None)  # its last checks come after its last tensor


def closing_after(
    catalog: Catalog, pairs: Iterable[tuple[str, Any]]
) -> Generator[tuple[str, Any], None, None]:
    with contextlib.closing(catalog):
        yield from pairs
