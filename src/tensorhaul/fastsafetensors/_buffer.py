"""What `copy_files_to_device` returns."""

import dataclasses
import importlib
from collections.abc import Iterable, Mapping
from typing import Any

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.dtypes import CASTABLE
from tensorhaul._common.tensors import Tensor
from tensorhaul._read.executor import Ranks
from tensorhaul._read.options import ReadOptions
from tensorhaul._read.session import ALONE, LoadSession
from tensorhaul.fastsafetensors.st_types import DType


@dataclasses.dataclass
class WrappedTensor:
    real_tensor: Tensor

    def get_raw(self) -> Tensor:
        return self.real_tensor


@dataclasses.dataclass(frozen=True)
class Setup:
    """A loader's choices, in our own terms."""

    ranks: Ranks
    framework: str
    device: Any
    dtype: Any = None

    def session(
        self, catalog: Catalog, device: Any = None, dtype: Any = None, split: Any = None
    ) -> LoadSession:
        device = self.device if device is None else device
        if hasattr(device, "as_str"):
            device = device.as_str()
        dtype = cast_of(self.dtype if cast_of(dtype) is None else dtype)
        options = ReadOptions.parse(self.framework, device, dtype, "read", split, self.ranks.rank)
        return LoadSession(catalog, options, self.ranks)


def cast_of(dtype: Any) -> Any:
    return None if getattr(dtype, "name", dtype) == "AUTO" else dtype


class FilesBufferOnDevice:
    """The tensors of a loader's files.

    With a process group, its methods are collective, and read when they are called. They take a
    `tensor_name`, and raise `ValueError` if there is none such. `device` and `dtype` override the
    loader's.
    """

    def __init__(
        self, _setup: Setup, _catalog: Catalog, _places: dict[str, tuple[int, int]]
    ) -> None:
        self.key_to_rank_lidx = _places
        self._setup, self._tensors = _setup, _catalog.tensors
        self._catalog: Catalog | None = _catalog
        self._loaded: dict[str, Tensor] = {}
        if _setup.ranks.rank is None:
            self._loaded = self._read(dict.fromkeys(_places, -1), None, None)

    def _known(self, name: str) -> str:
        if name not in self.key_to_rank_lidx:
            raise ValueError(f"_get_rank: key {name} was not found in files")
        return name

    def _read(self, dims: Mapping[str, int], device: Any, dtype: Any) -> dict[str, Tensor]:
        ranks, names = self._setup.ranks, [self._known(name) for name in dims]
        if self._loaded and device is None and cast_of(dtype) is None:
            return {name: self._loaded[name] for name in names}
        split = ranks.rank and {name: None if dim == -1 else dim for name, dim in dims.items()}
        with ranks.together():
            session = self._session(self._setup, names, device, dtype, split)
            requests = session.requests(self._tensors[name] for name in names)
        return dict(zip(names, session.read(requests), strict=True))

    def _session(
        self, setup: Setup, names: Iterable[str], device: Any, dtype: Any, split: Any = None
    ) -> LoadSession:
        if cast_of(dtype) is not None:  # it was given for these very names, scales or not
            dtype = {name: dtype for name in names if self._tensors[name].dtype in CASTABLE}
        if self._catalog is None:
            raise ValueError("the buffer is closed; call copy_files_to_device again")
        return setup.session(self._catalog, device, dtype, split)

    def get_filename(self, tensor_name: str) -> str:
        """The file that holds `tensor_name`."""
        return self._tensors[self._known(tensor_name)].file

    def get_shape(self, tensor_name: str) -> list[int]:
        """The whole shape of `tensor_name`."""
        return list(self._tensors[self._known(tensor_name)].shape)

    def get_sharded(
        self, tensor_name: str, dim: int, device: Any = None, dtype: Any = DType.AUTO
    ) -> Tensor:
        """This rank's part along `dim`; -1 means the whole tensor."""
        return self._read({tensor_name: dim}, device, dtype)[tensor_name]

    def get_tensor(self, tensor_name: str, device: Any = None, dtype: Any = DType.AUTO) -> Tensor:
        """The whole of `tensor_name`, on every rank."""
        return self.get_sharded(tensor_name, -1, device, dtype)

    def push_tensor(
        self, tensor_name: str, dst_rank: int, device: Any = None, dtype: Any = DType.AUTO
    ) -> Tensor | None:
        """The tensor on `dst_rank`, which reads it itself, and None on the others."""
        rank, stored = self._setup.ranks.rank, self._tensors[self._known(tensor_name)]
        if rank is None:
            return self.get_tensor(tensor_name, device, dtype)
        if rank.index != dst_rank:
            return None
        return self._session(
            dataclasses.replace(self._setup, ranks=ALONE), [tensor_name], device, dtype
        ).one(stored)

    def get_multi_cols(
        self, tensor_names: list[str], dim: int, device: Any = None, dtype: Any = DType.AUTO
    ) -> WrappedTensor:
        """This rank's parts of the tensors of `tensor_names`, joined along `dim`."""
        parts = self._read(dict.fromkeys(tensor_names, dim), device, dtype)
        concat = importlib.import_module(self._setup.framework).concat
        return WrappedTensor(concat([parts[name] for name in tensor_names], dim))

    def as_dict(self, tensor_shard_dim: Mapping[str, int]) -> dict[str, WrappedTensor]:
        """For each name of `tensor_shard_dim`, its part along that dimension; -1 means whole."""
        tensors = self._read(tensor_shard_dim, None, None)
        return {name: WrappedTensor(tensor) for name, tensor in tensors.items()}

    def close(self) -> None:
        """Tensors that were handed out stay valid."""
        self._loaded, self._catalog = {}, None  # the loader may still use its files
