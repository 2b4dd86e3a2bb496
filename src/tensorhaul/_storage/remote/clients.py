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
import urllib.request
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

from tensorhaul._common.runtime.interrupts import LiveSet
from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import quote
from tensorhaul._storage.remote import faults, plain, replies
from tensorhaul._storage.remote.settings import Settings

if TYPE_CHECKING:
    from tensorhaul._storage.remote.aws import Bucket

_imported_by_others = "obstore" in sys.modules
try:
    import obstore
except ImportError as missing:
    raise UnsupportedError("URLs need tensorhaul's `remote` extra; install it") from missing

# Each use has a store of its own, since their timeouts and retries differ.
_Use = Literal["read", "write", "upload"]
_STORE_CLASSES = {"s3": "S3Store", "gs": "GCSStore", "az": "AzureStore"}
_WRONG_REGION = re.compile("BareRedirect|AuthorizationHeaderMalformed|IllegalLocationConstraint")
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
_BULK = 1 << 20
_NEEDS_NORMALISING = re.compile(r"(?i)[^\w:/.~%?&=+,@-]|/(\.|%2e){1,2}(/|$)|[^:]//", re.ASCII)
_MAY_MEAN_THE_CLIENT = (102, 103, 400, 401, 403, 404, 406)


def _is_forked() -> bool:
    """Whether this process is a fork. Linux tells even of one that came before this module."""
    with contextlib.suppress(OSError), open("/proc/self/stat", "rb") as status:
        fields = status.read().rpartition(b")")[2].split()  # those after the program's name
        flags = int(fields[6])
        return bool(flags & _PF_FORKNOEXEC)
    return False


# The obstore that works in this process; None while it needs a copy.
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
        self._base = base
        self._scheme = base.partition(":")[0]
        self._settings = settings
        self._stall_seconds = stall_seconds
        self._headers = dict(settings.connection.get("default_headers", {}))
        if authorization:  # the client drops it on a redirect to another origin
            self._headers["Authorization"] = authorization
        self._stores: dict[_Use, Any] = {}
        self._bucket: Bucket | None = None
        self._unreadable: set[str] = set()  # paths whose replies obstore refuses
        self._takes_bulk_plainly = (
            self._scheme == "http"
            and not settings.connection
            and not urllib.request.getproxies_environment()
        )

    def get(self, path: str, span: tuple[int, int] | None = None) -> Any:
        """The reply to a request for an object, or for the bytes of `span`."""
        is_bulk = span is not None and span[1] - span[0] >= _BULK
        if is_bulk and (reply := self._get_plainly(path, span)) is not None:
            return reply
        if path not in self._unreadable:
            options = {"range": span} if span else None
            try:
                return self._call("get", path, options=options)
            except Exception as error:
                if "contained non UTF-8 characters" not in str(error):
                    raise
                self._unreadable.add(path)
        return self._get_without_obstore(path, span)

    def _get_plainly(self, path: str, span: tuple[int, int] | None) -> Any:
        """A reply to receive in place; None where urllib might not act as obstore does."""
        url = self._url(path)
        if not self._takes_bulk_plainly or _NEEDS_NORMALISING.search(url):
            return None
        send = plain.opener_for_one_server().open
        try:
            return plain.PlainReply(url, self._headers, span, self._stall_seconds, send)
        except plain.RedirectedError:  # perhaps to HTTPS, and with rules for the login
            pass
        except faults.StatusError as error:
            if error.refusal.status not in _MAY_MEAN_THE_CLIENT:
                raise
        self._takes_bulk_plainly = False
        return None

    def _get_without_obstore(self, path: str, span: tuple[int, int] | None) -> Any:
        if self._scheme in _STORE_CLASSES:
            url = self._call("sign", "GET", path, datetime.timedelta(hours=1))
        else:
            url = self._url(path)
        return plain.PlainReply(url, self._headers, span, self._stall_seconds)

    def _url(self, path: str) -> str:
        return f"{self._base}/{path}" if path else self._base

    def paths(self, prefix: str, folders: bool = False) -> list[str]:
        """The objects directly under a prefix, or its subfolders."""
        try:
            listing = self._call("list_with_delimiter", prefix or None)
        except Exception as error:  # one odd key makes obstore refuse them all
            if self._bucket is None or "object with invalid path" not in str(error):
                raise
            return self._bucket.paths(prefix, folders)
        if folders:
            return list(listing["common_prefixes"])
        return [entry["path"] for entry in listing["objects"]]

    def objects(self, prefix: str) -> list[dict[str, Any]]:
        """All objects under a prefix, at any depth, with their sizes and times."""
        return list(self._call("list", prefix or None, chunk_size=1000).collect())

    def version(self, path: str) -> dict[str, Any]:
        """What a conditional `put` expects of the object."""
        meta = self._call("head", path)
        return {key: meta[key] for key in ("e_tag", "version") if meta[key] is not None}

    def put(self, path: str, data: bytes, mode: object) -> None:
        self._call("put", path, data, use="write", mode=mode, use_multipart=False)

    def upload(self, path: str, parts: Iterator[Any], size: int, at_once: int) -> None:
        """Write an object in parts. obstore retries each, and aborts if `parts` raises."""
        store = self._store_for("upload")
        with self._renewing_keys("upload", store):
            _library.put(store, path, parts, chunk_size=size, max_concurrency=at_once)

    def copy_to_new(self, path: str, target: str) -> None:
        self._call("copy", path, target, use="upload", overwrite=False)

    def delete(self, paths: list[str]) -> None:
        self._call("delete", paths)

    def unfinished_uploads(self, prefix: str) -> list[tuple[str, str]]:
        """The paths and ids of uploads that never ended. Azure drops such blocks by itself."""
        if self._bucket is None:  # only S3 has a client for it
            return []
        return self._bucket.unfinished_uploads(prefix)

    def abort_uploads(self, uploads: list[tuple[str, str]]) -> None:
        for upload in uploads:
            assert self._bucket is not None
            self._bucket.abort_upload(*upload)

    def forget_parents_stores(self) -> None:
        """Forget the parent's stores, and never free them: that takes the locks of its threads."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._stores, self._bucket)))
        self._stores = {}
        self._bucket = None

    def _call(self, function: str, *arguments: Any, use: _Use = "read", **options: Any) -> Any:
        """Call one of obstore's functions, and once more if the bucket is in another region."""
        store = self._store_for(use)
        try:
            with self._renewing_keys(use, store):
                return getattr(_library, function)(store, *arguments, **options)
        except Exception as error:
            if not (_WRONG_REGION.search(str(error)) and self._find_region(use, store)):
                raise
        return getattr(_library, function)(self._store_for(use), *arguments, **options)

    @contextlib.contextmanager
    def _renewing_keys(self, use: _Use, store: object) -> Iterator[None]:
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

    def _find_region(self, use: _Use, failed: object) -> bool:
        """Look the bucket's region up. True if another store now takes the place of `failed`."""
        with _lock:
            if self._stores.get(use) is failed and self._bucket and self._bucket.relocate():
                self._stores = {}
            return self._stores.get(use) is not failed

    def _store_for(self, use: _Use) -> Any:
        global _library
        with _lock:
            if _library is None:
                _library = _load_copy()
            if use not in self._stores:
                _clients.add(self)
                self._stores[use] = self._new_store(use)
            return self._stores[use]

    def _new_store(self, use: _Use) -> Any:
        if self._scheme == "s3" and self._bucket is None and importlib.util.find_spec("botocore"):
            self._bucket = self._new_bucket()
        given = self._bucket or self._settings
        connection = {
            "allow_http": True,
            **self._timeouts(use),
            **given.connection,
            "default_headers": self._headers,
        }
        retries = _UPLOAD_RETRIES if use == "upload" else {"max_retries": 0}
        classes = obstore.store if _library is obstore else _library._store
        store_class = getattr(classes, _STORE_CLASSES.get(self._scheme, "HTTPStore"))
        try:
            if self._scheme == "s3":  # `from_url` refuses aws_endpoint_url_s3
                bucket_name = self._base.partition("://")[2]
                options = {"copy_if_not_exists": "multipart", **given.store}
                return store_class(
                    bucket_name, client_options=connection, retry_config=retries, **options
                )
            return store_class.from_url(
                self._base, client_options=connection, retry_config=retries, **given.store
            )
        except Exception as error:
            unknown = re.search(r"key: '(.*?)' is not valid", str(error))
            if unknown is None:
                raise
            raise faults.OptionError(
                f"{self._base}: {quote(unknown[1])} is not a storage option of this store; correct "
                'it, or give it to another URL alone, as in {"s3://bucket": {"profile": "work"}}'
            ) from None

    def _timeouts(self, use: _Use) -> dict[str, datetime.timedelta]:
        stall = self._stall_seconds
        seconds = {"connect_timeout": min(10, stall)}
        if use == "read":
            seconds["read_timeout"] = stall
            seconds["timeout"] = 3600
        else:  # while a large part goes out, nothing comes in, so a stall cannot be told
            seconds["timeout"] = 20 * stall
        return {key: datetime.timedelta(seconds=value) for key, value in seconds.items()}


def _load_copy() -> Any:
    """A new copy of obstore's extension module, which starts its own threads."""
    global _copies
    _copies += 1
    # The module registers its parts under obstore's own names, which must stay the original's.
    modules = sys.modules.copy()
    originals = {name: module for name, module in modules.items() if name.startswith("obstore.")}
    extension = originals["obstore._obstore"].__file__ or ""
    try:
        with open(extension, "rb") as source, _loadable_file() as copy:
            shutil.copyfileobj(source, copy)
            copy.flush()
            # The system's loader goes by the path, so it must differ from an ancestor's.
            path = f"/proc/self/fd/{'./' * _copies}{copy.fileno()}"
            loader = importlib.machinery.ExtensionFileLoader(f"{__name__}._obstore", path)
            spec = importlib.machinery.ModuleSpec(loader.name, loader, origin=path)
            module = importlib.util.module_from_spec(spec)
            loader.exec_module(module)
            return module
    except (OSError, ImportError) as error:
        raise UnsupportedError(
            f'URLs cannot be read in a forked process here ({error}); use the "spawn" start '
            'method, as in DataLoader(..., multiprocessing_context="spawn")'
        ) from None
    finally:
        sys.modules.update(originals)


def _loadable_file() -> Any:
    if hasattr(os, "memfd_create"):  # /tmp may be read-only, or forbid running code
        return open(os.memfd_create("obstore"), "wb")
    return tempfile.TemporaryFile()


def _after_fork() -> None:
    global _library, _lock
    _library = None
    _lock = threading.Lock()
    for client in _clients:
        client.forget_parents_stores()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
