"""`SafeTensorsFileLoader` and `fastsafe_open`, by the original's conventions."""

import dataclasses
import itertools
import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, Self

from tensorhaul._catalog.catalog import Catalog, OpenFile
from tensorhaul._catalog.files import AS_SAFETENSORS, read_table
from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.values.tensors import Tensor
from tensorhaul._distributed import ranks_of
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._read.session import ALONE
from tensorhaul._storage import opening, pending
from tensorhaul.fastsafetensors._buffer import FilesBufferOnDevice, Setup
from tensorhaul.fastsafetensors.st_types import DType

_FRAMEWORKS = {
    "pytorch": "torch",
    "pt": "torch",
    "torch": "torch",
    "paddle": "paddle",
    "pd": "paddle",
}


class SingleGroup:
    """A group of one process."""

    def size(self) -> int:
        """Always 1."""
        return 1

    def rank(self) -> int:
        """Always 0."""
        return 0


class SafeTensorsFileLoader:
    """Loads several files onto one device.

    The tuning arguments are accepted and not used: our own pipeline sizes itself.

    Args:
        pg: A torch or Paddle process group, a `SingleGroup`, or None.
        device: Where the tensors go.
        framework: "pytorch" or "paddle".
    """

    def __init__(
        self,
        pg: Any,
        device: Any = "cpu",
        bbuf_size_kb: int = 16384,
        max_threads: int = 16,
        nogds: bool = False,
        set_numa: bool = True,
        disable_cache: bool = True,
        debug_log: bool = False,
        framework: str = "pytorch",
        use_fgds: bool = False,
        **kwargs: Any,
    ) -> None:
        if framework not in _FRAMEWORKS:
            raise UnsupportedError(f"Unknown framework name: {framework}")
        # The original's own SingleGroup may have been made before `install`.
        is_single = type(pg).__name__ == "SingleGroup"
        ranks = ranks_of(None if is_single else pg)
        if ranks.rank is not None and ranks.rank.size == 1:
            ranks = ALONE
        self._setup = Setup(ranks, _FRAMEWORKS[framework], device)
        self._keep: Callable[[str], bool] | None = None
        self._files: dict[str, OpenFile] = {}
        self._owners: dict[str, int] = {}  # the rank that each file was given to

    def add_filenames(self, filenames: Mapping[int, Sequence[Any]]) -> None:
        """Read the headers of `filenames`. Their ranks are only recorded: all share the reading."""
        lists = [[(rank, os.fsdecode(path)) for path in paths] for rank, paths in filenames.items()]
        for turn in itertools.zip_longest(*lists):
            for rank, path in filter(None, turn):
                pending.wait_to_read(path)
                self._files[path] = read_table(opening.open_path(path), AS_SAFETENSORS)
                self._owners[path] = rank

    def set_tensor_filter(self, keep_tensor: Callable[[str], bool] | None) -> None:
        """Load only the names for which `keep_tensor` is true; None loads all."""
        self._keep = keep_tensor

    def _tensors(self, paths: Iterable[str]) -> list[StoredTensor]:
        tensors: list[StoredTensor] = []
        for path in paths:
            tensors += sorted(self._files[path].table.tensors.values(), key=attrgetter("offset"))
        return [tensor for tensor in tensors if self._keep is None or self._keep(tensor.name)]

    def _catalog(self, unique: bool = True) -> Catalog:
        return Catalog("the files", list(self._files.values()), with_ties=False, unique=unique)

    def get_keys(self) -> list[str]:
        """The names that will be loaded, file by file."""
        return [tensor.name for tensor in self._tensors(self._files)]

    def get_shape(self, tensor_name: str) -> list[int]:
        """The whole shape of `tensor_name`. Raises `KeyError` if no file has it."""
        if self._keep is not None and not self._keep(tensor_name):
            raise ValueError(f"get_shape: key {tensor_name} is filtered out")
        for file in self._files.values():
            if tensor_name in file.table.tensors:
                return list(file.table.tensors[tensor_name].shape)
        raise KeyError(tensor_name)

    def copy_files_to_device(
        self,
        dtype: Any = DType.AUTO,
        use_buf_register: bool = True,
        max_copy_block_size: int = 16 << 30,
        allow_inflight: bool = False,
        borrowed_tensors: bool = False,
    ) -> FilesBufferOnDevice:
        """The files' tensors, cast to `dtype`. The other arguments are accepted and not used."""
        places = {}
        for rank in sorted(set(self._owners.values())):
            paths = sorted(path for path, owner in self._owners.items() if owner == rank)
            for number, path in enumerate(paths):
                places.update({tensor.name: (rank, number) for tensor in self._tensors([path])})
        setup = dataclasses.replace(self._setup, dtype=dtype)
        return FilesBufferOnDevice(setup, self._catalog(), places)

    def reset(self) -> None:
        """Forget the files."""
        self._files = {}
        self._owners = {}

    def close(self) -> None:
        """Let go of the files."""
        self.reset()


class fastsafe_open:
    """Open several files as one. The tuning arguments are accepted and not used.

    Args:
        filenames: A path, a list of paths, or lists of paths by rank.
        framework: "pt" or "paddle".
        pg: A torch or Paddle process group, a `SingleGroup`, or None.
        device: Where the tensors go.
    """

    def __init__(
        self,
        filenames: Any,
        framework: str = "pt",
        pg: Any = None,
        device: Any = "cpu",
        nogds: bool = False,
        debug_log: bool = False,
        max_copy_block_size: int = 16 << 30,
        use_fgds: bool = False,
    ) -> None:
        self.loader = SafeTensorsFileLoader(pg, device, framework=framework)
        if isinstance(filenames, str | os.PathLike):
            filenames = [filenames]
        if not isinstance(filenames, Mapping):
            filenames = {0: filenames}
        self.loader.add_filenames(filenames)
        self.fb = self.loader.copy_files_to_device()

    def metadata(self) -> dict[str, Any]:
        """By file; as in the original, an empty string for a file without any."""
        by_file: dict[str, Any] = {}
        for path, file in self.loader._files.items():
            metadata = file.table.metadata
            by_file[path] = "" if metadata is None else OrderedDict(metadata)
        return by_file

    def keys(self) -> list[str]:
        """The names in all the files."""
        return list(self.fb.key_to_rank_lidx)

    def get_tensor(self, name: str) -> Tensor:
        """The tensor `name`. Raises `ValueError` if there is none."""
        return self.fb.get_tensor(name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.fb.close()
        self.loader.close()
