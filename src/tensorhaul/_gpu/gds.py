"""GPUDirect Storage, through libcufile."""

import contextlib
import ctypes
import functools
import glob
import logging
import os
import sys
from typing import Any

from tensorhaul._common.runtime.process import OneProcess, ProcessLock
from tensorhaul._common.text.messages import printable, warn
from tensorhaul._frameworks.base import GpuMemory
from tensorhaul._storage.base import Store
from tensorhaul._storage.local.local_store import Descriptor, DirectStore, LocalStore

_LIBRARY = "libcufile.so.0"
_log = logging.getLogger("tensorhaul")


class _Status(ctypes.Structure):
    _fields_ = (("code", ctypes.c_int), ("cuda", ctypes.c_int))


class _Description(ctypes.Structure):
    _fields_ = (("kind", ctypes.c_int), ("descriptor", ctypes.c_int64), ("ops", ctypes.c_void_p))


class UnavailableError(Exception):
    """Why cuFile cannot serve; the ordinary route takes over."""


class CuFile:
    """The opened cuFile driver."""

    def __init__(self, library: Any) -> None:
        self._library = library
        self._process = OneProcess()
        pointer = ctypes.c_void_p
        int64 = ctypes.c_int64
        for name in ("cuFileDriverOpen", "cuFileDriverGetProperties", "cuFileHandleRegister"):
            getattr(library, name).restype = _Status
        library.cuFileHandleDeregister.argtypes = [pointer]
        library.cuFileRead.argtypes = [pointer, pointer, ctypes.c_size_t, int64, int64]
        library.cuFileRead.restype = ctypes.c_ssize_t
        with contextlib.ExitStack() as restore:
            with contextlib.suppress(OSError):  # without nvidia-fs, opening may close stdin
                stdin = Descriptor(os.dup(0))
                restore.callback(lambda: os.dup2(stdin.number, 0))
            self._check("cuFileDriverOpen")
        properties = (ctypes.c_uint32 * 64)()
        self._check("cuFileDriverGetProperties", properties)
        # `dstatusflags` lists the kinds of storage with a direct path; reads succeed without one.
        self.direct = bool(properties[6])

    def register(self, descriptor: int) -> object:
        if not self._process.is_current():
            raise UnavailableError("cuFile was opened before a fork")
        handle = ctypes.c_void_p()
        description = _Description(kind=1, descriptor=descriptor, ops=None)
        self._check("cuFileHandleRegister", ctypes.byref(handle), ctypes.byref(description))
        return handle

    def deregister(self, handle: object) -> None:
        self._library.cuFileHandleDeregister(handle)

    def read(self, handle: object, offset: int, address: int, position: int, nbytes: int) -> int:
        """The count, or a negative code. cuFile itself stages what is not aligned to 4 KiB."""
        return int(self._library.cuFileRead(handle, address, nbytes, offset, position))

    def _check(self, name: str, *arguments: object) -> None:
        code = getattr(self._library, name)(*arguments).code
        if code:
            raise UnavailableError(f"{name} failed with error {code}")


@functools.cache
def cufile() -> CuFile | str:
    """The opened driver, or why there is none."""
    wheels = (
        glob.glob(os.path.join(glob.escape(p), "nvidia", "*", "lib", _LIBRARY)) for p in sys.path
    )
    for path in (_LIBRARY, *(path for found in wheels for path in found)):
        try:
            return CuFile(ctypes.CDLL(path))
        except OSError:
            continue
        except UnavailableError as error:
            return str(error)
    return f"{_LIBRARY} was not found; install tensorhaul's `gds` extra"


class GdsSession:
    """The cuFile side of one load or handle. It warns once if the bytes took another way."""

    def __init__(self) -> None:
        self._problem: str | None = None
        self._files: dict[str, tuple[object, Descriptor]] = {}
        self._driver: CuFile | None = None
        self._reported = False
        self._lock = ProcessLock()
        self._users = 0
        self._uploaded = False

    def give_up(self, cause: str) -> None:
        self._problem = self._problem or cause

    def __enter__(self) -> None:
        with self._lock():
            self._users += 1
            self._uploaded = True

    def __exit__(self, *_: object) -> None:
        with self._lock():
            self._users -= 1
            while not self._users and self._files and self._driver is not None:
                self._driver.deregister(self._files.popitem()[1][0])

    def read(
        self, store: Store, offset: int, target: GpuMemory, position: int, nbytes: int
    ) -> bool:
        """False if the ordinary route has to read these bytes."""
        try:
            if self._problem is None:
                driver, handle = self._handle(store)
                while nbytes:
                    count = driver.read(handle, offset, target.address, position, nbytes)
                    if not 0 < count <= nbytes:
                        raise UnavailableError(f"cuFileRead gave {count} for {nbytes} bytes")
                    offset += count
                    position += count
                    nbytes -= count
                return True
        except UnavailableError as error:
            self.give_up(str(error))
        return False

    def _handle(self, store: Store) -> tuple[CuFile, object]:
        with self._lock():
            driver = self._driver or cufile()
            if isinstance(driver, str):
                raise UnavailableError(driver)
            self._driver = driver
            if store.name not in self._files:
                descriptor = None
                if isinstance(store, LocalStore | DirectStore):
                    descriptor = store.direct_descriptor()
                if descriptor is None:
                    raise UnavailableError("the source is not a file that can be read directly")
                self._files[store.name] = driver.register(descriptor.number), descriptor
            return driver, self._files[store.name][0]

    def report(self, source: str) -> None:
        if self._reported or not (self._problem or self._driver or self._uploaded):
            return
        if self._problem is not None or self._driver is None:
            cause = self._problem or "casts, strided slices and small tensors pass through the host"
            outcome = f"GPUDirect Storage was not used, so direct reads were: {cause}"
        elif self._driver.direct:
            _log.info("%s: read through GPUDirect Storage", printable(source))
            return
        else:
            outcome = (
                "cuFile ran in compatibility mode, not GPUDirect Storage: it found no storage "
                'with a direct path. Load nvidia-fs, or use io="direct"'
            )
        self._reported = True
        warn(f"{printable(source)}: {outcome}")
