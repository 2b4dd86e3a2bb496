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
import shutil
import sys
import tempfile
import threading
import weakref
from typing import Any

from tensorhaul._common.errors import UnsupportedError

_imported_by_others = "obstore" in sys.modules
try:
    import obstore
except ImportError as missing:
    raise UnsupportedError("URLs need tensorhaul's `remote` extra; install it") from missing

_STORE_CLASSES = {"s3": "S3Store", "gs": "GCSStore", "az": "AzureStore"}
_PF_FORKNOEXEC = 0x40


def _is_forked() -> bool:
    """Linux tells even of a fork that came before this module."""
    with contextlib.suppress(OSError), open("/proc/self/stat", "rb") as status:
        return bool(int(status.read().rpartition(b")")[2].split()[6]) & _PF_FORKNOEXEC)
    return False


_library: Any = None if _imported_by_others and _is_forked() else obstore
_copies = 0
_lock = threading.Lock()
_clients: "weakref.WeakSet[Client]" = weakref.WeakSet()


class Client:
    """One server's or bucket's settings, and this process's connections to it.

    Its requests block, and each is tried once.
    """

    def __init__(self, base: str, authorization: str | None, stall_seconds: float) -> None:
        self._base = base
        self._options: dict[str, object] = {
            "allow_http": True,
            "connect_timeout": datetime.timedelta(seconds=min(10, stall_seconds)),
            "read_timeout": datetime.timedelta(seconds=stall_seconds),
            "timeout": datetime.timedelta(hours=1),
        }
        if authorization:  # the client drops it on a redirect to another origin
            self._options["default_headers"] = {"Authorization": authorization}
        self._store: Any = None

    def get(self, path: str, span: tuple[int, int] | None = None) -> Any:
        store = self._connected()
        return _library.get(store, path, options={"range": span} if span else None)

    def paths(self, prefix: str, folders: bool = False) -> list[str]:
        store = self._connected()
        listing = _library.list_with_delimiter(store, prefix or None)
        return listing["common_prefixes"] if folders else [i["path"] for i in listing["objects"]]

    def disown(self) -> None:
        """Forget the parent's store, and never free it: that takes the locks of its threads."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._store))
        self._store = None

    def _connected(self) -> Any:
        global _library
        with _lock:
            if _library is None:
                _library = _load_copy()
            if self._store is None:
                classes = obstore.store if _library is obstore else _library._store
                name = _STORE_CLASSES.get(self._base.partition(":")[0], "HTTPStore")
                _clients.add(self)
                self._store = getattr(classes, name).from_url(
                    self._base, client_options=self._options, retry_config={"max_retries": 0}
                )
            return self._store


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
