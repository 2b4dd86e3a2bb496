"""`open`, `load` and `stream`."""

import contextlib
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

from numpy.typing import NDArray

from tensorhaul._api.checkpoint import Checkpoint
from tensorhaul._api.types import LoadKeywords, OpenKeywords, Source, Split, StreamKeywords
from tensorhaul._calls import loading
from tensorhaul._calls.name_rules import NameRules
from tensorhaul._calls.sources import SourceOptions, open_source
from tensorhaul._common.runtime.interrupts import safe_to_drop
from tensorhaul._common.runtime.progress import ProgressOption, check_progress
from tensorhaul._common.text.messages import parse_size
from tensorhaul._common.text.patterns import Select
from tensorhaul._common.text.renaming import Rename
from tensorhaul._common.values.tensors import RawTensor
from tensorhaul._distributed import ranks_of
from tensorhaul._formats.registry import FormatName
from tensorhaul._read.options import IoMode, ReadOptions
from tensorhaul._read.session import LoadSession
from tensorhaul._storage.urls import StorageOptions, with_options

if TYPE_CHECKING:
    import jax
    import paddle
    import torch

Numpy = Literal["numpy", "np"]
Torch = Literal["torch", "pt", "pytorch"]
Paddle = Literal["paddle"]
Jax = Literal["jax", "flax"]
Raw = Literal["raw"]


@overload
def open(
    source: Source, framework: Numpy = ..., device: object = ..., **options: Unpack[OpenKeywords]
) -> Checkpoint[NDArray[Any]]: ...
@overload
def open(
    source: Source, framework: Torch, device: object = ..., **options: Unpack[OpenKeywords]
) -> "Checkpoint[torch.Tensor]": ...
@overload
def open(
    source: Source, framework: Paddle, device: object = ..., **options: Unpack[OpenKeywords]
) -> "Checkpoint[paddle.Tensor]": ...
@overload
def open(
    source: Source, framework: Jax, device: object = ..., **options: Unpack[OpenKeywords]
) -> "Checkpoint[jax.Array]": ...
@overload
def open(
    source: Source, framework: Raw, device: object = ..., **options: Unpack[OpenKeywords]
) -> Checkpoint[RawTensor]: ...
@overload
def open(
    source: Source, framework: str, device: object = ..., **options: Unpack[OpenKeywords]
) -> Checkpoint[Any]: ...
def open(
    source: Source,
    framework: str = "numpy",
    device: object = None,
    *,
    dtype: object = None,
    dequantize: bool | None = None,
    io: IoMode = "auto",
    variant: str | None = None,
    format: FormatName | None = None,
    names: Iterable[str] | None = None,
    storage_options: StorageOptions = None,
) -> Checkpoint[Any]:
    """Read a checkpoint's headers, and leave its tensors until they are asked for.

    A file object is read from its current position, and is not closed. One that cannot seek
    is first copied to a temporary file; `load` needs no such copy.

    Args:
        source: A file, a folder, a shard index, a URL, a bytes-like object, a binary file object,
            or a list of these. Also an open `Checkpoint`, or a mapping of lazy or real tensors.
        framework: "numpy", "torch", "paddle", "jax", "tensorflow", "mlx", "raw", or a registered
            name.
        device: Such as "cuda:0", or the framework's own object. Also `{pattern: device}`.
        dtype: What to cast float64, float32, float16 and bfloat16 tensors to. Also
            `{pattern: dtype}`, in which an exact name wins, and then the first glob.
        io: "auto" maps local safetensors files and reads the rest. "map" always maps. "read" and
            "direct" (past the page cache) give tensors that nothing done to the file can reach.
            "gds" reads through GPUDirect Storage.
        dequantize: Whether a quantised weight comes as its values, under its plain name, or as
            it is stored. By default GGUF's come as values, and others as stored.
        variant: Such as "fp16". That variant of a folder's checkpoint is read, if it has one.
        format: The format, where neither the file's suffix nor its content tells.
        names: For a Paddle tensor stream, which stores none: one name for each record.
        storage_options: For URLs: the endpoint, region, keys, profile and other settings.

    Returns:
        A mapping that reads a tensor on each lookup, and has `metadata`, `info` and `slice`.

    Raises:
        FormatError: A file is damaged, or is not what its name says.
        UnsupportedError: The framework or the device cannot hold a tensor.
        OSError: A file or URL cannot be read.
    """
    source = with_options(source, storage_options)
    options = ReadOptions.parse(framework, device, dtype, io)
    opening = SourceOptions(
        format=format, names=names, variant=variant, dequantize=dequantize, io=io
    )
    catalog = open_source(source, opening)
    catalog.warn()
    options.warn_of_idle_patterns(catalog)
    return Checkpoint(LoadSession(catalog, options))


@overload
def load(
    source: Source, framework: Numpy = ..., device: object = ..., **options: Unpack[LoadKeywords]
) -> dict[str, NDArray[Any]]: ...
@overload
def load(
    source: Source, framework: Torch, device: object = ..., **options: Unpack[LoadKeywords]
) -> "dict[str, torch.Tensor]": ...
@overload
def load(
    source: Source, framework: Paddle, device: object = ..., **options: Unpack[LoadKeywords]
) -> "dict[str, paddle.Tensor]": ...
@overload
def load(
    source: Source, framework: Jax, device: object = ..., **options: Unpack[LoadKeywords]
) -> "dict[str, jax.Array]": ...
@overload
def load(
    source: Source, framework: Raw, device: object = ..., **options: Unpack[LoadKeywords]
) -> dict[str, RawTensor]: ...
@overload
def load(
    source: Source, framework: str, device: object = ..., **options: Unpack[LoadKeywords]
) -> dict[str, Any]: ...
def load(
    source: Source,
    framework: str = "numpy",
    device: object = None,
    *,
    dtype: object = None,
    select: Select = None,
    exclude: Select = None,
    rename: Rename = None,
    split: Split = None,
    group: object = None,
    dequantize: bool | None = None,
    io: IoMode = "auto",
    variant: str | None = None,
    format: FormatName | None = None,
    names: Iterable[str] | None = None,
    verify: bool = False,
    progress: ProgressOption = False,
    storage_options: StorageOptions = None,
) -> dict[str, Any]:
    """Read a checkpoint's tensors, or the selected ones.

    >>> import numpy, tensorhaul
    >>> data = tensorhaul.dumps({"w": numpy.ones(2), "step": numpy.array(7)})
    >>> tensorhaul.load(data, dtype="float16")
    {'w': array([1., 1.], dtype=float16), 'step': array(7)}

    Args:
        source: A file, a folder, a shard index, a URL, a bytes-like object, a binary file object,
            or a list of these. Also an open `Checkpoint`, or a mapping of lazy or real tensors.
        framework: "numpy", "torch", "paddle", "jax", "tensorflow", "mlx", "raw", or a registered
            name.
        device: Such as "cuda:0", or the framework's own object. Also `{pattern: device}`.
        dtype: What to cast float64, float32, float16 and bfloat16 tensors to. Also
            `{pattern: dtype}`, in which an exact name wins, and then the first glob.
        select: A glob, a list of names or globs, or a function of the name. The rest is not read.
        exclude: The same, for names to leave out.
        rename: `{regex: replacement}`, applied in order, or a function that gives a new name, or
            None to leave the tensor out. `select` and `exclude` see stored names, and other rules
            new ones.
        split: `{pattern: dimension}`: read only this rank's part of these tensors.
        group: A `Rank`, or a torch or Paddle process group, all of whose ranks make this call.
        io: "auto" maps local safetensors files and reads the rest. "map" always maps. "read" and
            "direct" (past the page cache) give tensors that nothing done to the file can reach.
            "gds" reads through GPUDirect Storage.
        dequantize: Whether a quantised weight comes as its values, under its plain name, or as
            it is stored. By default GGUF's come as values, and others as stored.
        variant: Such as "fp16". That variant of a folder's checkpoint is read, if it has one.
        format: The format, where neither the file's suffix nor its content tells.
        names: For a Paddle tensor stream, which stores none: one name for each record.
        verify: Whether to compare what is read with the checksums that were stored, if any were.
            A tensor of which a part is read is checked whole.
        progress: True for a bar, or a function of `(done_bytes, total_bytes)`.
        storage_options: For URLs: the endpoint, region, keys, profile and other settings.

    Returns:
        The tensors by name, in the header's order. Names that were saved as ties are one tensor.

    Raises:
        FormatError: A file is damaged, or is not what its name says.
        UnsupportedError: The framework or the device cannot hold a tensor.
        NoMatchError: A pattern of `select` or `exclude` matches nothing.
        GroupError: Another rank failed, or asked for something else.
        OSError: A file or URL cannot be read.
    """
    source = with_options(source, storage_options)
    ranks = ranks_of(group)
    with ranks.together():
        check_progress(progress)
        options = ranks.options(framework, device, dtype, io, split)
        opening = SourceOptions(
            format=format, names=names, variant=variant, dequantize=dequantize, io=io, verify=verify
        )
        rules = NameRules(select, exclude, rename)
        session, requests = loading.begin(source, opening, rules, options, ranks)
    with contextlib.closing(session.catalog):
        tensors = loading.read_all(session, requests, progress)
        if verify:
            loading.confirm(session.catalog, (request.tensor for request in requests), ranks)
    return tensors


@overload
def stream(
    source: Source, framework: Numpy = ..., device: object = ..., **options: Unpack[StreamKeywords]
) -> Generator[tuple[str, NDArray[Any]], None, None]: ...
@overload
def stream(
    source: Source, framework: Torch, device: object = ..., **options: Unpack[StreamKeywords]
) -> "Generator[tuple[str, torch.Tensor], None, None]": ...
@overload
def stream(
    source: Source, framework: Paddle, device: object = ..., **options: Unpack[StreamKeywords]
) -> "Generator[tuple[str, paddle.Tensor], None, None]": ...
@overload
def stream(
    source: Source, framework: Jax, device: object = ..., **options: Unpack[StreamKeywords]
) -> "Generator[tuple[str, jax.Array], None, None]": ...
@overload
def stream(
    source: Source, framework: Raw, device: object = ..., **options: Unpack[StreamKeywords]
) -> Generator[tuple[str, RawTensor], None, None]: ...
@overload
def stream(
    source: Source, framework: str, device: object = ..., **options: Unpack[StreamKeywords]
) -> Generator[tuple[str, Any], None, None]: ...
def stream(
    source: Source,
    framework: str = "numpy",
    device: object = None,
    *,
    dtype: object = None,
    select: Select = None,
    exclude: Select = None,
    rename: Rename = None,
    split: Split = None,
    group: object = None,
    dequantize: bool | None = None,
    io: IoMode = "auto",
    variant: str | None = None,
    format: FormatName | None = None,
    names: Iterable[str] | None = None,
    verify: bool = False,
    progress: ProgressOption = False,
    max_memory: int | str = "1GiB",
    storage_options: StorageOptions = None,
) -> Generator[tuple[str, Any], None, None]:
    """Yield a checkpoint's tensors one by one, reading ahead while the caller works.

    Args:
        source: A file, a folder, a shard index, a URL, a bytes-like object, a binary file object,
            or a list of these. Also an open `Checkpoint`, or a mapping of lazy or real tensors.
        framework: "numpy", "torch", "paddle", "jax", "tensorflow", "mlx", "raw", or a registered
            name.
        device: Such as "cuda:0", or the framework's own object. Also `{pattern: device}`.
        dtype: What to cast float64, float32, float16 and bfloat16 tensors to. Also
            `{pattern: dtype}`, in which an exact name wins, and then the first glob.
        select: A glob, a list of names or globs, or a function of the name. The rest is not read.
        exclude: The same, for names to leave out.
        rename: `{regex: replacement}`, applied in order, or a function that gives a new name, or
            None to leave the tensor out. `select` and `exclude` see stored names, and other rules
            new ones.
        split: `{pattern: dimension}`: read only this rank's part of these tensors.
        group: A `Rank`, or a torch or Paddle process group, all of whose ranks make this call.
        io: As for `load`, except that "auto" reads, since a mapping is not read ahead. Without a
            group, it reads what is not cached past the page cache; "read" goes through it.
        dequantize: Whether a quantised weight comes as its values, under its plain name, or as
            it is stored. By default GGUF's come as values, and others as stored.
        variant: Such as "fp16". That variant of a folder's checkpoint is read, if it has one.
        format: The format, where neither the file's suffix nor its content tells.
        names: For a Paddle tensor stream, which stores none: one name for each record.
        verify: Whether to compare what is read with the checksums that were stored, if any were.
            A tensor of which a part is read is checked whole.
        progress: True for a bar, or a function of `(done_bytes, total_bytes)`.
        max_memory: The most that is read and not yet yielded, unless one tensor is larger: a
            number of bytes, or text such as "512MiB".
        storage_options: For URLs: the endpoint, region, keys, profile and other settings.

    Returns:
        `(name, tensor)` pairs in the header's order, which are the caller's for good. Closing or
        dropping the iterator stops the reading and frees the rest.

    Raises:
        FormatError: A file is damaged, or is not what its name says.
        UnsupportedError: The framework or the device cannot hold a tensor.
        NoMatchError: A pattern of `select` or `exclude` matches nothing.
        GroupError: Another rank failed, or asked for something else.
        OSError: A file or URL cannot be read.
    """
    source = with_options(source, storage_options)
    ranks = ranks_of(group)
    with ranks.together():
        budget = parse_size(max_memory, "max_memory")
        check_progress(progress)
        options = ranks.options(framework, device, dtype, io, split)
        opening = SourceOptions(
            format=format, names=names, variant=variant, dequantize=dequantize, io=io, verify=verify
        )
        rules = NameRules(select, exclude, rename)
        session, requests = loading.begin(source, opening, rules, options.for_one_pass(), ranks)
        for request in requests:
            request.check(options.framework)
    pairs = session.stream(requests, budget, progress)
    if verify and group is None:
        pairs = loading.confirming(session.catalog, requests, pairs)
    elif verify:  # no rank sees a whole tensor go by
        loading.confirm(session.catalog, (request.tensor for request in requests), ranks)
    return safe_to_drop(loading.closing_after(session.catalog, pairs))
