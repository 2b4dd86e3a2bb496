"""Writes one rank's files into the hidden folder of another rank's `FolderDestination`."""

import errno
import os
import secrets

from tensorhaul._storage.destination import JoinedDestination
from tensorhaul._storage.local.atomic_file import AtomicFile
from tensorhaul._storage.sinks import Sink


class JoinedFolderDestination(JoinedDestination):
    """One rank's share of a save to a folder.

    Each file is whole, synced and closed before another machine hears of it, as NFS needs.
    """

    def __init__(self, folder: str, shown: str, hidden: str, durable: bool) -> None:
        self._hidden = os.path.join(folder, hidden)
        self._shown = shown
        self._durable = durable
        self._finished: list[tuple[int, str]] = []
        if not os.path.isdir(self._hidden):
            cause = "This rank does not see the first rank's folder; save to storage that all share"
            raise FileNotFoundError(errno.ENOENT, cause, shown)

    def create(self, name: str | None, number: int = 0) -> Sink:
        return self.scratch()

    def scratch(self) -> AtomicFile:
        path = os.path.join(self._hidden, f"rank-{secrets.token_hex(8)}.part")
        return AtomicFile(path, self._shown, durable=self._durable)

    def finish(self, number: int, file: Sink) -> None:
        assert isinstance(file, AtomicFile)
        file.commit()
        self._finished.append((number, os.path.basename(file.path)))

    def finished_files(self) -> list[tuple[int, str]]:
        return self._finished
