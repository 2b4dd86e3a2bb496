"""Waits that end when the work that they are part of is given up.

Ctrl-C reaches only the main thread. The others learn of it, or of another's error, by asking.
"""

import contextlib
import contextvars
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from tensorhaul._common.runtime.interrupts import Thread, uncovering_interrupts

T = TypeVar("T")
Condition = Callable[[], object]

POLL_SECONDS = 0.05
_conditions = contextvars.ContextVar[tuple[Condition, ...]]("conditions", default=())


class Cancelled(BaseException):
    """Ends a thread's work. Whoever gave it up raises the reason, so users never see this."""


def conditions() -> tuple[Condition, ...]:
    """What cancels this thread's work, to pass on to threads that help with it."""
    return _conditions.get()


@contextlib.contextmanager
def when(*any_of: Condition) -> Iterator[None]:
    """The block's work is given up once one of these is true."""
    token = _conditions.set(any_of)
    try:
        yield
    finally:
        _conditions.reset(token)


def check() -> None:
    if any(condition() for condition in _conditions.get()):
        raise Cancelled


def wait(event: threading.Event) -> None:
    while not uncovering_interrupts(event.wait, POLL_SECONDS):
        check()


def sleep(seconds: float) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(left, POLL_SECONDS))
        check()


def detached(call: Callable[[], T]) -> T:
    """Run a call that may block for long on a thread that nothing has to wait for.

    On Ctrl-C or cancellation the call is left behind, and should end at its next `check`.
    """
    results: list[T] = []
    errors: list[BaseException] = []
    done = threading.Event()
    left_behind = False
    outer = conditions()

    def run() -> None:
        try:
            with when(lambda: left_behind, *outer):
                results.append(call())
        except BaseException as error:
            if not left_behind:
                errors.append(error)
        done.set()

    check()
    if sys.is_finalizing():  # a new thread would never run
        return call()
    thread = Thread(run, daemon=True)
    try:
        if not thread.try_to_start():
            return call()
        wait(done)
    finally:
        left_behind = True
    thread.join()
    if errors:
        raise errors.pop()
    return results.pop()
