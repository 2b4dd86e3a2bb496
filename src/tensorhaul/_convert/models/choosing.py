"""Chooses who is asked about a base model: transformers where it can be, or else the names."""

import importlib.util

from tensorhaul._convert.models.by_names import NamedModel
from tensorhaul._convert.models.model import Base, Model, Training

_INSTALL = 'pip install "tensorhaul[transformers]"'


def model_for(base: Base, training: Training) -> Model:
    if not isinstance((base.config or {}).get("model_type"), str):
        cure = f"give the base as a folder with transformers' config.json, after {_INSTALL}"
        return NamedModel(base, training, cure)
    if not _has_transformers():
        return NamedModel(base, training, f"transformers 5 can tell, so {_INSTALL}")
    from tensorhaul._convert.models import trained_class

    try:
        return trained_class.model_for(base, training)
    except trained_class.NoModelError as error:
        return NamedModel(base, training, f"{error}, so use PEFT's merge_and_unload")


def _has_transformers() -> bool:
    """In a release that says how it loads a checkpoint, and with torch to build a model."""
    if not all(map(importlib.util.find_spec, ("transformers", "torch"))):
        return False
    return importlib.util.find_spec("transformers.core_model_loading") is not None
