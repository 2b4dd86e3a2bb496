"""`SafeTensorsFileLoader` and `fastsafe_open`, by the original's conventions."""

import dataclasses
import itertools
import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from tensorhaul._engine.catalog import Catalog
from tensorhaul._engine.ranks import Membership
from tensorhaul._sources.files import AS_SAFETENSORS, File, join, read_table
from tensorhaul._storage import opening
from tensorhaul._tensors import Tensor, TensorInfo
from tensorhaul.errors import UnsupportedError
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
        return 1

    def rank(self) -> int:
        return 0


class SafeTensorsFileLoader:
    """The tuning arguments are accepted and not used: our own pipeline sizes itself."""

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
        members = Membership(None if type(pg).__name__ == "SingleGroup" else pg)
        if members.rank is not None and members.rank.size == 1:
            members = Membership(None)
        self._setup = Setup(members, _FRAMEWORKS[framework], device)
        self._keep: Callable[[str], bool] | None = None
        self._files: dict[str, tuple[int, File]] = {}

    def add_filenames(self, filenames: Mapping[int, Sequence[Any]]) -> None:
        """Read the files' headers. Their ranks are only recorded: all ranks share the reading."""
        lists = [[(rank, os.fsdecode(path)) for path in paths] for rank, paths in filenames.items()]
        for turn in itertools.zip_longest(*lists):
            for rank, path in filter(None, turn):
                self._files[path] = rank, read_table(opening.open_path(path), AS_SAFETENSORS)

    def set_tensor_filter(self, keep_tensor: Callable[[str], bool] | None) -> None:
        self._keep = keep_tensor

    def _infos(self, paths: Iterable[str]) -> list[TensorInfo]:
        tables = (self._files[path][1][1] for path in paths)
        infos = (i for t in tables for i in sorted(t.info.values(), key=lambda info: info.offset))
        return [info for info in infos if self._keep is None or self._keep(info.name)]

    def _catalog(self, unique: bool = True) -> Catalog:
        files = [file for _, file in self._files.values()]
        return join("the files", files, with_ties=False, unique=unique)

    def get_keys(self) -> list[str]:
        return [info.name for info in self._infos(self._files)]

    def get_shape(self, tensor_name: str) -> list[int]:
        if self._keep is not None and not self._keep(tensor_name):
            raise ValueError(f"get_shape: key {tensor_name} is filtered out")
        for _, (_, table) in self._files.values():
            if tensor_name in table.info:
                return list(table.info[tensor_name].shape)
        raise KeyError(tensor_name)

    def copy_files_to_device(
        self,
        dtype: Any = DType.AUTO,
        use_buf_register: bool = True,
        max_copy_block_size: int = 16 << 30,
        allow_inflight: bool = False,
        borrowed_tensors: bool = False,
    ) -> FilesBufferOnDevice:
        places = {}
        for rank in sorted({rank for rank, _ in self._files.values()}):
            paths = sorted(path for path, (owner, _) in self._files.items() if owner == rank)
            for number, path in enumerate(paths):
                places.update({info.name: (rank, number) for info in self._infos([path])})
        cast = None if getattr(dtype, "name", None) == "AUTO" else dtype
        return FilesBufferOnDevice(
            dataclasses.replace(self._setup, dtype=cast), self._catalog(), places
        )

    def reset(self) -> None:
        self._files = {}

    def close(self) -> None:
        self.reset()


class fastsafe_open:
    """Open several files as one."""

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
        tables = {path: table for path, (_, (_, table)) in self.loader._files.items()}
        return {p: "" if t.metadata is None else OrderedDict(t.metadata) for p, t in tables.items()}

    def keys(self) -> list[str]:
        return list(self.fb.key_to_rank_lidx)

    def get_tensor(self, name: str) -> Tensor:
        return self.fb.get_tensor(name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.fb.close()
        self.loader.close()
