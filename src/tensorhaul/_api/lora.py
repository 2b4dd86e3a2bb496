"""`merge_lora`."""

import os
from collections.abc import Mapping
from typing import Any

from tensorhaul._api.checkpoint import Checkpoint
from tensorhaul._common.text.messages import quote
from tensorhaul._convert.adapters.applying import adapted, catalog_behind
from tensorhaul._lazy.tensor import LazyTensor, as_lazy
from tensorhaul._storage.urls import StorageOptions, with_options


def merge_lora(
    base: Mapping[str, Any],
    adapter: str | os.PathLike[str],
    *,
    scale: float = 1.0,
    storage_options: StorageOptions = None,
) -> dict[str, LazyTensor]:
    """Add a LoRA or DoRA adapter to a model's weights, lazily.

    Each weight is computed in float32, and rounded once to its own dtype. If the tensors come from
    a checkpoint with a config.json, transformers is asked how they make the model. A warning says
    what the result needs in its config; `merge` writes that too.

    Args:
        base: The model's tensors, such as `Checkpoint.lazy()` gives. It is left unchanged.
        adapter: A folder or URL with weights, and PEFT's `adapter_config.json` or the
            `lora_config.json` of PaddleNLP or PaddleFormers.
        scale: A factor on the low-rank updates. Whole modules that it saved are not scaled.
        storage_options: For URLs: the endpoint, region, keys, profile and other settings.

    Returns:
        Lazy tensors under the base's names, and then those that only the adapter has.

    Raises:
        NoMatchError: The base lacks a layer that the adapter changes.
        ValueError: A shape does not fit.
        UnsupportedError: The adapter has a kind, start or setting that is not understood, or the
            base is quantised.
        FormatError: A file is damaged.
        OSError: A file or URL cannot be read.
    """
    adapter = with_options(adapter, storage_options)
    if not isinstance(base, Mapping):
        raise TypeError(f"base is a mapping, such as `Checkpoint.lazy()`, not {quote(base)}")
    given = base.lazy() if isinstance(base, Checkpoint) else base
    tensors = {name: as_lazy(tensor) for name, tensor in given.items()}
    catalog = catalog_behind(tensors)
    return adapted(tensors, catalog, [(adapter, scale)], writes_config=False).tensors
