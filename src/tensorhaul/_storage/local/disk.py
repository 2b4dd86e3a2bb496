"""Steps on a local file system that commits are made of: locks, links, modes and syncs."""

import contextlib
import errno
import os
import stat
import sys
import threading
from collections.abc import Iterator

from tensorhaul._common.text.messages import Advice
from tensorhaul._storage.base import with_filename
from tensorhaul._storage.local.local_store import Descriptor

if sys.platform != "win32":
    import fcntl


_MOST_LINKS = 40
# The folders whose lock a thread has or is waiting for, by process, thread, device and inode.
_turns: dict[tuple[int, ...], Descriptor] = {}


def status_of(path: str, follow: bool = True) -> os.stat_result | None:
    """None if there is no such file. Unlike `os.path.exists`, it takes no failure for that."""
    try:
        return os.stat(path, follow_symlinks=follow)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR):
            return None
        raise


def is_taken(path: str) -> bool:
    """Whether a file or a link has this name. A folder does not count."""
    try:
        status = status_of(path, follow=False)
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        return False
    return status is not None and not stat.S_ISDIR(status.st_mode)


def make_folder(path: str) -> str:
    """Make it if need be, and give its name without links, which may be moved meanwhile."""
    if status_of(path) is None:
        os.makedirs(path, exist_ok=True)
    return os.path.realpath(path, strict=True)


def file_to_replace(path: str) -> str:
    """Where a write to `path` goes, in a folder that now exists.

    That is a link's target, unless it is no plain file, or other snapshots of a Hub cache share it.
    """
    for _ in range(_MOST_LINKS):
        folder, name = os.path.split(path)
        folder = make_folder(folder)
        path = os.path.join(folder, name)
        status = status_of(path, follow=False)
        if status is None or not stat.S_ISLNK(status.st_mode):
            return path
        target = os.path.join(folder, os.readlink(path))
        found = status_of(path)
        if found is not None and (not stat.S_ISREG(found.st_mode) or _is_hub_blob(target, folder)):
            return path
        path = target
    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)


def _is_hub_blob(path: str, linked_from: str) -> bool:
    root, name = os.path.split(os.path.realpath(os.path.dirname(path), strict=True))
    return name == "blobs" and linked_from.startswith(os.path.join(root, "snapshots", ""))


def exists_error(path: str) -> FileExistsError:
    cause = "File exists; pass " + Advice("overwrite=True", "--force") + " to replace it"
    return FileExistsError(errno.EEXIST, cause, path)


def lock(descriptor: int, wait: bool = False) -> bool | None:
    """Take a lock that ends with the process. None where the file system has no locks."""
    if sys.platform == "win32":
        return None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def _open_folder(path: str) -> Descriptor | None:
    with contextlib.suppress(OSError):  # as on Windows, or without the right to list it
        return Descriptor(os.open(path, os.O_RDONLY))
    return None


def hold_folder(path: str) -> Descriptor | None:
    """A lock on a folder, for as long as the result lives; None if it was not to be had."""
    descriptor = _open_folder(path)
    return descriptor if descriptor is not None and lock(descriptor.number) else None


@contextlib.contextmanager
def locked_folder(path: str) -> Iterator[bool]:
    """Gives whether this thread already had the lock, as when a signal handler saves."""
    status = os.stat(path)
    key = os.getpid(), threading.get_ident(), status.st_dev, status.st_ino
    nested = key in _turns
    descriptor = _turns[key] if nested else _open_folder(path)
    try:
        if descriptor is not None:
            _turns[key] = descriptor
            lock(descriptor.number, wait=True)
        yield nested
    finally:
        if descriptor is not None and not nested:
            try:
                _unlock(descriptor.number)  # a forked child may hold a copy of it
            except BaseException:
                # Ctrl-C came first. Its traceback would keep the descriptor, and so the lock.
                _unlock(descriptor.number)
                raise
            finally:
                _turns.pop(key, None)


def _unlock(descriptor: int) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)


def remove_folder(path: str) -> None:
    """One of our own, which hold only files."""
    with contextlib.suppress(FileNotFoundError):
        for name in os.listdir(path):
            os.unlink(os.path.join(path, name))
        os.rmdir(path)


def remove_abandoned_folder(path: str) -> None:
    if not os.path.islink(path) and hold_folder(path) is not None:
        with contextlib.suppress(OSError):  # it may be another user's
            remove_folder(path)


def write_at(descriptor: int, position: int, data: memoryview) -> None:
    os.lseek(descriptor, position, os.SEEK_SET)
    while data:
        data = data[os.write(descriptor, data) :]


def duplicate(source: str, target: str, durable: bool) -> None:
    try:
        os.link(source, target)
    except OSError:  # a file system without hard links
        import shutil

        shutil.copy(source, target, follow_symlinks=False)
        if durable:
            with open(target, "r+b") as file:
                os.fsync(file.fileno())


def sync_folder(folder: str) -> None:
    if sys.platform == "win32":
        return
    try:
        descriptor = Descriptor(os.open(folder, os.O_RDONLY))
        os.fsync(descriptor.number)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
            raise with_filename(error, folder) from None


def copy_access(descriptor: int, old: os.stat_result) -> None:
    """Give a new file the mode of the one that it replaces, and its owner where allowed."""
    if sys.platform == "win32":
        return
    for owner in ((-1, old.st_gid), (old.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, *owner)
    with contextlib.suppress(PermissionError):  # some mounts have one fixed mode
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))


def names_same_file(path: str, descriptor: int) -> bool:
    try:
        return os.path.samestat(os.lstat(path), os.fstat(descriptor))
    except FileNotFoundError:
        return False
