"""What the public functions take."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypedDict

from tensorhaul._common.runtime.progress import ProgressOption
from tensorhaul._common.text.patterns import Select
from tensorhaul._common.text.renaming import Rename
from tensorhaul._formats.registry import FormatName
from tensorhaul._frameworks.conventions import Convention
from tensorhaul._read.options import IoMode


class _Readable(Protocol):
    def read(self, size: int, /) -> bytes | None: ...


class _Writable(Protocol):
    def write(self, data: Any, /) -> object: ...


class _Buffer(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


class _Model(Protocol):
    def state_dict(self) -> Any: ...


Path = str | os.PathLike[str]
_OneSource = Path | bytes | _Buffer | _Readable
Source = _OneSource | Sequence[_OneSource] | Mapping[str, Any]
Target = Path | _Writable
Tensors = Mapping[str, Any] | Iterable[tuple[str, Any]] | _Model
Split = int | Mapping[str, int | None] | None


# The keywords of `open`, `load` and `stream`, for the overloads that type their tensors.
class OpenKeywords(TypedDict, total=False):
    dtype: object
    dequantize: bool | None
    variant: str | None
    io: IoMode
    format: FormatName | None
    names: Iterable[str] | None
    storage_options: Mapping[str, Any] | None


class LoadKeywords(OpenKeywords, total=False):
    select: Select
    exclude: Select
    rename: Rename
    split: Split
    verify: bool
    group: object
    progress: ProgressOption


class StreamKeywords(LoadKeywords, total=False):
    max_memory: int | str


# Those of `save_state` and `save`, for the overloads that type their result.
class SaveStateKeywords(TypedDict, total=False):
    metadata: Mapping[str, str] | None
    dtype: object
    max_shard_size: int | str | None
    dedupe: bool
    checksums: bool
    overwrite: bool
    durable: bool | None
    progress: ProgressOption
    group: object
    storage_options: Mapping[str, Any] | None


class SaveKeywords(SaveStateKeywords, total=False):
    format: FormatName | None
    convention: Convention | None


# Those of `convert` and `merge`.
class ConvertKeywords(SaveStateKeywords, total=False):
    select: Select
    exclude: Select
    rename: Rename
    transpose: Select
    quantize_like: Source | None
    dequantize: bool | None
    variant: str | None
    source_format: FormatName | None
    names: Iterable[str] | None
    io: IoMode
    format: FormatName | None
    verify: bool
    background: bool
    on_plan: Callable[[Any], object] | None
    _prefers_folder: bool


class MergeKeywords(ConvertKeywords, total=False):
    weights: Sequence[float] | None
    scale: float | Sequence[float] | None


# Those of `load_state` that `CheckpointManager.restore` takes.
class RestoreKeywords(TypedDict, total=False):
    framework: str | None
    device: object
    strict: bool
    select: Select
    exclude: Select
    rename: Rename
    convention: Convention | None
    io: IoMode
    verify: bool
    progress: ProgressOption
