"""The original's names for dtypes and devices, which its methods take as arguments."""

import dataclasses
import enum
from typing import Any

from tensorhaul._common.values import dtypes as _dtypes
from tensorhaul._frameworks import base as _base

__all__ = ["DType", "Device", "DeviceType"]

_Names: Any = enum.Enum
DType = _Names(
    "DType", {name: name for name in (*map(str, _dtypes.DType), "AUTO")}, module=__name__
)


DType.__doc__ = "The format's dtypes, and AUTO for the stored one."


class DeviceType(enum.Enum):
    """The kinds of device. GPU is Paddle's name for CUDA."""

    CPU = "cpu"
    CUDA = "cuda"
    GPU = "gpu"


@dataclasses.dataclass(frozen=True)
class Device:
    """A device: its `type`, and its `index` among those."""

    type: DeviceType = DeviceType.CPU
    index: int | None = None

    @classmethod
    def from_str(cls, s: str) -> "Device":
        """The device that `s`, such as "cuda:0", names."""
        return cls(DeviceType(s.partition(":")[0].lower()), _base.parse_device(s)[1])

    def as_str(self) -> str:
        """Its name, such as "cuda:0"."""
        return self.type.value + ("" if self.index is None else f":{self.index}")
