"""Looks for damage in a checkpoint: in its structure, its checksums and its values."""

import contextlib
import functools
import os
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

import xxhash

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._checks.values import count_non_finite
from tensorhaul._common.runtime.pipeline import Pipeline, Task
from tensorhaul._common.runtime.progress import Meter, ProgressOption, metering
from tensorhaul._common.text.errors import FormatError, MissingShardError, UnsupportedError
from tensorhaul._common.text.messages import listing, printable, quote, warn
from tensorhaul._common.values.dtypes import MAY_BE_NAN
from tensorhaul._common.values.tensors import Bytes
from tensorhaul._formats import annotations, shard_index
from tensorhaul._formats.annotations import Checksum
from tensorhaul._formats.base import Table
from tensorhaul._formats.stored_tensor import Crc, StoredTensor
from tensorhaul._read.pieces import range_tasks, tensor_tasks

_Scanned = tuple[Bytes, int] | FormatError  # a piece, and how many of its values are not finite


class Verification:
    """`run` checks a catalog, and leaves what it found in the attributes."""

    def __init__(self, catalog: Catalog, finite: bool) -> None:
        self.problems: list[str] = []
        self.damaged: list[str] = []
        self.checksummed = 0
        self._catalog = catalog
        self._finite = finite
        self._damage: dict[str, list[str]] = {}
        self._sums: dict[str, Checksum] = {}

    def run(self, progress: ProgressOption, reads_data: bool = True) -> None:
        catalog = self._catalog
        for opened in catalog.files:
            self._collect(opened.store.name, opened.table)
        for file, tie in catalog.lost_ties:
            if len(catalog.files) > 1 or not shard_index.shard_of(os.path.basename(file)):
                self._blame(file, tie.alias, f"is tied to {quote(tie.target)}, which is not there")
        self._check_state()
        readable = self._readable()
        # Compressed or encoded data shows its damage only when it is decoded.
        to_read = [
            tensor
            for tensor in readable
            if tensor.name in self._sums
            or (tensor.expression is not None and catalog.files and not catalog.quantized)
            or (tensor.name not in catalog.ties and (self._scans(tensor) or _is_encoded(tensor)))
        ]
        if reads_data:
            self._read(readable, to_read, progress)
        order = {name: number for number, name in enumerate(catalog.tensors)}
        self.damaged = sorted(self._damage, key=lambda name: order.get(name, len(order)))
        self.problems += [text for name in self.damaged for text in self._damage[name]]

    def _check_state(self) -> None:
        catalog = self._catalog
        is_one_file = len(catalog.files) == 1 and catalog.files[0].store.name == catalog.name
        if is_one_file or catalog.is_partial:  # it may be a shard, which has only a part
            return
        with contextlib.suppress(FormatError, UnsupportedError):  # of a record that is unreadable
            if fault := catalog.lost_state():
                self.problems.append(f"{printable(catalog.name)}: {fault}")

    def _read(
        self, readable: list[StoredTensor], to_read: list[StoredTensor], progress: ProgressOption
    ) -> None:
        with metering(progress, sum(tensor.nbytes for tensor in to_read), "Verifying") as meter:
            self._check_crcs(readable)
            with contextlib.closing(Pipeline(map(self._tasks, to_read))) as pipeline:
                for tensor in to_read:
                    self._check(tensor, pipeline.next_group(), meter)
        self.checksummed += len(self._sums)

    def _readable(self) -> list[StoredTensor]:
        """Visits every piece. The tensors that cannot be found whole are blamed."""
        readable = []
        unsupported = []
        for name, tensor in self._catalog.tensors.items():
            try:
                tensor.chunks_where(None)
            except UnsupportedError:
                unsupported.append(name)
            except (FormatError, MissingShardError) as error:
                self._damage[name] = [f"tensor {quote(name)} cannot be read: {error}"]
            else:
                readable.append(tensor)
        if unsupported:
            source = printable(self._catalog.name)
            warn(f"{source}: {listing(unsupported)} cannot be read, and are not checked")
        return readable

    def _collect(self, file: str, table: Table) -> None:
        self.problems += [f"{printable(self._catalog.name)}: {fault}" for fault in table.faults]
        try:
            sums = annotations.checksums(table.metadata, file)
            changed = annotations.changed_records(table.metadata, file)
        except FormatError as error:
            self.problems.append(str(error))
            return
        for key in map(printable, changed):
            self.problems.append(f"{printable(file)}: its {key} does not match its checksum")
        if sums is None:
            return
        for name in table.tensors:
            if name not in sums:
                self._blame(file, name, "has no checksum, though the others do")
        for name, recorded in sums.items():
            tensor = table.tensors.get(name)
            if tensor is None:
                self._blame(file, name, "has a checksum, but is not in the file")
            elif (tensor.dtype, tensor.shape) != (recorded.dtype, recorded.shape):
                self._blame(file, name, f"was saved as {recorded.dtype} {recorded.shape}")
            else:
                self._sums[name] = recorded

    def _scans(self, tensor: StoredTensor) -> bool:
        return self._finite and tensor.dtype in MAY_BE_NAN

    def _tasks(self, tensor: StoredTensor) -> Iterator[Task[_Scanned]]:
        """Damage is a result here, since an error would stop the other tensors' checks."""

        def scanned(task: Task[Bytes]) -> Iterator[_Scanned]:
            try:
                for piece in task.run():
                    bad = count_non_finite(piece, tensor.dtype) if self._scans(tensor) else 0
                    yield piece, bad
            except FormatError as error:
                yield error

        try:
            for task in tensor_tasks(self._catalog, tensor):
                yield Task(functools.partial(scanned, task), task.pace, task.nbytes)
        except FormatError as error:
            yield Task(functools.partial(list, [error]))

    def _check(self, tensor: StoredTensor, results: Iterable[_Scanned], meter: Meter) -> None:
        recorded = self._sums.get(tensor.name)
        state = xxhash.xxh3_64()
        bad = 0
        errors = []
        for result in results:
            if isinstance(result, FormatError):
                errors.append(result)
                continue
            piece, bad_in_piece = result
            bad += bad_in_piece
            if recorded is not None:
                state.update(piece.data)
            meter.add(len(piece))
            meter.report()
        if errors:
            self._blame(tensor.file, tensor.name, f"cannot be read: {errors[0]}")
            return
        if recorded is not None and state.hexdigest() != recorded.xxh3:
            self._blame(tensor.file, tensor.name, "does not match its checksum")
        if bad:
            self._blame(tensor.file, tensor.name, f"has {bad} values that are not finite")

    def _check_crcs(self, tensors: list[StoredTensor]) -> None:
        covered: dict[tuple[str, Crc], list[str]] = defaultdict(list)
        for tensor in tensors:
            for chunk in tensor.chunks:
                if chunk.crc is not None:
                    covered[chunk.file, chunk.crc].append(tensor.name)
        self.checksummed += len({name for names in covered.values() for name in names})
        stores = self._catalog.stores
        groups = (range_tasks(stores[file], crc.offset, crc.nbytes) for file, crc in covered)
        with contextlib.closing(Pipeline(groups)) as pipeline:
            for (file, recorded), names in covered.items():
                crc = 0
                for piece in pipeline.next_group():
                    crc = zlib.crc32(piece.data, crc)
                for name in names if crc != recorded.value else ():
                    self._blame(file, name, "does not match the archive's checksum")

    def _blame(self, file: str, name: str, fault: str) -> None:
        self._damage.setdefault(name, []).append(f"{printable(file)}: tensor {quote(name)} {fault}")


def _is_encoded(tensor: StoredTensor) -> bool:
    return not tensor.is_plain and any(chunk.codec for chunk in tensor.chunks)
