"""Joins the tables of a run's parts, such as its model and its optimizer, into one state."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from tensorhaul._formats import structure
from tensorhaul._formats.base import Table
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._formats.structure import TensorRef

MODEL = "model"  # as in a torch file, its tensors' names leave this key out


class Member(NamedTuple):
    """A part of a state. Its `TensorRef`s name its own tensors."""

    nesting: Any
    tensors: Mapping[str, StoredTensor]
    ties: Mapping[str, str] = {}


def flat_member(
    tensors: Mapping[str, StoredTensor], ties: Mapping[str, str], framework: str
) -> Member:
    return Member({name: TensorRef(name, framework) for name in tensors}, tensors, ties)


def member_of(table: Table, framework: str) -> Member:
    if table.nesting is None:
        return flat_member(table.tensors, table.ties, framework)
    return Member(table.nesting(), table.tensors, table.ties)


def inner_member(value: Any, tensors: Mapping[str, StoredTensor], prefix: str) -> Member:
    """A value from within a state, whose tensors' names begin with `prefix` there."""
    own = {}

    def shortened(ref: TensorRef) -> TensorRef:
        name = ref.name.removeprefix(prefix)
        own[name] = tensors[ref.name]
        return msgspec.structs.replace(ref, name=name)

    return Member(structure.with_tensors(value, shortened), own)


def joined_state(
    members: Mapping[str, Member], size: int, notes: list[str], leaves_model_out: bool = True
) -> Table:
    tensors = {}
    ties: dict[str, str] = {}
    root = {}
    for key, member in members.items():
        prefix = "" if key == MODEL and leaves_model_out else f"{key}."

        def renamed(ref: TensorRef, prefix: str = prefix) -> TensorRef:
            return msgspec.structs.replace(ref, name=prefix + ref.name)

        root[key] = structure.with_tensors(member.nesting, renamed)
        for name, tensor in member.tensors.items():
            tensors[prefix + name] = msgspec.structs.replace(tensor, name=prefix + name)
        ties |= {prefix + alias: prefix + name for alias, name in member.ties.items()}
    return Table(tensors, metadata=None, size=size, ties=ties, notes=notes, nesting=lambda: root)
