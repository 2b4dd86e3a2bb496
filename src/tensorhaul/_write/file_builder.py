"""One output file, from tensors that are written as they come, before its header is known."""

import contextlib
from collections.abc import Generator

import xxhash

from tensorhaul._common.runtime.progress import Meter
from tensorhaul._common.values.tensors import Bytes
from tensorhaul._formats.annotations import Checksum
from tensorhaul._formats.base import FormatWriter
from tensorhaul._read.pieces import range_pieces
from tensorhaul._storage.destination import Destination
from tensorhaul._storage.local.atomic_file import AtomicFile
from tensorhaul._storage.sinks import Sink
from tensorhaul._write import writer
from tensorhaul._write.plan import Alias, FilePlan
from tensorhaul._write.tensor_source import TensorSource


class _Spool:
    """Tensors' data end to end in a scratch file, after room for a header."""

    def __init__(self, file: AtomicFile, header_room: int) -> None:
        self.file, self.end = file, header_room
        self.positions: list[int] = []  # among the file's tensors
        file.seek(self.end)


class FileBuilder:
    def __init__(
        self, destination: Destination, format: FormatWriter, checksums: bool, meter: Meter
    ) -> None:
        self.items: list[TensorSource | Alias] = []
        self.nbytes = 0
        self.checksums: dict[str, Checksum] | None = {} if checksums else None
        self._destination, self._format, self._meter = destination, format, meter
        self.tensors: list[TensorSource] = []
        # Data that keeps what follows it aligned, and the odd sizes that have to go last.
        self._spools: dict[bool, _Spool] = {}
        self._files = contextlib.ExitStack()

    def add(self, item: TensorSource | Alias) -> None:
        if not isinstance(item, Alias):
            item = self._spool(item)
            self.tensors.append(item)
        self.items.append(item)
        self.nbytes += item.nbytes

    def _spool(self, item: TensorSource) -> TensorSource:
        goes_first = self._format.goes_first(item.nbytes)
        if goes_first not in self._spools:
            self._spools[goes_first] = _Spool(
                scratch := self._destination.scratch(), self._format.header_room
            )
            self._files.callback(scratch.close)
        spool, state = self._spools[goes_first], xxhash.xxh3_64()
        file, start, nbytes = spool.file, spool.end, item.nbytes
        file.reserve(nbytes)
        with writer.PieceWriter(file, self._meter) as piece_writer:
            piece_writer.tensor(item, None if self.checksums is None else state.update)
        if self.checksums is not None:
            self.checksums[item.name] = Checksum(item.dtype, item.shape, state.hexdigest())
        spool.end += nbytes
        spool.positions.append(len(self.tensors))

        def pieces() -> Generator[Bytes, None, None]:
            return range_pieces(file.store(), start, nbytes)

        # A new one, since the item's functions keep the caller's tensor alive.
        return TensorSource(item.name, item.dtype, item.shape, nbytes, pieces, computed=True)

    def finish(self, number: int, plan: FilePlan, name: str | None) -> None:
        """Hand over the whole file. A spool becomes that file if its data already lies right."""
        layout, spool = plan.layout, self._spools.get(True)
        header, placed = layout[0], [] if spool is None else spool.positions
        file: Sink
        if (
            self._destination.adopts_scratch
            and spool is not None
            and isinstance(header, bytes)
            and len(header) == self._format.header_room
            and layout[1 : 1 + len(placed)] == placed
        ):
            file, layout = spool.file, layout[1 + len(placed) :]
            spool.file.seek(0)
            spool.file.write(memoryview(header))
            spool.file.seek(spool.end)
        else:
            file = self._destination.create(name, number)
            self._files.callback(file.close)
        writer.fill(layout, self.tensors, file, Meter())
        self._destination.finish(number, file)

    def close(self) -> None:
        self._files.close()
