"""`safe_open`, and the functions that load."""

import errno
import os
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, Self, TypeVar, overload

from numpy.typing import NDArray

from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.values.tensors import Tensor
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._read.options import ReadOptions
from tensorhaul._read.session import LoadSession
from tensorhaul._storage import opening, pending
from tensorhaul._storage.base import Store
from tensorhaul._storage.local import local_store
from tensorhaul.safetensors._errors import failure, path_of, require
from tensorhaul.safetensors._file import File, by_offset, catalog_of, device_of
from tensorhaul.safetensors._prefetch import PrefetchLoader
from tensorhaul.safetensors._slices import check_index

if TYPE_CHECKING:
    import paddle
    import torch

T = TypeVar("T")


class TensorMeta(NamedTuple):
    """A tensor's entry in the header. Its offsets count from the start of the data."""

    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


class PySafeSlice(Generic[T]):
    """A tensor that is read only as far as it is indexed."""

    __slots__ = ("_file", "_stored")

    def __init__(self, file: File, stored: StoredTensor) -> None:
        self._file = file
        self._stored = stored

    def get_shape(self) -> list[int]:
        """The whole tensor's shape."""
        return list(self._stored.shape)

    def get_dtype(self) -> str:
        """The stored dtype's code, such as "F32"."""
        return self._stored.dtype.value

    def __getitem__(self, index: Any) -> T:
        if not self._file.indexes_natively:
            index = check_index(index, self._stored.shape)
        part: T = self._file.read(self._stored, index)
        return part


class safe_open(Generic[T]):
    """Open a safetensors file, and read its tensors as they are asked for.

    Args:
        filename: The file's path.
        framework: "pt", "np", "paddle", "flax", "tf" or "mlx".
        device: Where torch's and Paddle's tensors go.
        backend: "mmap" lets torch's and Paddle's tensors be views of the file; "pread" reads them.

    Raises:
        SafetensorError: The file is damaged, or an argument is not valid.
        FileNotFoundError: There is no such file.
    """

    @overload
    def __init__(
        self: "safe_open[torch.Tensor]",
        filename: Any,
        framework: Literal["pt", "torch", "pytorch"],
        device: Any = ...,
        *,
        backend: str = ...,
    ) -> None: ...
    @overload
    def __init__(
        self: "safe_open[NDArray[Any]]",
        filename: Any,
        framework: Literal["np", "numpy"],
        device: Any = ...,
        *,
        backend: str = ...,
    ) -> None: ...
    @overload
    def __init__(
        self: "safe_open[paddle.Tensor]",
        filename: Any,
        framework: Literal["paddle"],
        device: Any = ...,
        *,
        backend: str = ...,
    ) -> None: ...
    @overload
    def __init__(
        self: "safe_open[Any]",
        filename: Any,
        framework: str,
        device: Any = ...,
        *,
        backend: str = ...,
    ) -> None: ...
    def __init__(
        self, filename: Any, framework: str, device: Any = "cpu", *, backend: str = "mmap"
    ) -> None:
        self._file: File | None = File(
            framework,
            device,
            backend,
            open_store=lambda: self._open(filename),
            doing="deserializing header",
        )

    @staticmethod
    def _open(filename: Any) -> Store:
        path = path_of(filename)
        pending.wait_to_read(path)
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
        return sorted(self._opened().catalog.tensors)

    def offset_keys(self) -> list[str]:
        """The names, in the order of their data."""
        return [stored.name for stored in by_offset(self._opened().catalog)]

    def metadata(self) -> dict[str, str] | None:
        """A copy of the header's metadata, or None if it has none."""
        metadata = self._opened().catalog.metadata
        return None if metadata is None else dict(metadata)

    def get_tensor(self, name: str) -> T:
        """Read the tensor `name`. Raises `SafetensorError` if there is none."""
        file = self._file or self._opened()
        tensor: T = file.read(file.find(name))
        return tensor

    def get_tensors(self) -> dict[str, T]:
        """Every tensor, in the order of their data, through one plan."""
        file = self._opened()
        return file.read_all(by_offset(file.catalog))

    def get_slice(self, name: str) -> PySafeSlice[T]:
        """A stand-in for the tensor `name`, which reads only the part that it is indexed for."""
        file = self._opened()
        return PySafeSlice(file, file.find(name))

    def get_tensor_meta(self, name: str) -> TensorMeta:
        """A tensor's entry in the header."""
        file = self._opened()
        stored = file.find(name)
        begin = stored.offset - file.data_start
        return TensorMeta(stored.dtype.value, list(stored.shape), (begin, begin + stored.nbytes))

    def prefetch(
        self, plan: dict[str, slice | None] | None = None, *, device: Any = None, threads: int = 8
    ) -> PrefetchLoader:
        """Start loading tensors in the background.

        Args:
            plan: For each name, a run of its rows, or None for all. By default, every tensor.
            device: Where they go, if not to the handle's device.
            threads: Accepted, and not used.
        """
        file = self._opened()
        if file.framework != "pytorch":
            raise failure('prefetch requires framework="pt"')
        try:
            where = file.device if device is None else device_of(device, file.framework)
            session = LoadSession(file.catalog, ReadOptions.parse("torch", where))
            if plan is None:
                plan = dict.fromkeys(file.catalog.tensors)
            requests = []
            for name, rows in plan.items():
                stored = file.find(name)
                request = session.request(stored, _planned_index(stored, rows))
                request.check(session.options.framework)
                requests.append(request)
        except UnsupportedError as error:
            raise failure(str(error)) from None
        return PrefetchLoader(session, sorted(requests, key=lambda request: request.tensor.offset))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file = None


def _planned_index(stored: StoredTensor, rows: object) -> object:
    """The index for one entry of a `prefetch` plan."""
    if rows is None:
        return ...
    if isinstance(rows, slice) and rows.step in (None, 1) and stored.shape:
        return rows
    raise failure(f"The plan for {stored.name!r} must be None or a run of its rows")


class _safe_open_handle(safe_open[Any]):
    """As `safe_open`, for a file that is already open."""

    def __init__(
        self, f: Any, framework: str, device: Any = "cpu", *, backend: str = "mmap"
    ) -> None:
        super().__init__(f, framework, device, backend=backend)

    @staticmethod
    def _open(filename: Any) -> Store:
        descriptor = local_store.Descriptor(os.dup(filename.fileno()))
        return local_store.LocalStore(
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
    file = File(
        framework, device, backend="pread", open_store=lambda: _buffer(data), doing="deserializing"
    )
    return file.read_all(by_offset(file.catalog))


def deserialize(bytes: Any) -> list[tuple[str, dict[str, Any]]]:
    """A file's tensors as `(name, {"shape", "dtype", "data"})`, from its `bytes`."""
    store = _buffer(bytes)
    tensors = []
    for stored in by_offset(catalog_of(store, "deserializing")):
        data = memoryview(bytes).cast("B")[stored.offset : stored.offset + stored.nbytes]
        entry = {"shape": list(stored.shape), "dtype": stored.dtype.value, "data": bytearray(data)}
        tensors.append((stored.name, entry))
    return tensors
