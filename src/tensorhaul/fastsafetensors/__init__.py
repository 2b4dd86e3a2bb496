"""A drop-in for the `fastsafetensors` package: prefix the import, and nothing else changes."""

from tensorhaul.fastsafetensors._buffer import FilesBufferOnDevice
from tensorhaul.fastsafetensors._loader import SafeTensorsFileLoader, SingleGroup, fastsafe_open
from tensorhaul.fastsafetensors.parallel_loader import ParallelLoader

# The release that this matches.
__version__ = "0.5.0"
__all__ = [
    "FilesBufferOnDevice",
    "ParallelLoader",
    "SafeTensorsFileLoader",
    "SingleGroup",
    "fastsafe_open",
]

for _name in __all__:
    globals()[_name].__module__ = __name__
