"""Keeps the ranks of a process group in step: they agree first, and fail together."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
import xxhash

from tensorhaul._engine.catalog import Catalog
from tensorhaul._engine.plan import Request
from tensorhaul._engine.progress import Meter
from tensorhaul._engine.transfer import Transfer
from tensorhaul._frameworks.groups import Group
from tensorhaul._tensors import TensorInfo
from tensorhaul._text import printable
from tensorhaul.errors import Error

_SAMPLES = 32


class GroupError(Error):
    """A failure that every rank has been told of, or can no longer be told of."""


class Team:
    def __init__(self, group: Group) -> None:
        self.group = group

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Run a step that does not communicate. If it fails on one rank, all raise."""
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
        """Collective. Every rank's plain value."""
        return [
            msgspec.msgpack.decode(data) for data in self._gather(msgspec.msgpack.encode(value))
        ]

    def agree(self, claims: dict[str, str]) -> None:
        """Collective. Each claim is a digest, under the words for a rank whose digest differs."""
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
            lengths = self.group.all_gather(np.array([len(data)], np.int64).view(np.uint8))
            sizes = np.ascontiguousarray(lengths).view(np.int64).ravel().tolist()
            if not any(sizes):
                return [b""] * len(sizes)
            padded = np.frombuffer(bytearray(data.ljust(max(sizes))), np.uint8)
            rows = self.group.all_gather(padded)
        return [row[:size].tobytes() for row, size in zip(rows, sizes, strict=True)]

    @contextlib.contextmanager
    def talking(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise GroupError(
                f"rank {self.group.index} lost its group; another rank has probably died or "
                f"never made this call: {error}"
            ) from error


def digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode(value))


def content_digest(catalog: Catalog, infos: Sequence[TensorInfo]) -> str:
    """Of the tensors' descriptions, and a sample of their bytes: two runs share one header."""
    sampled = [info for info in infos if info.nbytes and info.name not in catalog.strides]
    requests: dict[str, list[Request]] = {}
    samples = np.zeros(64 * _SAMPLES, np.uint8)
    for number, info in enumerate(sampled[:: len(sampled) // _SAMPLES + 1]):
        size, offset = min(64, info.nbytes - info.nbytes // 2), info.offset + info.nbytes // 2
        requests.setdefault(info.file, []).append(Request("", offset, size, 0, 64 * number))
    Transfer(catalog.stores, requests, [samples], "read").run(Meter(0), None)
    described = [(info.name, info.dtype, info.shape) for info in infos]
    return digest([described, catalog.metadata and sorted(catalog.metadata.items()), samples.data])
