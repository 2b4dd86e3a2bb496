"""A place that holds files by name."""

import contextlib
import os

from tensorhaul._storage import opening
from tensorhaul._storage.base import Store


class Folder:
    name: str
    threads = 1  # for opening many files

    def names(self) -> list[str]:
        raise NotImplementedError

    def open(self, name: str) -> Store:
        raise NotImplementedError

    def stamp(self) -> object:
        """Something that changes when files are added or replaced; None if nothing tells."""
        return None


class LocalFolder(Folder):
    def __init__(self, path: str) -> None:
        self.name, self._path = path or ".", path

    def names(self) -> list[str]:
        return os.listdir(self.name)

    def open(self, name: str) -> Store:
        return opening.open_path(os.path.join(self._path, name))

    def stamp(self) -> object:
        # The clock alone is too coarse to tell two changes apart.
        with contextlib.suppress(OSError), os.scandir(self.name) as entries:
            return os.stat(self.name).st_mtime_ns, {(e.name, e.inode()) for e in entries}
        return ()

    def snapshot(self) -> "LocalFolder":
        """For a repository's folder in the Hub cache, that of its main revision; else itself."""
        with contextlib.suppress(OSError, ValueError):
            with open(os.path.join(self._path, "refs", "main")) as file:
                commit = file.read(100).strip()
            if commit.isalnum() and os.path.isdir(
                path := os.path.join(self._path, "snapshots", commit)
            ):
                return LocalFolder(path)
        return self
