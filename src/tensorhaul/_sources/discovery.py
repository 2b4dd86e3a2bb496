"""Which of a folder's files are its checkpoint."""

import errno
from collections.abc import Callable, Iterable

from tensorhaul import _formats
from tensorhaul._formats import shard_index
from tensorhaul._formats.base import bad_file
from tensorhaul._text import listing

# What training leaves beside the weights in the older formats.
_NOT_WEIGHTS = ("training_args", "optimizer", "scheduler", "rng_state", "scaler")


def discover(
    folder: str, names: Iterable[str], format: str | None, shards: Callable[[str], Iterable[str]]
) -> list[str]:
    """One index, one file, or a full set of numbered shards. `shards` reads an index.

    As in transformers, safetensors wins over other formats, and a file over its own index.
    """
    names = sorted(name for name in names if not name.startswith("."))
    found: dict[str, dict[str, list[str]]] = {}  # by format, then by the single file's name
    for name in names:
        single = shard_index.indexed_name(name)
        if (kind := _formats.by_suffix(single or name)) and not shard_index.shard_of(name):
            group = found.setdefault(kind, {})
            group[single or name] = [single if single in names else name]
    numbered: dict[str, list[str]] = {}
    expected: dict[str, tuple[str, int]] = {}
    for name in names:
        if (shard := shard_index.shard_of(name)) and (kind := _formats.by_suffix(name)):
            single, count = shard
            group = found.setdefault(kind, {})
            if single not in group:
                key = f"{single} in {count} shards"
                numbered.setdefault(key, []).append(name)
                group[key] = numbered[key]
                expected[key] = single, count
    for key, (single, count) in expected.items():
        # Some writers count from 0. What is missing is named, so that opening it says so.
        first = int(shard_index.shard_name(single, 0, count) not in numbered[key])
        names_due = (shard_index.shard_name(single, i + first, count) for i in range(count))
        numbered[key][:] = sorted({*numbered[key], *names_due})

    if format is not None or _formats.SAFETENSORS in found:
        candidates = list(found.get(format or _formats.SAFETENSORS, {}).values())
    else:
        candidates = [files for group in found.values() for files in group.values()]
        candidates = [c for c in candidates if not _is_extra(c[0])] or candidates
    if len(candidates) > 1:
        indexes = [files[0] for files in candidates if shard_index.is_index(files[0])]
        claimed = {shard for index in indexes for shard in shards(index)}
        candidates = [files for files in candidates if claimed.isdisjoint(files)]
    if not candidates and format == _formats.PDIPARAMS:  # a file for each variable
        variables = list(filter(_formats.module(format).is_variable, names))
        candidates = [variables] if variables else []
    if not candidates:
        cause = f"No checkpoint in this folder, which holds {listing(names) or 'no such file'}"
        raise FileNotFoundError(errno.ENOENT, cause, folder)
    if len(candidates) > 1:
        shown = listing([files[0] for files in candidates], 20)
        cure = "Name one, or pass a list of the files that belong together."
        raise bad_file(
            folder, f"the folder holds several checkpoints: {shown}. {cure}", "not damage"
        )
    return candidates[0]


def _is_extra(name: str) -> bool:
    return name.startswith(_NOT_WEIGHTS) or name.endswith(".pdopt")
