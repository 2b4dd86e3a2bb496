"""Opens one file, and reads its table."""

import enum
import errno
from collections.abc import Callable, Iterable, Mapping, Sequence

import msgspec

from tensorhaul._catalog.catalog import OpenFile
from tensorhaul._common.runtime.threads import for_each
from tensorhaul._common.text.errors import MissingShardError
from tensorhaul._common.text.messages import printable, quote, warn
from tensorhaul._formats import registry as formats
from tensorhaul._formats.base import Context, Format
from tensorhaul._storage.base import Store
from tensorhaul._storage.folder import Folder
from tensorhaul._storage.urls import is_url

_NO_CONTEXT = Context()


def missing_shard(source: str, error: FileNotFoundError) -> MissingShardError:
    cause = f"A shard of {printable(source)} is missing; download or copy it"
    return MissingShardError(errno.ENOENT, cause, error.filename)


class Wants(enum.IntEnum):
    """What is to be opened of a folder that holds a run's state in several files."""

    MODEL = 0
    STATE = 1  # all of it, unless the folder has the model as a checkpoint by itself
    STATE_BESIDE_THE_MODEL = 2  # all of it, even then


class Hints(msgspec.Struct, frozen=True):
    """The caller's `format=` and `names=`, and what else it needs of the opening."""

    format: Format | None = None
    names: Sequence[str] | None = None
    # The names whose shards are opened along with a selected name's.
    companions: Callable[[str], Iterable[str]] = lambda name: ()
    drops_trailing: bool = False
    variant: str | None = None
    wants: Wants = Wants.MODEL


AS_SAFETENSORS = Hints(formats.by_name("safetensors"))


def read_table(
    store: Store,
    hints: Hints,
    folder: Folder | None = None,
    name: str = "",
    format: Format | None = None,
) -> OpenFile:
    """Parse one file, and close its store if that fails.

    `name` is the file's within `folder`, which may have shown the `format`.
    """
    siblings = None
    try:
        is_guessed = False
        if format is None:
            format, is_guessed = _format_of(store, hints, folder, name)
        if hints.names is not None and not format.takes_names:
            raise ValueError(f"names= is for pdiparams files; {format.name} files have their own")
        if format.has_header and not hints.drops_trailing:
            table = format.parse(store, _NO_CONTEXT)
        else:
            store = store.spooled()
            if folder is not None:
                siblings = FolderSiblings(folder)
            context = Context(
                names=hints.names,
                folder=siblings,
                file=name,
                is_guessed=is_guessed,
                drops_trailing=hints.drops_trailing,
                with_state=hints.wants is not Wants.MODEL,
            )
            table = format.parse(store, context)
    except BaseException as error:
        store.close()
        if isinstance(error, MemoryError):
            error.add_note(f"{printable(store.name)}: listing it needs more memory than is allowed")
        raise
    parts = () if siblings is None else tuple(siblings.opened)
    place = None if folder is None else (folder, name)
    return OpenFile(store.sized(table.size), table, format, parts, place=place)


def _format_of(store: Store, hints: Hints, folder: Folder | None, name: str) -> tuple[Format, bool]:
    """The format, and whether only the content speaks for it."""
    named = formats.for_file(name or store.name, hints.format)
    promised = formats.by_suffix(name or store.name)
    if hints.format is not None or (promised is not None and promised.is_trusted):
        return named, False
    found = formats.by_content(store)
    if folder is not None and found is not None and not found.has_header:
        found = formats.described_by(name) or found
    if found is None:
        return named, False
    return found, found is not promised


class FolderSiblings:
    """A folder as a format's `Siblings`. `opened` has the parts that are to be closed later."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.name = folder.name
        self.names = folder.names
        self.storage_options = folder.storage_options
        self.threads = folder.threads
        self.opened: list[Store] = []

    def find(self, name: str) -> Store | None:
        try:
            return self._folder.open(name)
        except (FileNotFoundError, IsADirectoryError):
            return None
        except PermissionError:
            if not is_url(self._folder.name):
                raise
            # A link that is signed for one file opens no other.
            warn(f"the server refuses {quote(name)}, so no names come from it")
            return None

    def parts(self, names: Sequence[str]) -> Mapping[str, Store | OSError]:
        found: dict[str, Store | OSError] = {}

        def open_one(name: str) -> None:
            try:
                store = self._folder.open(name).spooled()
            except FileNotFoundError as error:
                found[name] = missing_shard(self._folder.name, error)
            else:
                found[name] = store
                store.share_descriptors(len(names))
                self.opened.append(store)

        for_each(names, lambda: open_one, self.threads())
        return {name: found[name] for name in names}
