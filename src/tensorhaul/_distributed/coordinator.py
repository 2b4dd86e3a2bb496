"""Keeps the ranks of a process group in step: they agree first, and fail together."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from tensorhaul._common.errors import Error, GroupError
from tensorhaul._common.messages import printable
from tensorhaul._common.tensors import Bytes
from tensorhaul._frameworks.groups import Group
from tensorhaul._read.executor import Ranks
from tensorhaul._read.partition import Rank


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
        failed = [(rank, text) for rank, text in enumerate(self._gather(mine[:2000])) if text]
        if error is not None and not isinstance(error, Exception):
            raise error
        if failed:
            causes = [
                f"rank {r} failed: {printable(t.decode(errors='replace'))}" for r, t in failed
            ]
            more = f"; and {len(failed) - 3} more ranks failed" if len(failed) > 3 else ""
            raise GroupError("; ".join(causes[:3]) + more) from error

    def share(self, value: Any) -> list[Any]:
        return [
            msgspec.msgpack.decode(data) for data in self._gather(msgspec.msgpack.encode(value))
        ]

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
