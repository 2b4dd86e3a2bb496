"""`safetensors.torch`."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tensorhaul._common.runtime import host_memory as _host_memory
from tensorhaul._frameworks.torch import adapter as _adapter
from tensorhaul._frameworks.torch import dtypes as _dtypes
from tensorhaul.safetensors import (
    TensorSpec,
    _open,
    _serialize,
    _sharing,
    deserialize,
    safe_open,
    serialize,
    serialize_file,
)
from tensorhaul.safetensors._sharing import (
    _end_ptr,
    _find_shared_tensors,
    _is_complete,
    _remove_duplicate_names,
    storage_ptr,
    storage_size,
)

# Other libraries import the underscored names from the original.
__all__ = [
    "_SIZE",
    "_TYPES",
    "TensorSpec",
    "_end_ptr",
    "_find_shared_tensors",
    "_getdtype",
    "_is_complete",
    "_remove_duplicate_names",
    "_to_ndarray",
    "deserialize",
    "load",
    "load_file",
    "load_model",
    "safe_open",
    "save",
    "save_file",
    "save_model",
    "serialize",
    "serialize_file",
    "storage_ptr",
    "storage_size",
]

_TYPES = {dtype.value: native for dtype, native in _dtypes.NATIVE.items()}
_SIZE = {native: native.itemsize for native in _dtypes.NATIVE.values()}


def _getdtype(dtype_str: str) -> Any:
    return _TYPES[dtype_str]


def _to_ndarray(tensor: Any) -> tuple[NDArray[np.uint8], Any]:
    """The tensor's bytes, and the host tensor that holds them."""
    if tensor.device.type != "cpu":
        tensor = tensor.to("cpu")
    dense = tensor.as_subclass(torch.Tensor).detach().resolve_conj().resolve_neg().contiguous()
    return _host_memory.view(dense.data_ptr(), dense.nbytes, dense), tensor


def _checked(
    tensors: dict[str, torch.Tensor], any_strides: bool = False
) -> dict[str, torch.Tensor]:
    _serialize.check_tensors(tensors, torch.Tensor, "torch.Tensor")
    sparse = [name for name, tensor in tensors.items() if tensor.layout != torch.strided]
    if sparse:
        raise ValueError(
            f"You are trying to save a sparse tensors: `{sparse}` which this library does not "
            "support. You can make it a dense tensor before saving with `.to_dense()` but be "
            "aware this might make a much larger file than needed."
        )
    if not any_strides:
        _sharing.refuse_shared(tensors)
    for name, tensor in tensors.items():
        if not any_strides:
            _serialize.check_contiguous(name, tensor)
        if tensor.device.type == "meta" and not _adapter.makes_own_values(tensor):
            error = NotImplementedError("Cannot copy out of meta tensor; no data!")
            error.add_note(f"The tensor is {name!r}.")
            raise error
    return tensors


def save(tensors: dict[str, torch.Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """The bytes of a file that holds `tensors`, by name, and the strings of `metadata`."""
    return _serialize.save_bytes(_checked(tensors), metadata)


def save_file(
    tensors: dict[str, torch.Tensor], filename: Any, metadata: dict[str, str] | None = None
) -> None:
    """Write `tensors`, by name, and the strings of `metadata` to the path `filename`.

    The file is replaced all or nothing. Raises `SafetensorError` if it cannot be written.
    """
    _serialize.save_path(_checked(tensors), filename, metadata)


def load(data: bytes) -> dict[str, torch.Tensor]:
    """The tensors in `data`, a file's bytes, by name.

    Raises `SafetensorError` if they are damaged.
    """
    return _open.load_bytes(data, "pt")


def load_file(
    filename: Any, device: Any = "cpu", *, backend: str = "mmap"
) -> dict[str, torch.Tensor]:
    """The tensors in the file `filename`, by name on `device`.

    `backend` is "mmap" or "pread", as for `safe_open`. Raises `SafetensorError` for a damaged file.
    """
    return _open.load_path(filename, "pt", device, backend)


def save_model(
    model: torch.nn.Module,
    filename: Any,
    metadata: dict[str, str] | None = None,
    force_contiguous: bool = True,
) -> None:
    """Save a module, with one name for each group of tied tensors.

    Args:
        model: The module.
        filename: The path to write.
        metadata: Strings to strings. The names that were left out are added to it.
        force_contiguous: Whether to take tensors with any strides; else they raise `ValueError`.
    """
    state = model.state_dict()
    for kept, names in _remove_duplicate_names(state).items():
        metadata = {**dict.fromkeys(names, kept), **(metadata or {})}
        for name in names:
            del state[name]
    try:
        _checked(state, any_strides=force_contiguous)
    except ValueError as error:
        hint = "Or use save_model(..., force_contiguous=True), read the docs for potential caveats."
        raise ValueError(f"{error} {hint}") from None
    _serialize.save_path(state, filename, metadata)


def load_model(
    model: torch.nn.Module,
    filename: Any,
    strict: bool = True,
    device: Any = "cpu",
    *,
    backend: str = "mmap",
) -> tuple[set[str], list[str]]:
    """Load what `save_model` wrote, and give the missing and the unexpected names.

    Args:
        model: The module to fill.
        filename: The path to read.
        strict: Whether any such name raises `RuntimeError`.
        device: Where the tensors are read to, before they are copied into the module.
        backend: "mmap" or "pread", as for `safe_open`.
    """
    state = load_file(filename, device, backend=backend)
    tied = _remove_duplicate_names(model.state_dict(), preferred_names=list(state))
    result = model.load_state_dict(state, strict=False)
    dropped = [name for names in tied.values() for name in names]
    missing = set(result.missing_keys).difference(dropped)
    unexpected = result.unexpected_keys + [n for n in dropped if n not in result.missing_keys]
    if strict and (missing or unexpected):
        message = f"Error(s) in loading state_dict for {type(model).__name__}:"
        for label, found in (("Missing", missing), ("Unexpected", unexpected)):
            if found:
                listed = ", ".join(f'"{name}"' for name in sorted(found))
                message += f"\n    {label} key(s) in state_dict: {listed}"
        raise RuntimeError(message)
    return missing, unexpected
