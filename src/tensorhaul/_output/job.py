"""One save, from its options to its commit."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

from tensorhaul import _formats
from tensorhaul._engine.cast import warn_overflow
from tensorhaul._engine.outgoing import Outgoing
from tensorhaul._engine.progress import ProgressOption, check_progress, metering
from tensorhaul._formats import annotations, shard_index
from tensorhaul._output import variables
from tensorhaul._output.assembly import Assembly
from tensorhaul._output.intake import Alias, Intake, checked_metadata
from tensorhaul._output.sharding import Staging
from tensorhaul._sources.files import context_of
from tensorhaul._storage import opening
from tensorhaul._storage.commit import Draft, exists_error
from tensorhaul._storage.folder import is_url, locate
from tensorhaul._storage.sinks import Sink
from tensorhaul._text import listing, parse_size, printable, warn
from tensorhaul.errors import UnsupportedError


class SaveJob:
    """Creation checks the options and touches nothing. `close` must follow `start`."""

    def __init__(
        self,
        target: Any,
        *,
        metadata: object = None,
        dtype: object = None,
        max_shard_size: object = None,
        dedupe: bool = False,
        checksums: bool = False,
        overwrite: bool = True,
        durable: bool | None = None,
        format: str | None = None,
        progress: ProgressOption = False,
    ) -> None:
        self._name = name = "<bytes>" if isinstance(target, Sink) else opening.check_target(target)
        self._target, path = target, opening.as_path(target)
        if is_url(path):
            raise UnsupportedError("URLs are read, not written; save to a path, and upload that")
        self._limit = None
        if max_shard_size is not None:
            self._limit = parse_size(max_shard_size, "max_shard_size")
            if path is None or opening.is_special(path):
                raise ValueError("max_shard_size needs a path as the target, not a stream")
        folder = path is not None and (
            os.path.isdir(path)
            or path.endswith(("/", os.sep))
            or (self._limit is not None and _formats.by_suffix(path) is None)
        )
        format = _formats.for_reading("" if folder else name, format)
        self._format = _formats.module(format)
        self._metadata = checked_metadata(metadata)
        _check_format(format, name, max_shard_size, dedupe, checksums)
        check_progress(progress)
        if format != _formats.SAFETENSORS and (lost := sorted(self._metadata.keys() - {"format"})):
            warn(f"{printable(name)}: {format} holds no metadata, so {listing(lost)} is left out")
        self._variables = None
        if folder and format == _formats.PDIPARAMS:
            self._variables = variables.Variables(name, self._format, overwrite, durable)
        elif folder:
            self._target = path = os.path.join(name, "model" + _formats.suffix(format))
        self._sharded = self._limit is not None or (
            format == _formats.SAFETENSORS
            and (folder or (path is not None and os.path.exists(path + shard_index.SUFFIX)))
        )
        self._is_file = path is not None and not opening.is_special(path)
        if not overwrite and path is not None and os.path.isfile(path):
            raise exists_error(path)

        self.intake = Intake(name, self._check, dtype, dedupe)
        self._checksums, self._progress = checksums, progress
        self._overwrite, self._durable = overwrite, durable
        self._cleanup = contextlib.ExitStack()
        self._staging: Staging | None = None
        self._shards: list[list[str]] = []
        self._ties: list[annotations.Tie] = []
        self._nbytes = 0

    def _check(self, item: Outgoing) -> None:
        self._format.check(item)
        if self._variables is not None:
            variables.check_name(item.name, self._format)

    def start(self, total: int | None) -> None:
        """`total` is None when tensors come one by one, and must be written as they come."""
        self._meter = self._cleanup.enter_context(metering(self._progress, total or 0, "Saving"))
        self._spooled = total is None or self._checksums
        self._file = self._new_file()
        self._cleanup.callback(lambda: self._file.close())
        if self._variables is not None:
            self._cleanup.callback(self._variables.close)

    def add(self, item: Outgoing | Alias) -> None:
        if self._variables is not None and isinstance(item, Outgoing):
            self._variables.add(item, self._meter)
            return
        size = self._file.nbytes
        if self._limit is not None and size and item.nbytes and size + item.nbytes > self._limit:
            self._finish_shard()
        self._file.add(item)

    def commit(self) -> None:
        if self._variables is not None:
            warn_overflow(self.intake.overflowed, self._name)
            self._variables.commit()
            return
        if hasattr(self._format, "check_fit"):
            place = locate(os.fsdecode(self._target))[1:] if self._is_file else (None, "")
            self._format.check_fit(self._file.tensors, context_of(*place))
        if not self._sharded:
            with self._file.finish(self._metadata, self._new_sink, self._is_file) as sink:
                warn_overflow(self.intake.overflowed, self._name)
                sink.commit()
            return
        self._finish_shard()
        warn_overflow(self.intake.overflowed, self._name)
        self._stage().commit(self._index)

    def close(self) -> None:
        self._cleanup.close()

    def _new_file(self) -> Assembly:
        new_draft = self._new_draft if self._spooled else None
        return Assembly(self._format, new_draft, self._checksums, self._meter)

    def _new_draft(self) -> Draft:
        if self._sharded:
            return self._stage().new_draft()
        if self._is_file:
            return Draft(os.fsdecode(self._target), self._overwrite, self._durable)
        return opening.scratch_draft()

    def _new_sink(self) -> Sink:
        if self._is_file:
            return self._new_draft()
        return self._target if isinstance(self._target, Sink) else opening.open_stream(self._target)

    def _stage(self) -> Staging:
        if self._staging is None:
            folder, single = os.path.split(os.fsdecode(self._target))
            self._staging = Staging(folder, single, self._overwrite, self._durable)
            self._cleanup.callback(self._staging.close)
        return self._staging

    def _finish_shard(self) -> None:
        file = self._file
        with file.finish(self._metadata, self._new_sink, adopt=True) as draft:
            assert isinstance(draft, Draft)
            self._stage().add(draft)
        self._shards.append([tensor.name for tensor in file.tensors])
        self._ties += file.ties
        self._nbytes += file.nbytes
        file.close()
        self._file = self._new_file()

    def _index(self, files: Sequence[str]) -> bytes:
        shards = zip(files, self._shards, strict=True)
        weight_map = {name: file for file, names in shards for name in names}
        return shard_index.encode(weight_map, self._nbytes, self._ties)


def _check_format(
    format: str, name: str, shard_size: object, dedupe: bool, checksums: bool
) -> None:
    if not hasattr(_formats.module(format), "layout"):
        raise UnsupportedError(
            f"{printable(name)}: the {format} format is read, not written; "
            'end the name in .safetensors, or pass format="safetensors"'
        )
    options = {"max_shard_size": shard_size, "dedupe": dedupe, "checksums": checksums}
    for option, value in options.items():
        if value and format != _formats.SAFETENSORS:
            raise ValueError(f"{option} is for safetensors, not {format}; leave it out")
