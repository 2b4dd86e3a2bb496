"""Fills torch modules and mappings, those on the meta device too."""

import itertools
from collections.abc import Callable, Hashable, Mapping, MutableMapping
from typing import Any

import torch

from tensorhaul._dtypes import DType
from tensorhaul._frameworks.base import Device, Framework, Holder
from tensorhaul._frameworks.torch_dtensor import is_dtensor, local_index, with_local
from tensorhaul._tensors import Shape, Tensor
from tensorhaul._text import listing, warn
from tensorhaul.errors import UnsupportedError


class TorchHolder(Holder):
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
        self._whole = tensors  # DTensors as they are; `tensors` has their local parts
        local = {n: t._local_tensor if is_dtensor(t) else t for n, t in tensors.items()}
        super().__init__(framework, target, local)

    def part(self, name: str) -> tuple[Shape, object] | None:
        tensor = self._whole[name]
        return (tuple(tensor.shape), local_index(tensor)) if is_dtensor(tensor) else None

    def describe(self, name: str) -> tuple[DType, Shape]:
        tensor = self.tensors[name]
        if not tensor.is_meta:
            return super().describe(name)
        if self._module is None and not isinstance(self.target, MutableMapping):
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
        made: dict[int, Tensor] = {}
        for name in names:
            old = self._whole[name]
            new = with_local(old, tensor) if is_dtensor(old) else tensor
            if self._is_derived(name):
                self._derived[name] = new
                continue
            if id(old) not in made:
                is_parameter = isinstance(old, torch.nn.Parameter)
                made[id(old)] = torch.nn.Parameter(new, old.requires_grad) if is_parameter else new
                made[id(old)].__dict__.update(old.__dict__)
            for table, key in self._owners.get(id(old), [(self.target, name)]):
                table[key] = made[id(old)]

    def begin(self, device: Device | None) -> None:
        if self._module is not None:
            _compute_buffers(self._module, "cpu" if device is None else device.native)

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


def _compute_buffers(root: Any, device: Any) -> None:
    """Give values to meta buffers that checkpoints leave out, such as rotary frequencies.

    Only the model knows them: `_init_weights` is transformers' convention, and
    `reset_parameters` is torch's. A buffer that neither of them fills stays on the meta device.
    """
    for module in root.modules():
        names = module._non_persistent_buffers_set
        meta = {
            n: b for n, b in module._buffers.items() if n in names and b is not None and b.is_meta
        }
        # An initialiser must find nothing real to overwrite.
        if not meta or not all(
            t.is_meta for t in itertools.chain(module.parameters(), module.buffers())
        ):
            continue
        for name, buffer in meta.items():
            if buffer.dtype is not torch.bool:
                module._buffers[name] = torch.full_like(buffer, _unset(buffer), device=device)
        try:
            with torch.no_grad():
                if hasattr(module, "reset_parameters"):
                    module.reset_parameters()
                elif hasattr(root, "_init_weights"):
                    root._init_weights(module)
        finally:
            for name, before in meta.items():
                now = module._buffers[name]
                if now.is_meta or (now.isnan() | (now == _unset(now))).any():
                    module._buffers[name] = before


def _unset(buffer: Tensor) -> float:
    return (
        float("nan")
        if buffer.is_floating_point() or buffer.is_complex()
        else torch.iinfo(buffer.dtype).max
    )
