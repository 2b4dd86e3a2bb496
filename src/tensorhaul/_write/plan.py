"""A save as plain data: which tensors go in which file, and every other byte of those files.

Nothing here reads a tensor or touches storage.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import msgspec

from tensorhaul._common.text.messages import option
from tensorhaul._formats import annotations, shard_index
from tensorhaul._formats.base import Layout, TensorOutline


class Alias(msgspec.Struct):
    """A name that is tied to an earlier one, and has no data."""

    name: str
    target: str
    nbytes = 0


_BLANK = "0" * 16  # in the place of a digest
Item = TypeVar("Item", bound=TensorOutline | Alias)


class FilePlan(msgspec.Struct, frozen=True):
    """The whole content of one file, but for its tensors' data."""

    tensors: list[str]
    layout: list[bytes | int]  # literal bytes, and positions in `tensors` where their data comes
    nbytes: int  # of the tensors' data
    ties: list[annotations.Tie]
    # For a file with checksums: its true header, given each tensor's digest. It is as long.
    header_with: Callable[[Mapping[str, str]], bytes] | None = None


class SavePlan(msgspec.Struct, frozen=True):
    """All the files of a save, with their names."""

    files: list[FilePlan]
    names: list[str]
    has_index: bool

    def offsets(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """Where each tensor's data begins in its file."""
        found = {}
        for file in self.files:
            offset = 0
            for part in file.layout:
                if isinstance(part, int):
                    found[file.tensors[part]] = offset
                offset += sizes[file.tensors[part]] if isinstance(part, int) else len(part)
        return found

    def index_maker(self) -> Callable[[Sequence[str]], bytes] | None:
        """What `Destination.publish` makes the index with. Raises if readers would refuse it."""
        if not self.has_index:
            return None
        final = self._index(self.names)
        return lambda names: final if names == self.names else self._index(names)

    def _index(self, names: Sequence[str]) -> bytes:
        """The index, were the files to have these names."""
        placed = zip(self.files, names, strict=True)
        shards = {tensor: name for file, name in placed for tensor in file.tensors}
        ties = [tie for file in self.files for tie in file.ties]
        return shard_index.encode(shards, sum(file.nbytes for file in self.files), ties)


class SavePlanner(msgspec.Struct, frozen=True):
    """Deals tensors into files, and plans each file."""

    layout: Callable[[Sequence[TensorOutline], Mapping[str, str] | None], Layout]
    metadata: dict[str, str] | None
    single: str | None  # the checkpoint's name as one file; None if each tensor is a file
    shard_size: int | None
    first_metadata: dict[str, str] = {}  # of ours, which only the first file gets
    records: dict[str, str] = {}  # of ours, which every file gets
    has_checksums: bool = False  # then `file` leaves room for those that it is not given

    def plan(self, items: Iterable[TensorOutline | Alias]) -> SavePlan:
        """The whole plan, for tensors that are known ahead. It is made of the steps below."""
        return self.complete([self.file(n, part) for n, part in enumerate(self.deal(items))])

    def deal(self, items: Iterable[Item]) -> list[list[Item]]:
        """The items of each file."""
        files: list[list[Item]] = [[]]
        nbytes = 0
        for item in items:
            if files[-1] and self.is_full(nbytes, item):
                files.append([])
                nbytes = 0
            files[-1].append(item)
            nbytes += item.nbytes
        return files

    def is_full(self, nbytes: int, item: TensorOutline | Alias) -> bool:
        """Whether `item` begins a new file, after one with so many bytes of data."""
        if self.shard_size is None:
            return self.single is None
        return bool(nbytes and item.nbytes) and nbytes + item.nbytes > self.shard_size

    def file(
        self,
        number: int,
        items: Sequence[TensorOutline | Alias],
        digests: Mapping[str, str] | None = None,
    ) -> FilePlan:
        """The plan of the file with this number."""
        tensors = [item for item in items if not isinstance(item, Alias)]
        ties = []
        if len(tensors) < len(items):
            for position, item in enumerate(items):
                if isinstance(item, Alias):
                    ties.append(annotations.Tie(item.name, item.target, position))

        def header_with(found: Mapping[str, str]) -> bytes:
            header = self.file(number, items, found).layout[0]
            assert isinstance(header, bytes)
            return header

        checksums = None
        if self.has_checksums:
            checksums = {
                t.name: annotations.Checksum(
                    t.dtype, t.shape, digests[t.name] if digests else _BLANK
                )
                for t in tensors
            }
        records = self.records | (self.first_metadata if number == 0 else {})
        ours = annotations.encode(ties, checksums, records)
        metadata = self.metadata  # a header may tell None from an empty mapping
        if ours:
            metadata = (metadata or {}) | ours
        return FilePlan(
            tensors=[tensor.name for tensor in tensors],
            layout=list(self.layout(tensors, metadata)),
            nbytes=sum(tensor.nbytes for tensor in tensors),
            ties=ties,
            header_with=header_with if self.has_checksums and digests is None else None,
        )

    def complete(self, files: list[FilePlan]) -> SavePlan:
        """Name the files, now that their count is known."""
        if self.single is None:
            return SavePlan(files, [file.tensors[0] for file in files], has_index=False)
        count = len(files)
        if count == 1:
            return SavePlan(files, [self.single], has_index=False)
        if count > shard_index.MAX_SHARDS:
            cause = f"{count} shards are over the limit of {shard_index.MAX_SHARDS}; raise "
            raise ValueError(cause + option("max_shard_size"))
        names = [shard_index.shard_name(self.single, number + 1, count) for number in range(count)]
        return SavePlan(files, names, has_index=True)
