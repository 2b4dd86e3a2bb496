"""Where a save's files go. No other code renames, syncs or deletes them."""

import abc
import os
import secrets
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tensorhaul._common.runtime.threads import cores
from tensorhaul._storage import opening
from tensorhaul._storage.base import with_filename
from tensorhaul._storage.folder import Folder
from tensorhaul._storage.local import disk
from tensorhaul._storage.local.atomic_file import AtomicFile
from tensorhaul._storage.local.local_store import anchored
from tensorhaul._storage.sinks import Sink, Workload

# Gives the bytes of an index, for the names that the files have.
IndexMaker = Callable[[Sequence[str]], bytes]


class CheckpointFiles(Protocol):
    """Which of a folder's files make up the checkpoint that a save replaces."""

    single: str  # its name as one file, which readers prefer to any index
    index: str  # the name to give a new index
    indexes: Sequence[str]  # every name under which readers look for one

    def shards(self, folder: Folder) -> list[str]:
        """Those that are there now."""

    def indexed(self, folder: Folder) -> set[str] | None:
        """The files that its indexes name; None if one of them is damaged."""

    def unshared(self, folder: Folder, shards: Sequence[str]) -> list[str]:
        """Those of `shards` that no other checkpoint may need."""


class Destination(abc.ABC):
    """Takes one save's files: `create`, write and `finish` each, and then `publish`.

    `close` always follows. Without a `publish` before it, the save is undone where it can be.
    """

    # Whether a `scratch` file may be filled out of order and then passed to `finish`.
    adopts_scratch = True
    # Whether it is done with a file at `finish`, and takes several at once from any threads.
    # Otherwise it takes one, which has to stay open until `publish`.
    takes_many = False

    def writers(self, files: int, workload: Workload) -> int:
        """How many of so many large files to write at once."""
        return min(max(cores(), 2), 8, files)

    @abc.abstractmethod
    def create(self, name: str | None, number: int = 0) -> Sink:
        """A new file, which the caller closes. `name` is None for one of an unknown count."""

    @abc.abstractmethod
    def scratch(self) -> AtomicFile:
        """Room for data whose place in a file is not known yet."""

    @abc.abstractmethod
    def finish(self, number: int, file: Sink) -> None:
        """Take over a whole file, as the one with this position among `publish`'s names."""

    @abc.abstractmethod
    def publish(self, names: Sequence[str], index: IndexMaker | None) -> None:
        """Make the files the checkpoint."""

    def join_details(self) -> Any:
        """What other ranks need for a `JoinedDestination`, as plain data. It needs `takes_many`."""
        raise NotImplementedError

    def add_finished(self, finished: Any) -> None:
        """Take over the `finished_files` of another rank's `JoinedDestination`."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027 (only some have anything to remove)
        """Remove what was not published."""


class JoinedDestination(Destination):
    """Writes into a destination that another rank has opened. That rank publishes or cleans up."""

    takes_many = True

    @abc.abstractmethod
    def finished_files(self) -> Any:
        """The files that this rank has written, as plain data for `add_finished`."""

    def publish(self, names: Sequence[str], index: IndexMaker | None) -> None:
        raise NotImplementedError


class OneFileDestination(Destination):
    """A destination for one file, which knows how to commit itself."""

    _finished: Sink

    def finish(self, number: int, file: Sink) -> None:
        self._finished = file

    def publish(self, names: Sequence[str], index: IndexMaker | None) -> None:
        self._finished.commit()


class FileDestination(OneFileDestination):
    """A path with no shards to replace, for which one rename is the whole commit."""

    def __init__(self, path: str, shown: str, overwrite: bool, durable: bool | None) -> None:
        try:
            self._path = disk.file_to_replace(path)
        except OSError as error:
            raise with_filename(error, shown) from None
        self._shown = shown
        self._overwrite = overwrite
        self._durable = durable

    def create(self, name: str | None, number: int = 0) -> Sink:
        return self.scratch()

    def scratch(self) -> AtomicFile:
        return AtomicFile(self._path, self._shown, overwrite=self._overwrite, durable=self._durable)


class StreamDestination(OneFileDestination):
    """A file object, a pipe or a device. What is written there cannot be taken back."""

    adopts_scratch = False

    def __init__(self, target: object) -> None:
        self._target = target

    def create(self, name: str | None, number: int = 0) -> Sink:
        if isinstance(self._target, Sink):
            return self._target
        return opening.open_stream(self._target)

    def scratch(self) -> AtomicFile:
        return temporary_file()


def temporary_file() -> AtomicFile:
    path = os.path.join(tempfile.gettempdir(), f"tensorhaul-{secrets.token_hex(8)}")
    return AtomicFile(path, path, private=True)


def file_destination(target: object, durable: bool | None) -> Destination:
    """For one file and nothing beside it: at a path, or in a sink, file object, pipe or device."""
    path = opening.as_path(target)
    if path is None or opening.is_special(path):
        return StreamDestination(target)
    return FileDestination(anchored(path), shown=path, overwrite=True, durable=durable)
