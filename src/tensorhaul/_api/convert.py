"""`convert`."""

import contextlib
from collections.abc import Mapping
from concurrent.futures import Future

from tensorhaul._convert import job
from tensorhaul._convert.edits import Edit, Weights, new_names
from tensorhaul._convert.model_source import ModelSource
from tensorhaul._api.types import Source, Target
from tensorhaul._common.text.patterns import Select, selected, settled
from tensorhaul._common.runtime.progress import ProgressOption
from tensorhaul._common.text.renaming import Rename, renamer
from tensorhaul._distributed import ranks_of
from tensorhaul._formats.registry import FormatName
from tensorhaul._storage.urls import StorageOptions, with_options
from tensorhaul._write.options import SaveOptions


def convert(
    source: Source,
    target: Target,
    *,
    select: Select = None,
    rename: Rename = None,
    dequantize: bool | None = None,
    variant: str | None = None,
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
    storage_options: StorageOptions = None,
) -> "Future[None] | None":
    """Change a checkpoint's format, dtype, sharding or names, in bounded memory.

    From a folder to a folder, the result is a model that its library loads: the config, the
    tokenizer and other side files come along, and a pipeline's parts are converted each.

    Args:
        source: A checkpoint, in any form that `load` takes.
        target: A file, a folder or a binary file object. It may be the source.
        select: A glob, a list of names or globs, or a function of the name. The rest is left out.
        rename: `{regex: replacement}`, applied in order, or a function that gives a new name, or
            None to leave the tensor out. `select` sees stored names, and other rules new ones.
        dequantize: Whether a quantised weight comes as its values, under its plain name, or as
            it is stored. By default GGUF's come as values, and others as stored.
        variant: Such as "fp16". That variant is read where there is one, and the result is
            named as one.
        metadata: Strings to strings. By default the source's.
        dtype: What to cast float64, float32, float16 and bfloat16 tensors to. Also
            `{pattern: dtype}`. The config's dtype follows.
        max_shard_size: Bytes of data in a shard: a number, or text such as "5GB".
        dedupe: Whether to store tied tensors once. `load` restores the ties.
        checksums: Whether to store a hash of each tensor, for `verify`.
        overwrite: Whether an existing checkpoint, and its side files, may be replaced.
        durable: Whether to sync to disk first. By default, when a checkpoint is being replaced.
        format: The target's format, where its suffix does not tell.
        progress: True for a bar, or a function of `(done_bytes, total_bytes)`.
        group: A torch or Paddle process group, all of whose ranks make this call. Each reads,
            converts and writes its own shards.
        background: Whether to return before the last checkpoint is written.
        storage_options: For URLs: the endpoint, region, keys, profile and other settings.

    Returns:
        With `background`, a future that is done when all is in place.

    Raises:
        FormatError: A file is damaged, or is not what its name says.
        NoMatchError: A pattern of `select` matches nothing, or no tensor would be left.
        FileExistsError: There is a checkpoint, and `overwrite` is false.
        GroupError: Another rank failed.
        OSError: The source cannot be read, or the target written.
    """
    source, target = with_options(source, storage_options), with_options(target, storage_options)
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
    )
    ranks = ranks_of(group)
    with contextlib.ExitStack() as cleanup:
        with ranks.together():
            model = ModelSource(given=source, variant=variant, dequantize=dequantize)
            planned = job.plan(model, _choosing(select, rename), target, options, cleanup)
        return job.run(planned, ranks, cleanup)


def _choosing(select: Select, rules: Rename) -> Edit:
    """A pattern has to match in one of a model's parts, and not in each."""
    select = settled(select)
    rename = renamer(rules)

    def edit(parts: list[Weights]) -> list[Weights]:
        every = dict.fromkeys(name for part in parts for name in part.tensors)
        chosen = set(selected(select, every, parts[0].name))
        return [part.renamed(new_names(part, chosen, rename)) for part in parts]

    return edit
