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
from tensorhaul._storage.remote import faults, requesting
from tensorhaul._storage.remote.remote_folder import USUAL_NAMES, first_present, redacted
from tensorhaul._storage.remote.remote_store import open_remote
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
    options: requesting.Options


class _Link(NamedTuple):
    """The address that serves a file's bytes."""

    url: str


class HubFolder(Folder):
    """A folder of a repository on the Hub. Files that the local cache holds are read there."""

    def __init__(self, name: str, repository: _Repository, prefix: str) -> None:
        self.name = name
        self._repository = repository
        self._prefix = prefix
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
        found = first_present(self, USUAL_NAMES[:2])
        if found:
            return found
        try:
            self._listed = self._list()
        except OSError as error:  # offline, or a mirror that lists nothing
            found = self._cached_names() or first_present(self, USUAL_NAMES[2:])
            if not found:
                if faults.TRY_LATER in str(error):
                    raise
                self._find(USUAL_NAMES[0])  # raises, with the cause
            return found
        return [name for name in self._listed if "/" not in name]

    def subfolders(self) -> list[str]:
        return list({name.partition("/")[0] for name in self._listed if "/" in name})

    def contents(self) -> tuple[list[str], list[str]]:
        self.has(USUAL_NAMES[0])  # pins the commit, which a listing does not name
        try:
            paths = self._list()
        except OSError as error:  # offline, or a mirror that lists nothing
            if faults.TRY_LATER in str(error):
                raise
            files = self._cached_names()
            if not files:
                files = [*self.names(), *filter(self.has, USUAL_SIDE_FILES)]
            return files, []
        files = [path for path in paths if "/" not in path]
        folders = {path.partition("/")[0] for path in paths if "/" in path}
        return files, sorted(folders)

    def open(self, name: str) -> Store:
        if not name:
            raise IsADirectoryError
        found = self._find(name)
        if isinstance(found, str):
            return opening.open_path(found)
        unused = [found]

        def resolve() -> requesting.Location:
            """The link that is known already, and after that a fresh one each time."""
            link = unused.pop() if unused else self._ask(name)
            return self._location(link)

        return open_remote(self.name + name, resolve)

    def _find(self, name: str) -> str | _Link:
        """The file's path in the cache, or else its link. The answer is kept."""
        if name not in self._resolved:
            self._resolved[name] = self._look_up(name)
        return self._resolved[name]

    def _look_up(self, name: str) -> str | _Link:
        if self._is_pinned() or constants.HF_HUB_OFFLINE:
            cached = self._cached(name)
            if cached is not None:
                return cached
        if constants.HF_HUB_OFFLINE:
            cause = "It is not in the cache, and HF_HUB_OFFLINE is set"
            raise FileNotFoundError(errno.ENOENT, cause, self.name + name)
        try:
            link = self._ask(name)
        except ConnectionError:  # as the Hub's own client does, make do with the cache
            cached = self._cached(name)
            if cached is None:
                raise
            return cached
        if self._is_pinned():  # the reply has named the commit, which the cache may hold
            return self._cached(name) or link
        return link

    def _is_pinned(self) -> bool:
        """Whether the revision is a commit, and not a branch or a tag."""
        return re.fullmatch(r"[0-9a-f]{40}", self._repository.revision) is not None

    def _list(self) -> list[str]:
        """The paths of all files under this folder, from the folder on."""
        paths = _request(self.name, self._list_repository)
        return [path.removeprefix(self._prefix) for path in paths if path.startswith(self._prefix)]

    def _list_repository(self) -> list[str]:
        """Every file's path. Not `list_repo_files`, which has its own retries and no timeout."""
        repository = self._repository
        revision = urllib.parse.quote(repository.revision, safe="")
        url = f"{constants.ENDPOINT}/api/{repository.kind}s/{repository.id}/tree/{revision}"
        page: str | None = f"{url}?recursive=true&expand=false"
        paths = []
        while page:
            cancellation.check()
            reply = hub.get_session().get(
                page, headers=build_hf_headers(), timeout=requesting.STALL_SECONDS
            )
            hub.hf_raise_for_status(reply)
            paths += [entry["path"] for entry in reply.json() if entry["type"] == "file"]
            page = reply.links.get("next", {}).get("url")
        return paths

    def _cached_names(self) -> list[str]:
        """The files of the cached revision, when offline."""
        if not constants.HF_HUB_OFFLINE:
            return []
        repository = self._repository
        flat_id = repository.id.replace("/", "--")
        root = Path(constants.HF_HUB_CACHE, f"{repository.kind}s--{flat_id}")
        reference = root / "refs" / repository.revision
        commit = reference.read_text().strip() if reference.is_file() else repository.revision
        folder = root / "snapshots" / commit / self._prefix
        return [file.name for file in folder.glob("*") if file.is_file()]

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
        """Ask the Hub where a file is served."""
        url = self._resolver_url(name)
        link = _request(self.name + name, lambda: self._follow(url))
        if link.url == url:
            # The resolver serves the file itself. Ask it for the commit that it has just named.
            return _Link(self._resolver_url(name))
        return link

    def _resolver_url(self, name: str) -> str:
        repository = self._repository
        return hub.hf_hub_url(
            repository.id,
            self._prefix + name,
            repo_type=repository.kind,
            revision=repository.revision,
        )

    def _follow(self, url: str) -> _Link:
        """Follow redirects until they end, or leave the Hub.

        Not `get_hf_file_metadata`, whose link to a Xet file is the rate-limited resolver.
        """
        headers = build_hf_headers() | {"Accept": "*/*", "Accept-Encoding": "identity"}
        for _ in range(_MOST_REDIRECTS):
            reply = hub.get_session().head(
                url, headers=headers, timeout=requesting.STALL_SECONDS, follow_redirects=False
            )
            commit = reply.headers.get("X-Repo-Commit")  # a 404 names it too
            if commit is not None and not self._is_pinned():
                self._repository.revision = commit
            if not reply.has_redirect_location:
                hub.hf_raise_for_status(reply)
                return _Link(url)
            url = urllib.parse.urljoin(url, reply.headers["Location"])
            if not _is_on_the_hub(url):
                return _Link(url)
        raise ConnectionError("TooManyRedirects")

    def _location(self, link: _Link) -> requesting.Location:
        token = None
        if _is_on_the_hub(link.url):  # no other host may see it
            token = build_hf_headers().get("authorization")
        return requesting.location(link.url, token, self._repository.options)


def _is_on_the_hub(url: str) -> bool:
    return urllib.parse.urlsplit(url)[:2] == urllib.parse.urlsplit(constants.ENDPOINT)[:2]


def _request(name: str, call: Callable[[], T]) -> T:
    """Make a call to the Hub, with our retries and our errors about `name`."""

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

    return requesting.retried(lambda: cancellation.detached(attempt))


def _seconds_asked(headers: Any) -> int:
    """How long a refusal says to wait."""
    if used_up := re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", "")):
        return int(used_up[1])
    seconds = headers.get("Retry-After", "")
    return int(seconds) if seconds.isdecimal() else 0


def _unreachable(error: Exception, name: str) -> Exception:
    """Our error for a request that got no reply."""
    chain: list[BaseException] = []
    current: BaseException | None = error
    while current is not None and current not in chain:
        chain.append(current)
        current = current.__cause__ or current.__context__
    text = " ".join(f"{type(each).__name__} {each}" for each in chain)
    unknown = (False, f"{type(error).__name__}; check HF_ENDPOINT and any proxy")
    may_pass, cause = faults.known_cause(text) or unknown
    final = ConnectionError(errno.EHOSTUNREACH, f"The Hub cannot be reached. {cause}", name)
    return faults.PassingError(final) if may_pass else final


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


class _Address(NamedTuple):
    """The parts of an `hf://` URL."""

    kind: str
    repository: str
    revision: str | None
    path: str


def _parsed(url: str) -> _Address:
    """Raises ValueError unless the URL names a place in a repository."""
    if hasattr(hub, "parse_hf_uri"):
        uri = hub.parse_hf_uri(url)
        address = _Address(
            kind=uri.type, repository=uri.id, revision=uri.revision, path=uri.path_in_repo
        )
    else:
        match = re.fullmatch(r"hf://([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*))?", url)
        if match is None:
            raise ValueError
        repository, revision, path = match.groups("")
        address = _Address(
            kind="model",
            repository=repository,
            revision=urllib.parse.unquote(revision),
            path=path.rstrip("/"),
        )
    if ".." in address.path.split("/") or address.kind not in ("model", "dataset", "space"):
        raise ValueError
    return address


def locate(url: str) -> tuple[str, Folder, str]:
    """What to call a URL in messages, the folder that it is in, and its name there."""
    try:
        address = _parsed(url)
    except ValueError:
        form = "hf://[models/|datasets/|spaces/]owner/repo[@revision][/path]"
        raise ValueError(f"{quote(redacted(url))} is not {form}") from None
    path = address.path
    root = url.rstrip("/").removesuffix(path).rstrip("/") + "/"
    if path and url.endswith("/"):
        path += "/"
    parent, slash, name = path.rpartition("/")
    prefix = parent + slash
    repository = _Repository(
        id=address.repository,
        revision=address.revision or "main",
        kind=address.kind,
        options=options_of(url),
    )
    return str(url), HubFolder(root + prefix, repository, prefix), name
