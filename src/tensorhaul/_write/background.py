"""Saves that go on while their caller does. There is one at a time, which bounds their memory."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from tensorhaul._common.runtime import cancellation
from tensorhaul._common.runtime.interrupts import Thread
from tensorhaul._common.runtime.process import ProcessLock
from tensorhaul._common.text.messages import printable
from tensorhaul._storage import pending
from tensorhaul._write.snapshot import Buffers
from tensorhaul._write.target import SaveTarget

# By process. They are taken out while a snapshot is being made.
_idle_buffers: dict[int, Buffers] = {}
_turn = ProcessLock()


class _SaveFuture(Future[None]):
    def __init__(self, target: SaveTarget) -> None:
        super().__init__()
        self.save = pending.PendingSave(target.folder, None if target.is_folder else target.file)
        self._name = target.name
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.save.was_seen = True
        return error

    def run(self, write: Callable[[], None]) -> None:
        save = self.save
        save.thread = threading.get_ident()
        try:
            write()
        except BaseException as error:
            save.failure = f"the background save to {printable(self._name)} failed: {error}"
            logging.getLogger("tensorhaul").error("%s", save.failure)  # nobody may ever ask
            save.ended.set()  # first, since a callback of the future may save
            self.set_exception(error)
            # With no thread to be had it runs on the caller's, whose Ctrl-C this is.
            is_interrupt = not isinstance(error, Exception)
            if is_interrupt and threading.current_thread() is threading.main_thread():
                raise
        else:
            save.ended.set()
            self.set_result(None)


class Turn:
    """The right to take a snapshot into `buffers`, and to `start` the save of it."""

    def __init__(self, buffers: Buffers) -> None:
        self.buffers = buffers

    def start(self, target: SaveTarget, write: Callable[[], None]) -> "Future[None]":
        saving = _SaveFuture(target)
        earlier = pending.latest()  # a signal handler may have started one meanwhile

        def in_order() -> None:
            if earlier is not None:
                earlier.ended.wait()
            write()

        # Not a daemon, so that a normal exit waits for it.
        thread = Thread(lambda: saving.run(in_order), daemon=False)
        if threading.main_thread().is_alive():
            thread.try_to_start()
        pending.announce(saving.save)
        if thread.ident is None:  # as in an `atexit` handler, where nothing would wait for it
            saving.run(in_order)
        return saving


@contextlib.contextmanager
def turn() -> Iterator[Turn]:
    with _turn():
        if (latest := pending.latest()) is not None:
            cancellation.wait(latest.ended)
        buffers = _idle_buffers.pop(os.getpid(), None) or Buffers()
        buffers.release()
        try:
            yield Turn(buffers)
        finally:
            _idle_buffers[os.getpid()] = buffers
