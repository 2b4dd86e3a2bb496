"""The choices of one call, checked before any file is opened."""

from typing import Any, Literal, get_args

import msgspec

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.text.messages import quote
from tensorhaul._common.text.patterns import Rule
from tensorhaul._common.values.dtypes import DType
from tensorhaul._frameworks import registry as frameworks
from tensorhaul._frameworks.base import Device, Framework
from tensorhaul._kernels.cast import cast_target
from tensorhaul._read.partition import Partitioner, Rank

IoMode = Literal["auto", "map", "read", "direct", "gds"]
_IO_MODES = get_args(IoMode)


class ReadOptions(msgspec.Struct, frozen=True):
    framework: Framework
    device: Rule[Device | None]
    dtype: Rule[DType | None]
    io: IoMode
    partitioner: Partitioner | None
    misaligned: bool  # whether a tensor may be mapped at any address
    is_one_pass: bool = False  # whether what is read will not be asked for again

    @classmethod
    def parse(
        cls,
        framework: object,
        device: object = None,
        dtype: object = None,
        io: IoMode = "read",
        split: object = None,
        rank: Rank | None = None,
        misaligned: bool = False,
    ) -> "ReadOptions":
        if split is not None and rank is None:
            raise ValueError(
                "split needs a group: pass group=Rank(index, size), or a process group"
            )
        if io not in _IO_MODES:
            raise ValueError(f"unknown io {quote(io)}; use one of {', '.join(_IO_MODES)}")
        found = frameworks.get(framework)
        dtypes = Rule("dtype", dtype, cast_target)
        devices = Rule("device", device, found.device)
        partitioner = None if rank is None else Partitioner(split, rank)
        return cls(found, devices, dtypes, io, partitioner, misaligned)

    def warn_of_idle_patterns(self, catalog: Catalog) -> None:
        """Say so if a pattern matches neither a tensor of the catalog nor one that it left out."""
        rules: list[Rule[Any]] = [self.dtype, self.device]
        if self.partitioner is not None:
            rules.append(self.partitioner.dimensions)
        for rule in rules:
            if rule.exact and not catalog.is_partial:
                names = dict.fromkeys([*catalog.tensors, *catalog.left_out()])
                rule.warn_of_idle_patterns(names, catalog.name)

    def for_one_pass(self) -> "ReadOptions":
        """For a stream. Ranks may share a machine, and then gain from what the others have read."""
        is_one_pass = self.io == "auto" and self.partitioner is None
        return msgspec.structs.replace(self.preferring_reads(), is_one_pass=is_one_pass)

    def preferring_reads(self) -> "ReadOptions":
        return msgspec.structs.replace(self, io="read") if self.io == "auto" else self
