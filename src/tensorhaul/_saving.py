"""`save`, `dumps`, `Writer` and `update_metadata`."""

import contextlib
import errno
import os
from collections.abc import Mapping
from typing import Any, Self

from tensorhaul import _formats
from tensorhaul._checkpoint import Checkpoint
from tensorhaul._engine import outgoing
from tensorhaul._engine.progress import Meter, ProgressOption
from tensorhaul._formats import annotations, safetensors
from tensorhaul._output.intake import Tensors, checked_metadata, pairs_of
from tensorhaul._output.job import SaveJob, write_plan
from tensorhaul._output.plan import SavePlanner
from tensorhaul._output.target import Target
from tensorhaul._process import ProcessLock
from tensorhaul._sources import open_catalog
from tensorhaul._storage import opening
from tensorhaul._storage.destination import FileDestination
from tensorhaul._storage.local import anchored
from tensorhaul._storage.sinks import BytesSink
from tensorhaul._text import check_text, printable, quote
from tensorhaul.errors import UnsupportedError


def save(
    tensors: Tensors,
    target: Any,
    *,
    metadata: Mapping[str, str] | None = None,
    dtype: Any = None,
    max_shard_size: int | str | None = None,
    dedupe: bool = False,
    checksums: bool = False,
    overwrite: bool = True,
    durable: bool | None = None,
    format: str | None = None,
    progress: ProgressOption = False,
) -> None:
    """Write a checkpoint. For a path this is all or nothing, also when it is sharded.

    An iterator of pairs is consumed one at a time, and a `Checkpoint` is copied piece by
    piece, so neither has to fit in memory. Equal input gives equal bytes either way.
    """
    if metadata is None and isinstance(tensors, Checkpoint):
        metadata = tensors.metadata
    pairs = pairs_of(tensors)
    where = Target(target, format, max_shard_size, overwrite, durable)
    job = SaveJob(where, metadata, dtype, dedupe, checksums, progress)
    with contextlib.closing(job):
        # Another kind of mapping may make its tensors on demand.
        if isinstance(tensors, dict | Checkpoint | list | tuple):
            job.save_all(pairs)
            return
        job.start()
        for name, tensor in pairs:
            job.add(job.intake.take(name, tensor))
            del tensor
        job.commit()


def dumps(
    tensors: Tensors, *, metadata: Mapping[str, str] | None = None, dtype: Any = None
) -> bytes:
    """The bytes that `save` would write to a safetensors file."""
    save(tensors, sink := BytesSink(), metadata=metadata, dtype=dtype)
    return sink.value()


class Writer:
    """Saves tensors as they come, with no shapes declared ahead.

    Use it in a `with` block. The target changes when the block ends without an error, and
    not otherwise. The options are those of `save`.
    """

    def __init__(
        self,
        target: Any,
        *,
        metadata: Mapping[str, str] | None = None,
        dtype: Any = None,
        max_shard_size: int | str | None = None,
        dedupe: bool = False,
        checksums: bool = False,
        overwrite: bool = True,
        durable: bool | None = None,
        format: str | None = None,
        progress: ProgressOption = False,
    ) -> None:
        where = Target(target, format, max_shard_size, overwrite, durable)
        self._job = SaveJob(where, metadata, dtype, dedupe, checksums, progress)
        self._lock = ProcessLock()
        self._state = "new"

    def __enter__(self) -> Self:
        if self._state != "new":
            raise ValueError("a Writer is used once; make a new one")
        with contextlib.ExitStack() as undo:
            undo.callback(self._job.close)
            self._job.start()
            undo.pop_all()
        self._state = "open"
        return self

    def add(self, name: str, tensor: Any) -> None:
        """Write one tensor, which the caller may then change or drop. Thread-safe."""
        with self._lock():
            self._check_open()
            item = self._job.intake.take(name, tensor)
            self._state = "adding"
            self._job.add(item)
            self._state = "open"

    def __exit__(self, kind: object, *_: object) -> None:
        with self._lock():
            try:
                if kind is None:
                    self._check_open()
                    self._state = "closed"
                    self._job.commit()
            finally:
                self._state = "closed"
                self._job.close()

    def _check_open(self) -> None:
        if self._state == "adding":
            raise ValueError(
                "an earlier `add` failed midway, or a signal handler interrupted it, so nothing is "
                "saved; start again"
            )
        if self._state != "open":
            raise ValueError("a Writer takes tensors only inside its `with` block")


def update_metadata(
    path: str | os.PathLike[str], changes: Mapping[str, str | None], *, format: str | None = None
) -> None:
    """Set metadata keys, or remove those whose value is None.

    The file is written anew and then renamed, so it is never at risk. Ties and checksums are
    kept. For a sharded checkpoint, each shard is replaced in turn.
    """
    if opening.as_path(path) is None or not isinstance(changes, Mapping):
        raise TypeError("update_metadata takes a path and a mapping of changes")
    for key in changes:
        check_text(key, "a metadata key")
        if key.startswith(annotations.PREFIX):
            raise ValueError(f"{quote(key)} is tensorhaul's own key, and cannot be changed")
    updates = checked_metadata({key: value for key, value in changes.items() if value is not None})
    with contextlib.closing(open_catalog(path, format, one_pass=True)) as catalog:
        for file in catalog.stores:
            if _formats.choose(file, format) != _formats.SAFETENSORS or not os.path.isfile(file):
                raise UnsupportedError(
                    f"{printable(file)}: only local safetensors files have metadata to update"
                )
        for file, table in catalog.tables.items():
            old = table.metadata or {}
            metadata = {key: value for key, value in old.items() if key not in changes} | updates
            if metadata == old:
                continue
            items = [outgoing.from_catalog(i.name, catalog, i) for i in table.info.values()]
            plan = SavePlanner(safetensors.layout, metadata, file, None).plan(items)
            destination = FileDestination(anchored(file), file, overwrite=True, durable=None)
            with contextlib.ExitStack() as cleanup:
                write_plan(plan, items, destination, Meter(0), cleanup)
                if not catalog.stores[file].is_current():
                    raise OSError(errno.EBUSY, "The file was replaced meanwhile; try again", file)
                destination.publish(plan.names, None)
