"""Fills Paddle's layers and mappings, lazy and distributed ones too."""

import re
from collections.abc import Hashable, Mapping
from typing import Any

from tensorhaul._common.values.dtypes import DType
from tensorhaul._common.values.tensors import Shape, Tensor
from tensorhaul._frameworks.base import Framework, Sharding
from tensorhaul._frameworks.fill_target import FillTarget, GeneratedName
from tensorhaul._frameworks.paddle.dist_tensor import DistSharding
from tensorhaul._frameworks.paddle.dtypes import CODES


class PaddleTarget(FillTarget):
    """Paddle's tensors, to be filled.

    Parameters made under `LazyGuard` have no memory yet, and take the loaded tensor's.
    """

    def __init__(self, framework: Framework, target: Any, tensors: Mapping[str, Tensor]) -> None:
        self._distributed = {name: tensor for name, tensor in tensors.items() if tensor.is_dist()}
        local = {name: tensor._local_value() for name, tensor in self._distributed.items()}
        super().__init__(framework, target, {**tensors, **local})

    def sharding(self, name: str) -> tuple[Shape, Sharding] | None:
        tensor = self._distributed.get(name)
        if tensor is None:
            return None
        return tuple(tensor.shape), DistSharding(tensor)

    def is_placeholder(self, name: str) -> bool:
        return name not in self._distributed and not self.tensors[name]._is_initialized()

    def describe(self, name: str) -> tuple[DType, Shape]:
        tensor = self.tensors[name]
        if self.is_placeholder(name) and tensor.dtype in CODES:
            return CODES[tensor.dtype], tuple(tensor.shape)
        return super().describe(name)

    def key(self, name: str) -> Hashable:
        if name in self._distributed:
            return id(self._distributed[name])
        if self.is_placeholder(name):
            return id(self.tensors[name])
        return super().key(name)

    def transposed_by_its_library(self) -> list[str] | None:
        """PaddleFormers' models name the layers."""
        if not hasattr(self.target, "transpose_weight_keys"):
            return None
        keys = "|".join(self.target.transpose_weight_keys or ()) or "(?!)"
        is_listed = re.compile(rf"(^|\.)({keys})\.weight$").search
        matrices = (name for name, tensor in self.tensors.items() if len(tensor.shape) == 2)
        return [name for name in matrices if is_listed(name) and "lora" not in name]

    def generated_names(self) -> Mapping[str, GeneratedName]:
        names: dict[str, GeneratedName] = {}
        for key, tensor in {**self.tensors, **self._distributed}.items():
            names.setdefault(tensor.name, GeneratedName(key, tuple(tensor.shape)))
        for buffer in self.target.buffers() if self.is_model else ():
            names.setdefault(buffer.name, GeneratedName(None, tuple(buffer.shape)))
        return names

    def replace(self, names: list[str], tensor: Tensor) -> None:
        self.tensors[names[0]].get_tensor()._share_data_with(tensor.get_tensor())

    def end(self, changed: list[str]) -> None:
        for name in changed:
            local = self.tensors[name]
            if local._is_initialized():
                whole: Tensor = self._distributed.get(name, local)
                whole._bump_inplace_version()
