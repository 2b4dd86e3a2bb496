"""What `copy_files_to_device` returns."""

import dataclasses
import importlib
from collections.abc import Mapping
from typing import Any

from tensorhaul._engine.catalog import Catalog
from tensorhaul._engine.ranks import Membership
from tensorhaul._engine.reader import Reader
from tensorhaul._tensors import Tensor
from tensorhaul.fastsafetensors.st_types import DType


@dataclasses.dataclass
class WrappedTensor:
    real_tensor: Tensor

    def get_raw(self) -> Tensor:
        return self.real_tensor


@dataclasses.dataclass(frozen=True)
class Setup:
    """A loader's choices, in our own terms."""

    members: Membership
    framework: str
    device: Any
    dtype: Any = None

    def reader(self, catalog: Catalog, device: Any, dtype: Any, split: Any = None) -> Reader:
        device = self.device if device is None else device
        if dtype is None or getattr(dtype, "name", None) == "AUTO":
            dtype = self.dtype
        if hasattr(device, "as_str"):
            device = device.as_str()
        reader = self.members.reader(self.framework, device, dtype, "read", split)
        reader.catalog = catalog
        return reader

    def alone(self) -> "Setup":
        return dataclasses.replace(self, members=Membership(None))


class FilesBufferOnDevice:
    """With a process group, its methods are collective, and read when they are called."""

    def __init__(
        self, _setup: Setup, _catalog: Catalog, _places: dict[str, tuple[int, int]]
    ) -> None:
        self.key_to_rank_lidx = _places
        self._setup, self._catalog = _setup, _catalog
        self._loaded: dict[str, Tensor] = {}
        if _setup.members.rank is None:
            self._loaded = self._read(dict.fromkeys(_places, -1), None, None)

    def _known(self, name: str) -> str:
        if name not in self.key_to_rank_lidx:
            raise ValueError(f"_get_rank: key {name} was not found in files")
        return name

    def _read(self, dims: Mapping[str, int], device: Any, dtype: Any) -> dict[str, Tensor]:
        members, infos = self._setup.members, self._catalog.info
        names = [self._known(name) for name in dims]
        if self._loaded and device is None and getattr(dtype, "name", dtype) in (None, "AUTO"):
            return {name: self._loaded[name] for name in names}
        split = members.rank and {name: None if dim == -1 else dim for name, dim in dims.items()}
        with members.together():
            reader = self._setup.reader(self._catalog, device, dtype, split)
            wants = reader.wants(infos[name] for name in names)
        reader.agree(wants)
        return dict(zip(names, reader.read(wants), strict=True))

    def get_filename(self, tensor_name: str) -> str:
        return self._catalog.info[self._known(tensor_name)].file

    def get_shape(self, tensor_name: str) -> list[int]:
        return list(self._catalog.info[self._known(tensor_name)].shape)

    def get_sharded(
        self, tensor_name: str, dim: int, device: Any = None, dtype: Any = DType.AUTO
    ) -> Tensor:
        """This rank's part along `dim`; -1 means the whole tensor."""
        return self._read({tensor_name: dim}, device, dtype)[tensor_name]

    def get_tensor(self, tensor_name: str, device: Any = None, dtype: Any = DType.AUTO) -> Tensor:
        return self.get_sharded(tensor_name, -1, device, dtype)

    def push_tensor(
        self, tensor_name: str, dst_rank: int, device: Any = None, dtype: Any = DType.AUTO
    ) -> Tensor | None:
        """The tensor on `dst_rank`, which reads it itself, and None on the others."""
        rank, info = self._setup.members.rank, self._catalog.info[self._known(tensor_name)]
        if rank is None:
            return self.get_tensor(tensor_name, device, dtype)
        if rank.index != dst_rank:
            return None
        return self._setup.alone().reader(self._catalog, device, dtype).one(info)

    def get_multi_cols(
        self, tensor_names: list[str], dim: int, device: Any = None, dtype: Any = DType.AUTO
    ) -> WrappedTensor:
        """This rank's parts of several tensors, joined along `dim`."""
        parts = self._read(dict.fromkeys(tensor_names, dim), device, dtype)
        concat = importlib.import_module(self._setup.framework).concat
        return WrappedTensor(concat([parts[name] for name in tensor_names], dim))

    def as_dict(self, tensor_shard_dim: Mapping[str, int]) -> dict[str, WrappedTensor]:
        """Several tensors or parts, through one plan."""
        tensors = self._read(tensor_shard_dim, None, None)
        return {name: WrappedTensor(tensor) for name, tensor in tensors.items()}

    def close(self) -> None:
        """Tensors that were handed out stay valid."""
        self._loaded = {}
        self._catalog = Catalog(self._catalog.name, self._catalog.info, _CLOSED)


class _Closed(dict[str, Any]):
    def __missing__(self, _file: str) -> Any:
        raise ValueError("the buffer is closed; call copy_files_to_device again")


_CLOSED = _Closed()
