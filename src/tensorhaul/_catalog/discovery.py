"""Which of a folder's files are its checkpoint."""

import errno
import functools
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tensorhaul._catalog.files import MissingShardError
from tensorhaul._common.text.errors import Fault
from tensorhaul._common.text.messages import listing, quote
from tensorhaul._formats import registry as formats
from tensorhaul._formats import shard_index
from tensorhaul._formats.base import Format, bad_file
from tensorhaul._storage.folder import Folder
from tensorhaul._storage.unique_names import single_of

# What training leaves beside the weights, and other programs' files that share a suffix.
_NOT_WEIGHTS = (
    *("training_args", "optimizer", "master_weights", "scheduler", "rng_state", "scaler"),
    *("openvino_", "ggml-"),
)
_SAMPLED_FILES = 100  # of a folder in which no name tells anything
_STEMS = "|".join(shard_index.STANDARD_STEMS)
_STANDARD = re.compile(rf"({_STEMS})\.\w+")
# What is published beside a checkpoint of a standard name, and gives way to it.
_SECONDARY = re.compile(rf"(?s)({_STEMS})(-\d+-of-\d+)?\..+\.\w+|consolidated.*")

ReadIndex = Callable[[str], Iterable[str]]


class _Checkpoint(NamedTuple):
    format: Format
    single: str  # the name that it would have as one file
    files: list[str]  # to open

    @property
    def is_extra(self) -> bool:
        name = self.single
        return name.startswith(_NOT_WEIGHTS) or name.endswith(self.format.extra_suffixes)

    @property
    def is_converted(self) -> bool:
        """Whether it may have been made from a distributed checkpoint beside it, and wins."""
        return not self.is_extra and (self.format.is_trusted or bool(_STANDARD.match(self.single)))


class Choice(NamedTuple):
    files: list[str]
    format: Format | None = None  # where the files' own names and content would not tell


def discover(folder: Folder, format: Format | None, shards: ReadIndex) -> Choice:
    """An index, a file, a full set of numbered shards, or what ranks wrote.

    `shards` reads an index.
    """
    names = sorted(folder.names())
    for kind in formats.DISTRIBUTED:
        if own := kind.own_files(names) if format is None or format.name == kind.name else []:
            has_entry, names = own[0] in names, sorted(set(names).difference(own))
            if not any(checkpoint.is_converted for checkpoint in _checkpoints(names)):
                if not has_entry:
                    raise _no_metadata(folder, own[0])
                return Choice(own[:1], kind)
    names = [name for name in names if not name.startswith(".")]
    found = candidates(names, format, shards)
    rare = [end for f in formats.ALL if format in (None, f) for end in f.rare_suffixes]
    if not found:  # the first of a numbered set stands for it
        rares = [name for name in names if name.endswith(tuple(rare))]
        found = list({shard_index.shard_of(n) or n: [n] for n in reversed(rares)}.values())[::-1]
    if len(found) > 1:
        shown = listing([files[0] for files in found], 20)
        cure = "Name one, or pass a list of the files that belong together."
        cause = f"the folder holds several checkpoints: {shown}. {cure}"
        raise bad_file(folder.name, cause, Fault.NOT_DAMAGE)
    return Choice(found[0]) if found else _by_content(folder, names, format)


def _by_content(folder: Folder, names: list[str], format: Format | None) -> Choice:
    start_of = functools.cache(folder.start_of)
    for kind in formats.ALL if format is None else [format]:
        is_likely = format is not None or kind.loose_files(names[:_SAMPLED_FILES], start_of)
        if is_likely and (loose := kind.loose_files(names, start_of)):
            return Choice(loose, kind)
    cause = f"No checkpoint in this folder, which holds {listing(names) or 'no such file'}"
    if subfolders := sorted(name for name in folder.subfolders() if not name.startswith(".")):
        cause += f"; name one of its subfolders, {listing(subfolders, 20)}"
    raise FileNotFoundError(errno.ENOENT, cause, folder.name)


def _no_metadata(folder: Folder, name: str) -> Exception:
    cause = (
        f"The distributed checkpoint lacks its {quote(name)}, so the save did not finish, or a "
        "copy left that file out"
    )
    return MissingShardError(errno.ENOENT, cause, folder.name)


def candidates(names: list[str], format: Format | None, shards: ReadIndex) -> list[list[str]]:
    """The files of each checkpoint that has the best claim to be the folder's.

    As in transformers, safetensors wins over other formats, and a file over its own index.
    """
    found = [
        checkpoint
        for checkpoint in _checkpoints(names)
        if format is None or checkpoint.format is format
    ]
    found = [checkpoint for checkpoint in found if not checkpoint.is_extra] or found
    best = [checkpoint for checkpoint in found if checkpoint.format.is_trusted] or found
    if any(_STANDARD.fullmatch(checkpoint.single) for checkpoint in best):
        best = [checkpoint for checkpoint in best if not _SECONDARY.fullmatch(checkpoint.single)]
    chosen = [checkpoint.files for checkpoint in best]
    if len(chosen) > 1:
        indexes = [files[0] for files in chosen if shard_index.is_index(files[0])]
        claimed = {shard for index in indexes for shard in shards(index)}
        chosen = [files for files in chosen if claimed.isdisjoint(files)]
    return chosen


def variant_files(names: list[str], variant: str) -> list[str]:
    """Those of the names that belong to a variant, such as `model.fp16.safetensors`."""
    label = re.compile(rf"(?s)[^.]+\.{re.escape(variant)}\.\w+")
    numbered = re.compile(rf"(?s)[^.]+-\d+-of-\d+\.{re.escape(variant)}\.\w+")
    found = [files for _, single, files in _checkpoints(names) if label.fullmatch(single)]
    return [name for files in found for name in files if not numbered.fullmatch(name)]


def _checkpoints(names: list[str]) -> list[_Checkpoint]:
    present = set(names)
    whole: dict[str, list[str]] = {}
    numbered: dict[tuple[str, int], list[str]] = {}
    for name in names:
        if shard := shard_index.shard_of(name):
            numbered.setdefault(shard, []).append(name)
            continue
        if single_of(name):  # if no index names it, its save did not finish
            continue
        single = shard_index.indexed_name(name) or name
        entries = (single, *shard_index.index_names(single), name)
        whole[single] = [next(entry for entry in entries if entry in present)]
    found = list(whole.items())
    for (single, count), files in numbered.items():
        if single not in whole and formats.by_suffix(single):
            found.append((single, _full_set(files, count)))
    return [
        _Checkpoint(format, single, files)
        for single, files in found
        if (format := formats.by_suffix(single))
    ]


def _full_set(shards: list[str], count: int) -> list[str]:
    """The shards and those that are missing among them, so that opening one says so."""
    example = min(shards)
    first = 0 if shard_index.sibling_shard(example, 0) in shards else 1  # some count from 0
    due = (shard_index.sibling_shard(example, first + offset) for offset in range(count))
    return sorted({*shards, *due}, key=shard_index.shard_order)
