"""Threads that last for one call, so that none is left over for a fork or an exit."""

import queue
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")


def for_each(
    items: Sequence[T],
    worker: Callable[[], Callable[[T], None]],
    threads: int,
    between: Callable[[], None] | None = None,
) -> None:
    """Hand `items`, in order, to `threads` workers, the calling thread among them.

    That thread calls `between` after each of its items. The first error or Ctrl-C stops all
    after the items in hand, and no worker outlives the call.
    """
    pending = iter(items)
    lock = threading.Lock()
    errors: list[BaseException] = []

    def drain(after: Callable[[], None] | None = None) -> None:
        try:
            work = worker()
            while not errors:
                with lock:
                    item = next(pending, lock)
                if item is lock:
                    return
                work(item)  # type: ignore[arg-type]
                if after is not None:
                    after()
        except BaseException as error:
            errors.insert(0 if isinstance(error, KeyboardInterrupt) else len(errors), error)

    helpers = []
    try:
        for _ in range(min(threads, len(items)) - 1):
            helpers.append(helper := _Thread(drain))
            helper.start()
    except RuntimeError:  # no more threads to be had: the rest do the work
        pass
    except BaseException as error:
        errors.append(error)
    drain(between)
    for helper in helpers:
        helper.finish(errors)
    _raise_first(errors)


class Background(Generic[T]):
    """Runs calls in order on one thread, started on first use, at most `depth` of them ahead."""

    def __init__(self, work: Callable[[T], None], depth: int) -> None:
        self._work = work
        self._queue: queue.Queue[tuple[T] | None] = queue.Queue(depth)
        self._thread: _Thread | None = None
        self._errors: list[BaseException] = []
        self._stopped = False

    def submit(self, item: T) -> None:
        if self._errors:
            self.finish()
        if self._thread is None:
            try:
                self._thread = _Thread(self._run, daemon=True)
                self._thread.start()
            except RuntimeError:  # no thread to be had, as in an `atexit` handler
                self._thread = None
                self._work(item)
                return
        self._queue.put((item,))

    def wait(self) -> None:
        """Until all that was submitted has run; raises what that raised."""
        if self._thread is not None:
            self._queue.join()
        if self._errors:
            self.finish()

    def finish(self) -> None:
        """As `wait`, and end the thread."""
        self._end()
        _raise_first(self._errors)

    def abandon(self) -> None:
        """End the thread after the call in hand, and forget its errors."""
        self._stopped = True
        self._end()
        self._errors.clear()

    def _end(self) -> None:
        thread, self._thread = self._thread, None
        # At exit a daemon thread no longer runs, and could be waited for forever.
        if thread is not None and thread.is_alive() and not sys.is_finalizing():
            self._queue.put(None)
            thread.finish(self._errors)

    def _run(self) -> None:
        while (item := self._queue.get()) is not None:
            try:
                if not (self._errors or self._stopped):
                    self._work(item[0])
            except BaseException as error:
                self._errors.append(error)
            del item
            self._queue.task_done()
        self._queue.task_done()


class _Thread(threading.Thread):
    def __init__(self, work: Callable[[], None], daemon: bool = False) -> None:
        super().__init__(target=work, name="tensorhaul", daemon=daemon)
        self._done = threading.Event()

    def run(self) -> None:
        try:
            super().run()
        finally:
            self._done.set()

    def finish(self, errors: list[BaseException]) -> None:
        """Wait even through Ctrl-C: the thread may be writing to memory that is about to go.

        An interrupted `join` takes a running thread for stopped, hence the event.
        """
        while self.ident is not None and self is not threading.current_thread():
            try:
                self._done.wait()
                return self.join()
            except BaseException as error:
                errors.insert(0, error)
        return None


def _raise_first(errors: list[BaseException]) -> None:
    if errors:
        try:
            raise errors[0]
        finally:
            errors.clear()  # or the traceback would keep itself, and its buffers, alive
