"""The original's names for dtypes and devices, which its methods take as arguments."""

import dataclasses
import enum
from typing import Any

from tensorhaul import _dtypes
from tensorhaul._frameworks import base as _base

__all__ = ["DType", "Device", "DeviceType"]

_Names: Any = enum.Enum
DType = _Names(
    "DType", {name: name for name in (*map(str, _dtypes.DType), "AUTO")}, module=__name__
)


class DeviceType(enum.Enum):
    CPU = "cpu"
    CUDA = "cuda"
    GPU = "gpu"


@dataclasses.dataclass(frozen=True)
class Device:
    type: DeviceType = DeviceType.CPU
    index: int | None = None

    @classmethod
    def from_str(cls, s: str) -> "Device":
        return cls(DeviceType(s.partition(":")[0].lower()), _base.parse_device(s)[1])

    def as_str(self) -> str:
        return self.type.value + ("" if self.index is None else f":{self.index}")
