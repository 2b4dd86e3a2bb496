"""`save`, `dumps`, `Writer` and `update_metadata`."""

import contextlib
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, Literal, Self, Unpack, overload

from tensorhaul._api.types import Path, SaveKeywords, Target, Tensors
from tensorhaul._calls import save_sequence
from tensorhaul._calls.save_contents import contents_of
from tensorhaul._catalog.sources import open_catalog
from tensorhaul._common.runtime.process import ProcessLock
from tensorhaul._common.runtime.progress import ProgressOption
from tensorhaul._common.text.messages import check_text, quote
from tensorhaul._formats import annotations
from tensorhaul._formats.registry import FormatName
from tensorhaul._frameworks import registry as frameworks
from tensorhaul._frameworks.conventions import Convention
from tensorhaul._storage import opening, pending
from tensorhaul._storage.sinks import BytesSink
from tensorhaul._storage.urls import StorageOptions, with_options
from tensorhaul._write.facts import Facts
from tensorhaul._write.inputs import checked_metadata
from tensorhaul._write.options import SaveOptions
from tensorhaul._write.rewriting import rewrite_metadata
from tensorhaul._write.session import SaveSession
from tensorhaul._write.target import SaveTarget


class _NotGiven:
    """The default of `save`'s `dedupe`: false, but told from a `False` that the caller wrote."""

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return "False"


_NOT_GIVEN: Any = _NotGiven()


@overload
def save(
    tensors: Tensors,
    target: Target,
    *,
    background: Literal[False] = ...,
    **options: Unpack[SaveKeywords],
) -> None: ...
@overload
def save(
    tensors: Tensors,
    target: Target,
    *,
    background: Literal[True],
    **options: Unpack[SaveKeywords],
) -> "Future[None]": ...
@overload
def save(
    tensors: Tensors,
    target: Target,
    *,
    background: bool,
    **options: Unpack[SaveKeywords],
) -> "Future[None] | None": ...
def save(
    tensors: Tensors,
    target: Target,
    *,
    metadata: Mapping[str, str] | None = None,
    dtype: object = None,
    max_shard_size: int | str | None = None,
    dedupe: bool = _NOT_GIVEN,
    checksums: bool = False,
    overwrite: bool = True,
    durable: bool | None = None,
    format: FormatName | None = None,
    progress: ProgressOption = False,
    group: object = None,
    convention: Convention | None = None,
    background: bool = False,
    storage_options: StorageOptions = None,
) -> "Future[None] | None":
    """Write a checkpoint. For a path this is all or nothing, also when it is sharded.

    An iterator of pairs is consumed one at a time, and a `Checkpoint` is copied piece by
    piece, so neither has to fit in memory. Equal input gives equal bytes either way.

    Args:
        tensors: A mapping, an iterable of `(name, tensor)` pairs, or a `Checkpoint`, whose
            metadata is then the default. Frameworks may be mixed, and a value may be a `Slice`, or
            a lazy or distributed tensor. Also a torch module, a Paddle layer or an NNX module,
            with its ties, or a nested dict of JAX's parameters.
        target: A file, a folder, a bucket's URL or a binary file object. Parent folders are made.
            A new name without a suffix is a file, unless `max_shard_size` or `group` is given.
        metadata: Strings to strings. Keys that begin with "tensorhaul." are dropped.
        dtype: What to cast float64, float32, float16 and bfloat16 tensors to. Also
            `{pattern: dtype}`.
        max_shard_size: Bytes of data in a shard: a number, or text such as "5GB".
        dedupe: Whether to store tied tensors once. `load` restores the ties. For a module or a
            layer, that is done unless this says otherwise.
        checksums: Whether to store a hash of each tensor, for `verify`.
        overwrite: Whether an existing checkpoint may be replaced.
        durable: Whether to sync to disk first. By default, when a checkpoint is being replaced.
        format: The format, where the target's suffix does not tell.
        progress: True for a bar, or a function of `(done_bytes, total_bytes)`.
        group: A torch or Paddle process group, or "jax", all of whose ranks make this call. They
            write one checkpoint together, of all the names that any of them holds.
        convention: For a model: "torch", "paddle" or "flax", whose layout the checkpoint gets.
        background: Whether to return as soon as the tensors are copied, and may change again.
        storage_options: For URLs: the endpoint, region, keys, profile and other settings.

    Returns:
        With `background`, a future that is done when the checkpoint is in place.

    Raises:
        UnsupportedError: The format cannot hold a tensor.
        ValueError: A name, the metadata or an option is not valid.
        FileExistsError: There is a checkpoint, and `overwrite` is false.
        GroupError: A rank failed, or the ranks hold different values under one name.
        OSError: The target cannot be written. It is whole: the old version, or the new one.
    """
    target = with_options(target, storage_options)

    is_model = frameworks.as_model(tensors) is not None
    options = SaveOptions(
        metadata=metadata,
        dtype=dtype,
        max_shard_size=max_shard_size,
        dedupe=None if is_model and dedupe is _NOT_GIVEN else bool(dedupe),
        checksums=checksums,
        overwrite=overwrite,
        durable=durable,
        format=format,
        progress=progress,
        group=group,
        background=background,
    )
    return save_sequence.run(lambda: contents_of(tensors, convention), target, options)


def dumps(
    tensors: Tensors, *, metadata: Mapping[str, str] | None = None, dtype: object = None
) -> bytes:
    """The bytes that `save` would write to a safetensors file.

    Args:
        tensors: A mapping, an iterable of `(name, tensor)` pairs, or a `Checkpoint`, whose
            metadata is then the default. Frameworks may be mixed, and a value may be a `Slice`.
        metadata: Strings to strings. Keys that begin with "tensorhaul." are dropped.
        dtype: What to cast float64, float32, float16 and bfloat16 tensors to. Also
            `{pattern: dtype}`.

    Raises:
        UnsupportedError: The format cannot hold a tensor.
        ValueError: A name, the metadata or an option is not valid.
    """
    save(tensors, sink := BytesSink(), metadata=metadata, dtype=dtype)
    return sink.value()


class Writer:
    """Saves tensors as they come, with no shapes declared ahead.

    Use it in a `with` block. The target changes when the block ends without an error, and
    not otherwise.

    Args:
        target: A file, a folder, a bucket's URL or a binary file object. Parent folders are made.
        metadata: Strings to strings. Keys that begin with "tensorhaul." are dropped.
        dtype: What to cast float64, float32, float16 and bfloat16 tensors to. Also
            `{pattern: dtype}`.
        max_shard_size: Bytes of data in a shard: a number, or text such as "5GB".
        dedupe: Whether to store tied tensors once. `load` restores the ties.
        checksums: Whether to store a hash of each tensor, for `verify`.
        overwrite: Whether an existing checkpoint may be replaced.
        durable: Whether to sync to disk first. By default, when a checkpoint is being replaced.
        format: The format, where the target's suffix does not tell.
        progress: True for a bar, or a function of `(done_bytes, total_bytes)`.
        storage_options: For URLs: the endpoint, region, keys, profile and other settings.

    Raises:
        UnsupportedError: The format cannot hold a tensor.
        ValueError: A name, the metadata or an option is not valid.
        FileExistsError: There is a checkpoint, and `overwrite` is false.
        OSError: The target cannot be written. It is whole: the old version, or the new one.
    """

    __module__ = "tensorhaul"

    def __init__(
        self,
        target: Target,
        *,
        metadata: Mapping[str, str] | None = None,
        dtype: object = None,
        max_shard_size: int | str | None = None,
        dedupe: bool = False,
        checksums: bool = False,
        overwrite: bool = True,
        durable: bool | None = None,
        format: FormatName | None = None,
        progress: ProgressOption = False,
        storage_options: StorageOptions = None,
    ) -> None:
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
        )
        self._session = SaveSession(SaveTarget(target, options), options, Facts())
        self._lock = ProcessLock()
        self._state = "new"

    def __enter__(self) -> Self:
        if self._state != "new":
            raise ValueError("a Writer is used once; make a new one")
        with contextlib.ExitStack() as undo:
            undo.callback(self._session.close)
            pending.wait_to_save(self._session.target.folder)
            self._session.start()
            undo.pop_all()
        self._state = "open"
        return self

    def add(self, name: str, tensor: Any) -> None:
        """Write one tensor, which the caller may then change or drop. Thread-safe.

        Args:
            name: A name that was not added before.
            tensor: A tensor of any framework, or a `Slice`.

        Raises:
            UnsupportedError: The format cannot hold it. Other tensors may still be added.
            ValueError: The name is taken, or the `Writer` is not open.
        """
        with self._lock():
            self._check_open()
            item = self._session.inputs.take(name, tensor)
            self._state = "adding"
            self._session.add(item)
            self._state = "open"

    def __exit__(self, kind: object, *_: object) -> None:
        with self._lock():
            try:
                if kind is None:
                    self._check_open()
                    self._state = "closed"
                    self._session.commit()
            finally:
                self._state = "closed"
                self._session.close()

    def _check_open(self) -> None:
        if self._state == "adding":
            raise ValueError(
                "an earlier `add` failed midway, or a signal handler interrupted it, so nothing is "
                "saved; start again"
            )
        if self._state != "open":
            raise ValueError("a Writer takes tensors only inside its `with` block")


def update_metadata(
    path: Path, changes: Mapping[str, str | None], *, format: FormatName | None = None
) -> None:
    """Set metadata keys, or remove those whose value is None.

    The file is written anew and then renamed, so it is never at risk. Ties and checksums are
    kept. For a sharded checkpoint, each shard is replaced in turn.

    Args:
        path: A local safetensors file, index or folder.
        changes: The new value of each key, or None.
        format: The format, where the file's suffix does not tell.

    Raises:
        UnsupportedError: It is not a local safetensors checkpoint.
        ValueError: A key begins with "tensorhaul.".
        OSError: A file cannot be written, or was replaced meanwhile.
    """
    if opening.as_path(path) is None or not isinstance(changes, Mapping):
        raise TypeError("update_metadata takes a path and a mapping of changes")
    for key in changes:
        check_text(key, "a metadata key")
        if key.startswith(annotations.PREFIX):
            raise ValueError(f"{quote(key)} is tensorhaul's own key, and cannot be changed")
    updates = checked_metadata({key: value for key, value in changes.items() if value is not None})
    with contextlib.closing(open_catalog(path, format, one_pass=True)) as catalog:
        rewrite_metadata(catalog, removed=changes.keys(), added=updates)
