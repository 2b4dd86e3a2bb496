"""Move model weights between storage and any framework, fast and never wrong."""

from tensorhaul._checkpoint import Checkpoint
from tensorhaul._comparing import DiffReport, diff
from tensorhaul._dtypes import DType
from tensorhaul._engine.cast import cast_kernel
from tensorhaul._engine.ranks import Rank
from tensorhaul._filling import LoadReport, load_into
from tensorhaul._frameworks import register_framework
from tensorhaul._install import install, uninstall
from tensorhaul._loading import load, open, stream
from tensorhaul._saving import Writer, dumps, save, update_metadata
from tensorhaul._tensors import RawTensor, TensorInfo
from tensorhaul._verifying import VerifyReport, verify
from tensorhaul.errors import CastOverflowWarning, Error, FormatError, UnsupportedError

__version__ = "0.1.0"
__all__ = [
    "CastOverflowWarning",
    "Checkpoint",
    "DType",
    "DiffReport",
    "Error",
    "FormatError",
    "LoadReport",
    "Rank",
    "RawTensor",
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
