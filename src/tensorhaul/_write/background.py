"""Saves that go on while their caller does. There is one at a time, which bounds their memory."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from tensorhaul._common import cancellation
from tensorhaul._common.messages import printable, warn
from tensorhaul._common.process import ProcessLock
from tensorhaul._write.snapshot import Buffers


class _Saving(Future[None]):
    def __init__(self, name: str, folder: str | None) -> None:
        super().__init__()
        self.name, self.folder = name, folder
        self.ended, self.was_seen = threading.Event(), False
        self.failure = ""
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.was_seen = True
        return error

    def run(self, write: Callable[[], None]) -> None:
        try:
            write()
        except BaseException as error:
            self.failure = f"the background save to {printable(self.name)} failed: {error}"
            logging.getLogger("tensorhaul").error("%s", self.failure)  # nobody may ever ask
            self.ended.set()  # first, since a callback of the future may save
            self.set_exception(error)
        else:
            self.ended.set()
            self.set_result(None)


class _Process:
    def __init__(self) -> None:
        self.latest: _Saving | None = None
        self.buffers: Buffers | None = Buffers()  # None while a snapshot is being taken


_processes: dict[int, _Process] = {}  # a forked child has none of its parent's
_turn = ProcessLock()


def _here() -> _Process:
    return _processes.setdefault(os.getpid(), _Process())


def wait_for_folder(folder: str | None) -> None:
    """So that saves to one target commit in order, and a resume finds the latest."""
    latest = _here().latest
    if latest is not None and _real(latest.folder) == _real(folder):
        _wait(latest)


def _real(folder: str | None) -> str | None:
    return folder and os.path.realpath(folder)


def _wait(saving: _Saving | None) -> None:
    if saving is not None:
        cancellation.wait(saving.ended)
        if saving.failure and not saving.was_seen:
            saving.was_seen = True
            warn(saving.failure)


class Turn:
    """The right to take a snapshot into `buffers`, and to `start` the save of it."""

    def __init__(self, buffers: Buffers) -> None:
        self.buffers = buffers

    def start(self, name: str, folder: str | None, write: Callable[[], None]) -> "Future[None]":
        process, saving = _here(), _Saving(name, folder)
        earlier = process.latest  # a signal handler may have started one meanwhile

        def in_order() -> None:
            if earlier is not None:
                earlier.ended.wait()
            write()

        # Not a daemon, so that a normal exit waits for it.
        thread = threading.Thread(
            target=saving.run, args=[in_order], name="tensorhaul", daemon=False
        )
        if threading.main_thread().is_alive():
            with contextlib.suppress(RuntimeError):
                thread.start()
        process.latest = saving
        if thread.ident is None:  # as in an `atexit` handler, where nothing would wait for it
            saving.run(in_order)
        return saving


@contextlib.contextmanager
def turn() -> Iterator[Turn]:
    with _turn():
        process = _here()
        if process.latest is not None:
            cancellation.wait(process.latest.ended)
        buffers, process.buffers = process.buffers or Buffers(), None
        buffers.release()
        try:
            yield Turn(buffers)
        finally:
            process.buffers = buffers


def warn_of_failure() -> None:
    """If the last background save failed, and nobody has asked its future."""
    latest = _here().latest
    if latest is not None and latest.ended.is_set():
        _wait(latest)
