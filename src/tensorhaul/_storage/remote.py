"""Objects behind http(s), s3, gs and az URLs, read in ranges through obstore."""

import base64
import datetime
import errno
import functools
import os
import re
import tempfile
import threading
import urllib.parse
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorhaul._storage.base import Pace, Store
from tensorhaul._storage.folder import Folder
from tensorhaul._storage.local import Descriptor, LocalStore
from tensorhaul._tensors import Bytes
from tensorhaul._text import printable, quote, warn
from tensorhaul.errors import FormatError, UnsupportedError

try:
    import obstore
    from obstore import exceptions
except ImportError as missing:
    raise UnsupportedError("URLs need tensorhaul's `remote` extra; install it") from missing

RETRIES = 4
STALL_SECONDS = 30
_BLOCK = 64 << 10  # the least that is fetched for a header
# Where a server lists nothing, these are asked for, in this order.
USUAL_NAMES = tuple(
    single + index
    for single in ("model.safetensors", "pytorch_model.bin", "model_state.pdparams")
    for index in ("", ".index.json")
)

Location = tuple[Any, str]  # an obstore store, and a path in it


def redacted(text: str) -> str:
    """Without the passwords and query strings of its URLs, which may be credentials."""
    return re.sub(r"(\w://)(?:[^/\s]*@)?([^\s?#]*)\S*", r"\1\2", text)


def _seconds(count: float) -> datetime.timedelta:
    return datetime.timedelta(seconds=count)


@functools.lru_cache(maxsize=64)
def _client(base: str, authorization: str | None, _environment: object) -> Any:
    """Kept, as making one loads the system's certificates and starts a pool of connections."""
    options: Any = {"allow_http": True, "connect_timeout": _seconds(10), "timeout": _seconds(3600)}
    options["read_timeout"] = _seconds(STALL_SECONDS)
    if authorization:  # the client drops it on a redirect to another origin
        options["default_headers"] = {"Authorization": authorization}
    backoff = {"init_backoff": _seconds(0.1), "max_backoff": _seconds(5), "base": 3}
    retry: Any = {"max_retries": RETRIES, "retry_timeout": _seconds(180), "backoff": backoff}
    make: Any = obstore.store.HTTPStore if base.startswith("http") else obstore.store.from_url
    return make(base, client_options=options, retry_config=retry)


def location(url: str, authorization: str | None = None) -> Location:
    settings = sorted(
        i for i in os.environ.items() if i[0].startswith(("AWS_", "AZURE_", "GOOGLE_"))
    )
    environment = os.getpid(), RETRIES, STALL_SECONDS, *settings
    scheme, _, rest = url.partition("://")
    host, _, path = rest.partition("/")
    if scheme.startswith("http"):
        login, _, host = host.rpartition("@")
        if login:
            authorization = (
                "Basic " + base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
            )
        url = f"{scheme}://{host}/{path}"
        path = urllib.parse.unquote(path.partition("#")[0])
        if not re.fullmatch(
            r"[\w./-]*", rest.partition("/")[2], re.ASCII
        ):  # signed or escaped: keep it as it is
            return _client(url, authorization, environment), ""
    return _client(f"{scheme}://{host}", authorization, environment), path


def translated(error: Exception, name: str) -> Exception:
    text = redacted(str(error).partition("Debug source")[0])
    if isinstance(error, FileNotFoundError | exceptions.NotFoundError):
        return FileNotFoundError(errno.ENOENT, "The server has no such file (404)", name)
    if isinstance(error, exceptions.UnauthenticatedError):
        return PermissionError(errno.EACCES, "The server wants valid credentials (401)", name)
    if isinstance(error, exceptions.PermissionDeniedError):
        return PermissionError(errno.EACCES, "Access is refused, or the link expired (403)", name)
    # What follows a status is the server's own text, which may echo credentials.
    cause = printable(
        " ".join(re.sub(r"(?s)(status code: \d+[\w ]*).*", r"\1", text).split())[:400]
    )
    return OSError(errno.EIO, f"The request failed; try again later. {cause}", name)


_FAILURES = (exceptions.BaseError, FileNotFoundError, ValueError)


class RemoteStore(Store):
    """Every reply must describe the version that the first one did."""

    size: int

    def __init__(self, name: str, resolve: Callable[[], Location]) -> None:
        self.name, self._resolve = name, resolve
        self._location: Location | None = resolve()
        self._version: object = None
        self._lock = threading.Lock()
        first = np.empty(_BLOCK, np.uint8)
        self._cached = 0, first[: self._fetch(0, first)].tobytes()

    def pace(self) -> Pace:
        return Pace(16, piece=16 << 20, gap=256 << 10, turn=0)

    def read(self, offset: int, length: int) -> bytes:
        length = max(0, min(length, self.size - offset))
        start, data = self._cached
        if length and not start <= offset <= offset + length <= start + len(data):
            out = np.empty(min(max(length, _BLOCK // 8), self.size - offset), np.uint8)
            self.read_into(offset, out)
            start, data = offset, out.tobytes()
            if len(data) <= _BLOCK:
                self._cached = start, data
        return data[offset - start : offset - start + length]

    def read_into(self, offset: int, out: Bytes) -> None:
        if offset + len(out) > self.size or (len(out) and self._fetch(offset, out) < len(out)):
            raise self._cut_short(min(self.size, offset + len(out)))

    def close(self) -> None:
        self._location = None

    def _fetch(self, offset: int, out: Bytes) -> int:
        for attempt in range(RETRIES + 1):
            place = self._location
            if place is None:
                raise self._closed()
            try:
                reply = obstore.get(*place, options={"range": (offset, offset + len(out))})
            except _FAILURES as error:
                failure = translated(error, self.name)
                if type(failure) is OSError and _is_about_range(error):
                    raise NoRangesError if self._version is None else self._changed() from None
                if attempt or self._version is None or not isinstance(failure, PermissionError):
                    raise failure from None
                self._renew(place)  # a signed link may have expired
                continue
            self._check(reply)
            try:
                if (count := _receive(reply, out)) == min(len(out), self.size - offset):
                    return count
                failure = OSError(errno.EIO, "The server's reply has the wrong length", self.name)
            except _FAILURES as error:
                failure = translated(error, self.name)
        raise failure from None

    def _renew(self, stale: Location) -> None:
        with self._lock:
            if self._location is stale:
                self._location = self._resolve()

    def _check(self, reply: Any) -> None:
        check_encoding(reply, self.name)
        meta = reply.meta
        version = meta["size"], meta["e_tag"] or meta["last_modified"]
        if self._version is None:
            self._version, self.size = version, meta["size"]
        elif version != self._version:
            raise self._changed()

    def _changed(self) -> Exception:
        return FormatError(
            f"{printable(self.name)}: the file changed on the server while it was read, or the "
            "server stopped honouring ranges; load it again"
        )


class NoRangesError(Exception):
    pass


def _is_about_range(error: Exception) -> bool:
    if status := re.search(r"status code: (\d+)", str(error)):
        return status[1] == "416"
    return bool(re.search(r"(?i)range|partial", re.sub(r"\S*/\S*", "", str(error))))


def _receive(reply: Any, out: Bytes) -> int:
    count = 0
    for chunk in reply.stream(min_chunk_size=256 << 10):
        data = np.frombuffer(chunk, np.uint8)
        if count + len(data) > len(out):
            return -1
        out[count : count + len(data)] = data
        count += len(data)
    return count


def check_encoding(reply: Any, name: str) -> None:
    encoding = reply.attributes.get("Content-Encoding", "identity")
    if encoding.lower() not in ("identity", ""):
        raise FormatError(
            f"{printable(name)}: the server sends it compressed ({quote(encoding)}), so ranges "
            "cannot be read; download it, or turn the compression off"
        )


def open_remote(name: str, resolve: Callable[[], Location]) -> Store:
    try:
        return RemoteStore(name, resolve)
    except NoRangesError:
        pass
    try:
        with tempfile.TemporaryFile() as spool:
            reply = obstore.get(*resolve())
            check_encoding(reply, name)
            if reply.meta["size"] > _BLOCK:
                warn(f"{printable(name)}: the server ignores ranges, so all of it is downloaded")
            for chunk in reply.stream(min_chunk_size=1 << 20):
                spool.write(chunk)
            spool.flush()
            descriptor = Descriptor(os.dup(spool.fileno()))
    except _FAILURES as error:
        raise translated(error, name) from None
    return LocalStore(descriptor, name, os.fstat(descriptor.number), has_path=False)


class RemoteFolder(Folder):
    """`url` ends in a slash. A `query`, such as a shared access signature, goes with each file."""

    threads = 32

    def __init__(self, url: str, query: str = "", spelled: str = "") -> None:
        """`spelled` is a file's name as the caller escaped it, which a signature may cover."""
        self._spellings = {urllib.parse.unquote(spelled): spelled}
        self.name, self._url, self._query = redacted(url), url, query
        self._http = url.startswith("http")

    def open(self, name: str) -> Store:
        if not name:
            raise IsADirectoryError
        escaped = self._spellings.get(name) or urllib.parse.quote(name)
        url = self._url + (escaped if self._http else name) + self._query
        try:
            return open_remote(self.name + name, lambda: location(url))
        except _FAILURES as error:
            if isinstance(error, FormatError | OSError):
                raise
            raise translated(error, self.name + name) from None

    def subfolder(self, name: str) -> Folder | None:
        path = urllib.parse.quote(name) if self._http else name
        return RemoteFolder(f"{self._url}{path}/" if name else self._url, self._query)

    def names(self) -> list[str]:
        if self._http:
            return first_present(self, USUAL_NAMES)
        try:
            store, prefix = location(self._url)
            found = obstore.list_with_delimiter(store, prefix or None)["objects"]
        except _FAILURES as error:
            raise translated(error, self.name) from None
        return [item["path"].rpartition("/")[2] for item in found]


def first_present(folder: Folder, names: Sequence[str]) -> list[str]:
    return next(([name] for name in names if folder.has(name)), [])


def locate(url: str) -> tuple[str, Folder, str]:
    scheme, _, rest = url.partition("://")
    scheme, query = scheme.lower(), ""
    if scheme not in ("http", "https", "s3", "gs", "az"):
        raise ValueError(f"{quote(scheme)} URLs are not read; use http(s), s3, gs, az or hf")
    if scheme.startswith("http"):
        rest, mark, query = rest.partition("#")[0].partition("?")
        query = mark + query
    parent, _, name = (rest if "/" in rest else rest + "/").rpartition("/")
    folder = RemoteFolder(f"{scheme}://{parent}/", query, name)
    name = urllib.parse.unquote(name) if scheme.startswith("http") else name
    return folder.name + name, folder, name
