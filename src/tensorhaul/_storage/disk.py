"""Steps on a local file system that commits are made of: locks, links, modes and syncs."""

import contextlib
import errno
import os
import shutil
import stat
import sys
from collections.abc import Iterator

from tensorhaul._storage.local import Descriptor, named

if sys.platform != "win32":
    import fcntl


def destination(path: str) -> str:
    """The file to replace: a link's target, unless other snapshots of a Hub cache share that."""
    real = os.path.realpath(path)
    if os.path.islink(path) and os.path.basename(os.path.dirname(real)) == "blobs":
        folder = os.path.realpath(os.path.dirname(path))
        snapshots = os.path.join(os.path.dirname(os.path.dirname(real)), "snapshots", "")
        if folder.startswith(snapshots):
            return os.path.join(folder, os.path.basename(path))
    return real


def exists_error(path: str) -> FileExistsError:
    return FileExistsError(errno.EEXIST, "File exists; pass overwrite=True to replace it", path)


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


def hold_folder(path: str, wait: bool = False) -> Descriptor | None:
    """A lock on a folder, for as long as the result lives; None if it was not to be had."""
    if sys.platform == "win32":
        return None
    with contextlib.suppress(OSError):
        descriptor = Descriptor(os.open(path, os.O_RDONLY))
        if lock(descriptor.number, wait):
            return descriptor
    return None


@contextlib.contextmanager
def locked_folder(path: str) -> Iterator[None]:
    held = hold_folder(path, wait=True)
    try:
        yield
    finally:
        if held is not None and sys.platform != "win32":
            fcntl.flock(held.number, fcntl.LOCK_UN)  # a forked child may hold a copy of it


def remove_abandoned_folder(path: str) -> None:
    if hold_folder(path) is not None:
        shutil.rmtree(path, ignore_errors=True)


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def duplicate(source: str, target: str, durable: bool) -> None:
    try:
        os.link(source, target)
    except OSError:  # a file system without hard links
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
            raise named(error, folder) from None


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
