"""`convert` and `merge`."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal, TypeAlias, Unpack, overload

from tensorhaul._api.types import ConvertKeywords, MergeKeywords, Source, Target
from tensorhaul._calls.name_rules import NameRules
from tensorhaul._calls.sources import SourceOptions
from tensorhaul._common.runtime.progress import ProgressOption
from tensorhaul._common.text.messages import Advice, option
from tensorhaul._common.text.patterns import Select
from tensorhaul._common.text.renaming import Rename
from tensorhaul._convert import job, merging
from tensorhaul._convert.edits import Edits
from tensorhaul._convert.model_source import ModelSource
from tensorhaul._convert.quantizing import Quantizing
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


@dataclasses.dataclass(frozen=True)
class QuantizationReport:
    """What `quantize_like` did to the weights.

    Attributes:
        error: The norm of the change to the weights that were quantised anew, over their norm.
        errors: The same for each of them, the worst first.
        unchanged: The weights that kept the reference's bytes.
    """

    __module__ = "tensorhaul"
    error: float
    errors: dict[str, float]
    unchanged: list[str]


_Written: TypeAlias = "QuantizationReport | Future[Any] | None"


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
) -> "_Written": ...
@overload
def convert(
    source: Source, target: Target, *, dry_run: bool, **options: Unpack[ConvertKeywords]
) -> "ConversionPlan | _Written": ...
def convert(
    source: Source,
    target: Target,
    *,
    select: Select = None,
    exclude: Select = None,
    rename: Rename = None,
    transpose: Select = None,
    dequantize: bool | None = None,
    quantize_like: Source | None = None,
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
) -> "ConversionPlan | _Written":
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
        quantize_like: A quantised checkpoint of the same model, whose scheme, layout and choice of
            layers the result takes. A quantised source is dequantised first.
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
        With `quantize_like`, a report of the error, which is then the future's result.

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
            if quantize_like is not None and dequantize is False:
                cause = option("quantize_like") + " needs the source's values; leave out "
                raise ValueError(cause + Advice("dequantize=False", "--no-dequantize"))
            opening = SourceOptions(
                format=source_format,
                names=names,
                variant=variant,
                dequantize=True if quantize_like is not None else dequantize,
                io=io,
                verify=verify or checksums,
            )
            model = ModelSource(given=source, options=opening, prefers_folder=_prefers_folder)
            rules = NameRules(select, exclude, rename)
            quantizing = None
            if quantize_like is not None:
                as_stored = SourceOptions(dequantize=False, io=io, verify=opening.verify)
                given = with_options(quantize_like, storage_options)
                reference = ModelSource(given=given, options=as_stored)
                quantizing = Quantizing(reference, cleanup)
            edits = Edits(rules, transpose, () if quantizing is None else quantizing.names)
            conversion = job.plan(model, edits, target, options, cleanup, quantizing)
            if on_plan is not None:
                on_plan(_described(conversion))
        if dry_run:
            return _described(conversion)
        saving = job.run(conversion, ranks, cleanup)
    if quantizing is None:
        return saving

    def report() -> QuantizationReport:
        own = quantizing.squares()
        of_ranks = ranks.share(own) if saving is None else [own]
        quantizing.warn_of_lost_changes()
        return _reported(of_ranks)

    return report() if saving is None else _followed(saving, report)


def _reported(of_ranks: Sequence[Mapping[str, Sequence[float] | None]]) -> QuantizationReport:
    """Each rank has the squared error and size of what it quantised, or None if it kept that."""
    found: dict[str, Sequence[float] | None] = {}
    for own in of_ranks:
        for name, sums in own.items():
            # A rank that only sampled a weight has sums over a part of it.
            earlier = found.get(name)
            if earlier is None or (sums is not None and sums[1] > earlier[1]):
                found[name] = sums
    changed = {name: sums for name, sums in found.items() if sums is not None}
    errors = {name: _relative(*sums) for name, sums in changed.items()}
    return QuantizationReport(
        error=_relative(*(sum(sums[which] for sums in changed.values()) for which in (0, 1))),
        errors=dict(sorted(errors.items(), key=lambda item: -item[1])),
        unchanged=[name for name in found if name not in changed],
    )


def _relative(squared_error: float, squared_size: float) -> float:
    return math.sqrt(squared_error / squared_size) if squared_size else 0.0


def _followed(first: "Future[None]", result: Callable[[], object]) -> "Future[Any]":
    second: Future[Any] = Future()
    second.set_running_or_notify_cancel()

    def finish(_: object) -> None:
        try:
            first.result()
            second.set_result(result())
        except BaseException as error:
            second.set_exception(error)

    first.add_done_callback(finish)
    return second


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
) -> "_Written": ...
@overload
def merge(
    sources: Sequence[Source], target: Target, *, dry_run: bool, **options: Unpack[MergeKeywords]
) -> "ConversionPlan | _Written": ...
def merge(
    sources: Sequence[Source],
    target: Target,
    *,
    weights: Sequence[float] | None = None,
    scale: float | Sequence[float] | None = None,
    storage_options: StorageOptions = None,
    **options: Any,
) -> "ConversionPlan | _Written":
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
    result: ConversionPlan | _Written = convert(
        sorted_sources, target, storage_options=storage_options, **options
    )
    return result
