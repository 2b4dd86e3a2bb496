"""Ways to free things without losing a Ctrl-C.

Python raises a signal's exception in whatever Python code runs next. If that is a `__del__`, a
weak reference's callback or a generator that is being freed, it only prints the exception. So
this package frees things with functions that are written in C, during which a signal waits.
"""

import contextlib
import ctypes
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Finalizer:
    """Calls a function that is written in C when it dies. `keeps` lives until that has run."""

    # As a slot, `__del__` gives the instance's own callable, with no method in between.
    __slots__ = ("__del__", "_keeps")

    def __init__(self, function: Callable[..., object], *arguments: Any, keeps: Any = None) -> None:
        self._keeps = keeps
        self.__del__ = functools.partial(function, *arguments)


class LiveSet(Generic[T]):
    """As `weakref.WeakSet`, whose callback is written in Python."""

    def __init__(self) -> None:
        self._references: set[weakref.ref[T]] = set()

    def add(self, item: T) -> None:
        self._references.add(weakref.ref(item, self._references.discard))

    def __len__(self) -> int:
        return len(self._references)

    def __iter__(self) -> Iterator[T]:
        items = [reference() for reference in self._references.copy()]
        return iter([item for item in items if item is not None])


class Thread(threading.Thread):
    """A thread of this package's. By default a daemon's helper is a daemon too."""

    def __init__(self, work: Callable[[], object], daemon: bool | None = None) -> None:
        super().__init__(target=work, name="tensorhaul", daemon=daemon)
        # `threading` has each thread in a WeakSet. Running ones are also listed elsewhere.
        getattr(threading, "_dangling", set()).discard(self)

    def try_to_start(self) -> bool:
        """False if there is no thread to be had, as in an `atexit` handler."""
        try:
            uncovering_interrupts(self.start)
        except RuntimeError:
            return False
        return True


def uncovering_interrupts(wait: Callable[..., T], *arguments: object) -> T:
    """Call one of `threading`'s waits, whose lock may raise `RuntimeError` over an interrupt."""
    handled = sys.exception()
    try:
        return wait(*arguments)
    except RuntimeError as error:
        if error.__context__ is None or error.__context__ is handled:
            raise
        raise error.__context__ from None


def safe_to_drop(items: Generator[T, None, None]) -> Generator[T, None, None]:
    """The same items. A Ctrl-C while the generator closes is raised once it has closed."""
    with contextlib.closing(items):
        try:
            while True:
                yield next(items)
        except StopIteration:
            return
        except GeneratorExit:
            try:
                items.close()
            except KeyboardInterrupt:
                _dies_with_this_frame = Finalizer(
                    ctypes.pythonapi.PyThreadState_SetAsyncExc,
                    ctypes.c_ulong(threading.get_ident()),
                    ctypes.py_object(KeyboardInterrupt),
                )
