"""A save's tensors, dealt into one file or into shards."""

import os
from collections.abc import Callable, Sequence

from tensorhaul._engine.outgoing import Outgoing
from tensorhaul._engine.progress import Meter
from tensorhaul._formats import annotations, shard_index
from tensorhaul._output.assembly import Assembly
from tensorhaul._output.intake import Alias
from tensorhaul._output.sharding import Staging
from tensorhaul._output.target import Target
from tensorhaul._sources.files import context_of
from tensorhaul._storage import opening
from tensorhaul._storage.commit import Draft
from tensorhaul._storage.folder import locate
from tensorhaul._storage.sinks import Sink


class Files:
    def __init__(
        self, target: Target, metadata: dict[str, str], checksums: bool, spooled: bool, meter: Meter
    ) -> None:
        self._target, self._metadata, self._checksums = target, metadata, checksums
        self._spooled, self._meter = spooled or checksums, meter
        self._file = self._new_file()
        self._staging: Staging | None = None
        self._shards: list[list[str]] = []
        self._ties: list[annotations.Tie] = []
        self._nbytes = 0

    def add(self, item: Outgoing | Alias) -> None:
        size, limit = self._file.nbytes, self._target.shard_size
        if limit is not None and size and item.nbytes and size + item.nbytes > limit:
            self._finish_shard()
        self._file.add(item)

    def commit(self, written: Callable[[], None]) -> None:
        """`written` is called once all data has passed, and may still stop the save."""
        target = self._target
        if hasattr(target.module, "check_fit"):
            place = (None, "") if target.path is None else locate(target.path)[1:]
            target.module.check_fit(self._file.tensors, context_of(*place))
        if target.is_sharded:
            self._finish_shard()
            written()
            self._stage().commit(self._index)
            return
        with self._file.finish(self._metadata, self._new_sink, target.path is not None) as sink:
            written()
            sink.commit()

    def close(self) -> None:
        try:
            if self._staging is not None:
                self._staging.close()
        finally:
            self._file.close()

    def _new_file(self) -> Assembly:
        new_draft = self._new_draft if self._spooled else None
        return Assembly(self._target.module, new_draft, self._checksums, self._meter)

    def _new_draft(self) -> Draft:
        target = self._target
        if target.path is None:
            return opening.scratch_draft()
        if target.is_sharded:
            return self._stage().new_draft()
        return Draft(target.path, target.overwrite, target.durable)

    def _new_sink(self) -> Sink:
        if self._target.path is not None:
            return self._new_draft()
        given = self._target.given
        return given if isinstance(given, Sink) else opening.open_stream(given)

    def _stage(self) -> Staging:
        if self._staging is None:
            target = self._target
            folder, single = os.path.split(target.path or "")
            self._staging = Staging(folder, single, target.overwrite, target.durable)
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
