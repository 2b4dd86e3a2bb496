"""Runs a job's next tasks on threads, while the caller uses the results of earlier ones."""

import collections
import contextlib
import enum
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from tensorhaul._common.runtime import cancellation, recycling
from tensorhaul._common.runtime.process import OneProcess
from tensorhaul._common.runtime.threads import Background, cores

T = TypeVar("T")
U = TypeVar("U")

_WINDOW = 96 << 20  # bytes of results that are under way or not yet taken
_WINDOW_FOR_A_THREAD = 16 << 20
_WAITING_AT_ONCE = 8
_MOST_THREADS = 16
_TASKS_FOR_A_THREAD = 2  # so that it goes on without waiting for the caller
_MOST_QUEUED = 256  # tasks and ends of groups
_WORTH_A_THREAD = 128 << 10


class Pace(enum.Enum):
    """What a task spends its time on, which decides how many run at once."""

    COMPUTES = enum.auto()  # one for each core
    WAITS = enum.auto()  # for a disk or a server, which is kept busy by several
    IN_TURN = enum.auto()  # it runs on the caller's thread, when its results are asked for


class Task(NamedTuple, Generic[T]):
    """Gives any number of results. It may wait for earlier tasks, but never for later ones."""

    run: Callable[[], Iterable[T]]
    pace: Pace = Pace.IN_TURN
    nbytes: int = 0  # about how much memory it needs

    @staticmethod
    def of(make: Callable[[], U], pace: Pace, nbytes: int) -> "Task[U]":
        """A task with one result."""
        return Task(lambda: [make()], pace, nbytes)

    def then(self, step: Callable[[T], U]) -> "Task[U]":
        """The same task, which also passes each result through `step`."""
        run = self.run

        def run_both() -> Iterator[U]:
            results = iter(run())
            try:
                yield from map(step, results)
            finally:
                if isinstance(results, Generator):  # it may hold pinned memory
                    results.close()

        return Task(run_both, self.pace, self.nbytes)


class _Started(Generic[T]):
    """A task that has been handed to a thread."""

    def __init__(self, task: Task[T]) -> None:
        self.task = task
        self._results: list[T] = []
        self._errors: list[BaseException] = []
        self._done = threading.Event()

    def run(self) -> None:
        try:
            self._results = list(self.task.run())
        except BaseException as error:
            self._errors.append(error)
        finally:
            self._done.set()

    def results(self) -> list[T]:
        cancellation.wait(self._done)
        if self._errors:
            raise self._errors.pop()
        return self._results


class Pipeline(Generic[T]):
    """Gives the results of groups of tasks, in order. A group is usually one tensor.

    It looks ahead across groups, so the disk has work while one tensor ends and the next begins.
    The groups are iterated on the caller's thread. Close it when done.
    """

    def __init__(self, groups: Iterable[Iterable[Task[T]]], *, one_of: int = 1) -> None:
        """`one_of` is how many pipelines run side by side, and so share the machine."""
        self._upcoming = _with_ends(groups)
        self._queue = collections.deque[Task[T] | _Started[T] | None]()  # None ends a group
        self._window = _WINDOW // one_of
        computing = max(1, min(cores(), _MOST_THREADS) // one_of)
        waiting = max(computing, _WAITING_AT_ONCE // one_of)
        self._depths = {Pace.COMPUTES: computing, Pace.WAITS: waiting}
        self._depth = computing  # as suits the latest task
        self._process = OneProcess()
        self._has_waited = False
        self._started = 0
        self._started_bytes = 0
        self._threads: list[Background[_Started[T]]] = []
        self._cleanup = contextlib.ExitStack()
        self._cleanup.enter_context(recycling.kept())

    def next_group(self) -> Generator[T, None, None]:
        """The next group's results, which have to be taken to the end before those of the next."""
        while True:
            self._look_ahead()
            entry = self._queue.popleft()
            if entry is None:
                return
            if isinstance(entry, Task):
                yield from entry.run()
                continue
            self._process.check("A source")
            results = entry.results()
            self._started -= 1
            self._started_bytes -= entry.task.nbytes
            self._look_ahead()
            yield from results

    def close(self) -> None:
        """Stop what is under way, and end the threads."""
        self._cleanup.close()
        self._queue.clear()

    def _look_ahead(self) -> None:
        while not self._queue or self._has_room():
            try:
                task = next(self._upcoming)
            except StopIteration:
                return
            if task is None or task.pace is Pace.IN_TURN or task.nbytes <= _WORTH_A_THREAD:
                self._queue.append(task)
            else:
                self._start(task)

    def _has_room(self) -> bool:
        return (
            self._started < _TASKS_FOR_A_THREAD * self._depth
            and self._started_bytes < min(self._window, self._depth * _WINDOW_FOR_A_THREAD)
            and len(self._queue) < _MOST_QUEUED
        )

    def _start(self, task: Task[T]) -> None:
        if task.pace is Pace.WAITS and not self._has_waited:  # a disk answers in bursts
            self._has_waited = True
            self._cleanup.enter_context(recycling.kept(_WINDOW))
        self._depth = self._depths[task.pace]
        thread = min(self._threads[: self._depth], key=Background.unfinished, default=None)
        if thread is None or (thread.unfinished() and len(self._threads) < self._depth):
            thread = Background(_Started.run, depth=2 * _TASKS_FOR_A_THREAD)
            self._threads.append(thread)
            self._cleanup.callback(thread.abandon)
        started = _Started(task)
        self._queue.append(started)
        self._started += 1
        self._started_bytes += task.nbytes
        thread.submit(started)


def results_of(tasks: Iterable[Task[T]]) -> Generator[T, None, None]:
    """The results of one group of tasks."""
    with contextlib.closing(Pipeline([tasks])) as pipeline:
        yield from pipeline.next_group()


def _with_ends(groups: Iterable[Iterable[Task[T]]]) -> Iterator[Task[T] | None]:
    for group in groups:
        yield from group
        yield None
