"""Move model weights between storage and any framework, fast and never wrong."""

from tensorhaul._checkpoint import Checkpoint
from tensorhaul._dtypes import DType
from tensorhaul._frameworks import register_framework
from tensorhaul._install import install, uninstall
from tensorhaul._loading import load, open
from tensorhaul._saving import dumps, save
from tensorhaul._tensors import RawTensor, TensorInfo
from tensorhaul.errors import CastOverflowWarning, Error, FormatError, UnsupportedError

__version__ = "0.1.0"
__all__ = [
    "CastOverflowWarning",
    "Checkpoint",
    "DType",
    "Error",
    "FormatError",
    "RawTensor",
    "TensorInfo",
    "UnsupportedError",
    "dumps",
    "install",
    "load",
    "open",
    "register_framework",
    "save",
    "uninstall",
]
