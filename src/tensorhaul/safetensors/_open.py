"""`safe_open`, and the functions that load."""

import errno
import os
from typing import Any, NamedTuple, Self

from tensorhaul._engine.read import check
from tensorhaul._engine.reader import Reader
from tensorhaul._storage import local, opening
from tensorhaul._storage.base import Store
from tensorhaul._tensors import Tensor, TensorInfo
from tensorhaul.errors import UnsupportedError
from tensorhaul.safetensors._errors import failure, path_of, require
from tensorhaul.safetensors._file import File, by_offset, catalog_of, device_of
from tensorhaul.safetensors._prefetch import PrefetchLoader
from tensorhaul.safetensors._slices import check_index


class TensorMeta(NamedTuple):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


class PySafeSlice:
    """A tensor that is read only as far as it is indexed."""

    __slots__ = ("_file", "_info")

    def __init__(self, file: File, info: TensorInfo) -> None:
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
        file = File(framework, device, backend)
        file.attach(self._open(filename))
        self._file: File | None = file

    @staticmethod
    def _open(filename: Any) -> Store:
        path = path_of(filename)
        try:
            return opening.open_path(path)
        except FileNotFoundError:
            error = FileNotFoundError(f"No such file or directory: {path}")
            error.errno = errno.ENOENT
            raise error from None

    def _opened(self) -> File:
        file = self._file
        if file is None:
            raise failure("File is closed")
        return file

    def keys(self) -> list[str]:
        """The names, sorted."""
        return sorted(self._opened().catalog.info)

    def offset_keys(self) -> list[str]:
        """The names, in the order of their data."""
        return [info.name for info in by_offset(self._opened().catalog)]

    def metadata(self) -> dict[str, str] | None:
        metadata = self._opened().catalog.metadata
        return None if metadata is None else dict(metadata)

    def get_tensor(self, name: str) -> Tensor:
        file = self._file or self._opened()
        return file.read(file.find(name))

    def get_tensors(self) -> dict[str, Tensor]:
        """Every tensor, in the order of their data, through one plan."""
        file = self._opened()
        return file.read_all(by_offset(file.catalog))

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
            where = file.device if device is None else device_of(device, file.framework)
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
    file = File(framework, device, "pread")
    file.attach(_buffer(data), "deserializing")
    return file.read_all(by_offset(file.catalog))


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
        for info in by_offset(catalog_of(store, "deserializing"))
    ]
