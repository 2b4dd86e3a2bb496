"""Formats turn bytes into a table of tensors and back. They never open a file."""

import importlib
from types import ModuleType

from tensorhaul._text import printable, quote
from tensorhaul.errors import FormatError

SAFETENSORS = "safetensors"
PDIPARAMS = "pdiparams"
# Each format is the module of its name, with `parse`, and `check` and `layout` if it is written.
_SUFFIXES = {
    SAFETENSORS: (".safetensors",),
    PDIPARAMS: (".pdiparams",),
    "pdparams": (".pdparams", ".pdopt"),
    "torch": (".bin", ".pt", ".pth", ".ckpt"),
}
_BY_SUFFIX = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes}
_FOREIGN_SUFFIXES = (
    *(".gguf", ".ggml", ".onnx", ".npz", ".npy", ".h5", ".hdf5", ".keras", ".pb", ".tflite"),
    *(".pkl", ".pickle", ".joblib", ".msgpack", ".mlmodel", ".pdmodel", ".distcp", ".nemo"),
    *(".th", ".pt2", ".pte", ".tar", ".tgz", ".zip", ".gz", ".bz2", ".xz", ".zst"),
)
_modules: dict[str, ModuleType] = {}


def by_suffix(file: str) -> str | None:
    return _BY_SUFFIX.get(file[file.rfind(".") :].lower())


def is_foreign(file: str) -> bool:
    """Whether its suffix promises a format that is not one of ours."""
    return file.lower().endswith(_FOREIGN_SUFFIXES)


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


def for_file(file: str, format: str | None) -> str:
    """As `choose`, but what is named .safetensors is never unpickled."""
    chosen = choose(file, format)
    if format is not None and chosen != SAFETENSORS == by_suffix(file):
        raise FormatError(
            f"{printable(file)}: a file named .safetensors is never read as {chosen}; "
            "give it another name"
        )
    return chosen
