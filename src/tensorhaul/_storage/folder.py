"""A place that holds files by name."""

import abc
import contextlib
import importlib
import os
from collections.abc import Mapping
from typing import Any

from tensorhaul._storage import opening
from tensorhaul._storage.base import Store
from tensorhaul._storage.local import mounts
from tensorhaul._storage.local.local_store import open_descriptor
from tensorhaul._storage.urls import is_url

# What a model's folder may hold beside its weights, for servers that list nothing.
USUAL_SIDE_FILES = (
    *("config.json", "generation_config.json", "adapter_config.json", "model_index.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model"),
    *("chat_template.jinja", "preprocessor_config.json", "processor_config.json"),
)


class Folder(abc.ABC):
    name: str

    def threads(self) -> int:
        """For opening many files."""
        return 32

    @abc.abstractmethod
    def names(self) -> list[str]: ...

    @abc.abstractmethod
    def open(self, name: str) -> Store: ...

    @abc.abstractmethod
    def subfolder(self, name: str) -> "Folder | None": ...

    def subfolders(self) -> list[str]:
        """For a message; it may not know."""
        return []

    def contents(self) -> tuple[list[str], list[str]]:
        """All of its files and subfolders, where `names` may stop at the checkpoint."""
        return self.names(), self.subfolders()

    def start_of(self, name: str) -> bytes:
        """A file's first bytes, to tell its kind by."""
        with contextlib.closing(self.open(name)) as store:
            return store.read(0, 32)

    def text_of(self, name: str) -> str:
        """A file of a few words."""
        with contextlib.closing(self.open(name)) as store:
            return store.read(0, 1024).decode(errors="replace").strip()

    def names_in(self, subfolder: str) -> list[str]:
        folder = self.subfolder(subfolder)
        return [] if folder is None else folder.names()

    def storage_options(self) -> Mapping[str, Any]:
        return {}

    def has(self, name: str) -> bool:
        try:
            self.open(name).close()
        except FileNotFoundError:
            return False
        return True

    def snapshot(self) -> "Folder":
        """The same folder, whose `names` may stay those of its first listing."""
        return self

    def stamp(self) -> object:
        """Something that changes when files are added or replaced; None if nothing tells."""
        return None


class LocalFolder(Folder):
    def __init__(self, path: str) -> None:
        self.name = path or "."
        self._path = path if path[-1:] in ("", "/", os.sep) else path + os.sep

    def names(self) -> list[str]:
        with os.scandir(self.name) as entries:
            return [entry.name for entry in entries if not _is_folder(entry)]

    def subfolders(self) -> list[str]:
        with os.scandir(self.name) as entries:
            return [entry.name for entry in entries if _is_folder(entry)]

    def start_of(self, name: str) -> bytes:
        path = self._path + name
        if os.path.isfile(path) and os.access(path, os.R_OK):
            return super().start_of(name)
        return b""  # opening a pipe would wait

    def open(self, name: str) -> Store:
        return opening.open_path(self._path + name)

    def threads(self) -> int:
        with contextlib.suppress(OSError):
            descriptor = open_descriptor(self.name)
            return 16 if mounts.is_networked(descriptor.number) else 1
        return 1

    def stamp(self) -> object:
        # The clock alone is too coarse to tell two changes apart.
        with contextlib.suppress(OSError), os.scandir(self.name) as entries:
            return os.stat(self.name).st_mtime_ns, {(e.name, e.inode()) for e in entries}
        return ()

    def subfolder(self, name: str) -> Folder | None:
        """For a repository's folder in the Hub cache, that of its main revision."""
        path = os.path.join(self._path, name)
        with contextlib.suppress(OSError, ValueError):
            with open(os.path.join(path, "refs", "main")) as file:
                commit = file.read(100).strip()
            snapshot = os.path.join(path, "snapshots", commit)
            has_own = any(name.startswith("model.") for name in os.listdir(path))  # saved there
            if commit.isalnum() and os.path.isdir(snapshot) and not has_own:
                return LocalFolder(snapshot)
        return LocalFolder(path) if os.path.isdir(path) else None


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # a link may be a loop


def locate(path: str) -> tuple[str, Folder, str]:
    """What to call it in messages, the folder that it is in, and its name there."""
    if is_url(path):
        module = "hub" if path.startswith("hf://") else "remote_folder"
        return importlib.import_module(f"{__package__}.remote.{module}").locate(path)  # type: ignore[no-any-return]
    cut = max(path.rfind("/"), path.rfind(os.sep)) + 1
    return path, LocalFolder(path[:cut]), path[cut:]
