"""Finds what a model's folder says of its quantisation."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._catalog.model_folder import read_config
from tensorhaul._common.text.errors import FormatError
from tensorhaul._common.values.dtypes import BY_LABEL, CASTABLE, DType
from tensorhaul._storage.folder import Folder
from tensorhaul._storage.urls import is_url

Settings = dict[str, Any]
CONFIG = "config.json"
PARAMS = "params.json"  # Mistral's, for the weights that are called `consolidated`
KEYS = ("quantization_config", "compression_config")
# Files that hold only a quantiser's settings, and the method that each name implies.
FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
    "quantization_config.json": None,
}


class Tower(NamedTuple):
    """A model, or a part of one that has a config of its own."""

    model_type: str | None = None
    has_own_code: bool = False
    towers: Mapping[str, "Tower"] = {}  # by their keys in its config


class Model(NamedTuple):
    """What a folder says of its model."""

    settings: Settings | None = None  # the quantiser's
    dtype: DType = DType.F32
    architecture: Tower = Tower()


def by_file(catalog: Catalog) -> dict[str, Model]:
    """What lies beside each of a checkpoint's files. A list of sources may have several folders."""
    by_place: dict[tuple[str, bool], Model] = {}
    models: dict[str, Model] = {}
    for file in catalog.files:
        model = Model()
        if file.place is not None:
            folder, name = file.place
            place = (folder.name, is_mistrals(name))
            if place not in by_place:
                by_place[place] = in_folder(folder, prefers_params=is_mistrals(name))
            model = by_place[place]
        models |= {store.name: model for store in (file.store, *file.parts)}
    return models


def is_mistrals(weights: str) -> bool:
    """Whether params.json describes the weights in a file of this name."""
    return weights.startswith("consolidated")


def in_folder(folder: Folder, *, prefers_params: bool = False) -> Model:
    config = read_if_there(folder, CONFIG) or {}
    levels = levels_of(config)
    settings = _in_params(folder) if prefers_params else None
    if settings is None:
        settings = next(_objects([level.get(key) for level in levels for key in KEYS]), None)
    if settings is None:
        settings = _in_own_file(folder)
    if settings is None and not prefers_params:
        settings = _in_params(folder)
    return Model(settings=settings, dtype=_dtype(levels), architecture=_tower(config))


def levels_of(config: Settings) -> list[Settings]:
    """A model of several towers may say a thing only of its language model."""
    return [config, *_objects([config.get("text_config")])]


def read_params(folder: Folder) -> Settings:
    """params.json, or nothing. Other programs use that name too, for anything."""
    try:
        return read_if_there(folder, PARAMS) or {}
    except FormatError:
        return {}


def without_settings(config: Settings) -> Settings:
    """A config.json or params.json as it is for the plain weights."""
    return {
        key: without_settings(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in KEYS and not (key == "quantization" and _is_mistrals_scheme(value))
    }


def with_keys_of(config: Settings, reference: Settings, keys: Collection[str]) -> Settings:
    """A config.json with the reference's values for these keys, at every level."""
    result = {key: value for key, value in config.items() if key not in keys}
    for key, value in reference.items():
        if key in keys:
            result[key] = value
        elif isinstance(value, dict) and isinstance(config.get(key), dict):
            result[key] = with_keys_of(config[key], value, keys)
    return result


def _tower(config: Settings, depth: int = 4) -> Tower:
    towers = {}
    for key, value in config.items():
        if depth and isinstance(value, dict):
            inner = _tower(value, depth - 1)
            if inner.model_type or inner.towers:
                towers[key] = inner
    return Tower(
        model_type=str(config["model_type"]) if config.get("model_type") else None,
        has_own_code="auto_map" in config,
        towers=towers,
    )


def _in_params(folder: Folder) -> Settings | None:
    params = read_params(folder)
    if _is_mistrals_scheme(params.get("quantization")):
        return {"quant_method": "mistral", **params["quantization"]}
    return next(_objects([params.get("quantization_config")]), None)


def _is_mistrals_scheme(value: object) -> bool:
    return isinstance(value, dict) and "qformat_weight" in value


def _in_own_file(folder: Folder) -> Settings | None:
    for name, method in FILES.items():
        if (own := read_if_there(folder, name)) is not None:
            return {"quant_method": method} | own
    return None


def _dtype(levels: list[Settings]) -> DType:
    for level in levels:
        for key in ("dtype", "torch_dtype"):
            dtype = BY_LABEL.get(str(level.get(key)))
            if dtype in CASTABLE:
                return dtype
    return DType.F32


def _objects(values: list[Any]) -> Iterator[Settings]:
    return (value for value in values if isinstance(value, dict))


def read_if_there(folder: Folder, name: str) -> Settings | None:
    # A link that is signed for one file opens no other.
    absent = (FileNotFoundError, PermissionError) if is_url(folder.name) else (FileNotFoundError,)
    with contextlib.suppress(*absent):
        return read_config(folder, name)
    return None
