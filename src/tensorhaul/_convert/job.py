"""A conversion: `plan` reads the headers and touches nothing, and `run` writes the result."""

import contextlib
import os
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import msgspec

from tensorhaul._calls import save_sequence
from tensorhaul._catalog import model_folder
from tensorhaul._catalog.catalog import Catalog
from tensorhaul._catalog.model_folder import Part
from tensorhaul._common.text.errors import NoMatchError, UnsupportedError
from tensorhaul._common.text.messages import listing, printable
from tensorhaul._common.text.patterns import Rule
from tensorhaul._common.values.dtypes import DType, byte_size
from tensorhaul._common.values.tensors import Shape
from tensorhaul._convert import layouts, merging, quantized_warnings, side_files
from tensorhaul._convert.edits import Edits
from tensorhaul._convert.model_source import ModelSource, weights_of
from tensorhaul._convert.quantizing import Quantizing
from tensorhaul._convert.side_copies import SideCopies
from tensorhaul._convert.side_files import SideFile
from tensorhaul._convert.weights import Weights
from tensorhaul._formats import registry as formats
from tensorhaul._kernels.cast import cast_target
from tensorhaul._lazy.tensor import catalog_of
from tensorhaul._quantization import stored_scales
from tensorhaul._read.cast_rule import CastRule
from tensorhaul._read.executor import Ranks
from tensorhaul._storage import opening, pending
from tensorhaul._storage.folder import Folder
from tensorhaul._write.contents import Contents
from tensorhaul._write.inputs import stored_dtype
from tensorhaul._write.options import SaveOptions
from tensorhaul._write.target import SaveTarget


class Output(msgspec.Struct, frozen=True, kw_only=True):
    """One checkpoint of the result."""

    path: str  # within the model
    target: Any
    contents: Contents
    tensors: dict[str, tuple[DType, Shape]]  # as they will be stored
    aliases: set[str]  # those of them that take no room


class Conversion(msgspec.Struct, frozen=True, kw_only=True):
    """All that is to be written."""

    target: SaveTarget
    options: SaveOptions
    outputs: list[Output]
    side_files: list[SideFile]
    is_in_place: bool

    def totals(self) -> dict[str, dict[str, int]]:
        """For each dtype, its number of "tensors" and of "bytes"."""
        totals: dict[str, dict[str, int]] = {}
        for output in self.outputs:
            for name, (dtype, shape) in output.tensors.items():
                sums = totals.setdefault(dtype.value, {"tensors": 0, "bytes": 0})
                sums["tensors"] += 1
                if name not in output.aliases:
                    sums["bytes"] += byte_size(dtype, shape)
        return totals


def plan(
    source: ModelSource,
    edits: Edits,
    target: Any,
    options: SaveOptions,
    cleanup: contextlib.ExitStack,
    quantizing: Quantizing | None,
) -> Conversion:
    """Open the source, edit its tensors and check the target. `cleanup` closes the source.

    For a merge, the source is a `Merge`, whose first checkpoint then stands in its place.
    """
    merge = source.given if isinstance(source.given, merging.Merge) else None
    all_sources = [source.given]
    if merge is not None:
        all_sources = merge.checkpoints
        source = msgspec.structs.replace(source, given=merge.checkpoints[0])
    if quantizing is not None:
        all_sources = [*all_sources, quantizing.given]
    if (path := opening.as_path(target)) is not None:
        pending.wait_to_read(path)  # what is there decides what is written

    folder = model_folder.folder_of(source.given)
    where, parts = _target_and_parts(source, folder, target, options, quantizing is not None)
    is_in_place = folder is not None and where.is_at(folder)
    catalogs = _open_parts(source, folder, parts, cleanup)
    _check_not_gguf(where, options, list(catalogs.values()))

    variant = source.options.variant
    if quantizing is not None and is_in_place and variant is not None:
        raise ValueError(
            f"{printable(where.name)}: its variants share one config, which would then call all "
            "of them quantised; name another folder"
        )
    originals = [weights_of(own, path, source.options.io) for path, own in catalogs.items()]
    if merge is None:
        results = edits.applied(originals)
    else:
        results = merging.merged(
            merge,
            originals,
            source,
            edits,
            cleanup,
            catalog=next(iter(catalogs.values())),
            writes_config=bool(parts) and not (is_in_place and variant is not None),
        )
    _check_results(results, list(catalogs.values()), options)
    if quantizing is not None:
        casts = Rule("dtype", options.dtype, cast_target)
        if where.is_folder and not parts:
            parts = quantizing.around_a_file(catalogs[""])
        results = [
            quantizing.applied(results, _config_folder(parts, folder), edits.unwanted, casts)
        ]

    outputs = []
    changes = {}
    stem = None if quantizing is None else quantizing.stem
    for before, after in zip(originals, results, strict=True):
        catalog = catalogs[before.path]
        if quantizing is None:
            _warn_of_quantized(catalog, before, after, None if parts else where)
        own_target = target
        if where.is_folder:
            own_target = _target_of(
                before.path, catalog, where, variant, is_in_place, _has_config(parts), stem
            )
        output = _output(after, catalog, own_target, options, _are_paths(all_sources))
        if after.tensors or len(catalogs) == 1:
            outputs.append(output)
        changes[before.path] = _changes(before, after, output, catalog, options)

    files = side_files.planned(
        parts,
        catalogs,
        changes,
        where,
        is_in_place=is_in_place,
        is_variant=variant is not None,
        quantizes=quantizing is not None,
    )
    if quantizing is not None:
        files = quantizing.side_files(files, parts, where, changes[""].dtype)
    _check_absent(outputs, options)
    return Conversion(
        target=where, options=options, outputs=outputs, side_files=files, is_in_place=is_in_place
    )


def _warn_of_quantized(
    catalog: Catalog, before: Weights, after: Weights, bare_target: SaveTarget | None
) -> None:
    """`bare_target` is the target, if no side files go to it."""
    quantized_warnings.of_lost_scales(catalog, before.tensors, after.tensors)
    if bare_target is not None and catalog.is_dequantized:
        quantized_warnings.of_stale_config(bare_target)
    elif bare_target is not None and stored_scales(catalog):
        quantized_warnings.of_another_scheme(catalog, bare_target)


def _are_paths(sources: object) -> bool:
    """Whether files are named by paths. The caller can change or close any other source."""
    if isinstance(sources, list | tuple):
        return all(map(_are_paths, sources))
    return opening.as_path(sources) is not None


def _changes(
    before: Weights, after: Weights, output: Output, catalog: Catalog, options: SaveOptions
) -> side_files.Changes:
    """What a part's config has to say of its new weights."""
    dtype = None
    if options.dtype is not None:
        # Scales, and codes that are kept as floats, say nothing of the model's dtype.
        plain = [kind for name, kind in output.tensors.items() if name not in after.facts.scales]
        dtype = side_files.main_dtype(plain)
    return side_files.Changes(
        dtype=dtype,
        dequantizes=catalog.is_dequantized,
        unties=after.adapted is None and side_files.unties(before.tensors, after.tensors),
        adapted=after.adapted,
    )


def _check_absent(outputs: list[Output], options: SaveOptions) -> None:
    if not options.overwrite:
        for output in outputs:
            SaveTarget(output.target, options).check_absent()


def _target_and_parts(
    source: ModelSource, folder: Folder | None, target: Any, options: SaveOptions, quantizes: bool
) -> tuple[SaveTarget, list[Part]]:
    """What the target means, and the parts of the model that come along to it."""
    parts = []
    if folder is not None and not _names_a_file(target):
        parts = model_folder.parts_of(folder)
    is_model = _has_config(parts) or len(parts) > 1 or quantizes
    prefers_folder = is_model or (bool(parts) and source.prefers_folder)
    options = msgspec.structs.replace(options, overwrite=True)  # each output is checked by itself
    where = SaveTarget(target, options, prefers_folder or options.group is not None)
    return where, parts if where.is_folder else []


def _config_folder(parts: Sequence[Part], folder: Folder | None) -> Folder | None:
    return parts[0].side_folder if _has_config(parts) else folder


def _has_config(parts: Sequence[Part]) -> bool:
    return any(name in side_files.CONFIGS for part in parts for name in part.side_files)


def _names_a_file(target: Any) -> bool:
    path = opening.as_path(target)
    if path is None:
        return True
    has_suffix = formats.by_suffix(path) is not None or formats.is_foreign(path)
    return has_suffix and not os.path.isdir(path)


def _open_parts(
    source: ModelSource, folder: Folder | None, parts: Sequence[Part], cleanup: contextlib.ExitStack
) -> dict[str, Catalog]:
    """The checkpoints to convert, by their paths within the model."""
    folders: dict[str, Folder | None] = {"": folder}
    if parts:
        folders = {part.path: part.folder for part in parts if part.is_converted}
        if not folders:
            raise NoMatchError(f"{printable(parts[0].folder.name)}: none of its parts has weights")
    catalogs = {}
    for path, its_folder in folders.items():
        catalogs[path] = cleanup.enter_context(contextlib.closing(source.open(its_folder)))
    return catalogs


def _check_not_gguf(where: SaveTarget, options: SaveOptions, catalogs: list[Catalog]) -> None:
    """From another format, such a name only gets a warning, as it does from `save`."""
    is_gguf = any(file.format.name == "gguf" for catalog in catalogs for file in catalog.files)
    if is_gguf and options.format is None and where.name.endswith(".gguf"):
        raise UnsupportedError(
            f"{printable(where.name)}: GGUF is read, not written; end the name in "
            ".safetensors, or name a folder"
        )


def _check_results(results: list[Weights], catalogs: list[Catalog], options: SaveOptions) -> None:
    names = dict.fromkeys(name for weights in results for name in weights.tensors)
    if names:
        names |= dict.fromkeys(name for weights in results for name in weights.left_out)
        Rule("dtype", options.dtype, cast_target).warn_of_idle_patterns(names, catalogs[0].name)
        return
    # A result without tensors is nearly always a mistake, and in place it would be the end.
    name = printable(catalogs[0].name)
    if any(catalog.tensors for catalog in catalogs):
        raise NoMatchError(
            f"{name}: the conversion would leave none of its tensors, so nothing was written; "
            "check what `rename` gives for their names"
        )
    if any(catalog.has_nesting() for catalog in catalogs):
        raise NoMatchError(
            f"{name}: no tensor was found in it, so nothing was written; `tensorhaul inspect` "
            "shows what it holds"
        )


def _target_of(
    path: str,
    catalog: Catalog,
    where: SaveTarget,
    variant: str | None,
    is_in_place: bool,
    has_config: bool,
    stem: str | None,
) -> str:
    """Where in the target folder the checkpoint at `path` goes, under its library's name."""
    first = catalog.files[0].store.name if catalog.files else ""
    stem = stem or model_folder.stem_for(first, where.format, has_config)
    if variant is not None:
        stem += f".{variant}"
    elif is_in_place and catalog.files and catalog.files[0].format is where.format:
        stem = model_folder.single_name(first).rpartition(".")[0]
    if stem == "model" or where.has_loose_files:
        return where.inside(path)
    return where.inside(path + stem + where.format.suffixes[0])


def _output(
    weights: Weights, catalog: Catalog, target: Any, options: SaveOptions, is_unchanging: bool
) -> Output:
    tensors = weights.tensors
    metadata = catalog.implied_metadata | catalog.own_metadata()
    facts = weights.facts
    if facts.is_transposed:
        facts, metadata = layouts.after_transposing(weights, catalog, metadata, options.metadata)
    casts = CastRule(Rule("dtype", options.dtype, cast_target))
    dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
    stored = {}
    for name, tensor in tensors.items():
        dtype = stored_dtype(name, tensor.shape, dtypes, casts, [(weights.facts, name)])
        stored[name] = dtype, tensor.shape
    return Output(
        path=weights.path,
        target=target,
        contents=Contents(tensors, facts, metadata, is_unchanging),
        tensors=stored,
        aliases=set(catalog_of(tensors).ties if options.dedupe else ()),
    )


def run(
    conversion: Conversion, ranks: Ranks, cleanup: contextlib.ExitStack
) -> "Future[None] | None":
    """Write each checkpoint, and then publish the side files. Only the last is in the background.

    A background save takes over `cleanup`, since it goes on reading the source.
    """
    options = conversion.options
    is_first_rank = ranks.rank is None or ranks.rank.index == 0
    copies = SideCopies(
        conversion.side_files if is_first_rank else [],
        conversion.target,
        replaces=options.overwrite or conversion.is_in_place,
    )
    cleanup.callback(copies.close)
    with ranks.together():
        copies.stage()

    *others, last = conversion.outputs
    done: list[str] = []
    try:
        for output in others:
            _save(output, msgspec.structs.replace(options, background=False))
            done.append(output.path or "./")
        future = _save(last, options, copies)
    except BaseException as error:
        if done:
            error.add_note(f"These parts were converted before that: {listing(done)}.")
        raise
    if future is not None:
        resources = cleanup.pop_all()
        future.add_done_callback(lambda _: resources.close())
    return future


def _save(
    output: Output, options: SaveOptions, copies: SideCopies | None = None
) -> "Future[None] | None":
    options = msgspec.structs.replace(options, has_checked_patterns=True)
    afterwards = None if copies is None else copies.publish
    return save_sequence.run(lambda: output.contents, output.target, options, afterwards=afterwards)
