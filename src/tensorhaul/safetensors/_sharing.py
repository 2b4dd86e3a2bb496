"""Which torch tensors share memory, and which name of each group is stored."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from tensorhaul._common.runtime import host_memory

_DOCS = "https://huggingface.co/docs/safetensors/torch_shared_tensors"


def storage_ptr(tensor: Any) -> int:
    """The address of `tensor`'s storage, or 0 if it has none."""
    try:
        return int(tensor.untyped_storage().data_ptr())
    except (NotImplementedError, RuntimeError):
        return 0


def storage_size(tensor: Any) -> int:
    """The bytes in `tensor`'s storage."""
    try:
        return int(tensor.untyped_storage().nbytes())
    except (NotImplementedError, RuntimeError):
        return int(tensor.numel() * tensor.element_size())


def _end_ptr(tensor: Any) -> int:
    extent = host_memory.extent(tensor.shape, tensor.stride())
    return int(tensor.data_ptr() + extent * tensor.element_size())


def _is_complete(tensor: Any) -> bool:
    size = tensor.numel() * tensor.element_size()
    return bool(tensor.data_ptr() == storage_ptr(tensor) and size == storage_size(tensor))


def _find_shared_tensors(state_dict: dict[str, Any]) -> list[set[str]]:
    """Groups of names whose ranges in one storage overlap; a tensor alone is a group too."""
    storages = defaultdict(list)
    for name, tensor in state_dict.items():
        if not tensor.is_meta and storage_ptr(tensor) and storage_size(tensor):
            storages[tensor.device, storage_ptr(tensor), storage_size(tensor)].append(name)
    groups: list[set[str]] = []
    for names in storages.values():
        reach = -1
        for start, end, name in sorted(
            (state_dict[name].data_ptr(), _end_ptr(state_dict[name]), name) for name in names
        ):
            if start >= reach:
                groups.append(set())
            groups[-1].add(name)
            reach = max(reach, end)
    return groups


def _overlap(tensors: Iterable[Any]) -> bool:
    """Whether any two have an element in common. Only addresses are compared."""
    views = [
        host_memory.strided_view(
            t.data_ptr(), np.dtype(f"V{t.element_size()}"), t.shape, t.stride(), t
        )
        for t in tensors
    ]
    return any(np.shares_memory(a, b) for a, b in itertools.combinations(views, 2))


def _covering(names: set[str], state_dict: dict[str, Any]) -> set[str]:
    """The names whose tensors hold all that the group holds."""
    start = min(state_dict[name].data_ptr() for name in names)
    size = max(_end_ptr(state_dict[name]) for name in names) - start

    def covers(tensor: Any) -> bool:
        spans = (tensor.data_ptr(), _end_ptr(tensor)) == (start, start + size)
        return bool(spans and tensor.numel() * tensor.element_size() == size)

    return {name for name in names if covers(state_dict[name])}


def _remove_duplicate_names(
    state_dict: dict[str, Any],
    *,
    preferred_names: list[str] | None = None,
    discard_names: list[str] | None = None,
) -> dict[str, list[str]]:
    """For each name to store, the names that share its memory and are left out."""
    dropped: dict[str, list[str]] = defaultdict(list)
    for names in _find_shared_tensors(state_dict):
        if len(names) == 1:
            continue
        candidates = _covering(names, state_dict)
        if not candidates:
            if not _overlap(state_dict[name] for name in names):
                continue
            raise RuntimeError(
                "Error while trying to find names to remove to save state dict, but found no "
                f"suitable name to keep for saving amongst: {names}. None is covering the entire "
                "storage.Refusing to save/load the model since you could be storing much more "
                f"memory than needed. Please refer to {_DOCS} for more information. "
                "Or open an issue."
            )
        preferred = candidates.intersection(preferred_names or ())
        kept = min(preferred or candidates.difference(discard_names or ()) or candidates)
        dropped[kept] = sorted(names - {kept})
    return dropped


def refuse_shared(tensors: dict[str, Any]) -> None:
    shared = [names for names in _find_shared_tensors(tensors) if len(names) > 1]
    if shared:
        lines = [
            "",
            "Some tensors share memory, this will lead to duplicate memory on disk and potential "
            f"differences when loading them again: {shared}.",
            "A potential way to correctly save your model is to use `save_model`.",
            f"More information at {_DOCS}",
            "",
        ]
        raise RuntimeError(("\n" + " " * 12).join(lines))
