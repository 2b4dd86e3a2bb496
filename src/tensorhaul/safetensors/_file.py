"""An open file, and when its tensors are views, copies or reads, by the original's conventions."""

import functools
import itertools
import os
import re
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._catalog.files import AS_SAFETENSORS, read_table
from tensorhaul._common.runtime.interrupts import LiveSet
from tensorhaul._common.runtime.process import ProcessLock
from tensorhaul._common.text.errors import FormatError, UnsupportedError
from tensorhaul._common.text.messages import near
from tensorhaul._common.values.dtypes import byte_size
from tensorhaul._common.values.tensors import Bytes, Shape, Tensor
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._frameworks.base import parse_device
from tensorhaul._read.options import IoMode, ReadOptions
from tensorhaul._read.request import about
from tensorhaul._read.session import SMALL, LoadSession
from tensorhaul._storage.base import Store
from tensorhaul.safetensors._errors import failure, require, reworded

if TYPE_CHECKING:
    from tensorhaul._read.read_ahead import ReadAhead

_FRAMEWORKS = {
    **dict.fromkeys(("np", "numpy"), "numpy"),
    **dict.fromkeys(("pt", "torch", "pytorch"), "pytorch"),
    **dict.fromkeys(("tf", "tensorflow"), "tensorflow"),
    **dict.fromkeys(("jax", "flax"), "flax"),
    "mlx": "mlx",
    "paddle": "paddle",
}
# These take devices, and with backend="mmap" their tensors are views of the file.
_MAPPED = ("pytorch", "paddle")
_DEVICE = re.compile(r"cpu|meta|mps|cuda|gpu|npu|xpu|xla|mlu|hpu|musa")
# The frameworks themselves cannot index all of these.
_ENGINE_SLICED = re.compile(r"F[468](_.*)?|U(32|64)")


_open_files: "LiveSet[File]" = LiveSet()
_numbers = itertools.count()  # for the order in which files were opened
_grouping = ProcessLock()


def device_of(spec: object, framework: str) -> object:
    """The device for our own session; None for the CPU."""
    if spec is None or spec is Ellipsis or (isinstance(spec, str) and spec == "cpu"):
        return None
    try:
        kind = parse_device(spec)[0]
    except (TypeError, ValueError):
        if isinstance(spec, str) and spec.startswith("cuda:"):
            raise ValueError("invalid digit found in string") from None
        raise failure(f"device {spec} is invalid") from None
    if isinstance(spec, str) and not _DEVICE.fullmatch(kind):
        raise failure(f"device {spec} is invalid")
    if kind == "cpu":
        return None
    shown = "cuda:0" if spec == "cuda" else spec
    if framework not in _MAPPED:
        raise failure(f"Device {shown} is not supported for framework {framework}")
    return shown


def catalog_of(store: Store, doing: str) -> Catalog:
    try:
        return Catalog(store.name, [read_table(store, AS_SAFETENSORS)], with_ties=False)
    except FormatError as error:
        raise reworded(error, doing) from None


def by_offset(catalog: Catalog) -> list[StoredTensor]:
    return sorted(catalog.tensors.values(), key=lambda stored: (stored.offset, stored.nbytes))


def _takes_all(index: Any, shape: Shape) -> bool:
    items = index if type(index) is tuple else (index,)
    slices = [item for item in items if item is not ...]
    whole = all(type(item) is slice and item == slice(None) for item in slices)
    return whole and len(slices) <= len(shape) and len(items) - len(slices) <= 1


def _mapping_of(file: "File | None") -> Bytes | None:
    """The array that the file's tensors keep alive."""
    pages: Any = None if file is None else file._pages
    return None if pages is None else pages.base


class File:
    """What a handle and its slices share. It closes when the last of them lets go."""

    def __init__(
        self,
        framework: str,
        device: object,
        backend: str,
        open_store: Callable[[], Store],
        doing: str,
    ) -> None:
        require(framework, str, "framework")
        require(backend, str, "backend")
        if framework not in _FRAMEWORKS:
            raise failure(f"framework {framework} is invalid")
        if backend not in ("mmap", "pread"):
            raise failure(f'backend "{backend}" is invalid (expected one of: "mmap", "pread")')
        self.framework, self.maps = _FRAMEWORKS[framework], backend == "mmap"
        self.device = device_of(device, self.framework)
        # Whether the original would index a tensor of the framework's, by its rules.
        self.lenient = self.maps and self.framework in _MAPPED
        self._views = self.lenient and self.device is None
        self._given: dict[str, object] = {}
        self.catalog = catalog_of(open_store(), doing)
        self._store = self.catalog.stores[self.catalog.name]
        self._number = next(_numbers)
        _open_files.add(self)

    @functools.cached_property
    def data_start(self) -> int:
        return min(stored.offset for stored in self.catalog.tensors.values())

    @functools.cached_property
    def session(self) -> LoadSession:
        """Made on first use, as the original reports an unusable device only then."""
        # MLX copies what it is given, so its results own their memory either way.
        io: IoMode = "auto" if self.maps and self.framework in (*_MAPPED, "mlx") else "read"
        options = ReadOptions.parse(self.framework, self.device, io=io, misaligned=self._views)
        return LoadSession(self.catalog, options)

    @functools.cached_property
    def _pages(self) -> Bytes | None:
        """One mapping for the handle, which makes a small read cost no system call."""
        if self.maps and self.device is None and self._store.is_local():
            return self._store.map(0, self._store.size or 0)
        return None

    @functools.cached_property
    def _ahead(self) -> "ReadAhead | None":
        """Shared with the folder's other open files, unless there is nothing to wait for."""
        if self.device is None and self._store.is_cached(0, self._store.size or 0):
            return None
        from tensorhaul._read.read_ahead import PagesAhead, TensorsAhead

        options, is_mapped = self.session.options, self._views and self._pages is not None
        with _grouping():
            if "_ahead" in vars(self):  # another thread made it meanwhile
                return self._ahead
            peers = sorted(filter(self._is_sibling, _open_files), key=lambda file: file._number)
            by_name = {file.catalog.name: file for file in (*peers, self)}
            files = [
                msgspec.structs.replace(f.catalog.files[0], store=f._store)
                for f in by_name.values()
            ]
            if is_mapped:
                handles = {name: weakref.ref(file) for name, file in by_name.items()}
                ahead: ReadAhead = PagesAhead(files, lambda name: _mapping_of(handles[name]()))
            else:
                ahead = TensorsAhead(files, options)
            for file in by_name.values():
                vars(file)["_ahead"] = ahead
        return ahead

    def _is_sibling(self, other: "File") -> bool:
        def kind(file: File) -> object:
            return os.path.dirname(file.catalog.name), file.framework, file.device, file.maps

        return "_ahead" not in vars(other) and kind(other) == kind(self)

    def find(self, name: str) -> StoredTensor:
        try:
            return self.catalog.tensors[name]
        except (KeyError, TypeError):
            require(name, str, "name")
            error = failure(f"File does not contain tensor {name}")
            if hint := near(name, self.catalog.tensors):
                error.add_note(hint.strip())
            raise error from None

    def read(self, stored: StoredTensor, index: object = ...) -> Tensor:
        try:
            if self._ahead is not None:
                if not _takes_all(index, stored.shape):
                    self._ahead.stop()
                elif (tensor := self._ahead.take(stored)) is not None:
                    return tensor
            if index is ...:
                return self._whole(stored)
            if (
                self._views
                and self._pages is not None
                and not _ENGINE_SLICED.fullmatch(stored.dtype)
            ):
                return self._indexed(stored, index)
            return self.session.one(stored, index)
        except (FormatError, UnsupportedError) as error:
            raise failure(str(error)) from None

    def read_all(self, wanted: Sequence[StoredTensor]) -> dict[str, Tensor]:
        try:
            tensors = self.session.read(self.session.requests(wanted))
        except (FormatError, UnsupportedError) as error:
            raise failure(str(error)) from None
        return {stored.name: tensor for stored, tensor in zip(wanted, tensors, strict=True)}

    @functools.cached_property
    def _pristine(self) -> Bytes | None:
        """A second mapping, which is only ever copied from."""
        return self._store.map(0, self._store.size or 0)

    def _indexed(self, stored: StoredTensor, index: object) -> Tensor:
        """Indexed by the framework's own rules, in memory that was not given before."""
        if stored.name not in self._given:
            return self._whole(stored)[index]
        wrap, dtype, shape = self.session.options.framework.wrap, stored.dtype, stored.shape
        if self._pristine is None:
            return self.session.one(stored, index)
        part = wrap(self._pristine, stored.offset, dtype, shape)[index]
        # Small parts are copied: a loop over rows would use up the process's mappings.
        if byte_size(dtype, part.shape) > SMALL:
            pages = self._store.map(stored.offset, stored.offset + stored.nbytes)
            if pages is not None:
                return wrap(pages, 0, dtype, shape)[index]
        return part.clone()

    def _whole(self, stored: StoredTensor) -> Tensor:
        session = self.session
        framework, pages, offset = session.options.framework, self._pages, stored.offset
        if (
            pages is None
            or not stored.is_plain
            or stored.dtype not in framework.dtypes
            or len(stored.shape) > framework.max_rank
        ):
            return session.one(stored)
        if self._views:
            # The handle's one mapping serves each name once, since the caller may write to it.
            if self._given.setdefault(stored.name, claim := object()) is not claim:
                return session.one(stored)
        elif stored.nbytes > SMALL:
            return session.one(stored)
        elif self.framework != "mlx":
            pages, offset = pages[offset : offset + stored.nbytes].copy(), 0
        try:
            return framework.wrap(pages, offset, stored.dtype, stored.shape)
        except UnsupportedError as error:
            raise about(stored, error) from None
