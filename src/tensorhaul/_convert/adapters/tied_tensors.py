"""A model's tensors while they are being changed, with their ties."""

import collections
from collections.abc import Iterator, Mapping

from tensorhaul._lazy.tensor import LazyTensor, LazyTensors


class TiedTensors(Mapping[str, LazyTensor]):
    """Tensors by name. Tied names are a group, which is changed in one step."""

    def __init__(self, tensors: LazyTensors) -> None:
        self._given = tensors
        self._changed: dict[object, LazyTensor] = {}  # by group
        self._groups = {name: tensor._expression.identity() for name, tensor in tensors.items()}
        self._sizes = collections.Counter(self._groups.values())

    def __getitem__(self, name: str) -> LazyTensor:
        group = self._groups[name]
        return self._changed[group] if group in self._changed else self._given[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._groups)

    def __len__(self) -> int:
        return len(self._groups)

    def group_of(self, name: str) -> object:
        return self._groups[name]

    def is_tied(self, name: str) -> bool:
        return self._sizes[self._groups[name]] > 1

    def set_with_ties(self, name: str, tensor: LazyTensor) -> None:
        if name in self._groups:
            self._changed[self._groups[name]] = tensor
        else:
            self.set_alone(name, tensor)

    def set_alone(self, name: str, tensor: LazyTensor) -> None:
        """The name leaves its group, which keeps its tensor."""
        if name in self._groups:
            self._sizes[self._groups[name]] -= 1
        group = object()
        self._groups[name] = group
        self._sizes[group] = 1
        self._changed[group] = tensor
