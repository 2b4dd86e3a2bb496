"""Signals that ask a run to stop at its next step."""

import multiprocessing
import multiprocessing.util
import os
import signal
import threading
from collections.abc import Iterable
from typing import Any

from tensorhaul._common.runtime.interrupts import Thread


class StopSignals:
    """From its creation until `close`, these signals only set `has_come`."""

    def __init__(self, numbers: Iterable[int]) -> None:
        self.has_come = False
        self._earlier: dict[int, Any] = {}
        wanted = list(dict.fromkeys(map(signal.Signals, numbers)))
        if wanted and threading.current_thread() is not threading.main_thread():
            raise ValueError("Python handles signals on its main thread; make the manager there")
        try:
            for number in wanted:
                self._earlier[number] = signal.signal(number, self._note)
        except BaseException:
            self.close()
            raise
        if wanted:
            multiprocessing.util.register_after_fork(self, StopSignals._in_a_worker)

    def close(self) -> None:
        while self._earlier:
            number, handler = self._earlier.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, *_: object) -> None:
        self.has_come = True

    def _in_a_worker(self) -> None:
        """A scheduler signals all of a job's processes, and a data loader's workers would die.

        Their loaders set handlers of their own, so the signals are blocked instead.
        """
        numbers = set(self._earlier)
        is_shielded = multiprocessing.current_process().daemon and hasattr(signal, "sigwaitinfo")
        if numbers and is_shielded:
            signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
            parent = os.getppid()
            Thread(lambda: _end_at_the_parents_signal(numbers, parent), daemon=True).try_to_start()
        self.close()


def _end_at_the_parents_signal(numbers: set[int], parent: int) -> None:
    """That is how loaders and pools end their workers. An orphan listens to anyone."""
    while signal.sigwaitinfo(numbers).si_pid != parent and os.getppid() == parent:
        pass
    os._exit(0)
