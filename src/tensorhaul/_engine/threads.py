"""Threads that last for one call, so that none is left over for a fork or an exit."""

import queue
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
            helpers.append(helper := threading.Thread(target=drain, name="tensorhaul"))
            helper.start()
    except RuntimeError:  # no more threads to be had: the rest do the work
        pass
    except BaseException as error:
        errors.append(error)
    drain(between)
    for helper in helpers:
        _join(helper, errors)
    _raise_first(errors)


class Background(Generic[T]):
    """Runs calls in order on one thread, started on first use, at most `depth` of them ahead."""

    def __init__(self, work: Callable[[T], None], depth: int) -> None:
        self._work = work
        self._queue: queue.Queue[tuple[T] | None] = queue.Queue(depth)
        self._thread: threading.Thread | None = None
        self._errors: list[BaseException] = []
        self._stopped = False

    def submit(self, item: T) -> None:
        if self._errors:
            self.finish()
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="tensorhaul", daemon=True)
            self._thread.start()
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
        if thread is not None and thread.is_alive():
            self._queue.put(None)
            _join(thread, self._errors)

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


def _join(thread: threading.Thread, errors: list[BaseException]) -> None:
    """Wait even through Ctrl-C: the thread may be writing to memory that is about to go."""
    while thread.is_alive() and thread is not threading.current_thread():
        try:
            thread.join()
        except BaseException as error:
            errors.insert(0, error)


def _raise_first(errors: list[BaseException]) -> None:
    if errors:
        try:
            raise errors[0]
        finally:
            errors.clear()  # or the traceback would keep itself, and its buffers, alive
