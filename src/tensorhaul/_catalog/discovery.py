"""Which of a folder's files are its checkpoint."""

import errno
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tensorhaul._common.errors import Fault
from tensorhaul._common.messages import listing
from tensorhaul._formats import registry as formats
from tensorhaul._formats import shard_index
from tensorhaul._formats.base import Format, bad_file

# What training leaves beside the weights in the older formats.
_NOT_WEIGHTS = ("training_args", "optimizer", "scheduler", "rng_state", "scaler")
_STEMS = "|".join(shard_index.STANDARD_STEMS)
_STANDARD = re.compile(rf"({_STEMS})\.\w+")
# What is published beside a checkpoint of a standard name, and gives way to it.
_SECONDARY = re.compile(
    rf"(?s)({_STEMS})(-\d+-of-\d+)?\..+\.\w+|(consolidated|optimizer|master_weights).*"
)

ReadIndex = Callable[[str], Iterable[str]]


class _Checkpoint(NamedTuple):
    format: Format
    single: str  # the name that it would have as one file
    files: list[str]  # to open

    @property
    def is_extra(self) -> bool:
        name = self.single
        return name.startswith(_NOT_WEIGHTS) or name.endswith(self.format.extra_suffixes)


def discover(
    folder: str, names: Iterable[str], format: Format | None, shards: ReadIndex
) -> list[str]:
    """One index, one file, or a full set of numbered shards. `shards` reads an index."""
    names = sorted(name for name in names if not name.startswith("."))
    found = candidates(names, format, shards)
    if not found:
        cause = f"No checkpoint in this folder, which holds {listing(names) or 'no such file'}"
        raise FileNotFoundError(errno.ENOENT, cause, folder)
    if len(found) > 1:
        shown = listing([files[0] for files in found], 20)
        cure = "Name one, or pass a list of the files that belong together."
        raise bad_file(
            folder, f"the folder holds several checkpoints: {shown}. {cure}", Fault.NOT_DAMAGE
        )
    return found[0]


def candidates(names: list[str], format: Format | None, shards: ReadIndex) -> list[list[str]]:
    """The files of each checkpoint that has the best claim to be the folder's.

    As in transformers, safetensors wins over other formats, and a file over its own index.
    """
    found = [
        checkpoint
        for checkpoint in _checkpoints(names)
        if format is None or checkpoint.format is format
    ]
    best = [checkpoint for checkpoint in found if checkpoint.format.is_trusted]
    best = best or [checkpoint for checkpoint in found if not checkpoint.is_extra] or found
    if any(_STANDARD.fullmatch(checkpoint.single) for checkpoint in best):
        best = [checkpoint for checkpoint in best if not _SECONDARY.fullmatch(checkpoint.single)]
    chosen = [checkpoint.files for checkpoint in best]
    if len(chosen) > 1:
        indexes = [files[0] for files in chosen if shard_index.is_index(files[0])]
        claimed = {shard for index in indexes for shard in shards(index)}
        chosen = [files for files in chosen if claimed.isdisjoint(files)]
    if not chosen and format is not None and (loose := format.loose_files(names)):
        return [loose]
    return chosen


def _checkpoints(names: list[str]) -> list[_Checkpoint]:
    present = set(names)
    whole: dict[str, list[str]] = {}
    numbered: dict[tuple[str, int], list[str]] = {}
    for name in names:
        if shard := shard_index.shard_of(name):
            numbered.setdefault(shard, []).append(name)
            continue
        single = shard_index.indexed_name(name) or name
        entries = (single, *shard_index.index_names(single), name)
        whole[single] = [next(entry for entry in entries if entry in present)]
    found = list(whole.items())
    for (single, count), files in numbered.items():
        if single not in whole and formats.by_suffix(single):
            # Some writers count from 0. What is missing is named, so that opening it says so.
            first = int(shard_index.shard_name(single, 0, count) not in present)
            due = (shard_index.shard_name(single, first + i, count) for i in range(count))
            found.append((single, sorted({*files, *due}, key=shard_index.shard_order)))
    return [
        _Checkpoint(format, single, files)
        for single, files in found
        if (format := formats.by_suffix(single))
    ]
