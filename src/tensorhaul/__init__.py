"""Move model weights between storage and any framework, fast and never wrong."""

import importlib
import typing

from tensorhaul import _released_names
from tensorhaul import errors as errors
from tensorhaul._api.checkpoint import Checkpoint
from tensorhaul._api.load import load, open, stream
from tensorhaul._common.text.errors import (
    CastOverflowWarning,
    Error,
    FormatError,
    GroupError,
    NoMatchError,
    UnsupportedError,
)
from tensorhaul._common.values.dtypes import DType
from tensorhaul._common.values.tensors import RawTensor, TensorInfo
from tensorhaul._frameworks.registry import register_framework
from tensorhaul._kernels.cast import cast_kernel
from tensorhaul._read.partition import Rank
from tensorhaul._read.slices import Slice

__version__ = "0.2.0"
__all__ = [
    "CastOverflowWarning",
    "Checkpoint",
    "CheckpointManager",
    "ConversionPlan",
    "DType",
    "DiffReport",
    "Error",
    "FormatError",
    "GroupError",
    "LazyTensor",
    "LoadReport",
    "NoMatchError",
    "QuantizationReport",
    "Rank",
    "RawTensor",
    "Slice",
    "TensorInfo",
    "UnsupportedError",
    "VerifyReport",
    "Writer",
    "cast_kernel",
    "concatenate",
    "convert",
    "diff",
    "dumps",
    "install",
    "load",
    "load_into",
    "load_state",
    "merge",
    "merge_lora",
    "open",
    "register_framework",
    "save",
    "save_state",
    "stack",
    "stream",
    "uninstall",
    "update_metadata",
    "verify",
]

if typing.TYPE_CHECKING:
    from tensorhaul._api.convert import ConversionPlan, QuantizationReport, convert, merge
    from tensorhaul._api.diff import DiffReport, diff
    from tensorhaul._api.load_into import LoadReport, load_into
    from tensorhaul._api.lora import merge_lora
    from tensorhaul._api.manager import CheckpointManager
    from tensorhaul._api.save import Writer, dumps, save, update_metadata
    from tensorhaul._api.state import load_state, save_state
    from tensorhaul._api.verify import VerifyReport, verify
    from tensorhaul._integrations.install import install, uninstall
    from tensorhaul._lazy.joining import concatenate, stack
    from tensorhaul._lazy.tensor import LazyTensor
else:
    # A program that only loads does not wait for these.
    _ON_FIRST_USE = {
        **dict.fromkeys(("DiffReport", "diff"), "_api.diff"),
        **dict.fromkeys(("LoadReport", "load_into"), "_api.load_into"),
        **dict.fromkeys(("Writer", "dumps", "save", "update_metadata"), "_api.save"),
        **dict.fromkeys(("load_state", "save_state"), "_api.state"),
        **dict.fromkeys(("VerifyReport", "verify"), "_api.verify"),
        **dict.fromkeys(("install", "uninstall"), "_integrations.install"),
        **dict.fromkeys(("concatenate", "stack"), "_lazy.joining"),
        **dict.fromkeys(
            ("ConversionPlan", "QuantizationReport", "convert", "merge"), "_api.convert"
        ),
        "CheckpointManager": "_api.manager",
        "LazyTensor": "_lazy.tensor",
        "merge_lora": "_api.lora",
    }

    def __getattr__(name: str) -> object:
        if name in _ON_FIRST_USE:
            module = importlib.import_module(f"{__name__}.{_ON_FIRST_USE[name]}")
            return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


for _name in __all__:
    if isinstance(_value := globals().get(_name), type):
        _value.__module__ = __name__

_released_names.register()
