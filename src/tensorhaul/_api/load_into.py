"""`load_into`."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from tensorhaul._fill.fill import Fill, prepare_all
from tensorhaul._calls.sources import narrowed, open_source
from tensorhaul._fill.suspicions import Cures
from tensorhaul._api.types import Source, Split
from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.text.errors import NoMatchError
from tensorhaul._common.text.messages import listing, near, printable, quote, warn
from tensorhaul._common.text.patterns import Select, settled
from tensorhaul._common.runtime.progress import ProgressOption, check_progress
from tensorhaul._common.text.renaming import Rename, renamer, suggestion
from tensorhaul._distributed import ranks_of
from tensorhaul._formats.registry import FormatName
from tensorhaul._frameworks import registry as frameworks
from tensorhaul._frameworks.base import FillTarget, Framework
from tensorhaul._frameworks.conventions import Convention, check_convention
from tensorhaul._frameworks.roles import Model
from tensorhaul._read.options import IoMode
from tensorhaul._read.session import LoadSession, loading_meter
from tensorhaul._storage.urls import StorageOptions, with_options

_LOAD_THE_REST = "pass strict=False to load the names that match"
_NONE_MATCH = "no name matches, so look for a prefix that only one side has"
_CURES = Cures(
    for_layout='pass convention="{theirs}", or convention="{own}" if it was converted already',
    for_quantised="pass dequantize=True",
)


@dataclasses.dataclass(frozen=True)
class LoadReport:
    """What `load_into` could not match.

    Attributes:
        missing: The target's names that the checkpoint lacks.
        unexpected: The checkpoint's names that the target lacks.
    """

    __module__ = "tensorhaul"
    missing: list[str]
    unexpected: list[str]


def load_into(
    target: object,
    source: Source,
    *,
    strict: bool = True,
    device: object = None,
    select: Select = None,
    rename: Rename = None,
    convention: Convention | None = None,
    dequantize: bool | None = None,
    split: Split = None,
    group: object = None,
    io: IoMode = "auto",
    format: FormatName | None = None,
    names: Iterable[str] | None = None,
    progress: ProgressOption = False,
    storage_options: StorageOptions = None,
) -> LoadReport:
    """Fill a model, or a mapping of tensors, in place.

    Floats are cast to the target's dtypes. One stored name fills all that are tied to it, a
    DTensor gets its local part, and lazy modules take the stored shapes. Names, shapes and dtypes
    are checked before anything changes; an I/O error midway leaves the target part filled.

    Args:
        target: A torch module, a Paddle layer, or a mapping of NumPy, torch, Paddle or raw tensors.
        source: A file, a folder, a shard index, a URL, a bytes-like object, a binary file object,
            or a list of these. Also an open `Checkpoint`, or a mapping of lazy or real tensors.
        strict: Whether a name that only one side has is an error.
        device: Where meta tensors get real memory; by default the CPU. Also `{pattern: device}`.
        select: A glob, a list of names or globs, or a function of the name. The rest is not read.
        rename: `{regex: replacement}`, applied in order, or a function that gives a new name, or
            None to leave the tensor out. `select` sees stored names, and other rules new ones.
        convention: "torch" or "paddle": whose layout the checkpoint has. The model's layers
            decide what is transposed, split or renamed.
        dequantize: Whether a quantised weight comes as its values, under its plain name, or as
            it is stored. By default GGUF's come as values, and others as stored.
        split: `{pattern: dimension}`: the target holds only this rank's part of these tensors.
        group: A `Rank`, or a torch or Paddle process group, all of whose ranks make this call.
        io: "auto" maps local safetensors files and reads the rest. "map" always maps. "read" and
            "direct" (past the page cache) give tensors that nothing done to the file can reach.
            "gds" reads through GPUDirect Storage.
        format: The format, where neither the file's suffix nor its content tells.
        names: For a Paddle tensor stream, which stores none: one name for each record.
        progress: True for a bar, or a function of `(done_bytes, total_bytes)`.
        storage_options: For URLs: the endpoint, region, keys, profile and other settings.

    Returns:
        The names that only one side has.

    Raises:
        NoMatchError: `strict` is set, and the names differ.
        ValueError: A shape or a dtype does not fit, or tied tensors are stored with other values.
        UnsupportedError: One of the target's tensors cannot be filled.
        FormatError: A file is damaged, or is not what its name says.
        GroupError: Another rank failed, or asked for something else.
        OSError: A file or URL cannot be read.
    """
    source = with_options(source, storage_options)
    ranks = ranks_of(group)
    with contextlib.ExitStack() as cleanup:
        with ranks.together():
            check_progress(progress)
            check_convention(convention)
            select, rename, holders = settled(select), renamer(rename), _holders(target)
            options = [ranks.options(h.framework.name, device, None, io, split) for h in holders]
            catalog = cleanup.enter_context(
                contextlib.closing(
                    open_source(source, format, names, select, dequantize=dequantize, io=io)
                )
            )
            catalog.warn()
            catalog = narrowed(catalog, select, rename)
            holders = _unwrapped(target, holders, catalog)
            catalog = _by_targets_names(catalog, {name for h in holders for name in h.tensors})
            catalog, not_stored = _ported(catalog, holders, convention)
            stored = catalog.tensors
            layout = catalog.convention() if convention is None else None  # or it is ported
            fills = []
            for holder, its_options in zip(holders, options, strict=True):
                session = LoadSession(catalog, its_options, ranks)
                fills.append(Fill(holder, session, stored, cures=_CURES, convention=layout))
            known = {name for holder in holders for name in holder.tensors}  # a fill may add some
            report = LoadReport(
                [name for fill in fills for name in fill.missing if name not in not_stored],
                [name for name in stored if name not in known],
            )
            differs = bool(report.missing or report.unexpected)
            requests = [request for fill in fills for request in fill.requests]
            advice = _LOAD_THE_REST if requests else _NONE_MATCH
            if report.missing and (cure := suggestion(stored, known, report.missing)):
                advice = f"the names fit better with {cure}"
                advice += ", after your own rules" if rename else ""
            if strict and differs:
                mismatch = _mismatch(report, catalog)
                cause = fills[0].likely_cause() if fills else ""
                raise NoMatchError(f"{mismatch} Nothing was changed; {advice}. {cause}".rstrip())
            prepare_all(fills)
        ranks.agree({"has another kind of target than {other}": str(len(fills))})
        with loading_meter(progress, requests, catalog.name) as meter:
            for fill in fills:
                fill.run(ranks, meter)
    if differs and not requests:
        warn(f"{_mismatch(report, catalog)} Nothing was loaded; {advice}.", UserWarning)
    return report


def _holders(target: Any) -> list[FillTarget]:
    if not isinstance(target, Mapping) or hasattr(target, "state_dict"):
        holder = frameworks.model_holder(target)
        if holder is None:
            raise TypeError(
                "load_into fills a torch module, a Paddle layer or a mapping of tensors, "
                f"not a {type(target).__name__}"
            )
        return [holder]
    groups: dict[Framework, dict[str, Any]] = defaultdict(dict)
    for name, tensor in target.items():
        framework = frameworks.of(tensor)
        if framework is None:
            raise TypeError(
                f"the target's {quote(name)} is a {type(tensor).__name__}, not a tensor"
            )
        groups[framework][name] = tensor
    holders = (framework.holder(target, tensors) for framework, tensors in groups.items())
    return [holder for holder in holders if holder is not None]


def _unwrapped(target: object, holders: list[FillTarget], catalog: Catalog) -> list[FillTarget]:
    """`save` leaves out the prefix that a data-parallel or compiled model's names have."""
    model = frameworks.role_of(target) if hasattr(target, "state_dict") else None
    if not isinstance(model, Model) or model.module is target:
        return holders
    fits = any(name in catalog.tensors for name in holders[0].tensors)
    return holders if fits else _holders(model.module)


def _ported(
    catalog: Catalog, holders: list[FillTarget], convention: str | None
) -> tuple[Catalog, set[str]]:
    """The checkpoint in the model's layout, and the names that its framework does not store."""
    if convention is None:
        return catalog, set()
    model = holders[0].target if holders else {}
    if not hasattr(model, "state_dict"):
        raise TypeError("convention looks at a model's layers; pass the module or the layer")
    if convention == holders[0].framework.name:
        return catalog, set()
    from tensorhaul._fill import porting

    counterparts = porting.counterparts_of(model, holders[0].tensors)
    not_stored = {name for own, other, *_ in counterparts if not other.names for name in own.names}
    return porting.as_the_models(catalog, counterparts), not_stored


def _by_targets_names(catalog: Catalog, wanted: set[str]) -> Catalog:
    """An export may record what its model called each tensor."""
    stored = catalog.tensors
    if all(name in stored for name in wanted):
        return catalog
    recorded = {old: new for f in catalog.files for old, new in f.table.model_names().items()}
    names = {old: new for old, new in recorded.items() if old in stored and old not in wanted}
    names = {old: new for old, new in names.items() if new in wanted and new not in stored}
    if not names or len(set(names.values())) < len(names):
        return catalog
    return narrowed(catalog, None, lambda name: names.get(name, name))


def _mismatch(report: LoadReport, catalog: Catalog) -> str:
    parts = [f"it lacks {listing(report.missing)}"] if report.missing else []
    if report.unexpected:
        parts.append(f"the target lacks {listing(report.unexpected)}")
    hint = near(report.missing[0], report.unexpected) if report.missing else ""
    return f"{printable(catalog.name)} does not fit the target: {'; '.join(parts)}.{hint}"
