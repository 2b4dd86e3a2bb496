"""Replaces a folder's checkpoint so that a reader, or a kill, finds one whole version.

Readers take the single file if there is one, else the index. Each step keeps that choice whole.
"""

import contextlib
import errno
import itertools
import os
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence

from tensorhaul._formats import shard_index
from tensorhaul._storage import commit, disk, opening
from tensorhaul._storage.commit import Draft
from tensorhaul._storage.local import O_BINARY, Descriptor, named
from tensorhaul.errors import Error


class Staging:
    """Finished shards, waiting in a hidden folder without their first bytes."""

    def __init__(self, folder: str, single: str, overwrite: bool, durable: bool | None) -> None:
        self._folder, self._single, self._overwrite = folder or ".", single, overwrite
        self._index = single + shard_index.SUFFIX
        self._prefix = f".tensorhaul-{zlib.crc32(os.fsencode(single)):08x}+"
        self._name = self._prefix + secrets.token_hex(4)
        self._seals: list[bytes] = []
        self._placed: list[str] = []
        os.makedirs(self._folder, exist_ok=True)
        with disk.locked_folder(self._folder):
            old = self._old_files()
            self._durable = bool(old) if durable is None else durable
            self._sweep()
            os.mkdir(self._path(self._name), 0o700)
            self._alive = disk.hold_folder(self._path(self._name))

    def new_draft(self) -> Draft:
        """The next shard."""
        return Draft(self._staged(len(self._seals)), True, self._durable, self._path(self._single))

    def add(self, draft: Draft) -> None:
        self._seals.append(draft.commit_unsealed())

    def commit(self, index: Callable[[Sequence[str]], bytes]) -> None:
        """`index` gives the index for the shards' names."""
        count = len(self._seals)
        finals = [shard_index.shard_name(self._single, i + 1, count) for i in range(count)]
        try:
            if self._durable:
                for number in range(count):  # the long wait, while nothing staged would load
                    os.fsync((descriptor := self._open_staged(number)).number)
                    del descriptor
            with disk.locked_folder(self._folder):
                old = self._old_files()
                if count == 1:
                    self._switch_to_single(old)
                else:
                    self._switch_to_shards(old, finals, index)
                kept = {self._single} if count == 1 else {self._index, *finals}
                self._remove([name for name in old if name not in kept])
        except OSError as error:
            raise named(error, self._path(self._single)) from None

    def close(self) -> None:
        with contextlib.suppress(OSError), disk.locked_folder(self._folder):
            live = self._indexed() or ()
            self._remove([name for name in self._placed if name not in live])
            self._alive = None
            shutil.rmtree(self._path(self._name), ignore_errors=True)
            self._sweep()

    def _switch_to_single(self, old: list[str]) -> None:
        self._seal(0, self._single, old)
        target = disk.destination(self._path(self._single))
        try:
            os.replace(self._staged(0), target)
        except OSError as error:
            if error.errno != errno.EXDEV:  # a link to another file system
                raise
            with open(self._staged(0), "rb") as file:
                self._write(self._single, iter(lambda: file.read(8 << 20), b""))
        self._sync()

    def _switch_to_shards(
        self, old: list[str], finals: list[str], index: Callable[[Sequence[str]], bytes]
    ) -> None:
        for number, final in enumerate(finals):
            self._seal(number, final, old)
        if any(shard_index.shard_of(name) for name in old):
            # Old shards are in the way: serve the new version under other names meanwhile.
            suffix = os.path.splitext(self._single)[1]
            interim = [f"{self._name}-{number:06d}{suffix}" for number in range(len(finals))]
            for number, name in enumerate(interim):
                disk.duplicate(self._staged(number), self._path(name), self._durable)
            self._sync()
            self._write(self._index, [index(interim)])
        taken = set(old)
        for number, final in enumerate(finals):
            if final not in taken:
                self._placed.append(final)
            os.replace(self._staged(number), self._path(final))
        self._sync()
        self._write(self._index, [index(finals)])

    def _seal(self, number: int, final: str, old: list[str]) -> None:
        descriptor = self._open_staged(number)
        os.write(descriptor.number, self._seals[number])
        for name in itertools.chain([final], old):
            with contextlib.suppress(FileNotFoundError):
                disk.copy_access(descriptor.number, os.stat(self._path(name)))
                break
        if self._durable:
            os.fsync(descriptor.number)

    def _write(self, name: str, chunks: Sequence[bytes] | Iterator[bytes]) -> None:
        # An index belongs with its shards, whose links are replaced and not followed.
        draft = Draft(self._path(name), True, self._durable, follow=name != self._index)
        with contextlib.closing(draft):
            for chunk in chunks:
                draft.write(memoryview(chunk))
            draft.commit()

    def _old_files(self) -> list[str]:
        """The checkpoint being replaced, in the order that is safe to remove it in."""
        names = set(os.listdir(self._folder))
        old = [name for name in (self._index, self._single) if name in names]
        shards = {n for n in names if (shard_index.shard_of(n) or ("",))[0] == self._single}
        if sum(shard_index.indexed_name(name) is not None for name in names) == 1:
            # Files of any name, unless another index may need them too.
            suffix = os.path.splitext(self._single)[1]
            shards.update(n for n in self._indexed() or () if n in names and n.endswith(suffix))
        old += sorted(shards.difference(old))
        if old and not self._overwrite:
            raise disk.exists_error(self._path(old[0]))
        return old

    def _indexed(self) -> set[str] | None:
        """The files that the present index names; None if it cannot be read."""
        try:
            with contextlib.closing(opening.open_path(self._path(self._index))) as store:
                return set(shard_index.parse(store).files.values())
        except FileNotFoundError:
            return set()
        except (OSError, Error):
            return None

    def _sweep(self) -> None:
        """Remove interim names that no index uses, and the folders of saves that died."""
        for name in (self._single, self._index):
            commit.remove_leftovers(self._path(name))
        live = self._indexed()
        for name in os.listdir(self._folder):
            if not name.startswith(self._prefix):
                continue
            if not os.path.isdir(self._path(name)):
                if live is not None and name not in live:
                    self._remove([name])
            else:
                disk.remove_abandoned_folder(self._path(name))

    def _remove(self, names: list[str]) -> None:
        for name in names:
            disk.remove(self._path(name))
            if name in (self._single, self._index):
                self._sync()

    def _sync(self) -> None:
        if self._durable:
            disk.sync_folder(self._folder)

    def _open_staged(self, number: int) -> Descriptor:
        return Descriptor(os.open(self._staged(number), os.O_WRONLY | O_BINARY))

    def _staged(self, number: int) -> str:
        return os.path.join(self._folder, self._name, f"{number}.part")

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name)
