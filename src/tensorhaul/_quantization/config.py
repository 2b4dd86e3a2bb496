"""Finds what a model's folder says of its quantisation."""

import contextlib
from typing import Any, TypeGuard

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._catalog.model_folder import read_config
from tensorhaul._common.dtypes import BY_LABEL, CASTABLE, DType
from tensorhaul._storage.folder import Folder
from tensorhaul._storage.urls import is_url

Settings = dict[str, Any]
KEYS = ("quantization_config", "compression_config")
# Where older tools put their settings, and the method that each name implies.
FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}


def read(catalog: Catalog) -> tuple[Settings | None, DType]:
    """The quantiser's settings, and the model's dtype."""
    folder = next((file.place[0] for file in catalog.files if file.place), None)
    return (None, DType.F32) if folder is None else in_folder(folder)


def in_folder(folder: Folder) -> tuple[Settings | None, DType]:
    model = _read(folder, "config.json") or {}
    levels = [model, *filter(_is_object, [model.get("text_config")])]
    labels = [str(level.get(key)) for level in levels for key in ("dtype", "torch_dtype")]
    dtype = next(filter(CASTABLE.__contains__, map(BY_LABEL.get, labels)), None) or DType.F32
    for settings in filter(_is_object, (level.get(key) for level in levels for key in KEYS)):
        return settings, dtype
    for name, method in FILES.items():
        if (own := _read(folder, name)) is not None:
            return {"quant_method": method} | own, dtype
    return None, dtype


def _is_object(value: object) -> TypeGuard[Settings]:
    return isinstance(value, dict)


def _read(folder: Folder, name: str) -> Settings | None:
    """A link that is signed for one file opens no other."""
    absent = (FileNotFoundError, PermissionError) if is_url(folder.name) else (FileNotFoundError,)
    with contextlib.suppress(*absent):
        return read_config(folder, name)
    return None
