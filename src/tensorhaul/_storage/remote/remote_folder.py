"""Folders behind http(s), s3, gs and az URLs."""

import contextlib
import dataclasses
import re
import urllib.parse
from collections.abc import Sequence

from tensorhaul._common.text.messages import Advice, quote
from tensorhaul._storage.base import Store
from tensorhaul._storage.folder import USUAL_SIDE_FILES, Folder
from tensorhaul._storage.remote import faults
from tensorhaul._storage.remote.remote_store import open_remote
from tensorhaul._storage.remote.requesting import Location, Options, location, request
from tensorhaul._storage.urls import options_of

# Where a server lists nothing, these are asked for, in this order.
USUAL_NAMES = tuple(
    single + index
    for single in ("model.safetensors", "pytorch_model.bin", "model_state.pdparams")
    for index in ("", ".index.json")
)


def redacted(url: str) -> str:
    """The URL without its password and query string, which may be credentials."""
    return re.sub(r"(?s)(?<=://)[^/]*@|[?#].*", "", url)


@dataclasses.dataclass
class RemoteFolder(Folder):
    """The objects under one prefix of a bucket or a web server."""

    url: str = dataclasses.field(repr=False)  # ends in a slash
    options: Options = dataclasses.field(repr=False)
    query: str = dataclasses.field(default="", repr=False)  # such as a signature, for each file
    escaped_name: str = ""  # a file's name as the caller wrote it, which a signature may cover
    listed: list[str] | None = None
    is_guessed: bool = False  # whether `listed` may lack some

    def __post_init__(self) -> None:
        self.name = redacted(self.url)
        self._http = self.url.startswith("http")

    def location(self, name: str) -> Location:
        if self._http:
            if name == urllib.parse.unquote(self.escaped_name):
                name = self.escaped_name
            else:
                name = urllib.parse.quote(name)
        return location(self.url + name + self.query, options=self.options)

    def open(self, name: str) -> Store:
        if not name:
            raise IsADirectoryError
        return open_remote(self.name + name, lambda: self.location(name))

    def storage_options(self) -> Options:
        return self.options

    def has(self, name: str) -> bool:
        with contextlib.suppress(PermissionError):  # as many servers say of what they lack
            return super().has(name)
        return False

    def subfolder(self, name: str) -> "RemoteFolder":
        url = self.url
        if name:
            path = urllib.parse.quote(name) if self._http else name
            url = f"{url}{path}/"
        return RemoteFolder(url, options=self.options, query=self.query)

    def snapshot(self, guesses: Sequence[str] = USUAL_NAMES[:2]) -> "RemoteFolder":
        """The folder with its names fixed. Where listing is refused, `guesses` are asked for."""
        names = self._list(folders=False)
        if names is None:
            present = [name for name in guesses if self.has(name)]
            return dataclasses.replace(self, listed=present, is_guessed=True)
        return dataclasses.replace(self, listed=names, is_guessed=False)

    def names(self) -> list[str]:
        if self.listed is not None:
            return self.listed
        names = self._list(folders=False)
        if names is None:
            return self._guessed_names()
        return names

    def subfolders(self) -> list[str]:
        return self._list(folders=True) or []

    def contents(self) -> tuple[list[str], list[str]]:
        names = self._list(folders=False)
        if names is None:
            return [*self._guessed_names(), *filter(self.has, USUAL_SIDE_FILES)], []
        return names, self.subfolders()

    def _guessed_names(self) -> list[str]:
        found = first_present(self, (*USUAL_NAMES, ".metadata", "0.metadata"))
        if not found:
            super().has(USUAL_NAMES[0])  # raises if that was a refusal
        return found

    def _list(self, folders: bool) -> list[str] | None:
        """The files or subfolders; None if the server lists nothing, or not for this user."""
        if self._http:
            return None
        client, prefix = self.location("")
        try:
            paths = request(self.name, lambda: client.paths(prefix, folders))
        except PermissionError:
            return None
        return [path.rpartition("/")[2] for path in paths if path != prefix.rstrip("/")]


def first_present(folder: Folder, names: Sequence[str]) -> list[str]:
    """A list of the first of these names that the folder has; empty if it has none."""
    for name in names:
        if folder.has(name):
            return [name]
    return []


def _check_address(scheme: str, rest: str) -> None:
    """Raise unless a host and a port follow the scheme.

    A password with a bare /, ? or # passes for a port, and `redacted` would leave it in.
    """
    host = re.split(r"[/?#]", rest)[0].rpartition("@")[2]
    if not re.fullmatch(r"(\[.+\]|[^:\s]+)(:\d*)?", host):
        shown = re.split(r"\?[\w-]+=", rest)[0].rpartition("@")[2]
        raise faults.malformed(redacted(f"{scheme}://{shown}"), "no valid host and port")


def locate(url: str) -> tuple[str, RemoteFolder, str]:
    """What to call a URL in messages, the folder that it is in, and its name there."""
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    query = ""
    if scheme not in ("http", "https", "s3", "gs", "az"):
        raise ValueError(f"{quote(scheme)} URLs are not read; use http(s), s3, gs, az, hf or file")
    if scheme.startswith("http"):
        _check_address(scheme, rest)
        rest, mark, query = rest.partition("#")[0].partition("?")
        query = mark + query
    elif re.search(r"^[^/]*:[^/]*@|[?&](sig|X-Amz-Signature|X-Goog-Signature)=", rest):
        shown = quote(redacted(url))
        raise ValueError(
            f"{shown} has credentials in it; pass them as "
            + Advice("storage_options", "--storage-option")
        )
    if "/" not in rest:
        rest += "/"
    parent, _, name = rest.rpartition("/")
    folder = RemoteFolder(
        f"{scheme}://{parent}/", options=options_of(url), query=query, escaped_name=name
    )
    if scheme.startswith("http"):
        name = urllib.parse.unquote(name)
    return folder.name + name, folder, name
