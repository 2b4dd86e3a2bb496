"""`hf://` URLs: the Hub resolves each file once, and ranges are read from the link it gives."""

import dataclasses
import errno
import os
import re
import threading
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tensorhaul._common.runtime import cancellation
from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import quote
from tensorhaul._storage import opening
from tensorhaul._storage.base import Store
from tensorhaul._storage.folder import USUAL_SIDE_FILES, Folder
from tensorhaul._storage.remote import faults, objects
from tensorhaul._storage.urls import options_of

try:
    import huggingface_hub as hub
    from huggingface_hub import constants, errors
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
except ImportError as missing:
    raise UnsupportedError("hf:// needs tensorhaul's `remote` extra; install it") from missing

T = TypeVar("T")
_MOST_REDIRECTS = 10

# huggingface_hub makes its session under a lock that a child must not inherit held.
_making_session = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_making_session.acquire,
        after_in_parent=_making_session.release,
        after_in_child=_making_session.release,
    )


@dataclasses.dataclass
class _Repository:
    id: str
    revision: str  # becomes a commit once the Hub names one, so that all shards are of it
    kind: str
    options: objects.Options


class _Link(NamedTuple):
    location: str


class HubFolder(Folder):
    def __init__(self, name: str, repository: _Repository, prefix: str) -> None:
        self.name, self._repository, self._prefix = name, repository, prefix
        self._resolved: dict[str, str | _Link] = {}
        self._listed: list[str] = []

    def subfolder(self, name: str) -> Folder:
        if not name:
            return self
        return HubFolder(f"{self.name}{name}/", self._repository, f"{self._prefix}{name}/")

    def has(self, name: str) -> bool:
        try:
            self._find(name)
        except FileNotFoundError:
            return False
        return True

    def names(self) -> list[str]:
        if found := objects.first_present(self, objects.USUAL_NAMES[:2]):
            return found
        try:
            paths = _request(self.name, self._list_repository)
        except OSError as error:  # offline, or a mirror that lists nothing
            found = self._cached_names() or objects.first_present(self, objects.USUAL_NAMES[2:])
            if not found:
                if faults.TRY_LATER in str(error):
                    raise
                self._find(objects.USUAL_NAMES[0])  # raises, with the cause
            return found
        self._listed = [
            path[len(self._prefix) :] for path in paths if path.startswith(self._prefix)
        ]
        return [name for name in self._listed if "/" not in name]

    def subfolders(self) -> list[str]:
        return list({name.partition("/")[0] for name in self._listed if "/" in name})

    def contents(self) -> tuple[list[str], list[str]]:
        self.has(objects.USUAL_NAMES[0])  # pins the commit, which a listing does not name
        try:
            paths = _request(self.name, self._list_repository)
        except OSError as error:  # offline, or a mirror that lists nothing
            if faults.TRY_LATER in str(error):
                raise
            cached = self._cached_names()
            return cached or [*self.names(), *filter(self.has, USUAL_SIDE_FILES)], []
        own = [path.removeprefix(self._prefix) for path in paths if path.startswith(self._prefix)]
        folders = {path.partition("/")[0] for path in own if "/" in path}
        return [path for path in own if "/" not in path], sorted(folders)

    def open(self, name: str) -> Store:
        if not name:
            raise IsADirectoryError
        found = self._find(name)
        if isinstance(found, str):
            return opening.open_path(found)
        known = [found]
        return objects.open_remote(
            self.name + name, lambda: self._location(known.pop() if known else self._ask(name))
        )

    def _find(self, name: str) -> str | _Link:
        """The file's path in the cache, or else what the Hub says of it."""
        if name not in self._resolved:
            found: str | _Link | None
            found = self._cached(name) if self._is_pinned() or constants.HF_HUB_OFFLINE else None
            if found is None and constants.HF_HUB_OFFLINE:
                cause = "It is not in the cache, and HF_HUB_OFFLINE is set"
                raise FileNotFoundError(errno.ENOENT, cause, self.name + name)
            try:
                found = found or self._ask(name)
            except ConnectionError:  # as the Hub's own client does, make do with the cache
                if (found := self._cached(name)) is None:
                    raise
            if not isinstance(found, str) and self._is_pinned():
                found = self._cached(name) or found
            self._resolved[name] = found
        return self._resolved[name]

    def _is_pinned(self) -> bool:
        return re.fullmatch(r"[0-9a-f]{40}", self._repository.revision) is not None

    def _list_repository(self) -> list[str]:
        """Not `list_repo_files`, which has retries of its own and no timeout."""
        repository = self._repository
        revision = urllib.parse.quote(repository.revision, safe="")
        url = f"{constants.ENDPOINT}/api/{repository.kind}s/{repository.id}/tree/{revision}"
        page: str | None = f"{url}?recursive=true&expand=false"
        paths = []
        while page:
            cancellation.check()
            reply = hub.get_session().get(
                page, headers=build_hf_headers(), timeout=objects.STALL_SECONDS
            )
            hub.hf_raise_for_status(reply)
            paths += [entry["path"] for entry in reply.json() if entry["type"] == "file"]
            page = reply.links.get("next", {}).get("url")
        return paths

    def _cached_names(self) -> list[str]:
        """Offline, the files of the cached revision."""
        if not constants.HF_HUB_OFFLINE:
            return []
        repository = self._repository
        root = Path(
            constants.HF_HUB_CACHE, f"{repository.kind}s--{repository.id.replace('/', '--')}"
        )
        reference = root / "refs" / repository.revision
        commit = reference.read_text().strip() if reference.is_file() else repository.revision
        return [
            f.name for f in (root / "snapshots" / commit / self._prefix).glob("*") if f.is_file()
        ]

    def _cached(self, name: str) -> str | None:
        repository = self._repository
        path = hub.try_to_load_from_cache(
            repository.id,
            self._prefix + name,
            revision=repository.revision,
            repo_type=repository.kind,
        )
        return path if isinstance(path, str) and os.path.isfile(path) else None

    def _ask(self, name: str) -> _Link:
        url = self._resolver(name)
        link = _request(self.name + name, lambda: self._follow(url))
        # If the resolver serves the file itself, then as of the commit that it has just named.
        return _Link(self._resolver(name)) if link.location == url else link

    def _resolver(self, name: str) -> str:
        own, path = self._repository, self._prefix + name
        return hub.hf_hub_url(own.id, path, repo_type=own.kind, revision=own.revision)

    def _follow(self, url: str) -> _Link:
        """Not `get_hf_file_metadata`, whose link to a Xet file is the rate-limited resolver."""
        headers = build_hf_headers() | {"Accept": "*/*", "Accept-Encoding": "identity"}
        for _ in range(_MOST_REDIRECTS):
            reply = hub.get_session().head(
                url, headers=headers, timeout=objects.STALL_SECONDS, follow_redirects=False
            )
            if not self._is_pinned():  # a 404 names the commit too
                self._repository.revision = reply.headers.get(
                    "X-Repo-Commit", self._repository.revision
                )
            if not reply.has_redirect_location:
                hub.hf_raise_for_status(reply)
                return _Link(url)
            if not _is_the_hubs(url := urllib.parse.urljoin(url, reply.headers["Location"])):
                return _Link(url)
        raise ConnectionError("TooManyRedirects")

    def _location(self, link: _Link) -> objects.Location:
        token = build_hf_headers().get("authorization") if _is_the_hubs(link.location) else None
        return objects.location(link.location, token, self._repository.options)


def _is_the_hubs(url: str) -> bool:
    return urllib.parse.urlsplit(url)[:2] == urllib.parse.urlsplit(constants.ENDPOINT)[:2]


def _request(name: str, call: Callable[[], T]) -> T:
    def attempt() -> T:
        try:
            with _making_session:
                hub.get_session()
            return call()
        except errors.HfHubHTTPError as error:
            fault = _refusal(error.response.status_code, name)
            if isinstance(fault, faults.PassingError):
                fault.seconds = _seconds_asked(error.response.headers)
            raise fault from None
        except Exception as error:
            raise _unreachable(error, name) from None

    return objects.retried(lambda: cancellation.detached(attempt))


def _seconds_asked(headers: Any) -> int:
    if used_up := re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", "")):
        return int(used_up[1])
    seconds = headers.get("Retry-After", "")
    return int(seconds) if seconds.isdecimal() else 0


def _unreachable(error: Exception, name: str) -> Exception:
    chain: list[BaseException] = [error]
    while (link := chain[-1].__cause__ or chain[-1].__context__) and link not in chain:
        chain.append(link)
    known = faults.known_cause(" ".join(f"{type(link).__name__} {link}" for link in chain))
    passes, cause = known or (False, f"{type(error).__name__}; check HF_ENDPOINT and any proxy")
    final = ConnectionError(errno.EHOSTUNREACH, f"The Hub cannot be reached. {cause}", name)
    return faults.PassingError(final) if passes else final


def _refusal(status: int, name: str) -> Exception:
    if status == 404:
        return FileNotFoundError(errno.ENOENT, "The Hub has no such file or revision (404)", name)
    if status in (401, 403):
        cause = (
            f"The repository is missing, private or gated ({status}); check its name and your token"
        )
        return PermissionError(errno.EACCES, cause, name)
    cure = "check the repository, revision and path, and that HF_ENDPOINT names a Hub"
    return faults.of_status(status, name, "Hub", cure)


def _parsed(url: str) -> tuple[str, str, str | None, str]:
    """The repository's kind and name, the revision, and the path."""
    if hasattr(hub, "parse_hf_uri"):
        uri = hub.parse_hf_uri(url)
        return uri.type, uri.id, uri.revision, uri.path_in_repo
    if (match := re.fullmatch(r"hf://([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*))?", url)) is None:
        raise ValueError
    return (
        "model",
        match[1],
        match[2] and urllib.parse.unquote(match[2]),
        (match[3] or "").rstrip("/"),
    )


def locate(url: str) -> tuple[str, Folder, str]:
    try:
        kind, repository, revision, path = _parsed(url)
        if ".." in path.split("/") or kind not in ("model", "dataset", "space"):
            raise ValueError
    except ValueError:
        form = "hf://[models/|datasets/|spaces/]owner/repo[@revision][/path]"
        raise ValueError(f"{quote(objects.redacted(url))} is not {form}") from None
    root = url.rstrip("/").removesuffix(path).rstrip("/") + "/"
    parent, slash, name = (path + "/" * (bool(path) and url.endswith("/"))).rpartition("/")
    found = _Repository(repository, revision or "main", kind, options_of(url))
    return str(url), HubFolder(root + parent + slash, found, parent + slash), name
