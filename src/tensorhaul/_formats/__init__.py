"""Formats turn bytes into a table of tensors and back. They never open a file."""

import importlib
from types import ModuleType

from tensorhaul._text import quote

SAFETENSORS = "safetensors"
# Each format is the module of its name, with `parse`, and `check` and `layout` if it is written.
_SUFFIXES = {
    SAFETENSORS: (".safetensors",),
}
_BY_SUFFIX = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes}
_modules: dict[str, ModuleType] = {}


def by_suffix(file: str) -> str | None:
    return _BY_SUFFIX.get(file[file.rfind(".") :].lower())


def suffix(format: str) -> str:
    return _SUFFIXES[format][0]


def choose(file: str, format: str | None) -> str:
    """The format to use: the one named, else the suffix's, else safetensors."""
    if format is None:
        return by_suffix(file) or SAFETENSORS
    if not isinstance(format, str) or format not in _SUFFIXES:
        raise ValueError(f"unknown format {quote(format)}; use one of {', '.join(_SUFFIXES)}")
    return format


def module(format: str) -> ModuleType:
    if format not in _modules:
        _modules[format] = importlib.import_module(f"{__name__}.{format}")
    return _modules[format]
