"""Locks and owners that survive a fork and a signal handler."""

import functools
import os
import threading

from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import printable

_forks: list[None] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=functools.partial(_forks.append, None))


def forks() -> int:
    """How often this process has forked."""
    return len(_forks)


class ProcessLock:
    """Call it for a lock that its holder may take again, and that a forked child finds free."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __call__(self) -> "threading.RLock":
        process = os.getpid()
        return self._locks.get(process) or self._locks.setdefault(process, threading.RLock())


class OneProcess:
    """Held by what a forked child cannot share: a thread, or a position in a file."""

    def __init__(self) -> None:
        self._owner = os.getpid()

    def is_current(self) -> bool:
        return self._owner == os.getpid()

    def check(self, name: str) -> None:
        if not self.is_current():
            raise UnsupportedError(
                f"{printable(name)} was opened before a fork, and only the process that opened it "
                "can use it; open it again in this process"
            )
