"""Opens a folder, an index or numbered shards as one version of one checkpoint."""

import contextlib
import errno
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from tensorhaul._catalog.catalog import OpenFile
from tensorhaul._catalog.discovery import Choice, candidates, discover, variant_files
from tensorhaul._catalog.files import Hints, Wants, missing_shard, read_table
from tensorhaul._common.runtime.threads import for_each
from tensorhaul._common.text.errors import FormatError, MissingShardError, UnsupportedError
from tensorhaul._common.text.messages import listing, printable, quote
from tensorhaul._common.text.patterns import Select, selected
from tensorhaul._formats import annotations, shard_index
from tensorhaul._formats.base import Format, bad_file, damaged_tensor
from tensorhaul._storage.base import Store
from tensorhaul._storage.folder import Folder

_ATTEMPTS = 50


def open_folder(
    folder: Folder, entries: list[str] | None, hints: Hints, select: Select
) -> list[OpenFile]:
    """Open the files of a folder's checkpoint.

    `entries` names the index, or the files; None leaves the choice to the folder's content.

    A save may replace the checkpoint meanwhile. It changes the index before any shard, so the
    files are of one version if the choice and the index are the same after opening as before.
    """

    def choose() -> Choice:
        if entries is not None:
            return Choice(entries)
        if files := variant_in(folder, hints.variant, hints.format):
            return Choice(files)
        prefers_state = hints.wants is Wants.STATE_BESIDE_THE_MODEL
        return discover(
            folder, hints.format, lambda name: indexed_files(folder, name), prefers_state
        )

    for attempt in range(_ATTEMPTS):
        stamp = folder.stamp()
        index = None
        try:
            chosen = choose()
            if len(chosen.files) == 1 and shard_index.is_index(chosen.files[0]):
                index = folder.open(chosen.files[0])
                if entries is not None and shard_index.holds_data(index):
                    store = index
                    index = None  # so that it stays open
                    return [read_table(store, hints, folder, entries[0])]
                files = _open_indexed(folder, index, hints, select)
            else:
                inner = folder.subfolder(chosen.step) if chosen.step else None
                files = _open_all(inner or folder, chosen.files, hints, folder.name, chosen.format)
            if (index is None or index.is_current()) and (stamp is None or choose() == chosen):
                return _with_note(files, chosen.note)
        except (FormatError, FileNotFoundError):
            if folder.stamp() == stamp and (index is None or index.is_current()):
                raise
        finally:
            if index is not None:
                index.close()
        time.sleep(attempt / 1000)
    raise OSError(errno.EBUSY, "The checkpoint keeps being replaced; try again", folder.name)


def _with_note(files: list[OpenFile], note: str) -> list[OpenFile]:
    if not (files and note):
        return files
    table = msgspec.structs.replace(files[0].table, notes=[*files[0].table.notes, note])
    return [msgspec.structs.replace(files[0], table=table), *files[1:]]


def variant_in(folder: Folder, variant: str | None, format: Format | None) -> list[str]:
    """The files to open for a variant such as "fp16". Empty if the folder has none."""
    if variant is None:
        return []
    names = variant_files(sorted(folder.contents()[0]), variant)
    found = candidates(names, format, lambda name: indexed_files(folder, name))
    return found[0] if found else []


def indexed_files(folder: Folder, name: str) -> set[str]:
    with contextlib.closing(folder.open(name)) as store:
        return set(shard_index.parse(store).files.values())


def _open_indexed(folder: Folder, store: Store, hints: Hints, select: Select) -> list[OpenFile]:
    index = shard_index.parse(store)
    if index.delta_encoding:
        raise UnsupportedError(
            f"{printable(store.name)}: it lists weight deltas (its delta_encoding is "
            f"{quote(index.delta_encoding)}), which are changes to another checkpoint and not "
            "weights; apply them with the trainer that wrote them, or pass a list of the shards "
            "to get their bytes"
        )
    listed: dict[str, set[str]] = defaultdict(set)
    for name, shard in index.files.items():
        listed[shard].add(name)
    needed = sorted(listed, key=shard_index.shard_order)
    if select is not None:
        shards = _shards_of_selection(index, select, hints, store.name)
        needed = [shard for shard in needed if shard in shards]
    try:
        files = _open_all(folder, needed, hints, store.name)
    except MissingShardError as error:
        raise _stale_index(folder, store.name, listed) or error from None
    if len(needed) < len(listed):
        files = [msgspec.structs.replace(file, has_unopened_siblings=True) for file in files]
    return [
        _as_indexed(file, shard, listed[shard], index.files, store.name)
        for shard, file in zip(needed, files, strict=True)
    ]


def _shards_of_selection(
    index: shard_index.Index, select: Select, hints: Hints, source: str
) -> set[str]:
    """The shards that hold the selected tensors and their companions."""
    names = selected(select, index.files | dict.fromkeys(index.aliases, ""), source)
    names += [other for name in names for other in hints.companions(name) if other in index.files]
    if any(name not in index.files for name in names):  # an alias may be recorded in any shard
        return set(index.files.values())
    return {index.files[name] for name in names}


def _stale_index(folder: Folder, index: str, shards: Iterable[str]) -> Exception | None:
    """The error for a folder that has a full set of shards in the place of the index's."""
    expected = {shard for name in shards if (shard := shard_index.shard_of(name))}
    present: dict[tuple[str, int], list[str]] = defaultdict(list)
    for name in folder.names():
        if shard := shard_index.shard_of(name):
            present[shard].append(name)
    for (single, count), files in present.items():
        indexed_count = next((total for name, total in expected if name == single), count)
        if len(files) == count and count != indexed_count:
            cause = (
                f"The index is stale: it names {indexed_count} shards, and the folder has a full "
                f"set of {count}, from {quote(min(files))} on. Remove the index to load those"
            )
            return MissingShardError(errno.ENOENT, cause, index)
    return None


def _as_indexed(
    file: OpenFile, shard: str, listed: set[str], index: Mapping[str, str], source: str
) -> OpenFile:
    """A shard with just the tensors that the index puts in it."""
    stored = file.table.tensors
    faults = list(file.table.faults)
    if len(listed) == len(stored) and listed.issuperset(stored):
        return file
    tensors = {name: tensor for name, tensor in stored.items() if name in listed}
    if extra := [name for name in stored if name not in listed]:
        other = index.get(extra[0])
        verdict = "does not list" if other is None else f"puts in {quote(other)}"
        faults.append(
            f"{quote(shard)} holds {listing(extra)}, which the index {verdict}, "
            "so that is left out."
        )
    for name in sorted(listed.difference(stored)):
        cause = f"it puts {quote(name)} in {quote(shard)}, which has no such tensor"
        cure = "Correct the index, select the other tensors, or pass a list of the shards."
        error = bad_file(source, f"the index disagrees with its shards: {cause}. {cure}")
        tensors[name] = damaged_tensor(name, "missing", (), file.store.name, error)
    table = msgspec.structs.replace(file.table, faults=faults)
    return msgspec.structs.replace(file, table=table, indexed=tensors)


def _open_all(
    folder: Folder, names: Sequence[str], hints: Hints, source: str, format: Format | None = None
) -> list[OpenFile]:
    files: dict[str, OpenFile] = {}

    def open_one(name: str) -> None:
        try:
            store = folder.open(name)
        except FileNotFoundError as error:
            raise missing_shard(source, error) from None
        files[name] = read_table(store, hints, folder, name, format)
        files[name].store.share_descriptors(len(names))

    for_each(names, lambda: open_one, folder.threads() if len(names) > 1 else 1)
    steps = {(file.table.metadata or {}).get(annotations.STEP) for file in files.values()}
    if len(steps) > 1:
        raise bad_file(source, "its shards are of different steps or saves. Get it again.")
    return [files[name] for name in names]
