"""Adds adapters to a model one after another, and says what becomes of its config."""

import os
from collections.abc import Iterable

import msgspec

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.expression import Expression
from tensorhaul._common.text.messages import listing, printable, quote, warn
from tensorhaul._convert import tokenizer_files
from tensorhaul._convert.adapters import lora
from tensorhaul._convert.adapters.opening import config_in, open_adapter
from tensorhaul._convert.models.model import Base, Config
from tensorhaul._lazy.tensor import LazyTensors
from tensorhaul._read.leaves import Stored
from tensorhaul._storage.folder import Folder


class Adapted(msgspec.Struct, frozen=True, kw_only=True):
    """A model with its adapters added."""

    tensors: LazyTensors
    config: Config | None = None  # if it has changed
    tokenizer: Folder | None = None  # where one is that replaces the base's


def adapted(
    tensors: LazyTensors,
    catalog: Catalog | None,
    adapters: Iterable[tuple[str | os.PathLike[str], float]],
    *,
    writes_config: bool,
) -> Adapted:
    """`catalog` is the checkpoint that the tensors come from, and each adapter has its scale."""
    folder = _folder_of(catalog)
    published = None if folder is None else config_in(folder)
    layout = None if catalog is None else catalog.layout()
    base = Base(tensors=tensors, config=published, convention=layout)
    first = tensors
    tokenizer = None
    for source, scale in adapters:
        adapter = open_adapter(source, folder)
        merged = lora.merged(base, adapter, scale, first)
        tensors = merged.tensors
        if writes_config and (merged.new_tokens or merged.has_trained_tokens):
            if tokenizer_files.names_in(adapter.folder):
                tokenizer = adapter.folder
            elif merged.new_tokens > 0:
                warn(
                    f"{adapter.where} adds tokens, but holds no tokenizer, so the result has the "
                    "base's; save the one that it was trained with into the result"
                )
        if writes_config and merged.unused:
            warn(f"{adapter.where}: its model has no {listing(merged.unused)}, which is left out")
            unused = set(merged.unused)
            tensors = {name: tensor for name, tensor in tensors.items() if name not in unused}
        if not writes_config and merged.config != base.config:
            _warn_of_config(adapter.where, base.config or {}, merged.config or {})
        base = msgspec.structs.replace(base, tensors=tensors, config=merged.config)
    config = base.config if base.config != published else None
    return Adapted(tensors=base.tensors, config=config, tokenizer=tokenizer)


def catalog_behind(tensors: LazyTensors) -> Catalog | None:
    """The checkpoint from which a mapping's stored tensors come, if they all come from one."""
    expressions = [tensor._expression for tensor in tensors.values()]
    leaves = (_first_leaf(expression) for expression in expressions)
    catalogs = {id(leaf.catalog): leaf.catalog for leaf in leaves if isinstance(leaf, Stored)}
    with_files = [catalog for catalog in catalogs.values() if catalog.files]
    models = [catalog for catalog in with_files if _has_config(catalog)]
    candidates = models or with_files
    places = {catalog.name for catalog in candidates}
    return candidates[0] if len(places) == 1 else None


def _first_leaf(expression: Expression) -> Expression:
    while expression.inputs:
        expression = expression.inputs[0]
    return expression


def _has_config(catalog: Catalog) -> bool:
    folder = _folder_of(catalog)
    return folder is not None and config_in(folder) is not None


def _folder_of(catalog: Catalog | None) -> Folder | None:
    if catalog is None or not catalog.files or catalog.files[0].place is None:
        return None
    return catalog.files[0].place[0]


def _warn_of_config(where: str, old: Config, new: Config) -> None:
    settings = ", ".join(_differences(old, new))
    warn(f"{where}: the result needs a config with {settings}; `merge` into a folder writes it")


def _differences(old: Config, new: Config, path: str = "") -> Iterable[str]:
    for key, value in new.items():
        if key.endswith("_config") and isinstance(value, dict) and isinstance(old.get(key), dict):
            yield from _differences(old[key], value, f"{path}{key}.")
        elif value != old.get(key):
            yield f"{printable(path + key)}={quote(value)}"
