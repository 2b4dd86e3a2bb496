"""`progress=`: a caller's function, or a bar."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

from tensorhaul._common.runtime.threads import is_helper

ProgressOption = bool | Callable[[int, int], object]


class Meter:
    """One call's tally. Any thread counts; only the caller's thread reports."""

    def __init__(self, total: int = 0, report: Callable[[int, int], object] | None = None) -> None:
        self.total = total
        self._report = report
        self._done = 0
        self._reported = -1
        self.overflowed: set[str] = set()  # the tensors in which a cast made infinities
        self._lock = threading.Lock()

    @property
    def is_watched(self) -> bool:
        return self._report is not None

    def add(self, nbytes: int) -> None:
        if self._report is not None:
            with self._lock:
                self._done += nbytes

    def report(self) -> None:
        if self._report is not None and self._done != self._reported and not is_helper():
            self._reported = self._done
            self._report(self._reported, max(self.total, self._reported))


def check_progress(progress: object) -> None:
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise TypeError("progress is True, False or a function of (done_bytes, total_bytes)")


@contextlib.contextmanager
def metering(progress: ProgressOption, total: int, label: str) -> Iterator[Meter]:
    check_progress(progress)
    with _bar(label, total) if progress is True else contextlib.nullcontext(progress) as report:
        meter = Meter(total, report if callable(report) else None)
        yield meter
        meter.report()


@contextlib.contextmanager
def _bar(label: str, total: int) -> Iterator[Callable[[int, int], object] | None]:
    from rich import console, progress

    screen = console.Console(stderr=True)
    if not (screen.is_jupyter or (sys.stderr is not None and sys.stderr.isatty())):
        yield None
        return
    columns = (
        progress.TextColumn(label, markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=screen, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total or None)
        yield lambda done, _total: bar.update(task, completed=done)
