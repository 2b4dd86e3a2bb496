"""The tensors of a model or a mapping, as a load into them sees them."""

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.values.dtypes import DType
from tensorhaul._common.values.tensors import Shape, Tensor
from tensorhaul._frameworks.base import Device, Framework, GpuFramework, Sharding


class GeneratedName(NamedTuple):
    """What stands behind a name that Paddle gave a tensor."""

    key: str | None  # in the state dict, if it is there
    shape: Shape


class FillTarget:
    """Named tensors of one framework, to be filled. This base class suits plain memory."""

    def __init__(self, framework: Framework, target: Any, tensors: Mapping[str, Tensor]) -> None:
        self.framework = framework
        self.target = target
        self.tensors = tensors
        self.is_model = hasattr(target, "state_dict")  # and so has layers to ask
        self.convention = framework.name
        self.passed_over: Collection[str] = ()  # what it has beside its weights, and keeps
        self.optional: Collection[str] = ()  # what its framework lets a checkpoint lack
        self.replaced: dict[int, Tensor] = {}  # by the id of the placeholder that each stands for
        self.extras: Mapping[str, Any] = {}  # the entries that only the model itself can put back

    def describe(self, name: str) -> tuple[DType, Shape]:
        """A tensor's dtype and shape. Raises if it cannot be filled."""
        tensor = self.tensors[name]
        if not self.framework.writable:
            raise UnsupportedError(f"{self.framework.name} tensors cannot be filled; use `load`")
        described = self.framework.describe(tensor)
        view = self.framework.view(tensor)
        if view is not None and view.size and not _is_writable(view):
            raise UnsupportedError("it is read-only or broadcast; give a writable copy")
        return described

    def adapt(self, stored: Mapping[str, Any], shape_of: Callable[[str], Shape]) -> None:
        """Adjust the names and shapes that depend on the tensors that the checkpoint has."""

    def load_extras(self, values: Mapping[str, Any]) -> None:
        """Give a model values for some of its `extras`."""
        raise NotImplementedError

    def sharding(self, name: str) -> tuple[Shape, Sharding] | None:
        """The shape and sharding of the whole, if the tensor is this process's one shard of it."""
        return None

    def key(self, name: str) -> Hashable:
        """A value that is equal for tied names."""
        tensor = self.tensors[name]
        if 0 in tensor.shape:  # an empty one's address says nothing
            return id(tensor)
        return self.framework.identity(tensor)[0]

    def is_placeholder(self, name: str) -> bool:
        """Whether the tensor has no memory to fill, and must be replaced."""
        return False

    def device_of(self, name: str) -> Device | None:
        """Where a placeholder's replacement has to be, if the call may not choose."""
        return None

    def transposed_by_its_library(self) -> list[str] | None:
        """The matrices that the model's own class transposes for torch, if it lists them."""
        return None

    def generated_names(self) -> Mapping[str, GeneratedName]:
        """The model's tensors by the names that an inference export has for them."""
        return {}

    def replace(self, names: list[str], tensor: Tensor) -> None:
        """Put a loaded tensor in the place of tied placeholders."""
        raise NotImplementedError

    def assign(self, name: str, values: Tensor) -> None:
        """Copy host values into a tensor."""
        framework = self.framework
        tensor = self.tensors[name]
        view = framework.view(tensor)
        source = framework.view(values)
        if view is not None and source is not None:
            np.copyto(view, source)
        else:
            assert isinstance(framework, GpuFramework)
            framework.assign(tensor, values)

    def begin(self, device: Device | None) -> None:
        """Called once all checks have passed, before any tensor changes."""

    def end(self, changed: list[str]) -> None:
        """Called after the named tensors have changed."""


def _is_writable(view: NDArray[Any]) -> bool:
    """Whether each of its values can be given a value of its own."""
    for size, stride in zip(view.shape, view.strides, strict=True):
        if size > 1 and stride == 0:
            return False
    return view.flags.writeable
