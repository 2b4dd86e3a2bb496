"""Objects behind http(s), s3, gs and az URLs, read in ranges through obstore."""

import base64
import contextlib
import dataclasses
import errno
import functools
import os
import random
import re
import tempfile
import threading
import urllib.parse
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from tensorhaul._common.runtime import cancellation
from tensorhaul._common.text.errors import FormatError
from tensorhaul._common.text.messages import Advice, printable, quote, warn
from tensorhaul._common.values.tensors import Bytes
from tensorhaul._storage.base import ReadTuning, Store
from tensorhaul._storage.folder import USUAL_SIDE_FILES, Folder
from tensorhaul._storage.local.local_store import Descriptor, LocalStore
from tensorhaul._storage.remote import faults
from tensorhaul._storage.remote.clients import Client
from tensorhaul._storage.remote.settings import settings_for
from tensorhaul._storage.urls import options_of

T = TypeVar("T")

RETRIES = 4
STALL_SECONDS = 30
_PATIENCE_SECONDS = 330  # for all of a request's pauses; the Hub's rate limits last five minutes
_WORTH_TELLING = 1  # seconds of a pause
_BLOCK = 64 << 10  # the least that is fetched for a header
# Where a server lists nothing, these are asked for, in this order.
USUAL_NAMES = tuple(
    single + index
    for single in ("model.safetensors", "pytorch_model.bin", "model_state.pdparams")
    for index in ("", ".index.json")
)

Options = Mapping[str, Any]
Location = tuple[Client, str]  # the second is a path on the client's server


def redacted(url: str) -> str:
    """Without its password and query string, which may be credentials."""
    return re.sub(r"(?s)(?<=://)[^/]*@|[?#].*", "", url)


def retried(attempt: Callable[[], T]) -> T:
    """The one retry policy. The clients' own are off, as they would multiply it."""
    tries, paused = 0, 0.0
    while True:
        try:
            return attempt()
        except faults.PassingError as fault:
            # Jitter keeps many readers apart; a seeded generator is the user's, and left alone.
            backoff = min(5, 0.2 * 3**tries) * random.SystemRandom().uniform(0.5, 1)
            pause = fault.seconds + backoff
            tries, paused = tries + 1, paused + pause
            if tries > RETRIES or paused > _PATIENCE_SECONDS:
                raise fault.final from None
            if fault.seconds > _WORTH_TELLING:
                name = printable(str(fault.final.filename))
                warn(f"{name}: the server limits requests, and asks to wait {fault.seconds} s")
        cancellation.sleep(pause)


def request(name: str, call: Callable[[], T]) -> T:
    return retried(lambda: request_once(name, call))


def request_once(name: str, call: Callable[[], T], ranged: bool = False) -> T:
    with faults.translating(name, ranged):
        return cancellation.detached(call)


# Kept, as making one loads the system's certificates and starts a pool of connections.
_client = functools.lru_cache(maxsize=64)(Client)


def location(
    url: str, authorization: str | None = None, options: Options | None = None
) -> Location:
    scheme, _, rest = url.partition("://")
    host, _, path = rest.partition("/")
    base = f"{scheme}://{host}"
    if scheme.startswith("http"):
        login, _, host = host.rpartition("@")
        if login:
            authorization = (
                "Basic " + base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
            )
        base = f"{scheme}://{host}"
        if not re.fullmatch(r"[\w./-]*", path, re.ASCII):  # signed or escaped: keep it as it is
            base, path = f"{base}/{path}", ""
    return _client(base, authorization, STALL_SECONDS, settings_for(base, options or {})), path


class _Landing:
    """The caller's memory, lent to a request that may outlive the caller's wait."""

    def __init__(self, out: Bytes) -> None:
        self._out: Bytes | None = out
        self._lock = threading.Lock()

    def receive(self, reply: Any) -> int:
        """The number of bytes that came, or -1 for too many."""
        count = 0
        for chunk in reply.stream(min_chunk_size=256 << 10):
            data = np.frombuffer(chunk, np.uint8)
            if not self._put(count, data):
                return -1
            count += len(data)
        return count

    def close(self) -> None:
        """Once this returns, nothing more is written."""
        self._out = None
        with self._lock:  # a copy may be under way
            pass

    def _put(self, position: int, data: Bytes) -> bool:
        with self._lock:
            out = self._out
            if out is None or position + len(data) > len(out):
                return False
            out[position : position + len(data)] = data
            return True


class RemoteStore(Store):
    """Every reply must describe the version that the first one did."""

    size: int

    def __init__(self, name: str, resolve: Callable[[], Location]) -> None:
        self.name, self._resolve = name, resolve
        self._location: Location | None = resolve()
        self._version: object = None
        self._locks: dict[int, threading.Lock] = {}  # by process, as a fork may find one held
        first = np.empty(_BLOCK, np.uint8)
        self._cached = 0, first[: self._fetch(0, first)].tobytes()

    def tuning(self) -> ReadTuning:
        return ReadTuning(16, piece=16 << 20, gap=256 << 10, turn=0)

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
        renewed = False

        def attempt() -> int:
            nonlocal renewed
            if (place := self._location) is None:
                raise self._closed()
            try:
                return self._fetch_once(place, offset, out)
            except faults.RangeError:
                if self._version is None:
                    raise
                raise self._changed() from None
            except FileNotFoundError:
                if self._version is None:
                    raise
                cause = "It was removed while it was read (404), as by a newer save; load it again"
                raise FileNotFoundError(errno.ENOENT, cause, self.name) from None
            except faults.PassingError as fault:
                if fault.status == 429:  # obstore hides how long to wait; a resolver will see it
                    self._renew(place)
                raise
            except PermissionError:
                if renewed or self._version is None:
                    raise
            renewed = True
            self._renew(place)  # a signed link may have expired
            return attempt()

        return retried(attempt)

    def _fetch_once(self, place: Location, offset: int, out: Bytes) -> int:
        (client, path), span, landing = place, (offset, offset + len(out)), _Landing(out)

        def get() -> int:
            self._check(reply := client.get(path, span))
            return landing.receive(reply)

        with contextlib.closing(landing):
            count = request_once(self.name, get, ranged=True)
        if count != min(len(out), self.size - offset):
            cause = f"The server's reply has the wrong length; {faults.TRY_LATER}"
            raise faults.PassingError(OSError(errno.EIO, cause, self.name))
        return count

    def _renew(self, stale: Location) -> None:
        lock = self._locks.setdefault(os.getpid(), threading.Lock())
        while not lock.acquire(timeout=cancellation.POLL_SECONDS):
            cancellation.check()
        try:
            if self._location is stale:
                self._location = self._resolve()
        finally:
            lock.release()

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
    except faults.RangeError:
        pass
    client, path = resolve()

    def download() -> Store:
        reply = request_once(name, lambda: client.get(path))
        check_encoding(reply, name)
        if reply.meta["size"] > _BLOCK:
            warn(f"{printable(name)}: the server ignores ranges, so all of it is downloaded")
        return request_once(name, lambda: _spooled(reply, name))

    return retried(download)


def _spooled(reply: Any, name: str) -> Store:
    with tempfile.TemporaryFile() as spool:
        for chunk in reply.stream(min_chunk_size=1 << 20):
            cancellation.check()
            spool.write(chunk)
        spool.flush()
        descriptor = Descriptor(os.dup(spool.fileno()))
    return LocalStore(descriptor, name, os.fstat(descriptor.number), has_path=False)


@dataclasses.dataclass
class RemoteFolder(Folder):
    url: str = dataclasses.field(repr=False)  # ends in a slash
    options: Options = dataclasses.field(repr=False)
    query: str = dataclasses.field(default="", repr=False)  # such as a signature, for each file
    spelled: str = ""  # a file's name as the caller escaped it, which a signature may cover
    listed: list[str] | None = None
    is_guessed: bool = False  # whether `listed` may lack some

    def __post_init__(self) -> None:
        self.name, self._http = redacted(self.url), self.url.startswith("http")

    def location(self, name: str) -> Location:
        if self._http:
            is_spelled = name == urllib.parse.unquote(self.spelled)
            name = self.spelled if is_spelled else urllib.parse.quote(name)
        return location(self.url + name + self.query, options=self.options)

    def open(self, name: str) -> Store:
        if not name:
            raise IsADirectoryError
        return open_remote(self.name + name, lambda: self.location(name))

    def has(self, name: str) -> bool:
        with contextlib.suppress(PermissionError):  # as many servers say of what they lack
            return super().has(name)
        return False

    def subfolder(self, name: str) -> "RemoteFolder":
        path = urllib.parse.quote(name) if self._http else name
        return RemoteFolder(f"{self.url}{path}/" if name else self.url, self.options, self.query)

    def snapshot(self, guesses: Sequence[str] = USUAL_NAMES[:2]) -> "RemoteFolder":
        """Where listing is refused, `guesses` are asked for."""
        names = self._list(folders=False)
        listed = [*filter(self.has, guesses)] if names is None else names
        return dataclasses.replace(self, listed=listed, is_guessed=names is None)

    def names(self) -> list[str]:
        names = self._list(folders=False) if self.listed is None else self.listed
        return self._guessed_names() if names is None else names

    def subfolders(self) -> list[str]:
        return self._list(folders=True) or []

    def contents(self) -> tuple[list[str], list[str]]:
        if (names := self._list(folders=False)) is None:
            return [*self._guessed_names(), *filter(self.has, USUAL_SIDE_FILES)], []
        return names, self.subfolders()

    def _guessed_names(self) -> list[str]:
        if not (found := first_present(self, (*USUAL_NAMES, ".metadata", "0.metadata"))):
            super().has(USUAL_NAMES[0])  # raises if that was a refusal
        return found

    def _list(self, folders: bool) -> list[str] | None:
        """None if the server lists nothing, or not for this user."""
        if not self._http:
            client, prefix = self.location("")
            with contextlib.suppress(PermissionError):
                paths = request(self.name, lambda: client.paths(prefix, folders))
                return [path.rpartition("/")[2] for path in paths if path != prefix.rstrip("/")]
        return None


def first_present(folder: Folder, names: Sequence[str]) -> list[str]:
    return next(([name] for name in names if folder.has(name)), [])


def _check_address(scheme: str, rest: str) -> None:
    """A password with a bare /, ? or # passes for a port, and `redacted` would leave it in."""
    host = re.split(r"[/?#]", rest)[0].rpartition("@")[2]
    if not re.fullmatch(r"(\[.+\]|[^:\s]+)(:\d*)?", host):
        shown = re.split(r"\?[\w-]+=", rest)[0].rpartition("@")[2]
        raise faults.malformed(redacted(f"{scheme}://{shown}"), "no valid host and port")


def locate(url: str) -> tuple[str, RemoteFolder, str]:
    scheme, _, rest = url.partition("://")
    scheme, query = scheme.lower(), ""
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
    parent, _, name = (rest if "/" in rest else rest + "/").rpartition("/")
    folder = RemoteFolder(f"{scheme}://{parent}/", options_of(url), query, name)
    name = urllib.parse.unquote(name) if scheme.startswith("http") else name
    return folder.name + name, folder, name
