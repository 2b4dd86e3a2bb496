"""An open file, and when its tensors are views, copies or reads, by the original's conventions."""

import functools
import itertools
import os
import re
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import msgspec

from tensorhaul._catalog.catalog import Catalog, OpenFile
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
_SLICED_BY_US = re.compile(r"F[468](_.*)?|U(32|64)")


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
    """A file's header. `doing` is the original's word for this step, in its errors."""
    try:
        return Catalog(store.name, [read_table(store, AS_SAFETENSORS)], with_ties=False)
    except FormatError as error:
        raise reworded(error, doing) from None


def by_offset(catalog: Catalog) -> list[StoredTensor]:
    return sorted(catalog.tensors.values(), key=lambda stored: (stored.offset, stored.nbytes))


def _takes_all(index: Any, shape: Shape) -> bool:
    """Whether an index is valid and plainly means the whole tensor, as `[...]` and `[:, :]` do."""
    items = index if type(index) is tuple else (index,)
    slices = [item for item in items if item is not ...]
    ellipses = len(items) - len(slices)
    are_whole = all(type(item) is slice and item == slice(None) for item in slices)
    return are_whole and len(slices) <= len(shape) and ellipses <= 1


def _mapping_of(file: "File | None") -> Bytes | None:
    """The array that the file's tensors keep alive."""
    if file is None or file._pages is None:
        return None
    return cast("Bytes | None", file._pages.base)


class File:
    """The open file that a handle and its slices share. It closes when the last one lets go."""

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
        self.framework = _FRAMEWORKS[framework]
        self._is_mmap = backend == "mmap"
        self.device = device_of(device, self.framework)
        # Whether the original would index a tensor of the framework's, by its rules.
        self.indexes_natively = self._is_mmap and self.framework in _MAPPED
        self._gives_views = self.indexes_natively and self.device is None
        self._viewed: dict[str, object] = {}  # the names that `_pages` has served
        self.catalog = catalog_of(open_store(), doing)
        self._store = self.catalog.stores[self.catalog.name]
        self._number = next(_numbers)
        _open_files.add(self)

    @functools.cached_property
    def data_start(self) -> int:
        return min(stored.offset for stored in self.catalog.tensors.values())

    @functools.cached_property
    def session(self) -> LoadSession:
        """What reads it. Made on first use: the original reports an unusable device only then."""
        # MLX copies what it is given, so its results own their memory either way.
        may_map = self._is_mmap and self.framework in (*_MAPPED, "mlx")
        io: IoMode = "auto" if may_map else "read"
        options = ReadOptions.parse(
            self.framework, self.device, io=io, misaligned=self._gives_views
        )
        return LoadSession(self.catalog, options)

    @functools.cached_property
    def _pages(self) -> Bytes | None:
        """One mapping for the handle, which makes a small read cost no system call."""
        if self._is_mmap and self.device is None and self._store.is_local():
            return self._store.map(0, self._store.size or 0)
        return None

    @functools.cached_property
    def _ahead(self) -> "ReadAhead | None":
        """The read-ahead that the folder's open files share; None if nothing is waited for."""
        if self.device is None and self._store.is_cached(0, self._store.size or 0):
            return None
        from tensorhaul._read.read_ahead import PagesAhead, TensorsAhead

        options = self.session.options
        is_mapped = self._gives_views and self._pages is not None
        with _grouping():
            if "_ahead" in vars(self):  # another thread made it meanwhile
                return self._ahead
            group = self._with_siblings()
            files = [file._as_open_file() for file in group.values()]
            ahead: ReadAhead
            if is_mapped:
                handles = {name: weakref.ref(file) for name, file in group.items()}
                ahead = PagesAhead(files, lambda name: _mapping_of(handles[name]()))
            else:
                ahead = TensorsAhead(files, options)
            for file in group.values():
                vars(file)["_ahead"] = ahead
        return ahead

    def _with_siblings(self) -> dict[str, "File"]:
        """This file and the others like it that have no read-ahead yet, by name, as opened."""
        siblings = [
            file
            for file in _open_files
            if "_ahead" not in vars(file) and file._kind() == self._kind()
        ]
        siblings.sort(key=lambda file: file._number)
        return {file.catalog.name: file for file in (*siblings, self)}

    def _kind(self) -> object:
        """A value that is equal for files of one folder that are read in the same way."""
        return os.path.dirname(self.catalog.name), self.framework, self.device, self._is_mmap

    def _as_open_file(self) -> OpenFile:
        return msgspec.structs.replace(self.catalog.files[0], store=self._store)

    def find(self, name: str) -> StoredTensor:
        try:
            return self.catalog.tensors[name]
        except (KeyError, TypeError):
            require(name, str, "name")
            error = failure(f"File does not contain tensor {name}")
            hint = near(name, self.catalog.tensors)
            if hint:
                error.add_note(hint.strip())
            raise error from None

    def read(self, stored: StoredTensor, index: object = ...) -> Tensor:
        """A tensor, or the part of it at `index`."""
        try:
            if self._ahead is not None:
                if _takes_all(index, stored.shape):
                    tensor = self._ahead.take(stored)
                    if tensor is not None:
                        return tensor
                else:
                    self._ahead.stop()
            if index is ...:
                return self._whole(stored)
            is_mapped = self._gives_views and self._pages is not None
            if is_mapped and not _SLICED_BY_US.fullmatch(stored.dtype):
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
    def _untouched_pages(self) -> Bytes | None:
        """A second mapping, which is only ever copied from."""
        return self._store.map(0, self._store.size or 0)

    def _indexed(self, stored: StoredTensor, index: object) -> Tensor:
        """A part by the framework's own rules of indexing, in memory that no caller has yet."""
        if stored.name not in self._viewed:
            return self._whole(stored)[index]
        wrap = self.session.options.framework.wrap
        if self._untouched_pages is None:
            return self.session.one(stored, index)
        part = wrap(self._untouched_pages, stored.offset, stored.dtype, stored.shape)[index]
        # Small parts are copied: a loop over rows would use up the process's mappings.
        if byte_size(stored.dtype, part.shape) > SMALL:
            pages = self._store.map(stored.offset, stored.offset + stored.nbytes)
            if pages is not None:
                return wrap(pages, 0, stored.dtype, stored.shape)[index]
        return part.clone()

    def _whole(self, stored: StoredTensor) -> Tensor:
        """A whole tensor: a view of the mapping, a small copy from it, or else a read."""
        session = self.session
        framework = session.options.framework
        pages = self._pages
        offset = stored.offset
        if (
            pages is None
            or not stored.is_plain
            or stored.dtype not in framework.dtypes
            or len(stored.shape) > framework.max_rank
        ):
            return session.one(stored)
        if self._gives_views:
            # The handle's one mapping serves each name once, since the caller may write to it.
            claim = object()  # of two threads that ask at once, only one finds its own
            if self._viewed.setdefault(stored.name, claim) is not claim:
                return session.one(stored)
        elif stored.nbytes > SMALL:
            return session.one(stored)
        elif self.framework != "mlx":  # which makes its own copy
            pages = pages[offset : offset + stored.nbytes].copy()
            offset = 0
        try:
            return framework.wrap(pages, offset, stored.dtype, stored.shape)
        except UnsupportedError as error:
            raise about(stored, error) from None
