"""A drop-in for the `safetensors` package: prefix the import, and nothing else changes."""

from tensorhaul.safetensors._errors import SafetensorError
from tensorhaul.safetensors._open import _safe_open_handle, deserialize, safe_open
from tensorhaul.safetensors._serialize import TensorSpec, serialize, serialize_file

# The release that this matches; other libraries compare it.
__version__ = "0.8.0"
__all__ = [
    "SafetensorError",
    "TensorSpec",
    "_safe_open_handle",
    "deserialize",
    "safe_open",
    "serialize",
    "serialize_file",
]

safe_open.__module__ = TensorSpec.__module__ = __name__
