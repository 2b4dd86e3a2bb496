"""The background save that is under way, so that reads and saves of its target can wait for it."""

import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future

from tensorhaul._common.runtime import cancellation
from tensorhaul._common.text.messages import printable, warn
from tensorhaul._storage.urls import is_url


class PendingSave(Future[None]):
    """The future of a save to `file` in `folder`.

    `folder` is None for a stream, and `file` is None if the target is the whole folder.
    """

    def __init__(self, name: str, folder: str | None, file: str | None) -> None:
        super().__init__()
        self.ended = threading.Event()
        self._name = name
        self._folder = None if folder is None else _resolved(folder)
        self._file = file
        self._thread: int | None = None
        self._failure = ""
        self._was_seen = False
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._was_seen = True
        return error

    def run(self, write: Callable[[], None]) -> None:
        self._thread = threading.get_ident()
        try:
            write()
        except BaseException as error:
            self._failure = f"the background save to {printable(self._name)} failed: {error}"
            logging.getLogger("tensorhaul").error("%s", self._failure)  # nobody may ever ask
            self.ended.set()  # first, since a callback of the future may save
            self.set_exception(error)
            # With no thread to be had it runs on the caller's, whose Ctrl-C this is.
            is_interrupt = not isinstance(error, Exception)
            if is_interrupt and threading.current_thread() is threading.main_thread():
                raise
        else:
            self.ended.set()
            self.set_result(None)

    def wait(self) -> None:
        """Wait for its end, and warn of a failure that nobody has asked the future for."""
        if self._thread == threading.get_ident() and not self.ended.is_set():
            return  # its own progress function is calling, and would wait for ever
        cancellation.wait(self.ended)
        if self._failure and not self._was_seen:
            self._was_seen = True
            warn(self._failure)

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
