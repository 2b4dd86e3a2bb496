"""`save_state` and `load_state`."""

import contextlib
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any, Literal, Unpack, overload

from tensorhaul._api.types import SaveStateKeywords, Source, Target
from tensorhaul._calls import loading, save_sequence
from tensorhaul._calls.name_rules import NameRules
from tensorhaul._calls.sources import SourceOptions, open_source
from tensorhaul._catalog.run_files import wanted_for
from tensorhaul._common.runtime.progress import ProgressOption, check_progress
from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import printable
from tensorhaul._common.text.patterns import Rule, Select
from tensorhaul._common.text.renaming import Rename
from tensorhaul._distributed import ranks_of
from tensorhaul._formats import annotations
from tensorhaul._formats import registry as formats
from tensorhaul._formats.registry import FormatName
from tensorhaul._frameworks.conventions import Convention, check_convention
from tensorhaul._read.options import IoMode, ReadOptions
from tensorhaul._read.session import loading_meter
from tensorhaul._state.capture import capture
from tensorhaul._state.choosing import chosen
from tensorhaul._state.containers import NOTHING
from tensorhaul._state.restore import Restore
from tensorhaul._storage import opening
from tensorhaul._storage.urls import StorageOptions, with_options
from tensorhaul._write.contents import Contents
from tensorhaul._write.options import SaveOptions


@overload
def save_state(
    state: Any,
    target: Target,
    *,
    background: Literal[False] = ...,
    **options: Unpack[SaveStateKeywords],
) -> None: ...
@overload
def save_state(
    state: Any,
    target: Target,
    *,
    background: Literal[True],
    **options: Unpack[SaveStateKeywords],
) -> "Future[None]": ...
@overload
def save_state(
    state: Any,
    target: Target,
    *,
    background: bool,
    **options: Unpack[SaveStateKeywords],
) -> "Future[None] | None": ...
def save_state(
    state: Any,
    target: Target,
    *,
    metadata: Mapping[str, str] | None = None,
    dtype: object = None,
    max_shard_size: int | str | None = None,
    dedupe: bool = True,
    checksums: bool = False,
    overwrite: bool = True,
    durable: bool | None = None,
    progress: ProgressOption = False,
    group: object = None,
    background: bool = False,
    storage_options: StorageOptions = None,
) -> "Future[None] | None":
    """Write a training run's whole state as an ordinary safetensors checkpoint, all or nothing.

    Tensors are stored under their paths joined by dots, and the rest in metadata. Nothing is
    pickled.

    Args:
        state: Nested dicts, lists and tuples of tensors, plain values, models, random generators,
            objects with `state_dict()`, dataclasses, namespaces, paths, enums, dtypes and JAX
            pytrees.
        target: A folder, a file whose name ends in .safetensors, or a binary file object.
        metadata: Strings to strings. Keys that begin with "tensorhaul." are dropped.
        dtype: What to cast float64, float32, float16 and bfloat16 tensors to. Also
            `{pattern: dtype}`.
        max_shard_size: Bytes of data in a shard: a number, or text such as "5GB". Without it,
            there is a shard for each rank.
        dedupe: Whether to store tied tensors once. They are restored as ties.
        checksums: Whether to store a hash of each tensor, for `verify`.
        overwrite: Whether an existing checkpoint may be replaced.
        durable: Whether to sync to disk first. By default, when a checkpoint is being replaced.
        progress: True for a bar, or a function of `(done_bytes, total_bytes)`.
        group: A torch or Paddle process group, or "jax", all of whose ranks make this call. They
            write one checkpoint together, of all the keys that any of them holds.
        background: Whether to return as soon as the state is copied, and may change again.
        storage_options: For URLs: the endpoint, region, keys, profile and other settings.

    Returns:
        With `background`, a future that is done when the checkpoint is in place.

    Raises:
        UnsupportedError: A value cannot be stored. It is named by its path.
        ValueError: The metadata or an option is not valid.
        FileExistsError: There is a checkpoint, and `overwrite` is false.
        GroupError: A rank failed, or the ranks hold different values under one key.
        OSError: The target cannot be written. It is whole: the old version, or the new one.
    """
    target = with_options(target, storage_options)

    def describe() -> Contents:
        name = opening.check_target(target)
        if formats.by_suffix(name) not in (None, formats.DEFAULT):
            cure = "name a folder, or end the name in .safetensors"
            raise UnsupportedError(f"{printable(name)}: a state is saved as safetensors; {cure}")
        return capture(state, name)

    options = SaveOptions(
        metadata=metadata,
        dtype=dtype,
        max_shard_size=max_shard_size,
        dedupe=dedupe,
        checksums=checksums,
        overwrite=overwrite,
        durable=durable,
        progress=progress,
        group=group,
        background=background,
    )
    return save_sequence.run(describe, target, options, prefers_folder=True)


def load_state(
    source: Source,
    into: Any = None,
    *,
    framework: str | None = None,
    device: object = None,
    group: object = None,
    strict: bool = True,
    select: Select = None,
    exclude: Select = None,
    rename: Rename = None,
    convention: Convention | None = None,
    dequantize: bool | None = None,
    io: IoMode = "auto",
    variant: str | None = None,
    format: FormatName | None = None,
    names: Iterable[str] | None = None,
    verify: bool = True,
    progress: ProgressOption = False,
    storage_options: StorageOptions = None,
) -> Any:
    """Read a state with the nesting and the types that it was saved with.

    Args:
        source: What `save_state` wrote, or any other checkpoint: torch's, Paddle's and
            distributed ones keep their nesting too.
        into: A state of the same nesting, or a part of it. Its models, optimizers, other objects,
            tensors, dicts and lists are restored in place. JAX's arrays cannot be, and the new
            ones in the result take their shardings. All is checked before anything changes.
        framework: That of the tensors which `into` has no place for; by default the one that each
            was saved from, or NumPy if that is not installed.
        device: Where those tensors go, and where meta tensors get real memory. Also
            `{pattern: device}`.
        group: A torch or Paddle process group, or "jax", all of whose ranks make this call and
            fail together. With or without one, each rank reads only its own parts.
        strict: Whether it is an error if the checkpoint lacks something that `into` holds, if a
            model's names differ, or if a rank's own value is from a run with another number of
            ranks. Otherwise that is a warning.
        select: A glob, a list of names or globs, or a function of a tensor's stored name. The
            state is then what `convert` would leave of it, with its plain values.
        exclude: The same, for names to leave out.
        rename: As for `load`. The state's keys follow its tensors' new names.
        convention: Whose layout the saved models have, as for `load_into`.
        dequantize: As for `load`.
        io: As for `load`.
        variant: As for `load`.
        format: The format, where neither the file's suffix nor its content tells.
        names: For a Paddle tensor stream, which stores none: one name for each record.
        verify: Whether to compare the state with its checksums, if it has any, before anything
            changes. A group's ranks share that work.
        progress: True for a bar, or a function of `(done_bytes, total_bytes)`.
        storage_options: For URLs: the endpoint, region, keys, profile and other settings.

    Returns:
        The whole state, with the objects of `into` in their places. Any other object is its
        state dict.

    Raises:
        NoMatchError: `strict` is set, and the keys differ.
        ValueError: A shape, a dtype or an object does not fit. It is named by its path.
        FormatError: A file is damaged, or is not what its name says.
        GroupError: Another rank failed.
        OSError: A file or URL cannot be read.
    """
    source = with_options(source, storage_options)
    ranks = ranks_of(group)
    with contextlib.ExitStack() as cleanup:
        with ranks.together():
            check_progress(progress)
            check_convention(convention)
            ReadOptions.parse(framework or "numpy", io=io)
            rules = NameRules(select, exclude, rename)
            opening = SourceOptions(
                format=format,
                names=names,
                variant=variant,
                dequantize=dequantize,
                io=io,
                verify=verify,
                wants=wanted_for(into),
            )
            whole = cleanup.enter_context(contextlib.closing(open_source(source, opening)))
            whole.warn()
            catalog, saved = chosen(whole, rules)
            if isinstance(device, Mapping):
                known = dict.fromkeys([*catalog.tensors, *catalog.left_out()])
                Rule("device", device, repr).warn_of_idle_patterns(known, catalog.name)
            restore = Restore(
                catalog, ranks, framework=framework, device=device, io=io, convention=convention
            )
            undoing = cleanup.enter_context(contextlib.ExitStack())
            undoing.callback(restore.undo)
            restore.plan(saved, NOTHING if into is None else into)
        ranks.agree({"has a different checkpoint than {other}": catalog.fingerprint()})
        claimed: set[str] = set()
        if any(ranks.share(bool(restore.findings.unexpected))):
            claimed.update(*ranks.share(restore.claimed))
        with ranks.together():
            restore.check(strict, claimed)
            meter = cleanup.enter_context(loading_meter(progress, restore.requests(), catalog.name))
            restore.read_new_tensors(meter)
        if verify and annotations.CHECKSUMS in (catalog.metadata or ()):
            loading.confirm(catalog, catalog.tensors.values(), ranks)
        with ranks.together():
            restore.begin()
        undoing.pop_all()
        with ranks.together():
            return restore.finish(meter)
