"""One output file, from tensors that are held until the end or spooled as they come."""

import contextlib
from collections.abc import Callable, Generator
from typing import Any

import msgspec
import xxhash

from tensorhaul._engine import write
from tensorhaul._engine.outgoing import Outgoing, stored_pieces
from tensorhaul._engine.progress import Meter
from tensorhaul._formats import annotations
from tensorhaul._formats.safetensors import HEADER_BLOCK, alignment_kept
from tensorhaul._output.intake import Alias
from tensorhaul._storage.commit import Draft
from tensorhaul._storage.sinks import Sink
from tensorhaul._tensors import Bytes


class _Spool:
    """Tensors' data end to end in a draft, after room for a header."""

    def __init__(self, draft: Draft) -> None:
        self.draft, self.end = draft, HEADER_BLOCK
        self.indices: list[int] = []
        draft.seek(self.end)

    def reader(self, start: int, nbytes: int) -> Callable[[], Generator[Bytes, None, None]]:
        return lambda: stored_pieces(self.draft.store(), start, nbytes)


class Assembly:
    def __init__(
        self, format: Any, new_draft: Callable[[], Draft] | None, checksums: bool, meter: Meter
    ) -> None:
        """Without `new_draft`, tensors are not read before `finish`."""
        self.tensors: list[Outgoing] = []
        self.ties: list[annotations.Tie] = []
        self.nbytes = 0
        self._format, self._new_draft, self._meter = format, new_draft, meter
        self._checksums: dict[str, annotations.Checksum] | None = {} if checksums else None
        # Data that keeps what follows it aligned, and the odd sizes that have to go last.
        self._spools: dict[bool, _Spool] = {}

    def add(self, item: Outgoing | Alias) -> None:
        if isinstance(item, Alias):
            position = len(self.tensors) + len(self.ties)
            self.ties.append(annotations.Tie(item.name, item.target, position))
            return
        if self._new_draft is not None:
            item = self._spool(item, self._new_draft)
        self.tensors.append(item)
        self.nbytes += item.nbytes

    def _spool(self, item: Outgoing, new_draft: Callable[[], Draft]) -> Outgoing:
        even = alignment_kept(item.nbytes) == 64
        if even not in self._spools:
            self._spools[even] = _Spool(new_draft())
        spool = self._spools[even]
        state = xxhash.xxh3_64()
        spool.draft.reserve(item.nbytes)
        with write.Filler(spool.draft, self._meter) as filler:
            filler.tensor(item, None if self._checksums is None else state.update)
        if self._checksums is not None:
            self._checksums[item.name] = annotations.Checksum(
                item.dtype, item.shape, state.hexdigest()
            )
        pieces = spool.reader(spool.end, item.nbytes)
        spool.end += item.nbytes
        spool.indices.append(len(self.tensors))
        return msgspec.structs.replace(item, pieces=pieces, computed=True)

    @contextlib.contextmanager
    def finish(
        self, metadata: dict[str, str], new_sink: Callable[[], Sink], adopt: bool
    ) -> Generator[Sink, None, None]:
        """The whole file, ready to commit. `adopt` says that a spool may become that file."""
        metadata = metadata | annotations.encode(self.ties, self._checksums)
        layout = self._format.layout(self.tensors, metadata)
        meter = self._meter if self._new_draft is None else Meter(0)
        spool, sink = self._spools.get(True), None
        if adopt and spool is not None:
            header, placed = layout[0], len(spool.indices)
            fits = isinstance(header, bytes) and len(header) == HEADER_BLOCK
            if fits and layout[1 : 1 + placed] == spool.indices:
                sink, layout = spool.draft, layout[1 + placed :]
                sink.seek(0)
                sink.write(memoryview(header))
                sink.seek(spool.end)
        with contextlib.closing(sink or new_sink()) as whole:
            write.fill(layout, self.tensors, whole, meter)
            yield whole

    def close(self) -> None:
        for spool in self._spools.values():
            spool.draft.close()
        self.tensors.clear()
