"""A run's folder in a bucket."""

import collections
import contextlib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._storage.remote import remote_folder
from tensorhaul._storage.remote.requesting import request
from tensorhaul._storage.run_folder import RunFolder, Usage
from tensorhaul._storage.urls import options_of, with_options

_FEW = 8  # subfolders, which are quicker to list one by one than with all the others


class BucketRunFolder(RunFolder):
    def __init__(self, url: str) -> None:
        if not re.match(r"(?i)(s3|gs|az)://[^/]", url):
            raise UnsupportedError(
                "a run's steps are found by listing, which needs a folder or a URL that begins "
                "s3://bucket, gs://bucket or az://container"
            )
        self._options = options_of(url)
        closed = with_options(url.removesuffix("/") + "/", self._options)
        self._folder = remote_folder.locate(closed)[1]
        self.name = self._folder.name

    def path(self, subfolder: str) -> str:
        return with_options(f"{self.name}{subfolder}/", self._options)

    def has(self, name: str) -> bool:
        return self._folder.has(name)

    def subfolders(self) -> list[str]:
        client, prefix = self._folder.location("")
        paths = request(self.name, lambda: client.paths(prefix, folders=True))
        return [path.rpartition("/")[2] for path in paths]

    def names_in(self, subfolder: str) -> list[str]:
        return list(self._objects(f"{subfolder}/"))

    def names_in_each(self, subfolders: Sequence[str]) -> dict[str, list[str]]:
        if len(subfolders) <= _FEW:
            return super().names_in_each(subfolders)
        found = collections.defaultdict(list)
        for path in self._objects(""):
            subfolder, _, name = path.partition("/")
            found[subfolder].append(name)
        return {subfolder: found[subfolder] for subfolder in subfolders}

    def usage(self, subfolder: str) -> Usage:
        objects = self._objects(f"{subfolder}/").values()
        modified = max((entry["last_modified"].timestamp() for entry in objects), default=None)
        return Usage(sum(entry["size"] for entry in objects), modified)

    def mark(self, subfolder: str, name: str) -> None:
        client, path = self._folder.location(f"{subfolder}/{name}")
        request(self.name, lambda: client.put(path, b"", "overwrite"))

    def remove(self, subfolder: str, names: Iterable[str]) -> None:
        client, prefix = self._folder.location(f"{subfolder}/")
        if paths := [prefix + name for name in names]:
            with contextlib.suppress(FileNotFoundError):
                request(self.name, lambda: client.delete(paths))

    def abort_uploads(self, is_chosen: Callable[[str], bool]) -> None:
        client, prefix = self._folder.location("")
        found = request(self.name, lambda: client.unfinished_uploads(prefix))
        chosen = [upload for upload in found if is_chosen(upload[0].removeprefix(prefix))]
        request(self.name, lambda: client.abort_uploads(chosen))

    def _objects(self, below: str) -> dict[str, Any]:
        """All objects at any depth, by their paths from there on."""
        client, prefix = self._folder.location(below)
        entries = request(self.name, lambda: client.objects(prefix))
        return {entry["path"].removeprefix(prefix): entry for entry in entries}
