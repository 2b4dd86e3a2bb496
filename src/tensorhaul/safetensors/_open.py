"""Reading, by the original's conventions."""

import errno
import functools
import os
import re
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from tensorhaul._dtypes import byte_size
from tensorhaul._engine.catalog import Catalog
from tensorhaul._engine.read import about, check
from tensorhaul._engine.reader import SMALL, Reader
from tensorhaul._frameworks.base import parse_device
from tensorhaul._sources.files import AS_SAFETENSORS, join, read_table, spool_streams
from tensorhaul._storage import local, opening
from tensorhaul._storage.base import Store
from tensorhaul._tensors import Bytes, Tensor, TensorInfo
from tensorhaul._text import near
from tensorhaul.errors import FormatError, UnsupportedError
from tensorhaul.safetensors._errors import failure, path_of, require, reworded
from tensorhaul.safetensors._prefetch import PrefetchLoader
from tensorhaul.safetensors._slices import check_index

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


class TensorMeta(NamedTuple):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


def _device(spec: object, framework: str) -> object:
    """The device for our own reader; None for the CPU."""
    if spec is None or spec is Ellipsis or (isinstance(spec, str) and spec == "cpu"):
        return None
    place = re.fullmatch(r"Place\((.*)\)", str(spec))
    try:
        kind, index = parse_device(place[1] if place else spec)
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
    return f"cuda:{index}" if isinstance(spec, int) else shown


def _catalog(store: Store, doing: str) -> Catalog:
    try:
        catalog = join(store.name, [read_table(store, AS_SAFETENSORS)], with_ties=False)
        spool_streams(catalog)
    except FormatError as error:
        raise reworded(error, doing) from None
    return catalog


def _by_offset(catalog: Catalog) -> list[TensorInfo]:
    return sorted(catalog.info.values(), key=lambda info: (info.offset, info.nbytes))


class _File:
    """What a handle and its slices share. It closes when the last of them lets go."""

    def __init__(self, framework: str, device: object, backend: str) -> None:
        require(framework, str, "framework")
        require(backend, str, "backend")
        if framework not in _FRAMEWORKS:
            raise failure(f"framework {framework} is invalid")
        if backend not in ("mmap", "pread"):
            raise failure(f'backend "{backend}" is invalid (expected one of: "mmap", "pread")')
        self.framework, self.maps = _FRAMEWORKS[framework], backend == "mmap"
        self.device = _device(device, self.framework)
        # Whether the original would index a tensor of the framework's, by its rules.
        self.lenient = self.maps and self.framework in _MAPPED
        self._views = self.lenient and self.device is None
        self._reader: Reader | None = None
        self._given: set[str] = set()
        self._lock = threading.Lock()

    def attach(self, store: Store, doing: str = "deserializing header") -> None:
        self.catalog = _catalog(store, doing)
        self._store = self.catalog.stores[store.name]

    @functools.cached_property
    def data_start(self) -> int:
        return min(info.offset for info in self.catalog.info.values())

    @property
    def reader(self) -> Reader:
        """Made on first use, as the original reports an unusable device only then."""
        if self._reader is None:
            # MLX copies what it is given, so its results own their memory either way.
            io = "auto" if self.maps and self.framework in (*_MAPPED, "mlx") else "read"
            reader = Reader(self.framework, self.device, None, io, misaligned=self._views)
            reader.catalog = self.catalog
            self._reader = reader
        return self._reader

    @functools.cached_property
    def _pages(self) -> Bytes | None:
        """One mapping for the handle, which makes a small read cost no system call."""
        if self.maps and self.device is None and self._store.is_local():
            return self._store.map(0, self._store.size or 0)
        return None

    def find(self, name: str) -> TensorInfo:
        try:
            return self.catalog.info[name]
        except (KeyError, TypeError):
            require(name, str, "name")
            error = failure(f"File does not contain tensor {name}")
            if hint := near(name, self.catalog.info):
                error.add_note(hint.strip())
            raise error from None

    def read(self, info: TensorInfo, index: object = ...) -> Tensor:
        try:
            if index is ...:
                return self._whole(info)
            if self._views and self._pages is not None and not _ENGINE_SLICED.fullmatch(info.dtype):
                return self._indexed(info, index)
            return self.reader.one(info, index)
        except (FormatError, UnsupportedError) as error:
            raise failure(str(error)) from None

    def read_all(self, infos: Sequence[TensorInfo]) -> dict[str, Tensor]:
        try:
            tensors = self.reader.read(self.reader.wants(infos))
        except (FormatError, UnsupportedError) as error:
            raise failure(str(error)) from None
        return {info.name: tensor for info, tensor in zip(infos, tensors, strict=True)}

    @functools.cached_property
    def _pristine(self) -> Bytes | None:
        """A second mapping, which is only ever copied from."""
        return self._store.map(0, self._store.size or 0)

    def _indexed(self, info: TensorInfo, index: object) -> Tensor:
        """Indexed by the framework's own rules, in memory that was not given before."""
        if info.name not in self._given:
            return self._whole(info)[index]
        wrap, dtype, shape = self.reader.framework.wrap, info.dtype, info.shape
        if self._pristine is None:
            return self.reader.one(info, index)
        part = wrap(self._pristine, info.offset, dtype, shape)[index]
        # Small parts are copied: a loop over rows would use up the process's mappings.
        if byte_size(dtype, part.shape) > SMALL:
            pages = self._store.map(info.offset, info.offset + info.nbytes)
            if pages is not None:
                return wrap(pages, 0, dtype, shape)[index]
        return part.clone()

    def _whole(self, info: TensorInfo) -> Tensor:
        reader = self._reader or self.reader
        framework, pages, offset = reader.framework, self._pages, info.offset
        if pages is None or info.dtype not in framework.dtypes or len(info.shape) > 9:
            return reader.one(info)
        if self._views:
            # The handle's one mapping serves each name once, since the caller may write to it.
            with self._lock:
                first = info.name not in self._given
                self._given.add(info.name)
            if not first:
                return reader.one(info)
        elif info.nbytes > SMALL:
            return reader.one(info)
        elif self.framework != "mlx":
            pages, offset = pages[offset : offset + info.nbytes].copy(), 0
        try:
            return framework.wrap(pages, offset, info.dtype, info.shape)
        except UnsupportedError as error:
            raise about(info, error) from None


class PySafeSlice:
    """A tensor that is read only as far as it is indexed."""

    __slots__ = ("_file", "_info")

    def __init__(self, file: _File, info: TensorInfo) -> None:
        self._file, self._info = file, info

    def get_shape(self) -> list[int]:
        return list(self._info.shape)

    def get_dtype(self) -> str:
        return self._info.dtype.value

    def __getitem__(self, index: Any) -> Tensor:
        if not self._file.lenient:
            index = check_index(index, self._info.shape)
        return self._file.read(self._info, index)


class safe_open:
    """Open a safetensors file, and read its tensors as they are asked for."""

    def __init__(
        self, filename: Any, framework: str, device: Any = "cpu", *, backend: str = "mmap"
    ) -> None:
        file = _File(framework, device, backend)
        file.attach(self._open(filename))
        self._file: _File | None = file

    @staticmethod
    def _open(filename: Any) -> Store:
        path = path_of(filename)
        try:
            return opening.open_path(path)
        except FileNotFoundError:
            error = FileNotFoundError(f"No such file or directory: {path}")
            error.errno = errno.ENOENT
            raise error from None

    def _opened(self) -> _File:
        file = self._file
        if file is None:
            raise failure("File is closed")
        return file

    def keys(self) -> list[str]:
        """The names, sorted."""
        return sorted(self._opened().catalog.info)

    def offset_keys(self) -> list[str]:
        """The names, in the order of their data."""
        return [info.name for info in _by_offset(self._opened().catalog)]

    def metadata(self) -> dict[str, str] | None:
        metadata = self._opened().catalog.metadata
        return None if metadata is None else dict(metadata)

    def get_tensor(self, name: str) -> Tensor:
        file = self._file or self._opened()
        return file.read(file.find(name))

    def get_tensors(self) -> dict[str, Tensor]:
        """Every tensor, in the order of their data, through one plan."""
        file = self._opened()
        return file.read_all(_by_offset(file.catalog))

    def get_slice(self, name: str) -> PySafeSlice:
        file = self._opened()
        return PySafeSlice(file, file.find(name))

    def get_tensor_meta(self, name: str) -> TensorMeta:
        """A tensor's entry in the header."""
        file = self._opened()
        info = file.find(name)
        begin = info.offset - file.data_start
        return TensorMeta(info.dtype.value, list(info.shape), (begin, begin + info.nbytes))

    def prefetch(
        self, plan: dict[str, slice | None] | None = None, *, device: Any = None, threads: int = 8
    ) -> PrefetchLoader:
        """Start loading tensors, or runs of their rows. `threads` is accepted and not used."""
        file = self._opened()
        if file.framework != "pytorch":
            raise failure('prefetch requires framework="pt"')
        try:
            where = file.device if device is None else _device(device, file.framework)
            reader = Reader("torch", where, None, "read")
            reader.catalog = file.catalog
            wants = []
            for name, rows in (dict.fromkeys(file.catalog.info) if plan is None else plan).items():
                info = file.find(name)
                if rows is not None and not (
                    isinstance(rows, slice) and rows.step in (None, 1) and info.shape
                ):
                    raise failure(f"The plan for {name!r} must be None or a run of its rows")
                wants.append(reader.want(info, ... if rows is None else rows))
                check(wants[-1], reader.framework)
        except UnsupportedError as error:
            raise failure(str(error)) from None
        return PrefetchLoader(reader, sorted(wants, key=lambda want: want.info.offset))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file = None


class _safe_open_handle(safe_open):
    """As `safe_open`, for a file that is already open."""

    def __init__(
        self, f: Any, framework: str, device: Any = "cpu", *, backend: str = "mmap"
    ) -> None:
        super().__init__(f, framework, device, backend=backend)

    @staticmethod
    def _open(filename: Any) -> Store:
        descriptor = local.Descriptor(os.dup(filename.fileno()))
        return local.LocalStore(
            descriptor, opening.object_name(filename), os.fstat(descriptor.number)
        )


def load_path(filename: Any, framework: str, device: object, backend: str) -> dict[str, Tensor]:
    with safe_open(filename, framework, device, backend=backend) as file:
        return file.get_tensors()


def _buffer(data: Any) -> Store:
    try:
        memoryview(data)
    except TypeError:
        require(data, bytes, "bytes")
    return opening.open_object(data)


def load_bytes(data: Any, framework: str, device: object = None) -> dict[str, Tensor]:
    file = _File(framework, device, "pread")
    file.attach(_buffer(data), "deserializing")
    return file.read_all(_by_offset(file.catalog))


def deserialize(bytes: Any) -> list[tuple[str, dict[str, Any]]]:
    """A file's tensors as `(name, {"shape", "dtype", "data"})`."""
    store = _buffer(bytes)
    return [
        (
            info.name,
            {
                "shape": list(info.shape),
                "dtype": info.dtype.value,
                "data": bytearray(memoryview(bytes).cast("B")[info.offset :][: info.nbytes]),
            },
        )
        for info in _by_offset(_catalog(store, "deserializing"))
    ]
