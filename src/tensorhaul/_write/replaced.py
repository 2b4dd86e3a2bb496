"""Which files a save replaces, and which would hide it."""

import contextlib
from collections.abc import Iterable, Sequence

from tensorhaul._catalog.discovery import candidates
from tensorhaul._catalog.shards import indexed_files
from tensorhaul._common.text.errors import Error
from tensorhaul._formats import registry as formats
from tensorhaul._formats import shard_index
from tensorhaul._formats.base import Format
from tensorhaul._storage.folder import Folder
from tensorhaul._storage.unique_names import single_of


class ShardedFiles:
    """The `CheckpointFiles` of transformers' layout."""

    def __init__(self, single: str) -> None:
        self.single = single
        self.index = shard_index.index_name(single)
        self.indexes: Sequence[str] = shard_index.index_names(single)

    def shards(self, folder: Folder) -> list[str]:
        names = set(folder.names())
        named = _named_by(folder, names.intersection(self.indexes)) or ()
        kind = formats.by_suffix(self.single)
        # Interim names are hidden, and are the destination's own affair.
        found = {name for name in named if formats.by_suffix(name) == kind and name[0] != "."}
        return sorted(names & found | set(filter(self.is_numbered, names)))

    def indexed(self, folder: Folder) -> set[str] | None:
        return _named_by(folder, set(folder.names()).intersection(self.indexes))

    def unshared(self, folder: Folder, shards: Sequence[str]) -> list[str]:
        indexes = filter(shard_index.indexed_name, folder.names())
        needed = _named_by(folder, (name for name in indexes if name not in self.indexes))
        if needed is None:
            return [n for n in shards if self.is_numbered(n) or single_of(n) == self.single]
        return [name for name in shards if name not in needed]

    def is_numbered(self, name: str) -> bool:
        shard = shard_index.shard_of(name)
        return shard is not None and shard[0] == self.single


def _named_by(folder: Folder, indexes: Iterable[str]) -> set[str] | None:
    """None if an index is damaged. One that the system fails to read is an error."""
    named: set[str] = set()
    for index in indexes:
        try:
            with contextlib.suppress(FileNotFoundError):  # a link to nothing
                named |= indexed_files(folder, index)
        except Error:
            return None
    return named


def rivals_for_folder(folder: Folder, single: str, format: Format) -> list[str]:
    """The checkpoints that a load of the folder would take, or stop at, once `single` is saved."""
    old = ShardedFiles(single)
    names = {*folder.names(), single}
    strangers = (name for name in names if name != single and not old.is_numbered(name))
    if any(map(formats.by_suffix, strangers)):
        names = names.difference(old.unshared(folder, old.shards(folder))) | {single}
    visible = sorted(name for name in names if not name.startswith("."))
    found = candidates(visible, format, lambda index: _named_by(folder, [index]) or ())
    return [files[0] for files in found if files != [single]]


def rivals_for_file(folder: Folder, name: str) -> list[str]:
    """The safetensors checkpoints that libraries take in place of a file of an older format."""
    stem = name.partition(".")[0]
    stems = shard_index.STANDARD_STEMS if stem in shard_index.STANDARD_STEMS else (stem,)
    variant = name[len(stem) : name.rfind(".")]
    singles = [f"{other}{variant}{formats.DEFAULT.suffixes[0]}" for other in stems]
    entries = {entry for single in singles for entry in (single, *shard_index.index_names(single))}
    return sorted(entries.intersection(folder.names()))
