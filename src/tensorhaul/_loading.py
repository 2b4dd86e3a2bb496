"""`open`, `load` and `stream`."""

import contextlib
from collections.abc import Generator, Iterable, Sequence
from typing import Any

from tensorhaul._checkpoint import Checkpoint
from tensorhaul._engine import read
from tensorhaul._engine.progress import ProgressOption, check_progress, metering
from tensorhaul._engine.ranks import Membership
from tensorhaul._engine.read import Want
from tensorhaul._engine.reader import Reader
from tensorhaul._rules import Select, selected, settled
from tensorhaul._sources import finish_streams, open_catalog, spool_streams
from tensorhaul._text import listing, parse_size, printable, warn


def open(
    source: Any,
    framework: str = "numpy",
    device: Any = None,
    *,
    dtype: Any = None,
    io: str = "auto",
    format: str | None = None,
    names: Iterable[str] | None = None,
) -> Checkpoint:
    """Read a checkpoint's headers, and leave its tensors until they are asked for.

    A file object is read from its current position, and is not closed. One that cannot seek
    is first copied to a temporary file; `load` needs no such copy.
    """
    reader = Reader(framework, device, dtype, io)
    reader.catalog = open_catalog(source, format, names)
    return Checkpoint(reader)


def load(
    source: Any,
    framework: str = "numpy",
    device: Any = None,
    *,
    dtype: Any = None,
    select: Select = None,
    split: Any = None,
    group: Any = None,
    io: str = "auto",
    format: str | None = None,
    names: Iterable[str] | None = None,
    progress: ProgressOption = False,
) -> dict[str, Any]:
    """Read a checkpoint's tensors, or the selected ones, in the header's order.

    Names that were saved as ties come back as one tensor. With a process group, every rank
    of it must make the same call.

    >>> import numpy, tensorhaul
    >>> data = tensorhaul.dumps({"w": numpy.ones(2), "step": numpy.array(7)})
    >>> tensorhaul.load(data, dtype="float16")
    {'w': array([1., 1.], dtype=float16), 'step': array(7)}
    """
    members = Membership(group)
    with contextlib.ExitStack() as cleanup:
        with members.together():
            check_progress(progress)
            reader = members.reader(framework, device, dtype, io, split)
            wants = _begin(reader, source, format, names, select, group is None)
            catalog = cleanup.enter_context(contextlib.closing(reader.catalog))
            order = [want.info.name for want in wants]
            firsts = _untie(wants, catalog.ties) if catalog.ties else None
            if firsts is not None:
                wants = [want for want in wants if firsts[want.info.name] == want.info.name]
            if catalog.ties or reader.on_devices:
                spool_streams(catalog)
        reader.agree(wants)
        total = sum(want.stored for want in wants) if progress else 0
        with metering(progress, total, "Loading") as meter:
            tensors = reader.read(wants, meter)
        finish_streams(catalog)
    if firsts is None:
        return dict(zip(order, tensors, strict=True))
    loaded = {want.info.name: tensor for want, tensor in zip(wants, tensors, strict=True)}
    return {name: loaded[firsts[name]] for name in order}


def stream(
    source: Any,
    framework: str = "numpy",
    device: Any = None,
    *,
    dtype: Any = None,
    select: Select = None,
    split: Any = None,
    group: Any = None,
    io: str = "auto",
    format: str | None = None,
    names: Iterable[str] | None = None,
    progress: ProgressOption = False,
    max_memory: int | str = "1GiB",
) -> Generator[tuple[str, Any], None, None]:
    """Yield `(name, tensor)` in the header's order, reading ahead while the caller works.

    Tensors that are read and not yet yielded take at most `max_memory`, or one tensor if that
    is larger. What is yielded is the caller's for good. Closing or dropping the iterator stops
    the reading and frees the rest.
    """
    members = Membership(group)
    with members.together():
        budget = parse_size(max_memory, "max_memory")
        check_progress(progress)
        # A mapping would not be read ahead.
        reader = members.reader(framework, device, dtype, "read" if io == "auto" else io, split)
        wants = _begin(reader, source, format, names, select, group is None)
        for want in wants:
            read.check(want, reader.framework)
    reader.agree(wants, budget)
    return _stream(reader, wants, budget, progress)


def _stream(
    reader: Reader, wants: list[Want], budget: int, progress: ProgressOption
) -> Generator[tuple[str, Any], None, None]:
    with (
        contextlib.closing(reader.catalog) as catalog,
        metering(progress, sum(want.stored for want in wants), "Loading") as meter,
    ):
        if reader.on_devices or not _in_file_order(wants):
            spool_streams(catalog)
        with contextlib.closing(reader.stream(wants, budget, meter)) as tensors:
            for want in wants:
                yield want.info.name, next(tensors)
        finish_streams(catalog)


def _begin(
    reader: Reader,
    source: Any,
    format: str | None,
    names: Iterable[str] | None,
    select: Select,
    one_pass: bool,
) -> list[Want]:
    select = settled(select)
    catalog = reader.catalog = open_catalog(source, format, names, select, one_pass)
    if select is None:
        if lost := [tie.alias for _, tie in catalog.lost_ties]:
            warn(f"{printable(catalog.name)}: {listing(lost)} are tied to tensors that it lacks")
        if plain := [key for table in catalog.tables.values() for key in table.plain_values]:
            warn(
                f"{printable(catalog.name)}: {listing(plain)} are not tensors, and are not "
                "loaded; find them in `tensorhaul.open(...).metadata`",
                UserWarning,
            )
        return reader.wants(catalog.info.values())
    try:
        return reader.wants(map(catalog.find, selected(select, catalog.info, catalog.name)))
    except BaseException:
        catalog.close()
        raise


def _untie(wants: Sequence[Want], ties: dict[str, str]) -> dict[str, str]:
    """For each name, the first one that asks for the very same result."""
    seen: dict[object, str] = {}
    firsts = {}
    for want in wants:
        name = want.info.name
        key = ties.get(name, name), want.dtype, repr(want.device), want.dim
        firsts[name] = seen.setdefault(key, name)
    return firsts


def _in_file_order(wants: Sequence[Want]) -> bool:
    reached: dict[str, int] = {}
    for info in (want.info for want in wants if want.info.nbytes):
        if info.offset <= reached.get(info.file, -1):
            return False
        reached[info.file] = info.offset
    return True
