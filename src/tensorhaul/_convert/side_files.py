"""The files that go with converted weights, and what a conversion changes in the config."""

import collections
import contextlib
import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._catalog.model_folder import Part, read_config
from tensorhaul._common.values.dtypes import CASTABLE, LABELS, DType
from tensorhaul._common.values.tensors import Shape
from tensorhaul._convert import embeddings, quantized_warnings, tokenizer_files
from tensorhaul._convert.adapters import opening as adapters
from tensorhaul._convert.adapters.applying import Adapted
from tensorhaul._lazy.tensor import LazyTensors
from tensorhaul._quantization import config as quantization
from tensorhaul._storage.base import Store
from tensorhaul._storage.buffer import BufferStore
from tensorhaul._storage.folder import Folder
from tensorhaul._write.target import SaveTarget

CONFIG = quantization.CONFIG
CONFIGS = (CONFIG, quantization.PARAMS)  # a folder that has one of these is a model
DTYPE_KEYS = ("dtype", "torch_dtype")


class SideFile(NamedTuple):
    path: str  # within the target
    folder: Folder
    edited: bytes | None = None

    def open(self) -> Store:
        if self.edited is not None:
            return BufferStore(self.edited, self.path)
        return self.folder.open(os.path.basename(self.path)).spooled()

    def equals(self, other: Store) -> bool:
        with contextlib.closing(self.open()) as own:
            starts = range(0, own.size or 0, 1 << 20)
            return own.size == other.size and all(
                own.read(start, 1 << 20) == other.read(start, 1 << 20) for start in starts
            )


def main_dtype(tensors: Iterable[tuple[DType, Shape]]) -> DType | None:
    """The wide float that most of the parameters have."""
    counts: collections.Counter[DType] = collections.Counter()
    for dtype, shape in tensors:
        counts[dtype] += math.prod(shape)
    return max(filter(CASTABLE.__contains__, counts), key=counts.__getitem__, default=None)


class Changes(NamedTuple):
    """What a config has to say of the converted weights."""

    dtype: DType | None
    dequantizes: bool
    unties: bool
    adapted: Adapted | None


def unties(before: LazyTensors, after: LazyTensors) -> bool:
    """Whether an average or an edit has parted the head from the embedding."""
    name = embeddings.tied_name(before) or embeddings.input_name(before)
    if name is None or name not in after:
        return False
    return _is_tied(before, name) and not _is_tied(after, name)


def _is_tied(tensors: LazyTensors, embedding: str) -> bool:
    heads = [tensors[name]._expression for name in filter(embeddings.is_head, tensors)]
    return all(head.identity() == tensors[embedding]._expression.identity() for head in heads)


def planned(
    parts: Sequence[Part],
    catalogs: Mapping[str, Catalog],
    changes: Mapping[str, Changes],
    target: SaveTarget,
    *,
    is_in_place: bool,
    is_variant: bool,
    quantizes: bool,
) -> list[SideFile]:
    """The files to write beside the weights. `catalogs` and `changes` are by the parts' paths."""
    used = {os.path.basename(name) for catalog in catalogs.values() for name in catalog.stores}
    files = []
    for part in parts:
        catalog = catalogs.get(part.path)
        dequantizes = catalog is not None and catalog.is_dequantized
        edits: dict[str, bytes | None] = {}
        # In place, a variant's config is also that of the other weights.
        if catalog is not None and not (is_in_place and is_variant):
            edits = _edits(part, catalog, changes[part.path], is_in_place)
        names = part.side_files
        if dequantizes:
            names = [name for name in names if name not in quantization.FILES]
        adapted = changes[part.path].adapted if catalog is not None else None
        if adapted is not None:
            tokenizer = _tokenizer_of(adapted, part)
            files += tokenizer
            names = _without_replaced(names, tokenizer)
        is_there = is_in_place and part.side_folder is part.folder
        for name in names:
            edited = edits.get(name)
            if edited is not None or not (is_there or name in used):
                files.append(SideFile(part.path + name, part.side_folder, edited))
        if catalog is not None and not quantizes:
            quantized_warnings.of_stale_files(target, part.path, brought=names)
        if dequantizes and CONFIG not in edits and not quantizes:
            quantized_warnings.of_config_left_as_it_is(target, part.path)
    return files


def _tokenizer_of(adapted: Adapted, part: Part) -> list[SideFile]:
    folder = adapted.tokenizer
    if folder is None:
        return []
    return [SideFile(part.path + name, folder) for name in tokenizer_files.names_in(folder)]


def _without_replaced(names: list[str], tokenizer: list[SideFile]) -> list[str]:
    """With an adapter's config beside it, transformers would add the adapter once more."""
    left_out = {*adapters.CONFIGS, *(os.path.basename(file.path) for file in tokenizer)}
    if tokenizer:
        left_out.update(tokenizer_files.WITH_ADDED_TOKENS)
    return [name for name in names if name not in left_out]


def _edits(
    part: Part, catalog: Catalog, changes: Changes, is_in_place: bool
) -> dict[str, bytes | None]:
    """The new contents of the configs that describe these weights; None for one that holds."""
    edits = {}
    if CONFIG in part.side_files:
        edits[CONFIG] = _edited_config(part.side_folder, changes)
    if changes.dequantizes and quantization.PARAMS in part.side_files:
        # Mistral publishes its weights twice. In place, the copy that was not converted stays.
        converted = {os.path.basename(name) for name in catalog.stores}
        has_its_own = any(map(quantization.is_mistrals, part.weights))
        if not (is_in_place and has_its_own) or any(map(quantization.is_mistrals, converted)):
            old = quantization.read_params(part.side_folder)
            edits[quantization.PARAMS] = _encoded(old, quantization.without_settings(old))
    return edits


def _edited_config(folder: Folder, changes: Changes) -> bytes | None:
    """config.json with the changes, or None if it needs none."""
    adapted = None if changes.adapted is None else changes.adapted.config
    if changes.dtype is None and adapted is None and not (changes.unties or changes.dequantizes):
        return None
    old = read_config(folder, CONFIG)
    new = dict(adapted or old)
    if changes.dequantizes:
        new = quantization.without_settings(new)
    if changes.dtype is not None:
        new = with_dtype(new, changes.dtype)
    if changes.unties:
        new["tie_word_embeddings"] = False
    return _encoded(old, new)


def _encoded(old: dict[str, Any], new: dict[str, Any]) -> bytes | None:
    return None if new == old else encoded(new)


def encoded(config: dict[str, Any]) -> bytes:
    return json.dumps(config, indent=2).encode() + b"\n"


def with_dtype(config: dict[str, Any], dtype: DType) -> dict[str, Any]:
    result = _relabelled(config, LABELS[dtype])
    if "model_type" in result and result.keys().isdisjoint(DTYPE_KEYS):
        result |= dict.fromkeys(DTYPE_KEYS, LABELS[dtype])  # for new and for old transformers
    return result


def _relabelled(config: dict[str, Any], label: str) -> dict[str, Any]:
    """A model of several towers has a config inside for each."""
    result = dict(config)
    for key, value in config.items():
        if key in DTYPE_KEYS and (value is None or isinstance(value, str)):
            result[key] = label
        elif isinstance(value, dict) and key not in quantization.KEYS:
            result[key] = _relabelled(value, label)
    return result
