"""Which of a folder's files are its checkpoint."""

import errno
import functools
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tensorhaul._common.text.errors import Fault, MissingShardError
from tensorhaul._common.text.messages import listing, quote
from tensorhaul._formats import registry as formats
from tensorhaul._formats import shard_index
from tensorhaul._formats.base import Format, bad_file
from tensorhaul._storage.folder import Folder
from tensorhaul._storage.unique_names import single_of

# What training leaves beside the weights, and other programs' files that share a suffix.
_NOT_WEIGHTS = (
    *("training_args", "optimizer", "master_weights", "scheduler", "rng_state", "scaler"),
    *("trainer_state", "openvino_", "ggml-"),
)
_STEP = re.compile(r"(step|checkpoint)-\d+")
_SAMPLED_FILES = 100  # of a folder in which no name tells anything
_STEMS = "|".join(shard_index.STANDARD_STEMS)
_STANDARD = re.compile(rf"({_STEMS})\.\w+")
# What is published beside a checkpoint of a standard name, and gives way to it.
_SECONDARY = re.compile(rf"(?s)({_STEMS})(-\d+-of-\d+)?\..+\.\w+|consolidated.*")

ReadIndex = Callable[[str], Iterable[str]]


class _Checkpoint(NamedTuple):
    """Files of a folder that, by their names, are one checkpoint."""

    format: Format
    single: str  # the name that it would have as one file
    files: list[str]  # to open

    @property
    def is_extra(self) -> bool:
        """Whether it is something that lies beside weights, such as an optimizer's state."""
        name = self.single
        return name.startswith(_NOT_WEIGHTS) or name.endswith(self.format.extra_suffixes)

    @property
    def wins_over_ranks(self) -> bool:
        """Whether it may have been made from a distributed checkpoint beside it."""
        return not self.is_extra and (self.format.is_trusted or bool(_STANDARD.match(self.single)))


class Choice(NamedTuple):
    """The files to open."""

    files: list[str]
    format: Format | None = None  # where the files' own names and content would not tell
    step: str | None = None  # the subfolder that they are in, if the folder is a run's
    note: str = ""  # to warn of


def discover(
    folder: Folder, format: Format | None, shards: ReadIndex, prefers_state: bool = False
) -> Choice:
    """Choose an index, a file, a full set of numbered shards, or what ranks wrote.

    `shards` reads an index. With `prefers_state`, a trainer's step wins over a model beside it.
    """
    names = sorted(folder.names())
    for kind in formats.DISTRIBUTED:
        if format is not None and format.name != kind.name:
            continue
        rank_files = kind.own_files(names)
        if not rank_files:
            continue
        others = sorted(set(names).difference(rank_files))
        if not any(checkpoint.wins_over_ranks for checkpoint in _checkpoints(others)):
            metadata = rank_files[0]
            if metadata not in names:
                raise _no_metadata(folder, metadata)
            return Choice([metadata], kind)
        names = others

    names = [name for name in names if not name.startswith(".")]
    has_no_model = all(checkpoint.is_extra for checkpoint in _checkpoints(names))
    if (prefers_state or has_no_model) and (step := _latest_step(folder, names, format)):
        return step
    found = candidates(names, format, shards) or _by_rare_suffix(names, format)
    if not found:
        return _by_content(folder, names, format)
    if len(found) > 1:
        shown = listing([files[0] for files in found], 20)
        cure = "Name one, or pass a list of the files that belong together."
        cause = f"the folder holds several checkpoints: {shown}. {cure}"
        raise bad_file(folder.name, cause, Fault.NOT_DAMAGE)
    return Choice(found[0], note=_of_hidden_step(folder, names, found[0][0]))


def _of_hidden_step(folder: Folder, names: list[str], chosen: str) -> str:
    """A model that was exported into DeepSpeed's run may be older than its latest step."""
    if "latest" not in names or "trainer_state.json" in names:  # the Trainer saves both at once
        return ""
    step = folder.text_of("latest")
    if step not in folder.subfolders():
        return ""
    return (
        f"{quote(chosen)} is read, which may be older than the run's latest step, {quote(step)}; "
        "for that, name its subfolder."
    )


def _latest_step(folder: Folder, names: list[str], format: Format | None) -> Choice | None:
    for kind in formats.DISTRIBUTED:
        step = kind.step_in(names, folder) if format is None or format.name == kind.name else None
        if step is None or not is_plain(step):
            continue
        inner = folder.names_in(step)
        if not inner:
            cause = f"Its latest step, {quote(step)}, is missing; name another of its subfolders"
            raise MissingShardError(errno.ENOENT, cause, folder.name)
        if files := kind.own_files(sorted(inner)):
            if files[0] not in inner:
                raise _no_metadata(folder, f"{step}/{files[0]}")
            return Choice(files[:1], kind, step)
    return None


def is_plain(name: str) -> bool:
    """Whether a name is neither hidden nor a path. A server's listing could name anything."""
    return name[:1] not in ("", ".") and name != "__pycache__" and not re.search(r"[/\\\0]", name)


def every_checkpoint(names: list[str]) -> list[Choice]:
    """All that the names show: those of ranks, then those with an index, then the rest."""
    found = []
    for kind in formats.DISTRIBUTED:
        if rank_files := kind.own_files(names):
            found.append(Choice(rank_files, kind))
            names = sorted(set(names).difference(rank_files))
    visible = [name for name in names if not name.startswith(".")]
    others = [checkpoint.files for checkpoint in _checkpoints(visible)]
    others += _by_rare_suffix(visible, None)
    others.sort(key=lambda files: not shard_index.is_index(files[0]))
    return found + [Choice(files) for files in others]


def _by_rare_suffix(names: list[str], format: Format | None) -> list[list[str]]:
    """A file for each checkpoint with a rare suffix: the first, if they are numbered."""
    kinds = [kind for kind in formats.ALL if format in (None, kind)]
    suffixes = tuple(suffix for kind in kinds for suffix in kind.rare_suffixes)
    firsts: dict[object, str] = {}
    for name in reversed(names):
        if name.endswith(suffixes):
            firsts[shard_index.shard_of(name) or name] = name
    return [[name] for name in reversed(firsts.values())]


def _by_content(folder: Folder, names: list[str], format: Format | None) -> Choice:
    """Choose files that hold a tensor each, or raise that the folder has no checkpoint."""
    start_of = functools.cache(folder.start_of)
    kinds = formats.ALL if format is None else [format]
    for kind in kinds:
        is_likely = format is not None or kind.loose_files(names[:_SAMPLED_FILES], start_of)
        if is_likely and (loose := kind.loose_files(names, start_of)):
            return Choice(loose, kind)
    cause = f"No checkpoint in this folder, which holds {listing(names) or 'no file'}"
    subfolders = sorted(name for name in folder.subfolders() if not name.startswith("."))
    if any(map(_STEP.fullmatch, subfolders)):
        cause += "; it is a run, whose steps `tensorhaul steps` lists"
    if subfolders:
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
    found = _checkpoints(names)
    if format is not None:
        found = [checkpoint for checkpoint in found if checkpoint.format is format]
    found = _preferring(found, lambda checkpoint: not checkpoint.is_extra)
    found = _preferring(found, lambda checkpoint: checkpoint.format.is_trusted)
    if any(_STANDARD.fullmatch(checkpoint.single) for checkpoint in found):
        found = [checkpoint for checkpoint in found if not _SECONDARY.fullmatch(checkpoint.single)]
    chosen = [checkpoint.files for checkpoint in found]
    if len(chosen) > 1:
        return _without_indexed(chosen, shards)
    return chosen


def _preferring(
    checkpoints: list[_Checkpoint], is_preferred: Callable[[_Checkpoint], bool]
) -> list[_Checkpoint]:
    """The preferred ones, or all if there is none."""
    return list(filter(is_preferred, checkpoints)) or checkpoints


def _without_indexed(checkpoints: list[list[str]], shards: ReadIndex) -> list[list[str]]:
    """Leave out those whose files are only the shards of another one's index."""
    indexed: set[str] = set()
    for files in checkpoints:
        if shard_index.is_index(files[0]):
            indexed.update(shards(files[0]))
    return [files for files in checkpoints if indexed.isdisjoint(files)]


def variant_files(names: list[str], variant: str) -> list[str]:
    """Those of the names that belong to a variant, such as `model.fp16.safetensors`."""
    label = re.compile(rf"(?s)[^.]+\.{re.escape(variant)}\.\w+")
    numbered = re.compile(rf"(?s)[^.]+-\d+-of-\d+\.{re.escape(variant)}\.\w+")
    found = [files for _, single, files in _checkpoints(names) if label.fullmatch(single)]
    return [name for files in found for name in files if not numbered.fullmatch(name)]


def _checkpoints(names: list[str]) -> list[_Checkpoint]:
    """Every checkpoint among the names: a single file, else its index, else numbered shards."""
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
    expected = (shard_index.sibling_shard(example, first + offset) for offset in range(count))
    return sorted({*shards, *expected}, key=shard_index.shard_order)
