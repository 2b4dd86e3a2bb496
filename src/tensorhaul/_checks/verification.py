"""Looks for damage in a checkpoint: in its structure, its checksums and its values."""

import os
import zlib
from collections import defaultdict

import numpy as np
import xxhash

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._catalog.files import MissingShardError
from tensorhaul._common.runtime.progress import Meter, ProgressOption, metering
from tensorhaul._common.runtime.threads import for_each
from tensorhaul._common.text.errors import FormatError, UnsupportedError
from tensorhaul._common.text.messages import listing, printable, quote, warn
from tensorhaul._common.values.dtypes import MAY_BE_NAN, NUMPY
from tensorhaul._formats import annotations, shard_index
from tensorhaul._formats.annotations import Checksum
from tensorhaul._formats.base import Table
from tensorhaul._formats.stored_tensor import Crc, StoredTensor
from tensorhaul._read.pieces import range_pieces, tensor_pieces
from tensorhaul._storage.base import cores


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

    def run(self, progress: ProgressOption) -> None:
        catalog = self._catalog
        for opened in catalog.files:
            self._collect(opened.store.name, opened.table)
        for file, tie in catalog.lost_ties:
            if len(catalog.files) > 1 or not shard_index.shard_of(os.path.basename(file)):
                self._blame(file, tie.alias, f"is tied to {quote(tie.target)}, which is not there")
        readable = self._readable()
        # Compressed or encoded data shows its damage only when it is decoded.
        to_read = [
            tensor
            for tensor in readable
            if tensor.name in self._sums
            or (tensor.name not in catalog.ties and (self._scans(tensor) or _is_encoded(tensor)))
        ]
        with metering(progress, sum(tensor.nbytes for tensor in to_read), "Verifying") as meter:
            self._check_crcs(readable)
            threads = self._threads_for(to_read)
            for_each(
                to_read, lambda: lambda tensor: self._check(tensor, meter), threads, meter.report
            )
        order = {name: number for number, name in enumerate(catalog.tensors)}
        self.damaged = sorted(self._damage, key=lambda name: order.get(name, len(order)))
        self.problems += [text for name in self.damaged for text in self._damage[name]]
        self.checksummed += len(self._sums)

    def _threads_for(self, tensors: list[StoredTensor]) -> int:
        if any(tensor.expression is not None for tensor in tensors):
            return 1  # computing has threads of its own
        stores = {self._catalog.store_of(chunk) for tensor in tensors for chunk in tensor.chunks}
        return min(cores(), 4, *(store.tuning().threads for store in stores))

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
        except FormatError as error:
            self.problems.append(str(error))
            return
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

    def _check(self, tensor: StoredTensor, meter: Meter) -> None:
        state = xxhash.xxh3_64()
        bad = 0
        try:
            for piece in tensor_pieces(self._catalog, tensor):
                state.update(piece.data)
                if self._scans(tensor):
                    with np.errstate(all="ignore"):
                        bad += int(np.count_nonzero(~np.isfinite(piece.view(NUMPY[tensor.dtype]))))
                meter.add(len(piece))
        except FormatError as error:
            self._blame(tensor.file, tensor.name, f"cannot be read: {error}")
            return
        if tensor.name in self._sums and state.hexdigest() != self._sums[tensor.name].xxh3:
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
        for (file, recorded), names in covered.items():
            crc = 0
            for piece in range_pieces(self._catalog.stores[file], recorded.offset, recorded.nbytes):
                crc = zlib.crc32(piece.data, crc)
            for name in names if crc != recorded.value else ():
                self._blame(file, name, "does not match the archive's checksum")

    def _blame(self, file: str, name: str, fault: str) -> None:
        self._damage.setdefault(name, []).append(f"{printable(file)}: tensor {quote(name)} {fault}")


def _is_encoded(tensor: StoredTensor) -> bool:
    return not tensor.is_plain and any(chunk.codec for chunk in tensor.chunks)
