"""All-or-nothing replacement of a local file."""

import contextlib
import ctypes
import errno
import itertools
import os
import sys
import zlib
from collections.abc import Callable, Iterator

from tensorhaul._common.runtime import host_memory
from tensorhaul._storage.base import with_filename
from tensorhaul._storage.local import direct_writer, mounts
from tensorhaul._storage.local.direct_writer import DirectWriter
from tensorhaul._storage.local.disk import (
    copy_access,
    exists_error,
    lock,
    names_same_file,
    status_of,
    sync_folder,
    write_at,
)
from tensorhaul._storage.local.local_store import O_BINARY, Descriptor, LocalStore
from tensorhaul._storage.sinks import Sink, Workload

_O_TMPFILE = getattr(os, "O_TMPFILE", 0) if os.path.isdir("/proc/self/fd") else 0
_SEAL = 8  # a file's first bytes are written last, so that an unfinished one never loads
_WRITE_BACK = 16 << 20
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class AtomicFile(Sink):
    """A new file beside `path`, which takes its place on `commit`.

    It has no name until then where the system allows, so that a kill leaves nothing.
    """

    any_thread = True
    can_rewrite = True

    def __init__(
        self,
        path: str,
        shown: str,
        overwrite: bool = True,
        durable: bool | None = None,
        private: bool = False,
    ) -> None:
        """`path` is not followed, and its folder exists. `shown` is what errors call it."""
        self.path = path
        self._shown = shown
        self._overwrite = overwrite
        self._folder = os.path.dirname(path)
        self._temporary: str | None = None
        self._descriptor: Descriptor | None = None
        self._seal = bytearray()
        self._position = 0
        self._written_back = 0  # how far the disk has been told to start
        self._reserved = 0
        self._direct: DirectWriter | None = None
        with self._naming_target():
            old = status_of(path)
            if old is not None and not overwrite:
                raise exists_error(shown)
            self._replaces = old is not None
            self.durable = self._replaces if durable is None else durable
            remove_leftovers(path)
            mode = 0o666 if old is None and not private else 0o600
            self._descriptor = self._create(mode)
            if old is not None:
                copy_access(self._number, old)

    @property
    def _number(self) -> int:
        assert self._descriptor is not None
        return self._descriptor.number

    def expect(self, workload: Workload) -> None:
        assert self._descriptor is not None
        if self._direct is None and direct_writer.suits(workload, self.durable):
            self._direct = DirectWriter.of(self._descriptor)

    def reserve(self, nbytes: int) -> None:
        # Not posix_fallocate, which writes every block where the file system cannot reserve.
        if host_memory.libc is None or not host_memory.LINUX or nbytes < 1 << 20:
            return
        if self._replaces and not self.durable and self._direct is None:
            return  # ext4 flushes a file that replaces another, but only blocks not yet placed
        if host_memory.libc.fallocate(self._number, 0, self._position, nbytes) != 0:
            code = ctypes.get_errno()
            if code in _NO_ROOM:
                raise OSError(code, os.strerror(code), self._shown)
        elif not self.durable and mounts.keeps_reserved_blocks(self._number):
            self._reserved = self._position + nbytes

    def seek(self, position: int) -> None:
        self._position = position

    def write(self, data: memoryview) -> None:
        self._write(data, is_lent=False)

    def rewrite_start(self, data: memoryview) -> None:
        self._seal.clear()
        self.seek(0)
        self.write(data)

    def lend(self, data: memoryview) -> None:
        self._write(data, is_lent=True)

    def _write(self, data: memoryview, *, is_lent: bool) -> None:
        if self._position < _SEAL:
            held = data[: _SEAL - self._position]
            self._seal += held
            self._position += len(held)
            data = data[len(held) :]
        if self._direct is not None:
            with self._naming_errors():
                self._direct.write(self._position, data, is_lent=is_lent)
            self._position += len(data)
            return
        self._write_at(self._position, data)
        self._position += len(data)
        behind = self._position - self._written_back
        if self.durable and behind >= _WRITE_BACK:
            # The disk starts now, so the final sync has little left to wait for.
            self._start_write_back(self._written_back, behind)
            self._written_back = self._position

    def defer(self, data: memoryview) -> Callable[[], None] | None:
        """Skip over `data`, and give what writes it through a mapping, if its room is reserved.

        Writes to one file take turns on its lock, but stores into a mapping of it do not.
        """
        position = self._position
        descriptor = self._descriptor
        if descriptor is None or self._direct is not None:
            return None
        if position < _SEAL or position + len(data) > self._reserved:
            return None
        self._position += len(data)

        def write() -> None:
            if host_memory.store_in_file(descriptor.number, position, data):
                return
            done = 0
            with self._naming_errors():
                while done < len(data):  # which gives the cause, if there is one
                    done += os.pwrite(descriptor.number, data[done:], position + done)

        return write

    def store(self) -> LocalStore:
        """What was written so far, except the first bytes."""
        assert self._descriptor is not None
        with self._naming_errors():
            self._finish_direct_writes()
        return LocalStore(self._descriptor, self._shown, os.fstat(self._number))

    def commit(self) -> None:
        with self._naming_target():
            self._finish_direct_writes()
            if self.durable and self._temporary is not None:
                os.fsync(self._number)  # the long wait, while the leftover would not load
            self._write_at(0, memoryview(self._seal))
            if self.durable:
                os.fsync(self._number)
            elif self._replaces and self._direct is not None:
                self._start_write_back(0, 0)  # as ext4 would, had the blocks not been reserved
            self._publish()
            if self.durable:
                sync_folder(self._folder)

    def commit_unsealed(self) -> bytes:
        """Publish the file without its first bytes, and return those for a later write."""
        with self._naming_target():
            self._finish_direct_writes()
            self._publish()
        return bytes(self._seal)

    def close(self) -> None:
        direct = self._direct
        self._direct = None
        try:
            if direct is not None:
                direct.close()
        finally:
            self._discard()

    def _finish_direct_writes(self) -> None:
        if self._direct is not None:
            self._direct.finish()

    def _start_write_back(self, offset: int, nbytes: int) -> None:
        """A length of 0 means all the rest."""
        if host_memory.libc is not None and host_memory.LINUX:
            host_memory.libc.sync_file_range(self._number, offset, nbytes, 2)

    def _discard(self) -> None:
        if sys.platform == "win32":
            self._descriptor = None
        temporary = self._temporary
        self._temporary = None
        if temporary is not None:
            with contextlib.suppress(OSError):  # the next save finds it
                os.unlink(temporary)
        self._descriptor = None

    def _publish(self) -> None:
        os.close(os.dup(self._number))  # NFS reports a failed write only at a close or a sync
        if self._temporary is None or not self._overwrite:
            try:
                self._link(self.path)
                return
            except OSError:
                if not self._overwrite and os.path.lexists(self.path):
                    raise exists_error(self._shown) from None
        slots = _slots(self.path)
        while self._temporary is None:
            with contextlib.suppress(FileExistsError):
                slot = next(slots)
                self._link(slot)
                self._temporary = slot
        if sys.platform == "win32":
            self._descriptor = None  # an open file cannot be renamed there
        os.replace(self._temporary, self.path)
        self._temporary = None

    def _link(self, path: str) -> None:
        if self._temporary is not None:
            os.link(self._temporary, path)
        else:
            # Any `src_dir_fd` makes Python call linkat, which alone follows this link.
            os.link(f"/proc/self/fd/{self._number}", path, src_dir_fd=self._number)

    def _create(self, mode: int) -> Descriptor:
        if _O_TMPFILE:
            with contextlib.suppress(OSError):
                descriptor = Descriptor(os.open(self._folder, _O_TMPFILE | os.O_RDWR, mode))
                lock(descriptor.number)
                return descriptor
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL | O_BINARY
        slots = _slots(self.path)
        while True:
            with contextlib.suppress(FileExistsError):
                slot = next(slots)
                descriptor = Descriptor(os.open(slot, flags, mode))
                # Until it is locked, another save may take it for a leftover.
                is_taken = lock(descriptor.number) is False
                if not is_taken and names_same_file(slot, descriptor.number):
                    self._temporary = slot
                    return descriptor

    def _write_at(self, position: int, data: memoryview) -> None:
        try:
            write_at(self._number, position, data)
        except OSError as error:
            raise with_filename(error, self._shown) from None

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise with_filename(error, self._shown) from None

    @contextlib.contextmanager
    def _naming_target(self) -> Iterator[None]:
        """As `_naming_errors`, and a failure closes the file."""
        try:
            with self._naming_errors():
                yield
        except BaseException:
            self.close()
            raise


def _slots(path: str) -> Iterator[str]:
    """A draft's possible names. They are fixed, so leftovers are found without a listing."""
    folder, name = os.path.split(path)
    key = zlib.crc32(os.fsencode(name))
    for number in itertools.count():
        yield os.path.join(folder, f".tensorhaul-{key:08x}-{number}.tmp")


def remove_leftovers(path: str) -> None:
    """Remove the drafts for `path` whose writers died."""
    for leftover in itertools.takewhile(os.path.lexists, _slots(path)):
        _remove_if_abandoned(leftover)


def _remove_if_abandoned(path: str) -> None:
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            os.unlink(path)  # fails while its writer has it open
            return
        descriptor = Descriptor(os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK))
        if lock(descriptor.number) and names_same_file(path, descriptor.number):
            os.unlink(path)
