"""What an adapter offers beyond tensors, if its framework trains models."""

import abc
from collections.abc import Iterable, Mapping
from typing import Any

from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import quote
from tensorhaul._common.values.tensors import Tensor
from tensorhaul._frameworks.base import Framework
from tensorhaul._frameworks.fill_target import FillTarget
from tensorhaul._frameworks.groups import Group
from tensorhaul._frameworks.roles import Model, Role


class TrainingFramework(Framework):
    """A framework that also has models, training states and process groups."""

    @abc.abstractmethod
    def group(self, group: object) -> Group | None:
        """A `Group` for one of the framework's process groups; None for anything else."""

    @abc.abstractmethod
    def process_count(self) -> int:
        """How many processes the framework knows this run to have."""

    @abc.abstractmethod
    def role(self, value: Any) -> Role | None:
        """What one of the framework's objects is in a training state."""

    @abc.abstractmethod
    def revive(self, kind: str, value: Any) -> Any:
        """The value that a `Convertible` stood for. Raises `unknown_kind` for any other kind."""

    def mapping_holder(self, mapping: Any, tensors: Mapping[str, Tensor]) -> FillTarget:
        """What fills `tensors`, which are this framework's entries of a mapping."""
        return FillTarget(self, mapping, tensors)

    @property
    def convention(self) -> str:
        """What `convention=` calls the layout of its models."""
        return self.name

    def model(self, value: Any) -> Model | None:
        """A model, for `save`; None for an object that is not one."""
        role = self.role(value) if hasattr(value, "state_dict") else None
        return role if isinstance(role, Model) else None

    def tree_holder(self, mapping: Any) -> FillTarget | None:
        """What fills a nested mapping of parameters, if the framework's users keep those."""
        return None

    def model_holder(self, model: Any) -> FillTarget | None:
        """What fills a model; None for an object that is not one."""
        return None

    def layers(self, model: Any) -> Iterable[tuple[str, Any]]:
        """A model and its parts, each under every path by which its state names it."""
        return ()


def unknown_kind(framework: Framework, kind: str) -> UnsupportedError:
    """The error for a stored value that the framework cannot make again."""
    return UnsupportedError(f"{framework.name} has no {quote(kind)}; upgrade tensorhaul to read it")
