"""One object, sent in parts while it is written."""

import contextlib
import errno
import queue
import threading
from collections.abc import Iterator

import numpy as np

from tensorhaul._common.runtime import cancellation
from tensorhaul._common.runtime.interrupts import Thread
from tensorhaul._common.values.tensors import Bytes
from tensorhaul._storage.remote import faults
from tensorhaul._storage.remote.requesting import Location
from tensorhaul._storage.sinks import Sink

# S3 and GCS take 10,000 parts of 5 MiB to 5 GiB; Azure takes more.
PART = 8 << 20
_MOST_PARTS = 10_000
_ABORT_SECONDS = 3


class _AbortedError(Exception):
    pass


def part_size(nbytes: int) -> int:
    """The usual size, or the least whole number of MiB with which the parts are few enough."""
    mebibytes = -(-nbytes // (_MOST_PARTS << 20))
    return max(PART, mebibytes << 20)


class Upload(Sink):
    """An upload in parts, on a thread. It raises `PassingError` if a new upload may work.

    Nothing shows in the bucket before `commit`.
    """

    any_thread = True

    def __init__(self, place: Location, shown: str, room: int, nbytes: int) -> None:
        """`room` is for the parts that are under way."""
        self._place = place
        self._shown = shown
        self._size = part_size(nbytes)
        self._part = np.empty(self._size, np.uint8)
        self._filled = 0
        self._queue: queue.Queue[Bytes | None] = queue.Queue(1)
        self._ended = threading.Event()
        self._is_aborted = False
        self._error: BaseException | None = None
        at_once = max(2, room // self._size)
        Thread(lambda: self._run(at_once), daemon=True).start()

    def write(self, data: memoryview) -> None:
        rest = np.frombuffer(data, np.uint8)
        while len(rest):
            count = min(len(rest), self._size - self._filled)
            self._part[self._filled : self._filled + count] = rest[:count]
            rest = rest[count:]
            self._filled += count
            if self._filled == self._size:
                self._hand_over(self._part)
                self._part = np.empty(self._size, np.uint8)
                self._filled = 0

    def commit(self) -> None:
        if self._filled:
            self._hand_over(self._part[: self._filled])
        self._hand_over(None)
        cancellation.wait(self._ended)
        self._check()

    def close(self) -> None:
        self._is_aborted = True
        self._ended.wait(_ABORT_SECONDS)  # a stalled server is not waited for

    def _hand_over(self, part: Bytes | None) -> None:
        while True:
            self._check()
            with contextlib.suppress(queue.Full):
                return self._queue.put(part, timeout=cancellation.POLL_SECONDS)

    def _check(self) -> None:
        cancellation.check()
        if self._error is not None:
            raise self._error

    def _parts(self) -> Iterator[Bytes]:
        while not self._is_aborted:
            with contextlib.suppress(queue.Empty):
                part = self._queue.get(timeout=cancellation.POLL_SECONDS)
                if part is None:
                    return
                yield part
        raise _AbortedError

    def _run(self, at_once: int) -> None:
        client, path = self._place
        try:
            with faults.translating(self._shown):
                client.upload(path, self._parts(), self._size, at_once)
        except FileNotFoundError:
            cause = "The server has dropped the upload, perhaps for another save; save again"
            self._error = OSError(errno.EBUSY, cause, self._shown)
        except faults.PassingError as fault:
            self._error = fault if fault.is_told_by_body() else fault.final
        except BaseException as error:
            self._error = error
        self._ended.set()
