"""Holds one file's tensors, which are written as they come, until its header is known."""

import contextlib
from collections.abc import Callable, Generator

import msgspec
import xxhash

from tensorhaul._common.runtime.progress import Meter
from tensorhaul._common.values.tensors import Bytes
from tensorhaul._formats.base import FormatWriter, Layout
from tensorhaul._read.pieces import range_pieces
from tensorhaul._storage.destination import Destination
from tensorhaul._storage.local.atomic_file import AtomicFile
from tensorhaul._storage.sinks import Sink, Workload
from tensorhaul._write.piece_writer import PieceWriter
from tensorhaul._write.plan import Alias
from tensorhaul._write.tensor_source import TensorSource


class BegunFile(msgspec.Struct, frozen=True):
    """A file that holds the start of a layout, and the rest that has to be appended."""

    file: Sink
    rest: Layout


class _Scratch:
    """Tensors' data end to end in a scratch file, after room for a header."""

    def __init__(self, file: AtomicFile, header_room: int) -> None:
        self.file = file
        self.end = header_room
        self.positions: list[int] = []  # of its tensors, among those of the spool
        file.seek(self.end)


class Spool:
    """The data of one file's tensors, in scratch files of the destination."""

    def __init__(
        self,
        destination: Destination,
        format: FormatWriter,
        meter: Meter,
        workload_with: Callable[[int], Workload],
        *,
        checksums: bool,
    ) -> None:
        """`workload_with` describes the save, given the bytes that are in this spool."""
        self._workload_with = workload_with
        self.items: list[TensorSource | Alias] = []
        self.tensors: list[TensorSource] = []  # the items that have data, read from the spool
        self.nbytes = 0
        self.digests: dict[str, str] | None = {} if checksums else None
        self._destination = destination
        self._format = format
        self._meter = meter
        # Under True, data that keeps what follows it aligned; under False, the odd sizes that
        # have to go last.
        self._scratches: dict[bool, _Scratch] = {}
        self._cleanup = contextlib.ExitStack()

    def add(self, item: TensorSource | Alias) -> None:
        if not isinstance(item, Alias):
            item = self._store(item)
            self.tensors.append(item)
        self.items.append(item)
        self.nbytes += item.nbytes

    def as_start_of(self, layout: Layout) -> BegunFile | None:
        """Make the scratch file the start of the real one, if its data already lies right."""
        scratch = self._scratches.get(True)
        if scratch is None or not self._destination.adopts_scratch:
            return None
        header = layout[0]
        if not isinstance(header, bytes) or len(header) != self._format.header_room:
            return None
        parts_in_place = 1 + len(scratch.positions)
        if layout[1:parts_in_place] != scratch.positions:
            return None
        scratch.file.seek(0)
        scratch.file.write(memoryview(header))
        scratch.file.seek(scratch.end)
        return BegunFile(scratch.file, rest=layout[parts_in_place:])

    def close(self) -> None:
        self._cleanup.close()

    def _store(self, tensor: TensorSource) -> TensorSource:
        """Write a tensor's data, and return a source that reads it back."""
        nbytes = tensor.nbytes
        goes_first = self._format.goes_first(nbytes)
        if goes_first not in self._scratches:
            new_file = self._destination.scratch()
            self._cleanup.callback(new_file.close)
            self._scratches[goes_first] = _Scratch(new_file, self._format.header_room)
        scratch = self._scratches[goes_first]
        file = scratch.file
        start = scratch.end

        hasher = xxhash.xxh3_64()
        observe = None if self.digests is None else hasher.update
        file.expect(self._workload_with(self.nbytes + nbytes))
        file.reserve(nbytes)
        with PieceWriter(file, self._meter) as writer:
            writer.write_tensor(tensor, observe)
        if self.digests is not None:
            self.digests[tensor.name] = hasher.hexdigest()
        scratch.end += nbytes
        scratch.positions.append(len(self.tensors))

        def pieces() -> Generator[Bytes, None, None]:
            return range_pieces(file.store(), start, nbytes)

        # A new source, since the functions of the given one keep the caller's tensor alive.
        return TensorSource(tensor.name, tensor.dtype, tensor.shape, nbytes, pieces)
