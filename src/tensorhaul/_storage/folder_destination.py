"""Replaces a local folder's checkpoint so that a reader, or a kill, finds one whole version.

Readers take the single file if there is one, else the index. Each step keeps that choice whole.
Every step is a rename or a link into or out of this save's own hidden folder, so removing that
folder stops the save from changing anything more.
"""

import contextlib
import errno
import itertools
import os
import secrets
import stat
import threading
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tensorhaul._storage.base import with_filename
from tensorhaul._storage.destination import CheckpointFiles, Destination, IndexMaker
from tensorhaul._storage.folder import LocalFolder
from tensorhaul._storage.local import atomic_file, direct_writer, disk, mounts
from tensorhaul._storage.local.atomic_file import AtomicFile
from tensorhaul._storage.local.local_store import O_BINARY, Descriptor
from tensorhaul._storage.sinks import Sink, Workload

# The saves that are changing a folder now, by process, thread, folder and checkpoint.
_committing: dict[tuple[int, int, str, str], "FolderDestination"] = {}


class _StagedFile(NamedTuple):
    """A file in the hidden folder."""

    path: str
    first_bytes: bytes | None  # still to be written; None if another rank has completed it


class FolderDestination(Destination):
    """A checkpoint in a folder. Finished files wait in a hidden one, without their first bytes.

    Without `checkpoint`, each file replaces only the one of its name. Those have no one name to
    switch: an error undoes the renames, but a kill between two of them leaves a mix.
    """

    takes_many = True

    def __init__(
        self,
        folder: str,
        shown: str,
        checkpoint: CheckpointFiles | None,
        overwrite: bool,
        durable: bool | None,
    ) -> None:
        """`shown` is what errors call the folder."""
        self._shown = shown
        self._checkpoint = checkpoint
        self._overwrite = overwrite
        if checkpoint is None:
            self._single = ""
            self._prefix = ".tensorhaul-variables-"
        else:
            self._single = checkpoint.single
            key = zlib.crc32(os.fsencode(checkpoint.single))
            self._prefix = f".tensorhaul-{key:08x}+"
        self._name = self._prefix + secrets.token_hex(4)
        self._labels = itertools.count()
        self._files: dict[int, _StagedFile] = {}  # by number
        self._placed: list[str] = []  # new names in the folder that no index may have yet
        self._published = False
        self._successor: FolderDestination | None = None
        self._may_sync = durable is not False
        with self._naming_target():
            self._folder = disk.make_folder(folder)
            self._listing = LocalFolder(self._folder)
            with disk.locked_folder(self._folder) as nested:
                self._durable = self._may_sync and bool(self._old_files() or durable)
                if not nested:
                    self._sweep()
                os.mkdir(self._path(self._name), 0o700)
                self._alive = disk.hold_folder(self._path(self._name))

    def writers(self, files: int, workload: Workload) -> int:
        writers = super().writers(files, workload)
        is_local = self._alive is not None and mounts.gains_by_direct_io(self._alive.number)
        if is_local and direct_writer.suits(workload, self._durable):
            return max(1, writers // 2)  # each has several writes under way, and only copies
        return writers

    def create(self, name: str | None, number: int = 0) -> Sink:
        if self._checkpoint is None and name is not None and self._existing([name]):
            self._durable = self._may_sync
        return self.scratch()

    def scratch(self) -> AtomicFile:
        shown = os.path.join(self._shown, self._single)
        return AtomicFile(self._hidden(f"new-{next(self._labels)}"), shown, durable=self._durable)

    def finish(self, number: int, file: Sink) -> None:
        assert isinstance(file, AtomicFile)
        self._files[number] = _StagedFile(file.path, first_bytes=file.commit_unsealed())

    def join_details(self) -> tuple[str, bool]:
        return self._name, self._durable

    def add_finished(self, finished: Iterable[tuple[int, str]]) -> None:
        for number, name in finished:
            path = os.path.join(self._folder, self._name, name)
            self._files[number] = _StagedFile(path, first_bytes=None)

    def publish(self, names: Sequence[str], index: IndexMaker | None) -> None:
        with self._naming_target():
            # The long wait, while nothing that is staged would load and no other save is held up.
            if self._durable:
                for number in range(len(names)):
                    descriptor = self._open_staged(number)
                    os.fsync(descriptor.number)
            try:
                with self._locked(takes_over=True):
                    self._commit(names, index)
            except OSError:
                if self._successor is None:
                    raise
            if self._successor is not None and not self._successor._published:
                raise OSError(errno.EBUSY, "Another save took over from this one, and failed")
        self._published = True

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if self._placed and self._checkpoint is not None:
                with self._locked():
                    if (live := self._checkpoint.indexed(self._listing)) is not None:
                        self._discard(name for name in self._placed if name not in live)
        with contextlib.suppress(OSError):  # what is left, the next save removes
            disk.remove_folder(self._path(self._name))
        self._alive = None
        with contextlib.suppress(OSError), disk.locked_folder(self._folder) as nested:
            if not nested:
                self._sweep()

    @contextlib.contextmanager
    def _locked(self, takes_over: bool = False) -> Iterator[None]:
        """Hold the folder's lock.

        A signal handler's save cannot wait for the one that it interrupted. It stops that one
        for good, and carries on from there as it would after a kill.
        """
        key = os.getpid(), threading.get_ident(), self._folder, self._prefix
        interrupted = _committing.get(key)
        try:
            _committing[key] = self
            with disk.locked_folder(self._folder):
                if interrupted is not None and takes_over:
                    interrupted._successor = self
                    disk.remove_folder(self._path(interrupted._name))
                yield
        finally:
            if interrupted is None:
                _committing.pop(key, None)
            else:
                _committing[key] = interrupted

    def _commit(self, names: Sequence[str], index: IndexMaker | None) -> None:
        checkpoint = self._checkpoint
        old = self._old_files()
        for number, name in enumerate(names):
            self._seal(number, itertools.chain([name], old))
        if checkpoint is None:
            self._replace_each(names)
            return
        if index is None:
            self._switch_to_single()
            self._remove_old(checkpoint, old, names)
        else:
            interim = self._switch_to_shards(checkpoint, old, names, index)
            self._remove_old(checkpoint, old, [checkpoint.index, *names])
            self._discard(interim)

    def _replace_each(self, names: Sequence[str]) -> None:
        existing = set(self._existing(names))
        with contextlib.ExitStack() as undo:
            for number, name in enumerate(names):
                if name in existing:
                    backup = self._hidden(f"backup-{number}")
                    disk.duplicate(self._path(name), backup, durable=False)
                    undo.callback(os.replace, backup, self._path(name))
                else:
                    undo.callback(self._discard, [name])
                os.replace(self._staged(number), self._path(name))
            self._sync()
            undo.pop_all()

    def _switch_to_single(self) -> None:
        target = disk.file_to_replace(self._path(self._single))
        try:
            os.replace(self._staged(0), target)
        except OSError as error:
            if error.errno != errno.EXDEV:  # a link to another file system
                raise
            copy = AtomicFile(target, target, durable=self._durable)
            with contextlib.closing(copy), open(self._staged(0), "rb") as file:
                while data := file.read(8 << 20):
                    copy.write(memoryview(data))
                copy.commit()
        if self._durable:
            disk.sync_folder(os.path.dirname(target))

    def _switch_to_shards(
        self, checkpoint: CheckpointFiles, old: list[str], names: Sequence[str], index: IndexMaker
    ) -> list[str]:
        """Put the shards in place, and then their index. Returns the interim names that it used."""
        final = self._stage_index(index(names), checkpoint.index, old)
        interim = []
        has_old_shards = set(old).difference([checkpoint.single, *checkpoint.indexes])
        if has_old_shards:
            interim = self._switch_to_interim_names(checkpoint, old, len(names), index)
        taken = set(old)
        for number, name in enumerate(names):
            if name not in taken:
                self._placed.append(name)
            os.replace(self._staged(number), self._path(name))
        self._sync()
        os.replace(self._staged(final), self._path(checkpoint.index))
        self._placed.clear()
        self._sync()
        return interim

    def _switch_to_interim_names(
        self, checkpoint: CheckpointFiles, old: list[str], count: int, index: IndexMaker
    ) -> list[str]:
        """Serve the new version under other names, while old shards have the ones it needs."""
        suffix = self._single.rpartition(".")[2]
        interim = [f"{self._name}-{number:06d}.{suffix}" for number in range(count)]
        data = index(interim)
        entries = [name for name in old if name in checkpoint.indexes] or [checkpoint.index]
        staged = [self._stage_index(data, entry, old) for entry in entries]
        for number, name in enumerate(interim):
            disk.duplicate(self._staged(number), self._path(name), self._durable)
        self._sync()
        for number, entry in zip(staged, entries, strict=True):
            os.replace(self._staged(number), self._path(entry))
        self._sync()
        return interim

    def _stage_index(self, data: bytes, name: str, old: list[str]) -> int:
        """Write an index into the hidden folder, and return its number there."""
        with contextlib.closing(self.scratch()) as file:
            file.write(memoryview(data))
            number = len(self._files)
            self.finish(number, file)
        self._seal(number, [name, *old])
        return number

    def _seal(self, number: int, predecessors: Iterable[str]) -> None:
        """Complete a staged file, with the mode of the first predecessor that there is."""
        descriptor = self._open_staged(number)
        first_bytes = self._files[number].first_bytes
        if first_bytes is not None:
            disk.write_at(descriptor.number, 0, memoryview(first_bytes))
        for name in predecessors:
            status = disk.status_of(self._path(name))
            if status is not None and stat.S_ISREG(status.st_mode):
                disk.copy_access(descriptor.number, status)
                break
        if self._durable:
            os.fsync(descriptor.number)
        os.close(os.dup(descriptor.number))  # where NFS reports a failed write

    def _old_files(self) -> list[str]:
        """The checkpoint being replaced, in the order that is safe to remove it in."""
        if (checkpoint := self._checkpoint) is None:
            return []
        entries = self._existing([*checkpoint.indexes, checkpoint.single])
        shards = [name for name in checkpoint.shards(self._listing) if name not in entries]
        return entries + self._existing(shards)

    def _existing(self, names: Iterable[str]) -> list[str]:
        found = [name for name in names if disk.is_taken(self._path(name))]
        if found and not self._overwrite:
            raise disk.exists_error(os.path.join(self._shown, found[0]))
        return found

    def _remove_old(self, checkpoint: CheckpointFiles, old: list[str], new: Sequence[str]) -> None:
        kept = set(new)
        stale = [name for name in old if name not in kept]
        entries = [name for name in stale if name in (checkpoint.single, *checkpoint.indexes)]
        for name in entries:
            self._discard([name])
            self._sync()
        if shards := [name for name in stale if name not in entries]:
            # An old name may lead to a new file: by a link, or where case is not told apart.
            published = set(map(self._identity, new))
            shards = [name for name in shards if self._identity(name) not in published]
            self._discard(checkpoint.unshared(self._listing, shards))

    def _identity(self, name: str) -> tuple[int, int] | None:
        status = disk.status_of(self._path(name))
        return None if status is None else (status.st_dev, status.st_ino)

    def _discard(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                os.replace(self._path(name), self._hidden(f"old-{secrets.token_hex(8)}"))

    def _sweep(self) -> None:
        """Remove the folders of saves that died, and interim names that no index uses."""
        interim = []
        for name in os.listdir(self._folder):
            if name.startswith(self._prefix) and "-" in name.removeprefix(self._prefix):
                interim.append(name)
            elif name.startswith(self._prefix):
                disk.remove_abandoned_folder(self._path(name))
        if (checkpoint := self._checkpoint) is None:
            return
        for name in (checkpoint.single, *checkpoint.indexes):
            atomic_file.remove_leftovers(self._path(name))
        if interim and (live := checkpoint.indexed(self._listing)) is not None:
            for name in set(interim) - live:
                os.unlink(self._path(name))

    @contextlib.contextmanager
    def _naming_target(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, FileExistsError) and not self._overwrite:
                raise
            raise with_filename(error, os.path.join(self._shown, self._single)) from None

    def _sync(self) -> None:
        if self._durable:
            disk.sync_folder(self._folder)

    def _open_staged(self, number: int) -> Descriptor:
        access = os.O_RDONLY if self._files[number].first_bytes is None else os.O_WRONLY
        return Descriptor(os.open(self._staged(number), access | O_BINARY))

    def _staged(self, number: int) -> str:
        return self._files[number].path

    def _hidden(self, label: str) -> str:
        return os.path.join(self._folder, self._name, f"{label}.part")

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name)
