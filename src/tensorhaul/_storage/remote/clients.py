"""obstore's clients, made so that they also work in a forked child.

obstore starts one pool of threads for the process and has no way to start another. A child
inherits the pool without its threads, so any request there would wait forever. The child
therefore loads its own copy of obstore's extension module, which starts its own pool.
"""

import contextlib
import ctypes
import datetime
import importlib.machinery
import importlib.util
import os
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tensorhaul._common.runtime.interrupts import LiveSet
from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import quote
from tensorhaul._storage.remote import faults, replies
from tensorhaul._storage.remote.settings import Settings

if TYPE_CHECKING:
    from tensorhaul._storage.remote.aws import Bucket

_imported_by_others = "obstore" in sys.modules
try:
    import obstore
except ImportError as missing:
    raise UnsupportedError("URLs need tensorhaul's `remote` extra; install it") from missing

_STORE_CLASSES = {"s3": "S3Store", "gs": "GCSStore", "az": "AzureStore"}
_ELSEWHERE = re.compile("BareRedirect|AuthorizationHeaderMalformed|IllegalLocationConstraint")
_UPLOAD_RETRIES = {
    "max_retries": 6,
    "retry_timeout": datetime.timedelta(minutes=5),
    "backoff": {
        "init_backoff": datetime.timedelta(seconds=0.2),
        "max_backoff": datetime.timedelta(seconds=5),
        "base": 3,
    },
}
_PF_FORKNOEXEC = 0x40


def _is_forked() -> bool:
    """Linux tells even of a fork that came before this module."""
    with contextlib.suppress(OSError), open("/proc/self/stat", "rb") as status:
        return bool(int(status.read().rpartition(b")")[2].split()[6]) & _PF_FORKNOEXEC)
    return False


_library: Any = None if _imported_by_others and _is_forked() else obstore
_copies = 0
_lock = threading.Lock()
_clients: "LiveSet[Client]" = LiveSet()


class Client:
    """One server's or bucket's settings, and this process's connections to it.

    Its requests block, and each but `upload` is tried once.
    """

    def __init__(
        self, base: str, authorization: str | None, stall_seconds: float, settings: Settings
    ) -> None:
        self._base, self._scheme = base, base.partition(":")[0]
        self._settings, self._stall_seconds = settings, stall_seconds
        self._headers = dict(settings.connection.get("default_headers", {}))
        if authorization:  # the client drops it on a redirect to another origin
            self._headers["Authorization"] = authorization
        self._stores: dict[str, Any] = {}
        self._bucket: Bucket | None = None
        self._unreadable: set[str] = set()  # paths whose replies obstore refuses

    def get(self, path: str, span: tuple[int, int] | None = None) -> Any:
        if path not in self._unreadable:
            try:
                return self._call("get", path, options={"range": span} if span else None)
            except Exception as error:
                if "contained non UTF-8 characters" not in str(error):
                    raise
                self._unreadable.add(path)
        from tensorhaul._storage.remote.plain import PlainReply

        if self._scheme in _STORE_CLASSES:
            url = self._call("sign", "GET", path, datetime.timedelta(hours=1))
        else:
            url = f"{self._base}/{path}" if path else self._base
        return PlainReply(url, self._headers, span, self._stall_seconds)

    def paths(self, prefix: str, folders: bool = False) -> list[str]:
        try:
            listing = self._call("list_with_delimiter", prefix or None)
        except Exception as error:  # one odd key makes obstore refuse them all
            if self._bucket is None or "object with invalid path" not in str(error):
                raise
            return self._bucket.paths(prefix, folders)
        return listing["common_prefixes"] if folders else [i["path"] for i in listing["objects"]]

    def version(self, path: str) -> dict[str, Any]:
        """What a conditional `put` expects of the object."""
        meta = self._call("head", path)
        return {key: meta[key] for key in ("e_tag", "version") if meta[key] is not None}

    def put(self, path: str, data: bytes, mode: object) -> None:
        self._call("put", path, data, use="write", mode=mode, use_multipart=False)

    def upload(self, path: str, parts: Iterator[Any], size: int, at_once: int) -> None:
        """obstore repeats a part that failed, and aborts the upload if `parts` raises."""
        store = self._connected("upload")
        with self._renewing_keys("upload", store):
            _library.put(store, path, parts, chunk_size=size, max_concurrency=at_once)

    def copy_to_new(self, path: str, target: str) -> None:
        self._call("copy", path, target, use="upload", overwrite=False)

    def delete(self, paths: list[str]) -> None:
        self._call("delete", paths)

    def unfinished_uploads(self, prefix: str) -> list[tuple[str, str]]:
        """Only S3 has a client for it. Azure drops such blocks by itself."""
        return [] if self._bucket is None else self._bucket.unfinished_uploads(prefix)

    def abort_uploads(self, uploads: list[tuple[str, str]]) -> None:
        for upload in uploads:
            assert self._bucket is not None
            self._bucket.abort_upload(*upload)

    def disown(self) -> None:
        """Forget the parent's stores, and never free them: that takes the locks of its threads."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._stores, self._bucket)))
        self._stores, self._bucket = {}, None

    def _call(self, function: str, *arguments: Any, use: str = "read", **options: Any) -> Any:
        store = self._connected(use)
        try:
            with self._renewing_keys(use, store):
                return getattr(_library, function)(store, *arguments, **options)
        except Exception as error:
            if not (_ELSEWHERE.search(str(error)) and self._relocate(use, store)):
                raise
        return getattr(_library, function)(self._connected(use), *arguments, **options)

    @contextlib.contextmanager
    def _renewing_keys(self, use: str, store: object) -> Iterator[None]:
        """If S3 says that the keys have expired, look them up again for the next try."""
        try:
            yield
        except Exception as error:
            refusal = replies.refusal_in(str(error))
            if refusal is not None and refusal.code in faults.EXPIRED_CODES:
                with _lock:
                    if self._bucket is not None and self._stores.get(use) is store:
                        self._bucket = self._new_bucket(self._bucket.store.get("region"))
                        self._stores = {}
            raise

    def _new_bucket(self, region: str | None = None) -> "Bucket":
        from tensorhaul._storage.remote.aws import Bucket

        options = dict(self._settings.store)
        if region is not None:
            options["region"] = region
        return Bucket(self._base, options, self._settings.connection)

    def _relocate(self, use: str, failed: object) -> bool:
        with _lock:
            if self._stores.get(use) is failed and self._bucket and self._bucket.relocate():
                self._stores = {}
            return self._stores.get(use) is not failed

    def _connected(self, use: str) -> Any:
        global _library
        with _lock:
            if _library is None:
                _library = _load_copy()
            if use not in self._stores:
                _clients.add(self)
                self._stores[use] = self._new_store(use)
            return self._stores[use]

    def _new_store(self, use: str) -> Any:
        if self._scheme == "s3" and self._bucket is None and importlib.util.find_spec("botocore"):
            self._bucket = self._new_bucket()
        given, stall = self._bucket or self._settings, self._stall_seconds
        # While a large part goes out, nothing comes in, so a stall cannot be told.
        waits = (
            {"read_timeout": stall, "timeout": 3600} if use == "read" else {"timeout": 20 * stall}
        )
        waits["connect_timeout"] = min(10, stall)
        timeouts = {key: datetime.timedelta(seconds=value) for key, value in waits.items()}
        connection = {"allow_http": True, **timeouts, **given.connection}
        classes = obstore.store if _library is obstore else _library._store
        kind = getattr(classes, _STORE_CLASSES.get(self._scheme, "HTTPStore"))
        make, address, options = kind.from_url, self._base, {}
        if self._scheme == "s3":  # `from_url` refuses aws_endpoint_url_s3
            make, address = kind, self._base.partition("://")[2]
            options = {"copy_if_not_exists": "multipart"}
        try:
            return make(
                address,
                client_options=connection | {"default_headers": self._headers},
                retry_config=_UPLOAD_RETRIES if use == "upload" else {"max_retries": 0},
                **options | given.store,
            )
        except Exception as error:
            if not (unknown := re.search(r"key: '(.*?)' is not valid", str(error))):
                raise
            raise faults.OptionError(
                f"{self._base}: {quote(unknown[1])} is not a storage option of this store; correct "
                'it, or give it to another URL alone, as in {"s3://bucket": {"profile": "work"}}'
            ) from None


def _load_copy() -> Any:
    global _copies
    _copies += 1
    # The module registers its parts under obstore's own names, which must stay the original's.
    originals = {k: v for k, v in sys.modules.copy().items() if k.startswith("obstore.")}
    try:
        with open(originals["obstore._obstore"].__file__ or "", "rb") as source, _scratch() as copy:
            shutil.copyfileobj(source, copy)
            copy.flush()
            # The system's loader goes by the path, so it must differ from an ancestor's.
            path = f"/proc/self/fd/{'./' * _copies}{copy.fileno()}"
            loader = importlib.machinery.ExtensionFileLoader(f"{__name__}._obstore", path)
            spec = importlib.machinery.ModuleSpec(loader.name, loader, origin=path)
            loader.exec_module(module := importlib.util.module_from_spec(spec))
            return module
    except (OSError, ImportError) as error:
        raise UnsupportedError(
            f'URLs cannot be read in a forked process here ({error}); use the "spawn" start '
            'method, as in DataLoader(..., multiprocessing_context="spawn")'
        ) from None
    finally:
        sys.modules.update(originals)


def _scratch() -> Any:
    if hasattr(os, "memfd_create"):  # /tmp may be read-only, or forbid running code
        return open(os.memfd_create("obstore"), "wb")
    return tempfile.TemporaryFile()


def _start_afresh() -> None:
    global _library, _lock
    _library, _lock = None, threading.Lock()
    for client in _clients:
        client.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
