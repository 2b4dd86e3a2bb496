"""One output file, from tensors that are written as they come, before its header is known."""

import contextlib
from collections.abc import Generator

import msgspec
import xxhash

from tensorhaul._engine import write
from tensorhaul._engine.outgoing import Outgoing, stored_pieces
from tensorhaul._engine.progress import Meter
from tensorhaul._formats.annotations import Checksum
from tensorhaul._formats.safetensors import HEADER_BLOCK, alignment_kept
from tensorhaul._output.plan import Alias, FilePlan
from tensorhaul._storage.commit import AtomicFile
from tensorhaul._storage.destination import Destination
from tensorhaul._storage.sinks import Sink
from tensorhaul._tensors import Bytes


class _Spool:
    """Tensors' data end to end in a scratch file, after room for a header."""

    def __init__(self, file: AtomicFile) -> None:
        self.file, self.end = file, HEADER_BLOCK
        self.positions: list[int] = []  # among the file's tensors
        file.seek(self.end)


class FileBuilder:
    def __init__(self, destination: Destination, checksums: bool, meter: Meter) -> None:
        self.items: list[Outgoing | Alias] = []
        self.nbytes = 0
        self.checksums: dict[str, Checksum] | None = {} if checksums else None
        self._destination, self._meter = destination, meter
        self._tensors: list[Outgoing] = []
        # Data that keeps what follows it aligned, and the odd sizes that have to go last.
        self._spools: dict[bool, _Spool] = {}
        self._files = contextlib.ExitStack()

    def add(self, item: Outgoing | Alias) -> None:
        if not isinstance(item, Alias):
            item = self._spool(item)
            self._tensors.append(item)
        self.items.append(item)
        self.nbytes += item.nbytes

    def _spool(self, item: Outgoing) -> Outgoing:
        even = alignment_kept(item.nbytes) == 64
        if even not in self._spools:
            self._spools[even] = _Spool(scratch := self._destination.scratch())
            self._files.callback(scratch.close)
        spool, state = self._spools[even], xxhash.xxh3_64()
        file, start, nbytes = spool.file, spool.end, item.nbytes
        file.reserve(nbytes)
        with write.Filler(file, self._meter) as filler:
            filler.tensor(item, None if self.checksums is None else state.update)
        if self.checksums is not None:
            self.checksums[item.name] = Checksum(item.dtype, item.shape, state.hexdigest())
        spool.end += nbytes
        spool.positions.append(len(self._tensors))

        def pieces() -> Generator[Bytes, None, None]:
            return stored_pieces(file.store(), start, nbytes)

        return msgspec.structs.replace(item, pieces=pieces, computed=True)

    def finish(self, plan: FilePlan) -> None:
        """Hand over the whole file. A spool becomes that file if its data already lies right."""
        layout, spool = plan.layout, self._spools.get(True)
        header, placed = layout[0], [] if spool is None else spool.positions
        file: Sink
        if (
            self._destination.adopts_scratch
            and spool is not None
            and isinstance(header, bytes)
            and len(header) == HEADER_BLOCK
            and layout[1 : 1 + len(placed)] == placed
        ):
            file, layout = spool.file, layout[1 + len(placed) :]
            spool.file.seek(0)
            spool.file.write(memoryview(header))
            spool.file.seek(spool.end)
        else:
            file = self._destination.create(None)
            self._files.callback(file.close)
        write.fill(layout, self._tensors, file, Meter(0))
        self._destination.finish(file)

    def close(self) -> None:
        self._files.close()
