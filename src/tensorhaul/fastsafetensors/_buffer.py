"""What `copy_files_to_device` returns."""

import dataclasses
import importlib
from collections.abc import Iterable, Mapping
from typing import Any

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.values.dtypes import CASTABLE
from tensorhaul._common.values.tensors import Tensor
from tensorhaul._frameworks import registry as frameworks
from tensorhaul._read.executor import Ranks
from tensorhaul._read.prediction import Predictor
from tensorhaul._read.session import ALONE, LoadSession
from tensorhaul.fastsafetensors.st_types import DType

_AHEAD = 256 << 20  # the most bytes that are read before they are asked for
_WHOLE = -1  # the original's dimension for a tensor that is not split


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
        """A session with these choices, except for a `device` or `dtype` that is given."""
        if device is None:
            device = self.device
        if hasattr(device, "as_str"):
            device = device.as_str()
        cast = cast_of(dtype)
        if cast is None:
            cast = cast_of(self.dtype)
        options = self.ranks.options(self.framework, device, cast, "read", split)
        return LoadSession(catalog, options, self.ranks)


def cast_of(dtype: Any) -> Any:
    """The dtype to cast to; None for the original's `AUTO`."""
    name = getattr(dtype, "name", dtype)
    return None if name == "AUTO" else dtype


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
        self._setup = _setup
        self._tensors = _catalog.tensors
        self._catalog: Catalog | None = _catalog
        self._loaded: dict[str, Tensor] = {}  # without a group, every tensor
        self._ahead: dict[str, Tensor] = {}
        stored = [_catalog.tensors[name] for name in _places]
        self._predictor: Predictor | None = Predictor(lambda: stored, _AHEAD)
        if _setup.ranks.rank is None:
            self._loaded = self._read(dict.fromkeys(_places, _WHOLE))

    def _known(self, name: str) -> str:
        if name not in self.key_to_rank_lidx:
            raise ValueError(f"_get_rank: key {name} was not found in files")
        return name

    def _read(
        self, dims: Mapping[str, int], device: Any = None, dtype: Any = None
    ) -> dict[str, Tensor]:
        """This rank's part of each named tensor, along its dimension in `dims`."""
        ranks = self._setup.ranks
        names = [self._known(name) for name in dims]
        overrides_nothing = device is None and cast_of(dtype) is None
        if self._loaded and overrides_nothing:
            return {name: self._loaded[name] for name in names}
        if ranks.rank is None:
            return self._read_now(self._setup, dims, device, dtype)
        takes_parts = any(dim != _WHOLE for dim in dims.values())
        if len(names) == 1 and overrides_nothing and not takes_parts:
            return {names[0]: self._whole(names[0])}
        if takes_parts:  # such a rank should not pay for whole tensors that are read ahead
            self._predictor = None
            self._ahead = {}
        setup = self._setup
        if all(dim == 0 for dim in dims.values()):  # each rank's rows are its own to read
            setup = dataclasses.replace(setup, ranks=Ranks(ranks.rank))
        return self._read_now(setup, dims, device, dtype)

    def _read_now(
        self, setup: Setup, dims: Mapping[str, int], device: Any = None, dtype: Any = None
    ) -> dict[str, Tensor]:
        """As `_read`, from the files."""
        split = None
        if setup.ranks.rank is not None:
            split = {name: None if dim == _WHOLE else dim for name, dim in dims.items()}
        with setup.ranks.together():
            session = self._session(setup, dims, device, dtype, split)
            requests = session.requests(self._tensors[name] for name in dims)
        return dict(zip(dims, session.read(requests), strict=True))

    def _whole(self, name: str) -> Tensor:
        """A whole tensor on every rank.

        The ranks agree on and read a batch at a time, so most calls communicate nothing.
        """
        predictor = self._predictor
        if predictor is not None:
            predictor.asked(self._tensors[name])
        if name in self._ahead:
            return self._ahead.pop(name)
        batch = [name]
        if predictor is not None:
            predictor.wasted(sum(self._tensors[unused].nbytes for unused in self._ahead))
            held = frameworks.get(self._setup.framework).dtypes  # a guess must not cause an error
            batch += [tensor.name for tensor in predictor.expected()[0] if tensor.dtype in held]
        self._ahead.clear()
        self._ahead = self._read_now(self._setup, dict.fromkeys(batch, _WHOLE))
        return self._ahead.pop(name)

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
        return self.get_sharded(tensor_name, _WHOLE, device, dtype)

    def push_tensor(
        self, tensor_name: str, dst_rank: int, device: Any = None, dtype: Any = DType.AUTO
    ) -> Tensor | None:
        """The tensor on `dst_rank`, which reads it itself, and None on the others."""
        stored = self._tensors[self._known(tensor_name)]
        rank = self._setup.ranks.rank
        if rank is None:
            return self.get_tensor(tensor_name, device, dtype)
        if rank.index != dst_rank:
            return None
        alone = dataclasses.replace(self._setup, ranks=ALONE)
        return self._session(alone, [tensor_name], device, dtype).one(stored)

    def get_multi_cols(
        self, tensor_names: list[str], dim: int, device: Any = None, dtype: Any = DType.AUTO
    ) -> WrappedTensor:
        """This rank's parts of the tensors of `tensor_names`, joined along `dim`."""
        parts = self._read(dict.fromkeys(tensor_names, dim), device, dtype)
        concat = importlib.import_module(self._setup.framework).concat
        return WrappedTensor(concat([parts[name] for name in tensor_names], dim))

    def as_dict(self, tensor_shard_dim: Mapping[str, int]) -> dict[str, WrappedTensor]:
        """For each name of `tensor_shard_dim`, its part along that dimension; -1 means whole."""
        tensors = self._read(tensor_shard_dim)
        return {name: WrappedTensor(tensor) for name, tensor in tensors.items()}

    def close(self) -> None:
        """Let go of the tensors. Those that were handed out stay valid."""
        self._loaded = {}
        self._ahead = {}
        self._catalog = None  # not closed: the loader may still use its files
