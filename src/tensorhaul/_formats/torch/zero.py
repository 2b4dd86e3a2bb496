"""The files in which each rank of DeepSpeed's ZeRO keeps its master weights and moments."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import printable, quote
from tensorhaul._common.values.tensors import Shape
from tensorhaul._formats.base import unsupported_tensor
from tensorhaul._formats.pickle.stand_ins import sizes
from tensorhaul._formats.states import Member
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._formats.structure import TensorRef
from tensorhaul._formats.torch.partitions import Flat, MisfitError, cut_once, each_cut
from tensorhaul._formats.torch.rank_archives import Archive, check_one_step

_MASTERS_OF_STAGE_3 = "fp32_flat_groups"
_MASTERS = "single_partition_of_fp32_groups"


class Zero:
    """`groups` has the parameters' shapes for each flat buffer that a rank has."""

    def __init__(self, ranks: Sequence[Archive], groups: list[dict[str, Shape]]) -> None:
        self._ranks = ranks
        self._groups = groups
        self._states = [rank.root()["optimizer_state_dict"] for rank in ranks]
        first = self._states[0]
        self._is_stage_3 = _MASTERS_OF_STAGE_3 in first
        self._paddings = first.get("param_alignment_paddings") or [None] * len(groups)
        inner = "optimizer_state_dict" if self._is_stage_3 else "base_optimizer_state"
        self._optimizers = [state.get(inner) for state in self._states]
        self._check_ranks()

    def _check_ranks(self) -> None:
        for rank, state in zip(self._ranks, self._states, strict=True):
            counts = state["partition_count"]
            counts = set(counts) if isinstance(counts, list) else {counts}
            if len(counts) > 1 or state.get("ds_zero_partition_groups"):
                raise UnsupportedError(
                    f"{printable(rank.name)}: its groups are shared among different ranks, as with "
                    "expert parallelism; convert it with DeepSpeed's ds_to_universal"
                )
            if counts != {len(self._ranks)}:
                cause = (
                    f"{quote(rank.name)} is one of {counts.pop()} ranks, and not {len(self._ranks)}"
                )
                raise MisfitError(cause)
        pairs = zip(self._ranks, self._optimizers, strict=True)
        check_one_step({rank.name: _step_of(rank, optimizer) for rank, optimizer in pairs})

    def masters(self) -> dict[str, StoredTensor]:
        key = _MASTERS_OF_STAGE_3 if self._is_stage_3 else _MASTERS
        buffers = [
            [rank.tensor(ref) for ref in state[key]]
            for rank, state in zip(self._ranks, self._states, strict=True)
        ]
        if self._is_stage_3:  # early releases list the shapes of several buffers as one group
            shapes = {name: shape for group in self._groups for name, shape in group.items()}
            return each_cut(shapes, list(map(Flat, buffers)))
        tensors: dict[str, StoredTensor] = {}
        for number, pieces in zip(
            range(len(self._groups)), zip(*buffers, strict=True), strict=True
        ):
            tensors |= self._parameters(number, pieces)
        return tensors

    def _parameters(self, number: int, pieces: Sequence[StoredTensor]) -> dict[str, StoredTensor]:
        """What each parameter has of a buffer, of which `pieces` are the ranks' parts."""
        if self._is_stage_3:
            return each_cut(self._groups[number], [Flat([piece]) for piece in pieces])
        paddings = self._paddings[number]
        checked = None if paddings is None else [sizes([padding])[0] for padding in paddings]
        return cut_once(self._groups[number], checked, pieces)

    def optimizer(self) -> Member | None:
        """As a torch optimizer's state dict, by the parameters' names. None for another layout."""
        first = self._optimizers[0]
        if not isinstance(first, Mapping) or "param_groups" not in first:
            return None
        labels = [label for group in first["param_groups"] for label in group["params"]]
        if len(labels) != len(self._groups):
            return None
        numbers = {label: number for number, label in enumerate(labels)}
        tensors: dict[str, StoredTensor] = {}
        state: dict[str, dict[str, Any]] = {}
        for label, entries in first["state"].items():
            for key in entries:
                for name, value in self._entries(numbers[label], label, key).items():
                    if isinstance(value, StoredTensor):
                        value = _named(value, f"state.{name}.{key}", tensors)
                    state.setdefault(name, {})[key] = value
        groups = []
        for position, group in enumerate(first["param_groups"]):
            own = {
                key: self._setting(position, key, value, tensors) for key, value in group.items()
            }
            own["params"] = [n for label in group["params"] for n in self._groups[numbers[label]]]
            if (
                own.get("bias_correction") is True
            ):  # DeepSpeed's own Adam, which is torch's without it
                own.setdefault("amsgrad", False)
            groups.append(own)
        return Member({"state": state, "param_groups": groups}, tensors)

    def _setting(self, group: int, key: str, value: Any, tensors: dict[str, StoredTensor]) -> Any:
        if not isinstance(value, TensorRef):
            return value
        return _named(self._ranks[0].tensor(value), f"param_groups.{group}.{key}", tensors)

    def _entries(self, number: int, label: Any, key: str) -> Mapping[str, Any]:
        """One of a buffer's entries, such as a moment, for each of its parameters."""
        shapes = self._groups[number]
        values = [optimizer["state"][label][key] for optimizer in self._optimizers]
        if not isinstance(values[0], TensorRef):
            return dict.fromkeys(shapes, values[0])
        pieces = [rank.tensor(ref) for rank, ref in zip(self._ranks, values, strict=True)]
        if not pieces[0].shape or (key == "step" and math.prod(pieces[0].shape) == 1):
            return dict.fromkeys(shapes, pieces[0])
        try:
            return self._parameters(number, pieces)
        except MisfitError:
            cause = "belongs to a rank's flat buffer as a whole, and to no parameter"
            first = pieces[0]
            refused = unsupported_tensor(first.name, first.dtype, first.shape, first.file, cause)
            return dict.fromkeys(shapes, refused)


def _named(tensor: StoredTensor, name: str, tensors: dict[str, StoredTensor]) -> TensorRef:
    tensors[name] = msgspec.structs.replace(tensor, name=name)
    return TensorRef(name, "torch")


def _step_of(rank: Archive, optimizer: Any) -> Any:
    """None for an optimizer that counts no steps."""
    if not isinstance(optimizer, Mapping):
        return None
    holders = [*optimizer.get("state", {}).values(), *optimizer.get("param_groups", ())]
    return next((rank.number(each["step"]) for each in holders if "step" in each), None)
