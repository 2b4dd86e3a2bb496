"""Opens one file, and reads its table."""

import os
from collections.abc import Callable, Iterable, Sequence

import msgspec

from tensorhaul._catalog.catalog import OpenFile
from tensorhaul._common.messages import printable, quote, warn
from tensorhaul._formats import registry as formats
from tensorhaul._formats.base import Context, Format
from tensorhaul._storage.base import Store
from tensorhaul._storage.folder import Folder, is_url

_NO_CONTEXT = Context()


class Hints(msgspec.Struct, frozen=True):
    """The caller's `format=` and `names=`."""

    format: Format | None = None
    names: Sequence[str] | None = None
    # The names whose shards are opened along with a selected name's.
    companions: Callable[[str], Iterable[str]] = lambda name: ()


AS_SAFETENSORS = Hints(formats.by_name("safetensors"))


def read_table(
    store: Store, hints: Hints, folder: Folder | None = None, name: str = ""
) -> OpenFile:
    """`name` is the file's within `folder`. Closes the store if it fails."""
    try:
        format = formats.for_file(name or store.name, hints.format)
        if hints.names is not None and not format.takes_names:
            raise ValueError(f"names= is for pdiparams files; {format.name} files have their own")
        if format.has_header:
            table = format.parse(store, _NO_CONTEXT)
        else:
            store = store.spooled()
            table = format.parse(store, context_of(folder, name, hints.names))
    except BaseException as error:
        store.close()
        if isinstance(error, MemoryError):
            error.add_note(f"{printable(store.name)}: listing it needs more memory than is allowed")
        raise
    return OpenFile(store.sized(table.size), table, format)


def context_of(folder: Folder | None, name: str, names: Sequence[str] | None = None) -> Context:
    def beside(suffix: str) -> Store | None:
        stem, own = os.path.splitext(name)
        if folder is None or formats.by_suffix(own) is None:
            return None
        try:
            return folder.open(stem + suffix)
        except FileNotFoundError:
            return None
        except PermissionError:
            if not is_url(folder.name):
                raise
            # A link that is signed for one file opens no other.
            warn(f"the server refuses {quote(stem + suffix)}, so no names come from it")
            return None

    return Context(names, beside, folder is not None)
