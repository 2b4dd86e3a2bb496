"""Opens a folder, an index or numbered shards as one version of one checkpoint."""

import contextlib
import errno
import time
from collections import defaultdict
from collections.abc import Sequence

from tensorhaul._catalog.catalog import OpenFile
from tensorhaul._catalog.discovery import discover
from tensorhaul._catalog.files import Hints, read_table
from tensorhaul._common.errors import FormatError
from tensorhaul._common.messages import listing, printable, quote
from tensorhaul._common.patterns import Select, selected
from tensorhaul._common.threads import for_each
from tensorhaul._formats import shard_index
from tensorhaul._formats.base import bad_file
from tensorhaul._storage.base import Store
from tensorhaul._storage.folder import Folder

_ATTEMPTS = 50


class MissingShardError(FileNotFoundError):
    pass


def open_folder(folder: Folder, entry: str | None, hints: Hints, select: Select) -> list[OpenFile]:
    """`entry` names the index; None leaves the choice to the folder's content.

    A save may replace the checkpoint meanwhile. It changes the index before any shard, so the
    files are of one version if the choice and the index are the same after opening as before.
    """

    def choose() -> list[str]:
        if entry is not None:
            return [entry]
        return discover(
            folder.name, folder.names(), hints.format, lambda name: indexed_files(folder, name)
        )

    for attempt in range(_ATTEMPTS):
        stamp, index, chosen = folder.stamp(), None, None
        try:
            chosen = choose()
            if len(chosen) == 1 and shard_index.is_index(chosen[0]):
                index = folder.open(chosen[0])
                if entry is not None and shard_index.holds_data(index):
                    store, index = index, None
                    return [read_table(store, hints, folder, entry)]
                files = _open_indexed(folder, index, hints, select)
            else:
                files = _open_all(folder, chosen, hints, folder.name)
            if (index is None or index.is_current()) and (stamp is None or choose() == chosen):
                return files
        except (FormatError, FileNotFoundError):
            if folder.stamp() == stamp and (index is None or index.is_current()):
                raise
        finally:
            if index is not None:
                index.close()
        time.sleep(attempt / 1000)
    raise OSError(errno.EBUSY, "The checkpoint keeps being replaced; try again", folder.name)


def indexed_files(folder: Folder, name: str) -> set[str]:
    with contextlib.closing(folder.open(name)) as store:
        return set(shard_index.parse(store).files.values())


def _open_indexed(folder: Folder, store: Store, hints: Hints, select: Select) -> list[OpenFile]:
    index = shard_index.parse(store)
    listed: dict[str, set[str]] = defaultdict(set)
    for name, shard in index.files.items():
        listed[shard].add(name)
    needed = sorted(listed, key=shard_index.shard_order)
    if select is not None:
        names = selected(select, index.files | dict.fromkeys(index.aliases, ""), store.name)
        names += [
            other for name in names for other in hints.companions(name) if other in index.files
        ]
        if all(name in index.files for name in names):  # an alias may be recorded in any shard
            needed = sorted({index.files[name] for name in names}, key=shard_index.shard_order)
    files = _open_all(folder, needed, hints, store.name)
    for shard, file in zip(needed, files, strict=True):
        if absent := listed[shard].difference(file.table.tensors):
            cause = f"it puts {listing(sorted(absent))} in {quote(shard)}, which has no such tensor"
        elif extra := [name for name in file.table.tensors if name not in listed[shard]]:
            other = index.files.get(extra[0])
            cause = f"{quote(shard)} holds {listing(extra)}, which the index " + (
                "does not list" if other is None else f"puts in {quote(other)}"
            )
        else:
            continue
        cure = "Correct the index, download the checkpoint again, or pass a list of the shards."
        raise bad_file(store.name, f"the index disagrees with its shards: {cause}. {cure}")
    return files


def _open_all(folder: Folder, names: Sequence[str], hints: Hints, source: str) -> list[OpenFile]:
    files: dict[str, OpenFile] = {}

    def open_one(name: str) -> None:
        try:
            files[name] = read_table(folder.open(name), hints, folder, name)
        except FileNotFoundError as error:
            cause = f"A shard of {printable(source)} is missing; download or copy it"
            raise MissingShardError(errno.ENOENT, cause, error.filename) from None
        files[name].store.share_descriptors(len(names))

    for_each(names, lambda: open_one, folder.threads() if len(names) > 1 else 1)
    return [files[name] for name in names]
