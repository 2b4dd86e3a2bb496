"""Keeps the ranks of a process group in step: they agree first, and fail together."""

import collections
import contextlib
import heapq
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
import xxhash

from tensorhaul._common.runtime.interrupts import Thread
from tensorhaul._common.text.errors import Error, GroupError
from tensorhaul._common.text.messages import printable
from tensorhaul._common.values.tensors import Bytes
from tensorhaul._frameworks.groups import Group
from tensorhaul._read.executor import Ranks
from tensorhaul._read.partition import Rank

_BUSY = b"\0"


class Coordinator(Ranks):
    def __init__(self, group: Group) -> None:
        super().__init__(Rank(group.index, group.size))
        self.group = group

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except GroupError:
            raise
        except BaseException as error:
            self.check(error)
        else:
            self.check(None)

    def check(self, error: BaseException | None) -> None:
        """Collective. Raises on every rank if any has an error."""
        if isinstance(error, GeneratorExit):
            with contextlib.suppress(Error):
                self._gather(b"it stopped iterating early")
            raise error
        mine = b"" if error is None else f"{type(error).__name__}: {error}".encode(errors="replace")
        if error is not None and not isinstance(error, Exception):
            with contextlib.suppress(GroupError):  # Ctrl-C has often ended the others already
                self._vote(mine)
            raise error
        failed = [(rank, text) for rank, text in enumerate(self._vote(mine)) if text]
        if failed:
            causes = [
                f"rank {r} failed: {printable(t.decode(errors='replace'))}" for r, t in failed
            ]
            more = f"; and {len(failed) - 3} more ranks failed" if len(failed) > 3 else ""
            raise GroupError("; ".join(causes[:3]) + more) from error

    def _vote(self, mine: bytes) -> list[bytes]:
        """Every rank's failure, or nothing, once none is busy any more."""
        while _BUSY in (votes := self._gather(mine[:2000])):
            pass
        return votes

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Around a step that may take long, such as a sync, after which a vote comes.

        Where ranks that wait for that vote would time out, a thread keeps putting it off.
        """
        if self.group.patience is None:
            yield
            return
        done = threading.Event()

        def put_off() -> None:
            with contextlib.suppress(GroupError):  # the vote itself will meet that too
                while not done.wait(self.group.patience):
                    self._gather(_BUSY)

        thread = Thread(put_off)
        try:
            thread.try_to_start()
            yield
        finally:
            done.set()
            if thread.ident is not None:
                thread.join()

    def share(self, value: Any) -> list[Any]:
        return [
            msgspec.msgpack.decode(data) for data in self._gather(msgspec.msgpack.encode(value))
        ]

    def own_share(self, sizes: Sequence[int]) -> Sequence[int]:
        loads = [(0, rank) for rank in range(self.group.size)]
        own = []
        for number, size in enumerate(sizes):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + size, rank))
            if rank == self.group.index:
                own.append(number)
        return own

    def share_once(self, data: bytes) -> list[bytes]:
        """Every rank's bytes. Only the first of the ranks that have the same ones sends them."""
        digests = self._gather(xxhash.xxh3_128_digest(data))
        firsts = dict[bytes, int]()
        senders = [firsts.setdefault(digest, rank) for rank, digest in enumerate(digests)]
        if len(firsts) == 1:
            return [data] * len(senders)
        sent = self._gather(data if senders[self.group.index] == self.group.index else b"")
        return [sent[sender] for sender in senders]

    def beside(self, use: str) -> "Coordinator":
        """Collective. The same ranks, on a channel of the host's that only this use has."""
        with self.talking():
            return Coordinator(self.group.beside(use, lambda number: int(self.share(number)[0])))

    def for_long_waits(self) -> "Coordinator":
        """Collective. The same ranks, for a vote that may come late.

        NCCL's watchdog kills a process whose collective waits for longer than the group's timeout.
        """
        if self.group.vote_device is None or self.group.size == 1:
            return self
        return self.beside("waits")

    def agree(self, claims: dict[str, str]) -> None:
        shared = self.share(claims)
        for fault in claims:
            digests = [theirs.get(fault) for theirs in shared]
            usual = collections.Counter(digests).most_common(1)[0][0]
            odd = [str(rank) for rank, digest in enumerate(digests) if digest != usual]
            if odd:
                ranks = f"rank {', '.join(odd[:8])}"
                raise GroupError(f"{ranks} {fault.format(other=f'rank {digests.index(usual)}')}")

    def _gather(self, data: bytes) -> list[bytes]:
        with self.talking():
            lengths = self._gather_equal(np.array([len(data)], np.int64).view(np.uint8))
            sizes = [int.from_bytes(length, "little") for length in lengths]
            if not any(sizes):
                return [b""] * len(sizes)
            padded = np.frombuffer(bytearray(data.ljust(max(sizes))), np.uint8)
            rows = self._gather_equal(padded)
        return [row[:size] for row, size in zip(rows, sizes, strict=True)]

    def _gather_equal(self, data: Bytes) -> list[bytes]:
        group = self.group
        rows = group.all_gather(group.placed(data, group.vote_device))()
        return [group.on_host(row).tobytes() for row in rows]

    @contextlib.contextmanager
    def talking(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise GroupError(
                f"rank {self.group.index} lost its group; another rank has probably died or "
                f"never made this call: {error}"
            ) from error
