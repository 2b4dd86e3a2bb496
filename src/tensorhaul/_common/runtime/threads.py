"""Threads that last for one call, so that none is left over for a fork or an exit."""

import collections
import math
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from tensorhaul._common.runtime import cancellation
from tensorhaul._common.runtime.interrupts import Thread, uncovering_interrupts
from tensorhaul._common.text.errors import UnsupportedError

T = TypeVar("T")


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def for_each(
    items: Sequence[T],
    worker: Callable[[], Callable[[T], None]],
    threads: int,
    between: Callable[[], None] | None = None,
    seconds: float = math.inf,
) -> Sequence[T]:
    """Hand `items`, in order, to `threads` workers, the calling thread among them.

    That thread calls `between` after each of its items. The first error or Ctrl-C stops all
    after the items in hand, whose waits it cancels, and no worker outlives the call. After
    `seconds`, no further item is begun; those that are left are returned.
    """
    pending = collections.deque(items)
    errors: list[BaseException] = []
    outer = cancellation.conditions()
    deadline = time.monotonic() + seconds

    def drain(after: Callable[[], None] | None = None) -> None:
        try:
            with cancellation.when(lambda: errors, *outer):
                work = worker()
                while not errors:
                    try:
                        item = pending.popleft()
                    except IndexError:
                        return
                    work(item)
                    if after is not None:
                        after()
                    if time.monotonic() > deadline:
                        return
        except BaseException as error:
            _note(errors, error)

    helpers = []
    try:
        for _ in range(min(threads, len(items)) - 1):
            if not pending:
                break
            helper = _Thread(drain)
            helpers.append(helper)
            if not helper.try_to_start():  # the rest do the work
                break
    except BaseException as error:
        _note(errors, error)
    drain(between)
    for helper in helpers:
        helper.finish(errors)
    _raise_first(errors)
    return pending


class Background(Generic[T]):
    """Runs calls in order on one thread, started on first use, at most `depth` of them ahead.

    A forked child has no such thread, and can only `abandon` what the parent began.
    """

    def __init__(self, work: Callable[[T], None], depth: int) -> None:
        self._work = work
        self._depth = depth
        self._queue: queue.SimpleQueue[tuple[T, threading.Event] | None] = queue.SimpleQueue()
        self._unfinished: collections.deque[threading.Event] = collections.deque()
        self._thread: _Thread | None = None
        self._errors: list[BaseException] = []
        self._stopped = False

    def submit(self, item: T) -> None:
        self._wait_for_all_but(self._depth)
        if self._thread is None:
            self._thread = _Thread(self._run, daemon=True)
            if not self._thread.try_to_start():
                self._thread = None
                self._work(item)
                return
        self._queue.put((item, done := threading.Event()))
        self._unfinished.append(done)

    def unfinished(self) -> int:
        return sum(not done.is_set() for done in self._unfinished)

    def wait(self) -> None:
        """Until all that was submitted has run; raises what that raised."""
        self._wait_for_all_but(0)

    def finish(self) -> None:
        """As `wait`, and end the thread."""
        self.wait()
        self._end(self._errors)
        _raise_first(self._errors)

    def abandon(self) -> None:
        """End the thread after the call in hand, whose waits are cancelled; forget its errors.

        A Ctrl-C that comes meanwhile is the caller's, and is raised.
        """
        self._stopped = True
        interrupts: list[BaseException] = []
        self._end(interrupts)
        self._unfinished.clear()
        self._errors.clear()
        _raise_first(interrupts)

    def _is_given_up(self) -> bool:
        return self._stopped or bool(self._errors)

    def _wait_for_all_but(self, count: int) -> None:
        if self._thread is not None and self._thread.is_the_parents():
            raise _forked_error()
        while len(self._unfinished) > count:
            cancellation.wait(self._unfinished[0])
            self._unfinished.popleft()
        if self._errors:
            self._end(self._errors)
            _raise_first(self._errors)

    def _end(self, interrupts: list[BaseException]) -> None:
        thread = self._thread
        self._thread = None
        # At exit a daemon thread no longer runs, and could be waited for forever.
        if thread is not None and thread.is_alive() and not sys.is_finalizing():
            self._queue.put(None)
            # The collector may close a stream on a thread that this one is waiting for.
            if self._is_given_up not in cancellation.conditions():
                thread.finish(interrupts)

    def _run(self) -> None:
        while (entry := self._queue.get()) is not None:
            done = entry[1]
            try:
                with cancellation.when(self._is_given_up):
                    cancellation.check()
                    self._work(entry[0])
            except BaseException as error:
                self._errors.append(error)
            del entry
            done.set()


def is_helper() -> bool:
    """Whether this thread is one of ours."""
    return isinstance(threading.current_thread(), _Thread)


class _Thread(Thread):
    def __init__(self, work: Callable[[], None], daemon: bool | None = None) -> None:
        super().__init__(work, daemon)
        self._done = threading.Event()
        self._process = os.getpid()

    def run(self) -> None:
        try:
            super().run()
        finally:
            self._done.set()

    def is_the_parents(self) -> bool:
        return self._process != os.getpid()

    def finish(self, errors: list[BaseException]) -> None:
        """Wait even through Ctrl-C: the thread may be writing to memory that is about to go.

        An interrupted `join` takes a running thread for stopped, hence the event.
        """
        while self.ident is not None and self is not threading.current_thread():
            if self.is_the_parents():
                return errors.append(_forked_error())
            try:
                # Signals that another thread received are handled only between waits.
                if uncovering_interrupts(self._done.wait, cancellation.POLL_SECONDS):
                    return self.join()
            except BaseException as error:
                errors.insert(0, error)
        return None


def _forked_error() -> UnsupportedError:
    return UnsupportedError(
        "a stream, load or save that was under way at a fork cannot go on in the child; "
        'begin it in the child, or use the "spawn" start method'
    )


def _note(errors: list[BaseException], error: BaseException) -> None:
    """Keep an error. Ctrl-C and an exit go first, since only the first is raised."""
    if isinstance(error, KeyboardInterrupt | SystemExit):
        errors.insert(0, error)
    else:
        errors.append(error)


def _raise_first(errors: list[BaseException]) -> None:
    if errors:
        try:
            raise errors[0]
        finally:
            errors.clear()  # or the traceback would keep itself, and its buffers, alive
