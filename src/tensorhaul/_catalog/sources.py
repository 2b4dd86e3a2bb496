"""From whatever names a checkpoint to an open catalog."""

import functools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import msgspec

from tensorhaul._catalog import paddle_steps
from tensorhaul._catalog.catalog import Catalog, OpenFile
from tensorhaul._catalog.files import Hints, Wants, read_table
from tensorhaul._catalog.run_files import with_run_files
from tensorhaul._catalog.shards import open_folder
from tensorhaul._common.runtime.threads import for_each
from tensorhaul._common.text.errors import MissingShardError
from tensorhaul._common.text.messages import quote
from tensorhaul._common.text.patterns import Select
from tensorhaul._formats import registry as formats
from tensorhaul._formats import shard_index
from tensorhaul._storage import opening, pending
from tensorhaul._storage.folder import Folder, locate
from tensorhaul._storage.urls import is_url


class Entries(NamedTuple):
    """A source: an index, or the files of one checkpoint, in a folder that is open already."""

    folder: Folder
    names: list[str]


def open_catalog(
    source: object,
    format: str | None,
    *,
    names: Iterable[str] | None = None,
    variant: str | None = None,
    select: Select = None,
    one_pass: bool = False,
    companions: Callable[[str], Iterable[str]] = lambda name: (),
    drops_trailing: bool = False,
    wants: Wants = Wants.MODEL,
) -> Catalog:
    """Open a checkpoint. With `select`, shards that hold none of it may stay unopened.

    `one_pass` says that the catalog is for a single read, which may spare streams a copy.
    """
    listed = None if names is None else _checked(names)
    hints = Hints(
        format=formats.by_name(format),
        names=listed,
        companions=companions,
        drops_trailing=drops_trailing,
        variant=variant,
        wants=wants,
    )
    if isinstance(source, Folder):
        name = source.name
        files = open_folder(source, None, hints, select)
    elif isinstance(source, Entries):
        name = source.folder.name
        files = open_folder(source.folder, source.names, hints, select)
    elif isinstance(source, list | tuple):
        name, files = _open_list(source, hints)
    else:
        name, files = _open(source, hints, select)
    if files and len(files) < files[0].table.splits:
        files = _with_other_splits(files, hints, is_listed=isinstance(source, list | tuple))
    return Catalog(name, files, one_pass=one_pass)


def _with_other_splits(files: list[OpenFile], hints: Hints, is_listed: bool) -> list[OpenFile]:
    """Open all the files that the first says its checkpoint has, or else note their absence."""
    first = files[0]
    count = first.table.splits
    folder, name = first.place or (None, "")
    numbered = shard_index.shard_of(name)
    if is_listed or folder is None or numbered is None or numbered[1] != count:
        fault = f"it is one of {count} files; for the others' tensors, pass a list of them all."
        table = msgspec.structs.replace(first.table, faults=[fault])
        return [msgspec.structs.replace(first, table=table), *files[1:]]
    first.store.close()
    names = [shard_index.shard_name(numbered[0], n, count) for n in range(1, count + 1)]
    return open_folder(folder, names, hints, None)


def _checked(names: Iterable[str]) -> list[str]:
    listed = list(names)
    if isinstance(names, str) or not all(isinstance(name, str) for name in listed):
        raise TypeError("names is a list of strings, one for each of the file's tensors")
    if len(set(listed)) < len(listed):
        raise ValueError("names has a duplicate; give each tensor its own")
    return listed


def _open_list(sources: Sequence[object], hints: Hints) -> tuple[str, list[OpenFile]]:
    if not sources:
        raise ValueError("the list of sources is empty; if a glob made it, check its pattern")
    opened: dict[int, list[OpenFile]] = {}

    def open_one(number: int) -> None:
        _, opened[number] = _open(
            sources[number], hints, select=None, suffix=f" (source {number + 1})"
        )
        for file in opened[number]:
            file.store.share_descriptors(len(sources))

    for number, source in enumerate(sources):
        if not is_url(source):  # a file object may belong to this thread
            open_one(number)
    for_each([n for n in range(len(sources)) if n not in opened], lambda: open_one, 32)
    files: dict[str, OpenFile] = {}
    for number in range(len(sources)):
        for file in opened[number]:
            if files.setdefault(file.store.name, file) is not file:
                raise ValueError(f"the list of sources has {quote(file.store.name)} twice")
    name = next(iter(files), "")
    if len(files) > 1:
        name += f" and {len(files) - 1} more"
    return name, _joined_if_of_ranks(list(files.values()))


def _joined_if_of_ranks(files: list[OpenFile]) -> list[OpenFile]:
    """Files that each hold one rank's pieces of the same tensors count as one."""
    first, *others = files
    if not others or not all(file.table.pieces and file.format is first.format for file in files):
        return files
    table = first.format.joined({file.store.name: file.table for file in files})
    return [msgspec.structs.replace(first, table=table, parts=tuple(f.store for f in others))]


def _open(
    source: object, hints: Hints, select: Select, suffix: str = ""
) -> tuple[str, list[OpenFile]]:
    """Open a path, a URL, a buffer or a file object. Returns its name to show, and its files."""
    path = opening.as_path(source)
    if path is None:
        store = opening.open_object(source, suffix)
        return store.name, [read_table(store, hints, None, opening.object_name(source))]
    pending.wait_to_read(path)
    shown, parent, name = locate(path)
    try:
        if shard_index.is_index(name):
            return shown, open_folder(parent, [name], hints, select)
        return shown, [read_table(parent.open(name), hints, parent, name)]
    except MissingShardError:
        raise
    except (IsADirectoryError, PermissionError, FileNotFoundError) as error:
        folder, entries = _in_place_of_file(path, parent, name, error)
    if entries is None and hints.wants is not Wants.MODEL:
        open_files = functools.partial(open_folder, hints=hints, select=None)
        if paddle_steps.is_a_step(folder):
            return shown, paddle_steps.as_one_state(folder, open_files)
        if hints.wants is Wants.STATE_BESIDE_THE_MODEL:
            return shown, with_run_files(folder, open_files)
    return shown, open_folder(folder, entries, hints, select)


def _in_place_of_file(
    path: str, parent: Folder, name: str, error: OSError
) -> tuple[Folder, list[str] | None]:
    """What a path means that did not open as a file: an index beside it, or a folder.

    Returns the arguments for `open_folder`. If it means neither, `error` is raised.
    """
    single = shard_index.indexed_name(name) or name
    has_suffix = formats.by_suffix(single) is not None
    folder = parent.subfolder(name)
    may_be_absent = isinstance(error, FileNotFoundError) or is_url(path)  # servers say 403
    if may_be_absent and has_suffix:
        # A save with `max_shard_size` to this name leaves an index in its place.
        for index in shard_index.index_names(single):
            if index != name and parent.has(index):
                return parent, [index]
        raise error
    if folder is None:
        if isinstance(error, FileNotFoundError) and _is_like_a_repository(path):
            cause = f"{error.strerror}; for a model on the Hub, write hf://{path}"
            raise FileNotFoundError(error.errno, cause, error.filename) from None
        raise error
    if is_url(path) and name and not folder.names():
        raise error  # on a server, only a failed request tells a folder from a file
    return folder, None


def _is_like_a_repository(path: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path) is not None and not os.path.lexists(path)
