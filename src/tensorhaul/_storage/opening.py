"""Picks the store for a source, and the sink for a target."""

import errno
import io
import mmap
import os
import stat
from typing import Any

from tensorhaul._storage.base import Store
from tensorhaul._storage.buffer import BufferStore
from tensorhaul._storage.local import local_store
from tensorhaul._storage.local.disk import status_of
from tensorhaul._storage.sinks import Sink, StreamSink
from tensorhaul._storage.streams import PipeStore, SeekableStore
from tensorhaul._storage.urls import local_path


def as_path(source: object) -> str | None:
    """The path that `source` names. `bytes` are a file's content, not its name."""
    if isinstance(source, str):
        return local_path(source)
    return os.fsdecode(source) if isinstance(source, os.PathLike) else None


def object_name(file: object) -> str:
    name = getattr(file, "name", None)
    return name if isinstance(name, str) and name else f"<{type(file).__name__}>"


def open_path(path: str) -> Store:
    descriptor = local_store.open_descriptor(path)
    status = os.fstat(descriptor.number)
    if stat.S_ISREG(status.st_mode):
        store = local_store.LocalStore(descriptor, path, status)
        store.hold_back_read_ahead()
        return store
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    return PipeStore(io.FileIO(os.dup(descriptor.number)), path, owned=True)


def open_object(source: Any, suffix: str = "") -> Store:
    """A store for a buffer or a file object. `suffix` keeps the names in a list distinct."""
    name = object_name(source) + suffix
    if isinstance(source, io.TextIOBase):
        raise TypeError(f"{name} gives text; open it in binary mode, 'rb'")
    is_file = hasattr(source, "read") or hasattr(source, "readinto")
    if isinstance(source, mmap.mmap) or not is_file:
        try:
            return BufferStore(source, name)
        except TypeError:
            raise TypeError(
                "a source is a path, a list of paths, a bytes-like object or a binary file, "
                f"not {type(source).__name__}"
            ) from None
    can_seek = source.seekable() if hasattr(source, "seekable") else hasattr(source, "seek")
    if not can_seek:
        return PipeStore(source, name)
    return _by_descriptor(source, name) or SeekableStore(source, name)


def _by_descriptor(source: Any, name: str) -> Store | None:
    """A store on a file object's descriptor, if that is a regular file with the same bytes."""
    # Exact types only: a wrapper such as GzipFile has the descriptor of other bytes.
    raw = source.raw if type(source) in (io.BufferedReader, io.BufferedRandom) else source
    if type(raw) is not io.FileIO or source.tell() != 0 or not hasattr(os, "preadv"):
        return None
    source.flush()
    status = os.fstat(raw.fileno())
    if not stat.S_ISREG(status.st_mode):
        return None
    descriptor = local_store.Descriptor(os.dup(raw.fileno()))
    return local_store.LocalStore(descriptor, name, status)


def check_target(target: object) -> str:
    """The name of a path or a writable binary file."""
    path = as_path(target)
    if path == "":
        raise ValueError("the target is an empty path; name a file or a folder")
    if path is not None:
        return path
    if isinstance(target, io.TextIOBase):
        raise TypeError(f"{object_name(target)} takes text; open it in binary mode, 'wb'")
    if not hasattr(target, "write"):
        raise TypeError(f"a target is a path or a binary file, not {type(target).__name__}")
    return object_name(target)


def is_special(path: str) -> bool:
    """Whether it is a pipe or a device, which is written through and not replaced."""
    status = status_of(path)
    if status is None or stat.S_ISDIR(status.st_mode):
        return False
    if not stat.S_ISREG(status.st_mode):
        return True
    # /dev/fd/N may lead to a file that has no name to replace.
    return os.path.islink(path) and status_of(os.path.realpath(path)) is None


def open_stream(target: object) -> Sink:
    path = as_path(target)
    if path is None:
        return StreamSink(target, object_name(target))
    return StreamSink(io.FileIO(path, "w"), path, owned=True)
