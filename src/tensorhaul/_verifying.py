"""`verify`."""

import contextlib
import dataclasses
import os
import zlib
from typing import Any

import numpy as np
import xxhash

from tensorhaul._dtypes import MAY_BE_NAN, NUMPY
from tensorhaul._engine import outgoing
from tensorhaul._engine.catalog import Catalog
from tensorhaul._engine.progress import Meter, ProgressOption, metering
from tensorhaul._engine.threads import for_each
from tensorhaul._formats import annotations, shard_index
from tensorhaul._formats.annotations import Checksum
from tensorhaul._sources import open_catalog
from tensorhaul._sources.shards import MissingShardError
from tensorhaul._storage.base import cores
from tensorhaul._tensors import TensorInfo
from tensorhaul._text import printable, quote
from tensorhaul.errors import FormatError


@dataclasses.dataclass(frozen=True)
class VerifyReport:
    """True if nothing is wrong. `damaged` names the tensors that `problems` speak of."""

    tensors: int
    checksummed: int
    problems: list[str]
    damaged: list[str]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


def verify(
    source: Any,
    *,
    finite: bool = False,
    format: str | None = None,
    progress: ProgressOption = False,
) -> VerifyReport:
    """Check a checkpoint's structure, its shards and its checksums, in bounded memory.

    With `finite`, NaN and infinity count as damage too. Damage is reported, not raised.
    Without checksums, changed values cannot be seen: look at the report's `checksummed`.
    """
    try:
        catalog = open_catalog(source, format)
    except (FormatError, MissingShardError) as error:
        if getattr(error, "_fault", "") == "not damage":
            raise
        return VerifyReport(0, 0, [str(error)], [])
    with contextlib.closing(catalog):
        return _Verification(catalog, finite).run(progress)


class _Verification:
    def __init__(self, catalog: Catalog, finite: bool) -> None:
        self._catalog, self._finite = catalog, finite
        self._crcs = 0
        self._problems: list[str] = []
        self._damage: dict[str, list[str]] = {}
        self._sums: dict[str, Checksum] = {}

    def run(self, progress: ProgressOption) -> VerifyReport:
        catalog = self._catalog
        for file in catalog.tables:
            self._collect(file)
        for file, tie in catalog.lost_ties:
            if len(catalog.tables) > 1 or not shard_index.shard_of(os.path.basename(file)):
                self._blame(file, tie.alias, f"is tied to {quote(tie.target)}, which is not there")
        # Compressed or encoded data shows its damage only when it is decoded.
        decoded = {file for table in catalog.tables.values() for file in table.decoded}
        infos = [
            info
            for name, info in catalog.info.items()
            if name in self._sums
            or ((self._scans(info) or info.file in decoded) and name not in catalog.ties)
        ]
        with metering(progress, sum(info.nbytes for info in infos), "Verifying") as meter:
            paces = [store.pace().threads for store in catalog.stores.values()]
            threads = min(cores(), 4, *paces)
            for file, table in catalog.tables.items():
                for span, names in table.crcs.items():
                    self._check_crc(file, span, names)
            for_each(infos, lambda: lambda info: self._check(info, meter), threads, meter.report)
        order = {name: number for number, name in enumerate(catalog.info)}
        damaged = sorted(self._damage, key=lambda name: order.get(name, len(order)))
        problems = self._problems + [text for name in damaged for text in self._damage[name]]
        return VerifyReport(len(catalog.info), len(self._sums) + self._crcs, problems, damaged)

    def _collect(self, file: str) -> None:
        table = self._catalog.tables[file]
        try:
            sums = annotations.checksums(table.metadata, file)
        except FormatError as error:
            self._problems.append(str(error))
            return
        if sums is None:
            return
        for name in table.info:
            if name not in sums:
                self._blame(file, name, "has no checksum, though the others do")
        for name, recorded in sums.items():
            info = table.info.get(name)
            if info is None:
                self._blame(file, name, "has a checksum, but is not in the file")
            elif (info.dtype, info.shape) != (recorded.dtype, recorded.shape):
                self._blame(file, name, f"was saved as {recorded.dtype} {recorded.shape}")
            else:
                self._sums[name] = recorded

    def _scans(self, info: TensorInfo) -> bool:
        return self._finite and info.dtype in MAY_BE_NAN

    def _check(self, info: TensorInfo, meter: Meter) -> None:
        state, bad = xxhash.xxh3_64(), 0
        try:
            for piece in outgoing.from_catalog(info.name, self._catalog, info).pieces():
                state.update(piece.data)
                if self._scans(info):
                    with np.errstate(all="ignore"):
                        bad += int(np.count_nonzero(~np.isfinite(piece.view(NUMPY[info.dtype]))))
                meter.add(len(piece))
        except FormatError as error:
            self._blame(info.file, info.name, f"cannot be read: {error}")
            return
        if info.name in self._sums and state.hexdigest() != self._sums[info.name].xxh3:
            self._blame(info.file, info.name, "does not match its checksum")
        if bad:
            self._blame(info.file, info.name, f"has {bad} values that are not finite")

    def _check_crc(self, file: str, span: tuple[int, int, int], names: list[str]) -> None:
        (offset, nbytes, expected), crc = span, 0
        for piece in outgoing.stored_pieces(self._catalog.stores[file], offset, nbytes):
            crc = zlib.crc32(piece.data, crc)
        self._crcs += len(names)
        for name in names if crc != expected else ():
            self._blame(file, name, "does not match the archive's checksum")

    def _blame(self, file: str, name: str, fault: str) -> None:
        self._damage.setdefault(name, []).append(f"{printable(file)}: tensor {quote(name)} {fault}")
