"""Replaces a checkpoint in a bucket, where nothing can be renamed or locked.

Each save's shards have names of their own, so one write of the index switches versions. That
write is conditional on the index that the save found, so of two saves that overlap only one
succeeds. It may then remove the other shards that it saw beforehand, which none can publish now.
"""

import contextlib
import errno
import os
import secrets
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tensorhaul._common.text.messages import printable, warn
from tensorhaul._storage.destination import (
    CheckpointFiles,
    Destination,
    IndexMaker,
    JoinedDestination,
    temporary_file,
)
from tensorhaul._storage.local import disk
from tensorhaul._storage.local.atomic_file import AtomicFile
from tensorhaul._storage.remote import faults, upload
from tensorhaul._storage.remote.object_sink import ObjectSink
from tensorhaul._storage.remote.remote_folder import RemoteFolder
from tensorhaul._storage.remote.requesting import request, request_once
from tensorhaul._storage.sinks import BytesSink, Sink, Workload
from tensorhaul._storage.unique_names import single_of, unique_name

_ROOM = 192 << 20  # for the parts that are under way, of all files
_MOST_WRITERS = 6


class _Uploading(Destination):
    """What every rank does in a save to a bucket: it uploads shards under the save's tag."""

    adopts_scratch = False
    takes_many = True

    def __init__(self, folder: RemoteFolder, single: str, tag: str) -> None:
        self._folder = folder
        self._single = single
        self._tag = tag
        self._shown = folder.name + single
        self._room = _ROOM
        self._client, self._prefix = folder.location("")
        self._shards: dict[int, str] = {}

    def writers(self, files: int, workload: Workload) -> int:
        count = min(files, _MOST_WRITERS)
        self._room = _ROOM // count
        return count

    def create(self, name: str | None, number: int = 0) -> ObjectSink:
        if name != self._single:
            name = unique_name(self._single, number + 1, self._tag)
        return ObjectSink(self._folder, name, self._shown, self._room)

    def scratch(self) -> AtomicFile:
        return temporary_file()

    def finish(self, number: int, file: Sink) -> None:
        assert isinstance(file, ObjectSink)
        if isinstance(file.sink, BytesSink):
            self._put(file.name, file.sink.value())
        else:
            file.commit()
        self._shards[number] = file.name

    def _put(self, name: str, data: bytes) -> None:
        request(self._shown, lambda: self._client.put(self._prefix + name, data, "overwrite"))


class JoinedBucketDestination(_Uploading, JoinedDestination):
    """One rank's share of a save to a bucket."""

    def __init__(self, folder: RemoteFolder, single: str, tag: str) -> None:
        super().__init__(folder, single, tag)
        folder.has(single)  # finds the bucket's region, which an upload cannot

    def finished_files(self) -> list[tuple[int, str]]:
        return list(self._shards.items())


class BucketDestination(_Uploading):
    """A checkpoint in a bucket.

    Without `checkpoint`, it takes one file, which replaces only the one of its name.
    """

    def __init__(
        self, folder: RemoteFolder, single: str, checkpoint: CheckpointFiles | None, overwrite: bool
    ) -> None:
        super().__init__(folder, single, secrets.token_hex(6))
        self._checkpoint = checkpoint
        self._overwrite = overwrite
        # What a reader may start from, in the order that it tries them.
        self._entries = [single, *(checkpoint.indexes if checkpoint else ())]
        self._whole: ObjectSink | None = None
        self._begun: ObjectSink | None = None  # the single file, whose name has no tag
        self._may_be_live = False  # whether readers may already get the new version
        self._is_done = False
        self._expected: object = "create"
        listing = self._listing()
        if checkpoint and checkpoint.index in listing.names():
            path = self._prefix + checkpoint.index
            with contextlib.suppress(FileNotFoundError):
                self._expected = request(self._shown, lambda: self._client.version(path))

    def create(self, name: str | None, number: int = 0) -> ObjectSink:
        file = super().create(name, number)
        if name == self._single:
            self._begun = file
            if not self._overwrite:  # an upload in parts takes no condition
                file.detour = unique_name(name, 0, self._tag)
        return file

    def finish(self, number: int, file: Sink) -> None:
        if isinstance(file, ObjectSink) and file.name == self._single:
            self._whole = file
            file.is_held = True
        else:
            super().finish(number, file)

    def join_details(self) -> str:
        return self._tag

    def add_finished(self, finished: Iterable[tuple[int, str]]) -> None:
        self._shards.update(finished)

    def publish(self, names: Sequence[str], index: IndexMaker | None) -> None:
        before = self._listing()
        old = self._old_shards(before)
        unfinished = self._uploads(lambda name: name == self._single or self._is_of_a_save(name))
        try:
            if self._checkpoint is None or index is None:
                entry = self._single
                self._publish_whole()
            else:
                entry = self._checkpoint.index
                self._publish_index(entry, index, before)
        except faults.ConflictError:
            self._may_be_live = False
            if not self._overwrite:
                raise disk.exists_error(self._shown) from None
            cause = "Another save replaced the checkpoint meanwhile, and stays; save again"
            raise OSError(errno.EBUSY, cause, self._shown) from None
        old_entries = [name for name in self._entries if name in before.names()]
        position = self._entries.index(entry)
        self._remove_preferred([name for name in old_entries if name in self._entries[:position]])
        self._is_done = True
        try:
            self._delete([name for name in old_entries if name in self._entries[position + 1 :]])
            self._remove_shards(old, before)
            request(self._shown, lambda: self._client.abort_uploads(unfinished))
        except OSError as error:
            warn(
                f"{printable(self._shown)}: it is saved, but old objects may not be removed "
                f"({error.strerror}); the next save there tries again"
            )

    def _old_shards(self, before: RemoteFolder) -> set[str]:
        """What earlier saves wrote, whether they finished or not."""
        found = set(filter(self._is_of_a_save, before.names()))
        if self._checkpoint is not None:
            found.update(self._checkpoint.shards(before))
            # Where listing is refused, only the index tells.
            found.update(filter(self._is_of_a_save, self._checkpoint.indexed(before) or ()))
        return found.difference(self._shards.values())

    def _publish_index(self, name: str, index: IndexMaker, before: RemoteFolder) -> None:
        shards = [self._shards[number] for number in sorted(self._shards)]
        unlisted = set(shards).difference(before.names())
        if not before.is_guessed and not all(map(before.has, unlisted)):
            raise faults.ConflictError  # a save that has finished meanwhile removed them
        self._switch(name, index(shards), self._expected)

    def _remove_preferred(self, entries: list[str]) -> None:
        """Remove the old entries that readers prefer to the new one. Only that publishes it."""
        # The one that readers take goes last, so that none gets an older version meanwhile.
        for name in reversed(entries):
            try:
                self._delete([name])
            except OSError as error:
                cause = (
                    "The new shards are written, but readers still get this old file, which cannot "
                    f"be removed ({error.strerror}); remove it, or save under another name"
                )
                raise OSError(error.errno, cause, self._folder.name + name) from None

    def _remove_shards(self, old: set[str], before: RemoteFolder) -> None:
        stale = sorted(old)
        if stale and self._checkpoint is not None:
            stale = self._checkpoint.unshared(before, stale)
        if self._whole is not None and self._whole.detour is not None:
            stale.append(self._whole.detour)
        self._delete(stale)

    def close(self) -> None:
        """Each request is tried once. What is left, the next save removes."""
        if self._whole is not None:
            self._whole.release()
        if self._is_done or self._may_be_live:
            return
        with contextlib.suppress(OSError, faults.PassingError):
            paths = request_once(self._shown, lambda: self._client.paths(self._prefix))
            written = [path for path in paths if self._tag in path]
            if written:
                request_once(self._shown, lambda: self._client.delete(written))
            is_in_parts = self._begun is not None and isinstance(self._begun.sink, upload.Upload)
            untagged = self._single if is_in_parts and self._overwrite else None
            unfinished = self._uploads(lambda name: self._tag in name or name == untagged)
            request_once(self._shown, lambda: self._client.abort_uploads(unfinished))

    def _listing(self) -> RemoteFolder:
        """What is there now. Raises if that is a checkpoint which may not be replaced."""
        listing = self._folder.snapshot(self._entries)
        if not self._overwrite:
            shards = self._checkpoint.shards(listing) if self._checkpoint else []
            present = listing.names()
            for name in [*self._entries, *shards]:
                if name in present:
                    raise disk.exists_error(self._folder.name + name)
        return listing

    def _publish_whole(self) -> None:
        file = self._whole
        assert file is not None
        if isinstance(file.sink, BytesSink):
            mode = "overwrite" if self._overwrite else "create"
            self._switch(file.name, file.sink.value(), mode)
            return
        file.commit()
        if (detour := file.detour) is not None:
            paths = self._prefix + detour, self._prefix + file.name
            try:
                request(self._shown, lambda: self._client.copy_to_new(*paths))
            except OSError:
                if self._folder.has(file.name):  # the save that won may have removed the detour
                    raise faults.ConflictError from None
                raise

    def _switch(self, name: str, data: bytes, mode: Any) -> None:
        """Write the object that makes the new version the live one, on the condition `mode`."""
        tries = []

        def put() -> None:
            self._may_be_live = True  # a request without an answer may still take effect
            tries.append(name)
            self._client.put(self._prefix + name, data, mode)

        try:
            request(self._shown, put)
        except PermissionError:
            self._may_be_live = len(tries) > 1
            raise
        except faults.ConflictError:
            # It may have met its own first try.
            with (
                contextlib.suppress(FileNotFoundError),
                contextlib.closing(self._folder.open(name)) as found,
            ):
                if found.read(0, len(data) + 1) == data:
                    return
            raise
        except faults.LacksFeatureError:
            # No other reply may drop the condition: the write could then undo a rival's save.
            if not self._overwrite or mode == "overwrite":
                raise
            self._put(name, data)

    def _is_of_a_save(self, name: str) -> bool:
        return single_of(name) == self._single

    def _delete(self, names: list[str]) -> None:
        paths = [self._prefix + name for name in names]
        if paths:
            with contextlib.suppress(FileNotFoundError):
                request(self._shown, lambda: self._client.delete(paths))

    def _uploads(self, is_chosen: Callable[[str], bool]) -> list[tuple[str, str]]:
        start = self._prefix + os.path.splitext(self._single)[0]
        found = request_once(self._shown, lambda: self._client.unfinished_uploads(start))
        return [entry for entry in found if is_chosen(entry[0].removeprefix(self._prefix))]
