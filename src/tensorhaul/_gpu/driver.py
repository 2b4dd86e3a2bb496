"""The few CUDA driver calls that move bytes. Frameworks allocate; the copies are all ours.

The driver is called directly, so torch and Paddle share one pipeline and need no binding.
"""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from typing import Any

from tensorhaul._common.text.errors import Error

_P = ctypes.c_void_p
_SIZE = ctypes.c_size_t
_INT = ctypes.c_int
_SIGNATURES: dict[str, list[Any]] = {
    "cuInit": [_INT],
    "cuGetErrorName": [_INT, _P],
    "cuDeviceGet": [_P, _INT],
    "cuDevicePrimaryCtxRetain": [_P, _INT],
    "cuCtxPushCurrent_v2": [_P],
    "cuCtxPopCurrent_v2": [_P],
    "cuMemHostRegister_v2": [_P, _SIZE, _INT],
    "cuMemHostUnregister": [_P],
    "cuStreamCreate": [_P, _INT],
    "cuStreamSynchronize": [_P],
    "cuMemcpy": [_P, _P, _SIZE],
    "cuMemcpyHtoDAsync_v2": [_P, _P, _SIZE, _P],
    "cuMemcpyDtoHAsync_v2": [_P, _P, _SIZE, _P],
}
_OUT_OF_MEMORY = 2
_PORTABLE = _NON_BLOCKING = 1


class Driver:
    def __init__(self, library: Any) -> None:
        self._library = library
        self._contexts: dict[int, ctypes.c_void_p] = {}
        for name, signature in _SIGNATURES.items():
            getattr(library, name).argtypes = signature
        self._call("cuInit", 0)

    @contextlib.contextmanager
    def device(self, index: int) -> Iterator[None]:
        """Act on this device, and leave the thread's current one as it was."""
        if index not in self._contexts:
            handle = _INT()
            context = _P()
            self._call("cuDeviceGet", ctypes.byref(handle), index)
            self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), handle)
            self._contexts[index] = context
        self._call("cuCtxPushCurrent_v2", self._contexts[index])
        try:
            yield
        finally:
            self._library.cuCtxPopCurrent_v2(ctypes.byref(_P()))

    def pin(self, address: int, nbytes: int) -> None:
        self._call("cuMemHostRegister_v2", address, nbytes, _PORTABLE)

    def unpin(self, address: int) -> None:
        self._call("cuMemHostUnregister", address)

    def new_stream(self) -> object:
        stream = _P()
        self._call("cuStreamCreate", ctypes.byref(stream), _NON_BLOCKING)
        return stream

    def upload(self, device: int, host: int, nbytes: int, stream: object) -> None:
        self._call("cuMemcpyHtoDAsync_v2", device, host, nbytes, stream)

    def download(self, host: int, device: int, nbytes: int, stream: object) -> None:
        self._call("cuMemcpyDtoHAsync_v2", host, device, nbytes, stream)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Between any two kinds of memory, and complete on return."""
        self._call("cuMemcpy", target, source, nbytes)
        self.wait(None)

    def wait(self, stream: object) -> None:
        self._call("cuStreamSynchronize", stream)

    def _call(self, name: str, *arguments: object) -> None:
        status = getattr(self._library, name)(*arguments)
        if status:
            label = ctypes.c_char_p()
            self._library.cuGetErrorName(status, ctypes.byref(label))
            text = f"{name} failed with {(label.value or b'').decode()} ({status})"
            raise MemoryError(text) if status == _OUT_OF_MEMORY else Error(text)


@functools.cache
def load_driver() -> Driver | None:
    """None where there is no driver; the frameworks' own transfers are used then."""
    try:
        return Driver(ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"))
    except (OSError, AttributeError, Error):
        return None
