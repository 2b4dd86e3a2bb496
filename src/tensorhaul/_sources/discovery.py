"""Which of a folder's files are its checkpoint."""

import errno
import re
from collections.abc import Callable, Iterable

from tensorhaul import _formats
from tensorhaul._formats import shard_index
from tensorhaul._formats.base import bad_file
from tensorhaul._text import listing

# What training leaves beside the weights in the older formats.
_NOT_WEIGHTS = ("training_args", "optimizer", "scheduler", "rng_state", "scaler")
_STEMS = "|".join(shard_index.STANDARD_STEMS)
_STANDARD = re.compile(rf"({_STEMS})\.\w+")
# What is published beside a checkpoint of a standard name, and gives way to it.
_SECONDARY = re.compile(
    rf"(?s)({_STEMS})(-\d+-of-\d+)?\..+\.\w+|(consolidated|optimizer|master_weights).*"
)

ReadIndex = Callable[[str], Iterable[str]]


def discover(folder: str, names: Iterable[str], format: str | None, shards: ReadIndex) -> list[str]:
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
            folder, f"the folder holds several checkpoints: {shown}. {cure}", "not damage"
        )
    return found[0]


def candidates(names: list[str], format: str | None, shards: ReadIndex) -> list[list[str]]:
    """The files of each checkpoint that has the best claim to be the folder's.

    As in transformers, safetensors wins over other formats, and a file over its own index.
    """
    found = [
        (kind, single, files)
        for single, files in _checkpoints(names)
        if (kind := _formats.by_suffix(single)) and format in (None, kind)
    ]
    best = [item for item in found if item[0] == _formats.SAFETENSORS]
    best = best or [item for item in found if not _is_extra(item[1])] or found
    if any(_STANDARD.fullmatch(single) for _, single, _ in best):
        best = [item for item in best if not _SECONDARY.fullmatch(item[1])]
    chosen = [files for _, _, files in best]
    if len(chosen) > 1:
        indexes = [files[0] for files in chosen if shard_index.is_index(files[0])]
        claimed = {shard for index in indexes for shard in shards(index)}
        chosen = [files for files in chosen if claimed.isdisjoint(files)]
    if not chosen and format == _formats.PDIPARAMS:  # a file for each variable
        variables = list(filter(_formats.module(format).is_variable, names))
        chosen = [variables] if variables else []
    return chosen


def _checkpoints(names: list[str]) -> list[tuple[str, list[str]]]:
    """The name that each would have as a single file, and the files to open for it."""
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
        if single not in whole and _formats.by_suffix(single):
            # Some writers count from 0. What is missing is named, so that opening it says so.
            first = int(shard_index.shard_name(single, 0, count) not in present)
            due = (shard_index.shard_name(single, first + i, count) for i in range(count))
            found.append((single, sorted({*files, *due}, key=shard_index.shard_order)))
    return found


def _is_extra(name: str) -> bool:
    return name.startswith(_NOT_WEIGHTS) or name.endswith(".pdopt")
