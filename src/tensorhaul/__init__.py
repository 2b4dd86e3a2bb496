"""Move model weights between storage and any framework, fast and never wrong."""

import sys

from tensorhaul import errors as errors
from tensorhaul._api.checkpoint import Checkpoint
from tensorhaul._api.diff import DiffReport, diff
from tensorhaul._api.load import load, open, stream
from tensorhaul._api.load_into import LoadReport, load_into
from tensorhaul._api.save import Writer, dumps, save, update_metadata
from tensorhaul._api.verify import VerifyReport, verify
from tensorhaul._common.dtypes import DType
from tensorhaul._common.errors import (
    CastOverflowWarning,
    Error,
    FormatError,
    GroupError,
    NoMatchError,
    UnsupportedError,
)
from tensorhaul._common.tensors import RawTensor, TensorInfo
from tensorhaul._frameworks.registry import register_framework
from tensorhaul._integrations.install import install, uninstall
from tensorhaul._kernels.cast import cast_kernel
from tensorhaul._read.partition import Rank
from tensorhaul._read.slices import Slice

__version__ = "0.1.0"
__all__ = [
    "CastOverflowWarning",
    "Checkpoint",
    "DType",
    "DiffReport",
    "Error",
    "FormatError",
    "GroupError",
    "LoadReport",
    "NoMatchError",
    "Rank",
    "RawTensor",
    "Slice",
    "TensorInfo",
    "UnsupportedError",
    "VerifyReport",
    "Writer",
    "cast_kernel",
    "diff",
    "dumps",
    "install",
    "load",
    "load_into",
    "open",
    "register_framework",
    "save",
    "stream",
    "uninstall",
    "update_metadata",
    "verify",
]

for _name in __all__:
    if isinstance(_value := globals()[_name], type):
        _value.__module__ = __name__

# Pickles of version 0.1 name these modules. All that they can ask of one is exported here.
for _name in (
    *("_comparing", "_dtypes", "_engine", "_engine.ranks", "_engine.team", "_filling", "_install"),
    *("_loading", "_saving", "_tensors", "_text", "_verifying"),
):
    sys.modules[f"{__name__}.{_name}"] = sys.modules[__name__]
