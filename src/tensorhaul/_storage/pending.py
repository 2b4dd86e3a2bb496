"""The background save that is under way, so that reads and saves of its target can wait for it."""

import os
import threading

from tensorhaul._common.runtime import cancellation
from tensorhaul._common.text.messages import warn
from tensorhaul._storage.urls import is_url


class PendingSave:
    """A save to `file` in `folder`, which runs on another thread.

    `folder` is None for a stream, and `file` is None if the target is the whole folder.
    """

    def __init__(self, folder: str | None, file: str | None) -> None:
        self.ended = threading.Event()
        self.thread: int | None = None  # the id of the one that runs it
        self.failure = ""
        self.was_seen = False  # whether the caller has been told how it ended
        self._folder = None if folder is None else _resolved(folder)
        self._file = file

    def wait(self) -> None:
        """Wait for its end, and warn of a failure that nobody has asked the future for."""
        if self.thread == threading.get_ident() and not self.ended.is_set():
            return  # its own progress function is calling, and would wait for ever
        cancellation.wait(self.ended)
        if self.failure and not self.was_seen:
            self.was_seen = True
            warn(self.failure)

    def is_in(self, folder: str | None) -> bool:
        return self._folder == (None if folder is None else _resolved(folder))

    def changes(self, path: str) -> bool:
        """Whether a read of this file or folder could find what the save is about to replace."""
        if self._folder is None or self.ended.is_set():
            return False
        resolved = _resolved(path)
        if (self._folder + "/").startswith(resolved.rstrip("/") + "/"):
            return True
        if self._file is not None and resolved == _resolved(os.path.join(self._folder, self._file)):
            return True
        return self._is_own_file(path) or self._is_own_file(resolved)

    def _is_own_file(self, path: str) -> bool:
        parent, name = os.path.split(path)
        if _resolved(parent or os.curdir) != self._folder:
            return False
        # Shards and their index begin with the file's stem.
        return self._file is None or name.startswith(self._file.partition(".")[0])


def _resolved(path: str) -> str:
    if is_url(path):
        return path.partition("?")[0].rstrip("/")
    return os.path.realpath(path)


_latest: dict[int, PendingSave] = {}  # by process: a forked child has none of its parent's


def latest() -> PendingSave | None:
    return _latest.get(os.getpid())


def announce(save: PendingSave) -> None:
    _latest[os.getpid()] = save


def wait_to_read(path: str) -> None:
    """So that a read finds what was saved last, and a conversion in place does not undo it."""
    save = latest() if _latest else None
    if save is not None and save.changes(path):
        save.wait()


def wait_to_save(folder: str | None) -> None:
    """So that saves to one folder commit in order."""
    save = latest()
    if save is not None and save.is_in(folder):
        save.wait()


def warn_of_failure() -> None:
    """If the last background save failed, and nobody has asked its future."""
    save = latest()
    if save is not None and save.ended.is_set():
        save.wait()
