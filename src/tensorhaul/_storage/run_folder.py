"""A folder whose subfolders are checkpoints, which come and go."""

import abc
import contextlib
import importlib
import os
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tensorhaul._storage import opening
from tensorhaul._storage.local import disk
from tensorhaul._storage.local.local_store import Descriptor, anchored
from tensorhaul._storage.urls import is_url


class Usage(NamedTuple):
    """Of all the files under a subfolder."""

    nbytes: int
    modified: float | None  # the latest time, in seconds since 1970


class RunFolder(abc.ABC):
    """A place that cannot be listed is an error, and never taken for an empty one."""

    name: str

    @abc.abstractmethod
    def path(self, subfolder: str) -> str:
        """What to load from, or save to."""

    @abc.abstractmethod
    def has(self, name: str) -> bool:
        """Whether the folder itself has such a file."""

    @abc.abstractmethod
    def subfolders(self) -> list[str]:
        """There are none if the folder has not been made yet."""

    @abc.abstractmethod
    def names_in(self, subfolder: str) -> list[str]:
        """There are none if it is gone. A bucket gives the paths of what lies deeper."""

    def names_in_each(self, subfolders: Sequence[str]) -> dict[str, list[str]]:
        return {subfolder: self.names_in(subfolder) for subfolder in subfolders}

    @abc.abstractmethod
    def usage(self, subfolder: str) -> Usage: ...

    @abc.abstractmethod
    def mark(self, subfolder: str, name: str) -> None:
        """Make an empty file."""

    @abc.abstractmethod
    def remove(self, subfolder: str, names: Iterable[str]) -> None:
        """These are gone for good when it returns, and so is the subfolder if it is then empty."""

    def make_durable(self, subfolder: str, names: Iterable[str]) -> None:  # noqa: B027
        """Let the subfolder, and these files in it, outlast a power cut."""

    def abort_uploads(self, is_chosen: Callable[[str], bool]) -> None:  # noqa: B027
        """Drop what a server keeps of unfinished uploads, by their paths within this folder."""


class LocalRunFolder(RunFolder):
    def __init__(self, path: str) -> None:
        self.name = path
        self._path = anchored(path)

    def path(self, subfolder: str) -> str:
        return os.path.join(self._path, subfolder, "")

    def has(self, name: str) -> bool:
        return os.path.isfile(os.path.join(self._path, name))

    def subfolders(self) -> list[str]:
        try:
            with os.scandir(self._path) as entries:
                return [entry.name for entry in entries if entry.is_symlink() or entry.is_dir()]
        except FileNotFoundError:
            if _has_a_broken_link(self._path):  # as to a disk that is not mounted
                raise
            return []

    def names_in(self, subfolder: str) -> list[str]:
        try:
            return os.listdir(self.path(subfolder))
        except NotADirectoryError:
            return []
        except FileNotFoundError:
            if self._is_link(subfolder):
                raise
            return []

    def _is_link(self, subfolder: str) -> bool:
        return os.path.islink(os.path.join(self._path, subfolder))

    def usage(self, subfolder: str) -> Usage:
        found: list[os.stat_result] = []
        for folder, _, names in os.walk(self.path(subfolder)):
            found += filter(None, (disk.status_of(os.path.join(folder, name)) for name in names))
        modified = max((status.st_mtime for status in found), default=None)
        return Usage(sum(status.st_size for status in found), modified)

    def mark(self, subfolder: str, name: str) -> None:
        if self._is_link(subfolder):
            return
        with contextlib.suppress(FileNotFoundError), open(self.path(subfolder) + name, "ab"):
            pass

    def remove(self, subfolder: str, names: Iterable[str]) -> None:
        if self._is_link(subfolder):  # the files are another run's
            if any(names):
                os.unlink(os.path.join(self._path, subfolder))
            return
        folder = self.path(subfolder)
        with contextlib.suppress(FileNotFoundError):
            for path in (folder + name for name in names):
                if os.path.isdir(path) and not os.path.islink(path):
                    disk.remove_abandoned_folder(path)
                else:
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(path)
            disk.sync_folder(folder)
        with contextlib.suppress(OSError):  # it holds more
            os.rmdir(folder)

    def make_durable(self, subfolder: str, names: Iterable[str]) -> None:
        folder = self.path(subfolder)
        for name in names:
            descriptor = Descriptor(os.open(folder + name, os.O_RDWR))
            os.fsync(descriptor.number)
        for each in (folder, self._path, os.path.join(self._path, os.pardir)):
            disk.sync_folder(each)


def _has_a_broken_link(path: str) -> bool:
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return not os.path.exists(path)


def run_folder(place: object) -> RunFolder:
    path = opening.as_path(place)
    if path is None:
        raise TypeError(f"a run's folder is a path or a URL, not a {type(place).__name__}")
    if not is_url(path):
        return LocalRunFolder(path)
    return importlib.import_module(f"{__package__}.remote.bucket_run").BucketRunFolder(path)  # type: ignore[no-any-return]
