"""Fills torch modules and mappings, lazy ones and those on the meta device too."""

import collections
import copy
import re
from collections.abc import Callable, Container, Hashable, Mapping, MutableMapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrizations, parametrize

from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import listing, warn
from tensorhaul._common.values.dtypes import DType
from tensorhaul._common.values.tensors import Shape, Tensor
from tensorhaul._frameworks.base import Device, Framework, Sharding
from tensorhaul._frameworks.fill_target import FillTarget
from tensorhaul._frameworks.torch.buffers import compute_buffers
from tensorhaul._frameworks.torch.dtensor import DTensorSharding, is_dtensor
from tensorhaul._frameworks.torch.dtypes import NATIVE, dtype_and_shape

_MAGNITUDE = re.compile(r"(?P<module>.*)parametrizations\.(?P<tensor>[^.]+)\.original0")
_BATCH_COUNT = "num_batches_tracked"
_Place = tuple[Any, str]  # a table that holds a tensor, and its key there


class TorchTarget(FillTarget):
    """torch's tensors, to be filled. Those that have no memory are replaced."""

    def __init__(
        self, framework: Framework, target: Any, tensors: Mapping[str, Tensor] | None
    ) -> None:
        """`tensors` are a mapping's entries. Without them, `target` is a module."""
        self._module: Any = None
        self._resized: set[str] = set()  # the names whose module gives them the stored shape
        self._stored_names: Container[str] = ()
        self._derived: dict[str, Tensor] = {}  # loaded values that wait for `load_state_dict`
        self._owners: dict[int, list[_Place]] = {}
        extras = {}
        if tensors is None:
            self._module = target
            state = target.state_dict(keep_vars=True)
            tensors = {name: value for name, value in state.items() if framework.owns(value)}
            for name, value in state.items():
                if name not in tensors or _is_extra_state(name):
                    extras[name] = value
            self._owners = _places_of_tensors(target)
        # The target's own objects. `tensors` has a DTensor's local part instead, and for a lazy
        # tensor a meta tensor of the shape that it will get.
        self._whole = tensors
        local = dict(tensors)
        for name, tensor in tensors.items():
            if is_dtensor(tensor):
                local[name] = tensor._local_tensor
        super().__init__(framework, target, local)
        self.extras = extras
        if self._module is not None:  # Paddle's and Flax's batch norms have none
            self.optional = {name for name in local if name.rpartition(".")[2] == _BATCH_COUNT}

    def adapt(self, stored: Mapping[str, Any], shape_of: Callable[[str], Shape]) -> None:
        """Take the names and shapes that `load_state_dict` takes."""
        self._stored_names = stored
        old_names = {}
        if self._module is not None:
            self._adapt_extra_state(stored, shape_of)
            self._adapt_shapes(stored, shape_of)
            old_names = _old_weight_norm_names(self._module, self._whole, stored)
        lazy = {
            id(tensor): torch.empty(shape_of(name), dtype=tensor.dtype, device="meta")
            for name, tensor in self._whole.items()
            if is_lazy(tensor) and name in stored
        }
        self._whole = {old_names.get(name, name): tensor for name, tensor in self._whole.items()}
        self.tensors = {
            old_names.get(name, name): lazy.get(id(tensor), tensor)
            for name, tensor in self.tensors.items()
        }

    def _adapt_extra_state(
        self, stored: Mapping[str, Any], shape_of: Callable[[str], Shape]
    ) -> None:
        """Extra state is whatever was saved, and need not be like what the module has now."""
        placeholders = {}
        for name in filter(_is_extra_state, self.extras):
            if name in stored and stored[name].dtype in NATIVE:
                dtype = NATIVE[stored[name].dtype]
                placeholders[name] = torch.empty(shape_of(name), dtype=dtype, device="meta")
        self._whole = {**self._whole, **placeholders}
        self.tensors = {**self.tensors, **placeholders}

    def _adapt_shapes(self, stored: Container[str], shape_of: Callable[[str], Shape]) -> None:
        """Let a module that resizes its tensors as it loads, as an observer does, have its way."""
        names = collections.defaultdict(list)  # by the tensor's id
        for name, tensor in self._whole.items():
            if name in stored and not is_lazy(tensor) and not is_dtensor(tensor):
                names[id(tensor)].append(name)

        tensors = dict(self.tensors)
        for module in self._module.modules():
            held = _direct_tensors(module)
            shapes = _differing_shapes(module, held, names, shape_of)
            resizes = bool(shapes) and _has_own_loader(module) and _resizes(module, shapes)
            for key, shape in shapes.items():
                tensor = held[key]
                if resizes:
                    stand_in = torch.empty(shape, dtype=tensor.dtype, device="meta")
                    if not tensor.is_meta:
                        self._resized.update(names[id(tensor)])
                elif shape == (1,) and not tensor.dim() and not tensor.is_meta:
                    stand_in = tensor.detach().view(1)  # as torch stored a scalar long ago
                else:
                    continue
                tensors.update(dict.fromkeys(names[id(tensor)], stand_in))
        self.tensors = tensors

    def load_extras(self, values: Mapping[str, Any]) -> None:
        # Loaders and hooks may reset what they find missing, so they get the whole state dict,
        # with its versions. Copying a tensor onto itself costs nothing.
        entries = self._module.state_dict()
        for name in [name for name, value in entries.items() if is_lazy(value)]:
            del entries[name]
        entries.update(values)
        self._module.load_state_dict(entries, strict=False)

    def sharding(self, name: str) -> tuple[Shape, Sharding] | None:
        tensor = self._whole[name]
        if not is_dtensor(tensor):
            return None
        return tuple(tensor.shape), DTensorSharding(tensor)

    def describe(self, name: str) -> tuple[DType, Shape]:
        tensor = self.tensors[name]
        if not tensor.is_meta or is_lazy(tensor):
            return super().describe(name)
        is_frozen = self._module is None and not isinstance(self.target, MutableMapping)
        if is_frozen and self._whole[name].is_meta:
            raise UnsupportedError("it is a meta tensor, in a mapping that cannot be changed")
        return dtype_and_shape(tensor)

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
        """Whether only `load_state_dict` can put this entry back, as when a hook made it."""
        if name in self._resized:
            return True
        return self._module is not None and id(self._whole[name]) not in self._owners

    def replace(self, names: list[str], tensor: Tensor) -> None:
        first = self._whole[names[0]]
        if is_lazy(first) and not first.is_meta:
            # It stays the same object on the same device, since an optimizer may hold it.
            first.materialize((0,))
            first.data = tensor.to(first.device)
            return
        made: dict[int, Tensor] = {}  # by the id of the tensor that each replaces
        for name in names:
            old = self._whole[name]
            new = tensor
            if is_dtensor(old):
                dtype, shape = dtype_and_shape(old)
                new = DTensorSharding(old).assemble([tensor], dtype, shape)
            if self._is_derived(name):
                self._derived[name] = new
                continue
            if id(old) not in made:
                if isinstance(old, torch.nn.Parameter):
                    new = torch.nn.Parameter(new, old.requires_grad)
                new.__dict__.update(old.__dict__)
                made[id(old)] = new
            for table, key in self._owners.get(id(old), [(self.target, name)]):
                table[key] = made[id(old)]
        self.replaced.update(made)

    def begin(self, device: Device | None) -> None:
        if self._module is not None:
            stored = {id(tensor) for tensor in self._whole.values()}
            place = "cpu" if device is None else device.native
            compute_buffers(self._module, stored, place)
            for name in self.optional:
                count = self.tensors[name]
                if count.is_meta and name not in self._stored_names:
                    self.replace([name], torch.zeros_like(count, device=place))

    def end(self, changed: list[str]) -> None:
        for name in changed:
            if not (self.is_placeholder(name) or self.tensors[name].is_inference()):
                torch.autograd.graph.increment_version(self._whole[name])
        if self._module is None:
            return
        if self._derived:
            self.load_extras(self._derived)
        self._warn_of_meta_buffers()

    def _warn_of_meta_buffers(self) -> None:
        stored = {id(tensor) for tensor in self._whole.values()}
        left = [
            name
            for name, buffer in self._module.named_buffers()
            if buffer.is_meta and id(buffer) not in stored
        ]
        if left:
            warn(
                f"the buffers {listing(left)} are in no checkpoint, and are still on the meta "
                "device; compute them, or build them on a real device",
                UserWarning,
            )


def _is_extra_state(name: str) -> bool:
    return name.rpartition(".")[2] == "_extra_state"


def _places_of_tensors(root: Any) -> dict[int, list[_Place]]:
    """Every place where a model keeps each parameter and buffer, by the tensor's id."""
    places: dict[int, list[_Place]] = {}
    for module in root.modules():
        for table in (module._parameters, module._buffers):
            for key, tensor in table.items():
                places.setdefault(id(tensor), []).append((table, key))
    return places


def _differing_shapes(
    module: Any,
    held: Mapping[str, Tensor],
    names: Mapping[int, list[str]],
    shape_of: Callable[[str], Shape],
) -> dict[str, Shape]:
    """The stored shapes of a module's tensors, where they differ and loading might take them.

    `names` has the stored names of each tensor, by its id.
    """
    has_own_loader = _has_own_loader(module)
    shapes = {}
    for key, tensor in held.items():
        # torch's own loader takes another shape only for a scalar.
        if id(tensor) in names and (has_own_loader or not tensor.dim()):
            shape = shape_of(names[id(tensor)][0])
            if shape != tensor.shape:
                shapes[key] = shape
    return shapes


def _direct_tensors(module: Any) -> dict[str, Tensor]:
    """A module's parameters and buffers, without those of its children."""
    tensors = {**module._parameters, **module._buffers}
    return {key: tensor for key, tensor in tensors.items() if tensor is not None}


def _has_own_loader(module: Any) -> bool:
    is_overridden = type(module)._load_from_state_dict is not torch.nn.Module._load_from_state_dict
    return is_overridden or bool(module._load_state_dict_pre_hooks)


def _resizes(module: Any, shapes: Mapping[str, Shape]) -> bool:
    """Whether loading gives a module's tensors these shapes. A copy of the module is asked."""
    errors: list[str] = []
    try:
        twin = copy.deepcopy(module, {id(child): child for child in module.children()})
        state = {}
        for key, tensor in _direct_tensors(twin).items():
            state[key] = tensor.new_zeros(shapes[key]) if key in shapes else tensor.detach()
        twin._load_from_state_dict(state, "", {"version": twin._version}, False, [], [], errors)
    except Exception:  # whatever its loader raises is a refusal, which is reported as a wrong shape
        return False
    return not errors and all(getattr(twin, key).shape == shape for key, shape in shapes.items())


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
        if id(tensor) not in magnitudes:
            continue
        match = _MAGNITUDE.fullmatch(name)
        if match is not None:
            weight = match["module"] + match["tensor"]
            direction = name.removesuffix("original0") + "original1"
            pair = {name: f"{weight}_g", direction: f"{weight}_v"}
            if all(old in stored and new not in stored for new, old in pair.items()):
                old_names.update(pair)
    return old_names
