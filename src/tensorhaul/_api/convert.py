"""`convert` and `merge`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal, Unpack, overload

from tensorhaul._api.types import ConvertKeywords, MergeKeywords, Source, Target
from tensorhaul._calls.name_rules import NameRules
from tensorhaul._calls.sources import SourceOptions
from tensorhaul._common.runtime.progress import ProgressOption
from tensorhaul._common.text.patterns import Select
from tensorhaul._common.text.renaming import Rename
from tensorhaul._convert import job, merging
from tensorhaul._convert.edits import Edits
from tensorhaul._convert.model_source import ModelSource
from tensorhaul._distributed import ranks_of
from tensorhaul._formats.registry import FormatName
from tensorhaul._read.options import IoMode
from tensorhaul._storage.urls import StorageOptions, with_options
from tensorhaul._write.options import SaveOptions


@dataclasses.dataclass(frozen=True)
class ConversionPlan:
    """What `convert` or `merge` is to write.

    Attributes:
        names: Those of the tensors. In a pipeline, each begins with its part's subfolder.
        nbytes: The size of their data.
        dtypes: For each dtype, its number of "tensors" and of "bytes".
        side_files: The other files that are copied or edited, by their paths in the target.
    """

    __module__ = "tensorhaul"
    names: list[str]
    nbytes: int
    dtypes: dict[str, dict[str, int]]
    side_files: list[str]


@overload
def convert(
    source: Source, target: Target, *, dry_run: Literal[True], **options: Unpack[ConvertKeywords]
) -> ConversionPlan: ...
@overload
def convert(
    source: Source,
    target: Target,
    *,
    dry_run: Literal[False] = ...,
    **options: Unpack[ConvertKeywords],
) -> "Future[None] | None": ...
@overload
def convert(
    source: Source, target: Target, *, dry_run: bool, **options: Unpack[ConvertKeywords]
) -> "ConversionPlan | Future[None] | None": ...
def convert(
    source: Source,
    target: Target,
    *,
    select: Select = None,
    exclude: Select = None,
    rename: Rename = None,
    transpose: Select = None,
    dequantize: bool | None = None,
    variant: str | None = None,
    source_format: FormatName | None = None,
    names: Iterable[str] | None = None,
    io: IoMode = "auto",
    verify: bool = True,
    metadata: Mapping[str, str] | None = None,
    dtype: object = None,
    max_shard_size: int | str | None = None,
    dedupe: bool = False,
    checksums: bool = False,
    overwrite: bool = True,
    durable: bool | None = None,
    format: FormatName | None = None,
    progress: ProgressOption = False,
    group: object = None,
    background: bool = False,
    dry_run: bool = False,
    on_plan: Callable[[ConversionPlan], object] | None = None,
    storage_options: StorageOptions = None,
    _prefers_folder: bool = True,
) -> "ConversionPlan | Future[None] | None":
    """Change a checkpoint's format, dtype, sharding or names, in bounded memory.

    From a folder to a folder, the result is a model that its library loads: the config, the
    tokenizer and other side files come along, and a pipeline's parts are converted each.

    Args:
        source: A checkpoint, in any form that `load` takes.
        target: A file, a folder or a binary file object. It may be the source. A new name without
            a suffix is a folder if the source is one, where `save` would write a file.
        select: A glob, a list of names or globs, or a function of the name. The rest is left out.
        exclude: The same, for names to leave out.
        rename: `{regex: replacement}`, applied in order, or a function that gives a new name, or
            None to leave the tensor out. `select` and `exclude` see stored names, and other rules
            new ones.
        transpose: As `select`, for matrices to transpose.
        dequantize: Whether a quantised weight comes as its values, under its plain name, or as
            it is stored. By default GGUF's come as values, and others as stored.
        variant: Such as "fp16". That variant is read where there is one, and the result is
            named as one.
        source_format: The source's format, where neither its suffix nor its content tells. This
            is what `load` calls `format`.
        names: For a Paddle tensor stream, which stores none: one name for each record.
        io: "auto" reads what is not cached past the page cache, "read" all through it, and "direct"
            all past it. A conversion never maps a file.
        verify: Whether to compare the source with its checksums, if it has any. With `checksums`,
            that is always done.
        metadata: Strings to strings. By default the source's.
        dtype: What to cast float64, float32, float16 and bfloat16 tensors to. Also
            `{pattern: dtype}`. The config's dtype follows.
        max_shard_size: Bytes of data in a shard: a number, or text such as "5GB".
        dedupe: Whether to store tied tensors once. `load` restores the ties.
        checksums: Whether to store a hash of each tensor, for `verify`.
        overwrite: Whether an existing checkpoint, and its side files, may be replaced.
        durable: Whether to sync to disk first. By default, when a checkpoint is being replaced.
        format: The target's format, where its suffix does not tell, as for `save`.
        progress: True for a bar, or a function of `(done_bytes, total_bytes)`.
        group: A torch or Paddle process group, all of whose ranks make this call. Each reads,
            converts and writes its own shards.
        background: Whether to return before the last checkpoint is written.
        dry_run: Whether to return the plan, and write nothing.
        on_plan: A function that is given the plan before anything is written.
        storage_options: For URLs: the endpoint, region, keys, profile and other settings.

    Returns:
        With `dry_run`, the plan. With `background`, a future that is done when all is in place.

    Raises:
        FormatError: A file is damaged, or is not what its name says.
        NoMatchError: A pattern of `select`, `exclude` or `transpose` matches nothing, or no tensor
            would be left.
        FileExistsError: There is a checkpoint, and `overwrite` is false.
        GroupError: Another rank failed.
        OSError: The source cannot be read, or the target written.
    """
    source = with_options(source, storage_options)
    target = with_options(target, storage_options)
    options = SaveOptions(
        metadata=metadata,
        dtype=dtype,
        max_shard_size=max_shard_size,
        dedupe=bool(dedupe),
        checksums=checksums,
        overwrite=overwrite,
        durable=durable,
        format=format,
        progress=progress,
        group=group,
        background=background,
        verify=verify,
    )
    ranks = ranks_of(group)
    with contextlib.ExitStack() as cleanup:
        with ranks.together():
            opening = SourceOptions(
                format=source_format,
                names=names,
                variant=variant,
                dequantize=dequantize,
                io=io,
                verify=verify or checksums,
            )
            model = ModelSource(given=source, options=opening, prefers_folder=_prefers_folder)
            edits = Edits(NameRules(select, exclude, rename), transpose)
            conversion = job.plan(model, edits, target, options, cleanup)
            if on_plan is not None:
                on_plan(_described(conversion))
        if dry_run:
            return _described(conversion)
        return job.run(conversion, ranks, cleanup)


def _described(conversion: job.Conversion) -> ConversionPlan:
    dtypes = conversion.totals()
    return ConversionPlan(
        names=[output.path + name for output in conversion.outputs for name in output.tensors],
        nbytes=sum(sums["bytes"] for sums in dtypes.values()),
        dtypes=dtypes,
        side_files=[file.path for file in conversion.side_files],
    )


@overload
def merge(
    sources: Sequence[Source],
    target: Target,
    *,
    dry_run: Literal[True],
    **options: Unpack[MergeKeywords],
) -> ConversionPlan: ...
@overload
def merge(
    sources: Sequence[Source],
    target: Target,
    *,
    dry_run: Literal[False] = ...,
    **options: Unpack[MergeKeywords],
) -> "Future[None] | None": ...
@overload
def merge(
    sources: Sequence[Source], target: Target, *, dry_run: bool, **options: Unpack[MergeKeywords]
) -> "ConversionPlan | Future[None] | None": ...
def merge(
    sources: Sequence[Source],
    target: Target,
    *,
    weights: Sequence[float] | None = None,
    scale: float | Sequence[float] | None = None,
    storage_options: StorageOptions = None,
    **options: Any,
) -> "ConversionPlan | Future[None] | None":
    """Average checkpoints, and add LoRA adapters to the result, in bounded memory.

    The first checkpoint gives the side files, the metadata, the dtypes, the counters and the
    tensors that are not floats.

    Args:
        sources: Checkpoints, in any form that `load` takes, and adapters. A folder or URL with an
            `adapter_config.json` or a `lora_config.json` is an adapter.
        target: As for `convert`.
        weights: Each checkpoint's share. They are divided by their sum. By default they are equal.
        scale: A factor for each adapter, or one for all. By default 1.
        storage_options: For URLs: the endpoint, region, keys, profile and other settings.
        options: Any other keyword of `convert`, with the same meaning.

    Returns:
        As `convert` does.

    Raises:
        NoMatchError: The checkpoints' names differ, or one lacks a layer that an adapter changes.
        ValueError: A shape does not fit.
        UnsupportedError: An adapter is not understood, or a checkpoint is quantised.
        OSError: A source cannot be read, or the target written.
    """
    if not isinstance(sources, list | tuple):
        raise TypeError(f"sources is a list of checkpoints, not a {type(sources).__name__}")
    located = with_options(sources, storage_options)
    sorted_sources: Any = merging.sorted_sources(located, weights, scale)
    result: ConversionPlan | Future[None] | None = convert(
        sorted_sources, target, storage_options=storage_options, **options
    )
    return result
