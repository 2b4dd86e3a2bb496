"""Fills torch modules and mappings, lazy ones and those on the meta device too."""

import re
from collections.abc import Callable, Container, Hashable, Mapping, MutableMapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrizations, parametrize

from tensorhaul._common.dtypes import DType
from tensorhaul._common.errors import UnsupportedError
from tensorhaul._common.messages import listing, warn
from tensorhaul._common.tensors import Shape, Tensor
from tensorhaul._frameworks.base import Device, FillTarget, Framework, Sharding
from tensorhaul._frameworks.torch.buffers import compute_buffers
from tensorhaul._frameworks.torch.dtensor import DTensorSharding, is_dtensor

_MAGNITUDE = re.compile(r"(?P<module>.*)parametrizations\.(?P<tensor>[^.]+)\.original0")


class TorchTarget(FillTarget):
    def __init__(
        self,
        framework: Framework,
        target: Any,
        tensors: Mapping[str, Tensor] | None,
        outline: Callable[[Tensor], tuple[DType, Shape]],
    ) -> None:
        self._outline = outline
        self._module = target if tensors is None else None
        self._derived: dict[str, Tensor] = {}
        self._owners: dict[int, list[tuple[dict[str, Any], str]]] = {}
        if tensors is None:
            state = target.state_dict(keep_vars=True)
            tensors = {name: value for name, value in state.items() if framework.owns(value)}
            for module in target.modules():
                for table in (module._parameters, module._buffers):
                    for key, tensor in table.items():
                        self._owners.setdefault(id(tensor), []).append((table, key))
        # The target's own objects. `tensors` has a DTensor's local part instead, and for a lazy
        # tensor a meta tensor of the shape that it will get.
        self._whole = tensors
        local = {n: t._local_tensor if is_dtensor(t) else t for n, t in tensors.items()}
        super().__init__(framework, target, local)

    def adapt(self, stored: Container[str], shape_of: Callable[[str], Shape]) -> None:
        """Take what `load_state_dict` takes: weight_norm's old names, and any shape if lazy."""
        old_names = {}
        if self._module is not None:
            old_names = _old_weight_norm_names(self._module, self._whole, stored)
        lazy = {
            id(tensor): torch.empty(shape_of(name), dtype=tensor.dtype, device="meta")
            for name, tensor in self._whole.items()
            if is_lazy(tensor) and name in stored
        }
        self._whole = {old_names.get(n, n): t for n, t in self._whole.items()}
        self.tensors = {old_names.get(n, n): lazy.get(id(t), t) for n, t in self.tensors.items()}

    def sharding(self, name: str) -> tuple[Shape, Sharding] | None:
        tensor = self._whole[name]
        return (tuple(tensor.shape), DTensorSharding(tensor)) if is_dtensor(tensor) else None

    def describe(self, name: str) -> tuple[DType, Shape]:
        tensor = self.tensors[name]
        if not tensor.is_meta or is_lazy(tensor):
            return super().describe(name)
        is_frozen = self._module is None and not isinstance(self.target, MutableMapping)
        if is_frozen and self._whole[name].is_meta:
            raise UnsupportedError("it is a meta tensor, in a mapping that cannot be changed")
        return self._outline(tensor)

    def key(self, name: str) -> Hashable:
        if is_dtensor(self._whole[name]):  # the same on every rank, whatever its part
            return id(self._whole[name])
        if not self.tensors[name].is_meta:
            return super().key(name)
        tensor = self.tensors[name]  # `state_dict` detaches, but keeps the storage
        return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.stride()

    def is_placeholder(self, name: str) -> bool:
        return bool(self.tensors[name].is_meta) or self._is_derived(name)

    def _is_derived(self, name: str) -> bool:
        """Whether a hook made this entry, so that only `load_state_dict` can put it back."""
        return self._module is not None and id(self._whole[name]) not in self._owners

    def replace(self, names: list[str], tensor: Tensor) -> None:
        first = self._whole[names[0]]
        if is_lazy(first) and not first.is_meta:
            # It stays the same object on the same device, since an optimizer may hold it.
            first.materialize((0,))
            first.data = tensor.to(first.device)
            return
        made: dict[int, Tensor] = {}
        for name in names:
            old = self._whole[name]
            new = (
                DTensorSharding(old).assemble([tensor], *self._outline(old))
                if is_dtensor(old)
                else tensor
            )
            if self._is_derived(name):
                self._derived[name] = new
                continue
            if id(old) not in made:
                is_parameter = isinstance(old, torch.nn.Parameter)
                made[id(old)] = torch.nn.Parameter(new, old.requires_grad) if is_parameter else new
                made[id(old)].__dict__.update(old.__dict__)
            for table, key in self._owners.get(id(old), [(self.target, name)]):
                table[key] = made[id(old)]
        self.replaced.update(made)

    def begin(self, device: Device | None) -> None:
        if self._module is not None:
            stored = {id(tensor) for tensor in self._whole.values()}
            compute_buffers(self._module, stored, "cpu" if device is None else device.native)

    def end(self, changed: list[str]) -> None:
        for name in changed:
            if not (self.is_placeholder(name) or self.tensors[name].is_inference()):
                torch.autograd.graph.increment_version(self._whole[name])
        if self._module is None:
            return
        if self._derived:
            self._module.load_state_dict(self._derived, strict=False)
        stored = {id(tensor) for tensor in self._whole.values()}
        left = [n for n, b in self._module.named_buffers() if b.is_meta and id(b) not in stored]
        if left:
            warn(
                f"the buffers {listing(left)} are in no checkpoint, and are still on the meta "
                "device; compute them, or build them on a real device",
                UserWarning,
            )


def _old_weight_norm_names(
    root: Any, tensors: Mapping[str, Tensor], stored: Container[str]
) -> dict[str, str]:
    """Maps the names of parametrized weight norms to `*_g` and `*_v`, where those are stored."""
    magnitudes = {
        id(module.original0)
        for module in root.modules()
        if isinstance(module, parametrize.ParametrizationList)
        and isinstance(module[0], parametrizations._WeightNorm)
    }
    old_names = {}
    for name, tensor in tensors.items():
        if id(tensor) in magnitudes and (match := _MAGNITUDE.fullmatch(name)):
            weight = match["module"] + match["tensor"]
            pair = {name: f"{weight}_g", f"{name[:-1]}1": f"{weight}_v"}
            if all(old in stored and new not in stored for new, old in pair.items()):
                old_names.update(pair)
    return old_names
