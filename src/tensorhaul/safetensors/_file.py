"""An open file, and when its tensors are views, copies or reads, by the original's conventions."""

import functools
import re
from collections.abc import Sequence

from tensorhaul._dtypes import byte_size
from tensorhaul._engine.catalog import Catalog
from tensorhaul._engine.read import about
from tensorhaul._engine.reader import SMALL, Reader
from tensorhaul._frameworks.base import parse_device
from tensorhaul._sources.files import AS_SAFETENSORS, join, read_table, spool_streams
from tensorhaul._storage.base import Store
from tensorhaul._tensors import Bytes, Tensor, TensorInfo
from tensorhaul._text import near
from tensorhaul.errors import FormatError, UnsupportedError
from tensorhaul.safetensors._errors import failure, require, reworded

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


def device_of(spec: object, framework: str) -> object:
    """The device for our own reader; None for the CPU."""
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
        catalog = join(store.name, [read_table(store, AS_SAFETENSORS)], with_ties=False)
        spool_streams(catalog)
    except FormatError as error:
        raise reworded(error, doing) from None
    return catalog


def by_offset(catalog: Catalog) -> list[TensorInfo]:
    return sorted(catalog.info.values(), key=lambda info: (info.offset, info.nbytes))


class File:
    """What a handle and its slices share. It closes when the last of them lets go."""

    def __init__(self, framework: str, device: object, backend: str) -> None:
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
        self._reader: Reader | None = None
        self._given: dict[str, object] = {}

    def attach(self, store: Store, doing: str = "deserializing header") -> None:
        self.catalog = catalog_of(store, doing)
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
        if (
            pages is None
            or info.dtype not in framework.dtypes
            or len(info.shape) > framework.max_rank
        ):
            return reader.one(info)
        if self._views:
            # The handle's one mapping serves each name once, since the caller may write to it.
            if self._given.setdefault(info.name, claim := object()) is not claim:
                return reader.one(info)
        elif info.nbytes > SMALL:
            return reader.one(info)
        elif self.framework != "mlx":
            pages, offset = pages[offset : offset + info.nbytes].copy(), 0
        try:
            return framework.wrap(pages, offset, info.dtype, info.shape)
        except UnsupportedError as error:
            raise about(info, error) from None
