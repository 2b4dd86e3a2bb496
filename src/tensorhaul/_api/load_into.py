"""`load_into`."""

import contextlib
import dataclasses
from collections.abc import Iterable

from tensorhaul._api.types import Source, Split
from tensorhaul._calls import loading
from tensorhaul._calls.name_rules import NameRules
from tensorhaul._calls.sources import SourceOptions, open_source
from tensorhaul._common.runtime.progress import ProgressOption, check_progress
from tensorhaul._common.text.patterns import Select
from tensorhaul._common.text.renaming import Rename
from tensorhaul._distributed import ranks_of
from tensorhaul._fill import matching
from tensorhaul._fill.fill import prepare_all
from tensorhaul._formats.registry import FormatName
from tensorhaul._frameworks.conventions import Convention, check_convention
from tensorhaul._read.options import IoMode
from tensorhaul._read.session import loading_meter
from tensorhaul._storage.urls import StorageOptions, with_options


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
    exclude: Select = None,
    rename: Rename = None,
    convention: Convention | None = None,
    dequantize: bool | None = None,
    split: Split = None,
    group: object = None,
    io: IoMode = "auto",
    variant: str | None = None,
    format: FormatName | None = None,
    names: Iterable[str] | None = None,
    verify: bool = False,
    progress: ProgressOption = False,
    storage_options: StorageOptions = None,
) -> LoadReport:
    """Fill a model, or a mapping of tensors, in place.

    Floats are cast to the target's dtypes. One stored name fills all that are tied to it, a
    DTensor gets its local part, and lazy modules take the stored shapes. Names, shapes and dtypes
    are checked before anything changes; an I/O error midway leaves the target part filled.

    Args:
        target: A torch module, a Paddle layer, an NNX module, a mapping of NumPy, torch, Paddle or
            raw tensors, or a nested dict of JAX's parameters, whose arrays are replaced.
        source: A file, a folder, a shard index, a URL, a bytes-like object, a binary file object,
            or a list of these. Also an open `Checkpoint`, or a mapping of lazy or real tensors.
        strict: Whether a name that only one side has is an error.
        device: Where meta tensors get real memory; by default the CPU. Also `{pattern: device}`.
        select: A glob, a list of names or globs, or a function of the name. The rest is not read.
        exclude: The same, for names to leave out.
        rename: `{regex: replacement}`, applied in order, or a function that gives a new name, or
            None to leave the tensor out. `select` and `exclude` see stored names, and other rules
            new ones.
        convention: "torch", "paddle" or "flax": whose layout the checkpoint has. The model's
            layers decide what is transposed, split or renamed.
        dequantize: Whether a quantised weight comes as its values, under its plain name, or as
            it is stored. By default GGUF's come as values, and others as stored.
        split: `{pattern: dimension}`: the target holds only this rank's part of these tensors.
        group: A `Rank`, or a torch or Paddle process group, all of whose ranks make this call.
        io: "auto" maps local safetensors files and reads the rest. "map" always maps. "read" and
            "direct" (past the page cache) give tensors that nothing done to the file can reach.
            "gds" reads through GPUDirect Storage.
        variant: Such as "fp16". That variant of a folder's checkpoint is read, if it has one.
        format: The format, where neither the file's suffix nor its content tells.
        names: For a Paddle tensor stream, which stores none: one name for each record.
        verify: Whether to compare the tensors with their checksums, before anything changes.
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
            rules = NameRules(select, exclude, rename)
            holders = matching.holders_of(target)
            options = [ranks.options(h.framework.name, device, None, io, split) for h in holders]
            opening = SourceOptions(
                format=format,
                names=names,
                variant=variant,
                dequantize=dequantize,
                io=io,
                verify=verify,
            )
            catalog = open_source(source, opening, select=rules.shards_to_open())
            cleanup.callback(catalog.close)
            catalog.warn()
            match = matching.Match(
                target, holders, options, rules.applied(catalog), convention, ranks
            )
            match.check(strict, has_own_rules=rename is not None)
            prepare_all(match.fills)
        ranks.agree({"has another kind of target than {other}": str(len(match.fills))})
        if verify:
            loading.confirm(catalog, (request.tensor for request in match.requests), ranks)
        with loading_meter(progress, match.requests, catalog.name) as meter:
            for fill in match.fills:
                fill.run(ranks, meter)
    return LoadReport(match.missing, match.unexpected)
