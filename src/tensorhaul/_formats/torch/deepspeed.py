"""One step of a DeepSpeed run: a model file, or one for each rank, and ZeRO's files."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import listing, printable, quote
from tensorhaul._common.values.dtypes import NUMPY
from tensorhaul._common.values.tensors import Shape
from tensorhaul._formats import assembly, states
from tensorhaul._formats.base import Context, Siblings, Table, bad_file
from tensorhaul._formats.pickle.objects import storable
from tensorhaul._formats.pickle.stand_ins import sizes
from tensorhaul._formats.states import Member
from tensorhaul._formats.stored_tensor import ByteSource, StoredTensor
from tensorhaul._formats.structure import TensorRef
from tensorhaul._formats.torch import archive
from tensorhaul._formats.torch.partitions import Flat, MisfitError, each_cut
from tensorhaul._formats.torch.rank_archives import (
    FROM_ONE_SAVE,
    Archive,
    check_one_step,
    check_present,
    read_archives,
)
from tensorhaul._formats.torch.zero import Zero

_OF_ZERO = re.compile(r"(bf16_)?zero_pp_rank_\d+_?mp_rank_00_optim_states\.pt")
_OF_STAGE_3 = re.compile(r"zero_pp_rank_\d+_mp_rank_00_model_states\.pt")
_OTHER_PARALLELISM = {
    "expert": re.compile(r"(layer_\d+_)?expert_\d+_.*|expp_rank_.*"),
    "pipeline": re.compile(r"layer_\d+-model.*"),
    "tensor or pipeline": re.compile(r".*mp_rank_(?!00_)\d+_(model|optim)_states\.pt"),
}
# They say how the files are laid out, and are no part of the run's state.
_OF_THE_LAYOUT = {
    *("module", "optimizer", "buffer_names", "param_shapes", "shared_params"),
    *("frozen_param_shapes", "frozen_param_fragments", "sparse_tensor_module_names"),
}
_MOST_RANKS = 1 << 16


def parse(first: ByteSource, context: Context) -> Table:
    assert context.folder is not None
    names = context.folder.names()
    _check_data_parallel(names, context.folder)
    model_file = Archive(first, archive.parse(first))
    with assembly.reading_metadata(first, "DeepSpeed"):
        if not _is_as_the_engine_saves(model_file.root()):
            return model_file.table
        try:
            return _Step(model_file, context.file, names, context.folder).table(context.with_state)
        except MisfitError as error:
            cause = f"its ranks' files do not fit each other: {printable(str(error))}."
            raise bad_file(context.folder.name, f"{cause} {FROM_ONE_SAVE}") from None


def _is_as_the_engine_saves(root: Any) -> bool:
    """Other programs write files of this name, with a nesting of their own."""
    module = root.get("module") if isinstance(root, Mapping) else None
    if not isinstance(module, Mapping) or "dp_world_size" not in root:
        return False
    return any(isinstance(value, TensorRef) for value in module.values()) or not module


def _check_data_parallel(names: list[str], folder: Siblings) -> None:
    for kind, pattern in _OTHER_PARALLELISM.items():
        if found := sorted(filter(pattern.fullmatch, names)):
            raise _parallel(folder, kind, f"has {listing(found, 3)}")


def _parallel(folder: Siblings, kind: str, evidence: str) -> Exception:
    return UnsupportedError(
        f"{printable(folder.name)}: it {evidence}, so it is of a run with {kind} parallelism, "
        "whose parts only the model's code can join; use that trainer's own converter"
    )


class _Step:
    def __init__(self, first: Archive, file: str, names: list[str], folder: Siblings) -> None:
        self._first = first
        self._root = first.root()
        self._names = names
        self._folder = folder
        self._is_stage_3 = bool(_OF_STAGE_3.fullmatch(file))
        self._notes: list[str] = []
        if (count := self._root.get("mp_world_size") or 1) > 1:
            raise _parallel(folder, "tensor or pipeline", f"has an mp_world_size of {count}")
        self._rank_count = sizes([self._root["dp_world_size"]])[0]
        if not 0 < self._rank_count <= _MOST_RANKS:
            raise ValueError(f"it has {self._rank_count} ranks")

    def table(self, with_state: bool) -> Table:
        zero = self._zero()
        tensors, ties = self._model(zero, looks_at_all=with_state)
        size = self._first.table.size
        if not with_state:
            return Table(tensors, metadata=None, size=size, ties=ties, notes=self._notes)
        members = {states.MODEL: states.flat_member(tensors, ties, "torch")}
        optimizer = self._optimizer_in_model_file() if zero is None else zero.optimizer()
        if optimizer is not None:
            members["optimizer"] = optimizer
        elif zero is not None:
            self._notes.append("its optimizer's state has a layout of its own, and is left out.")
        for key, value in self._root.items():
            if key not in _OF_THE_LAYOUT and key not in members and value is not None:
                members[str(key)] = self._member(value, f"{key}.")
        return states.joined_state(members, size, self._notes)

    def _member(self, value: Any, prefix: str) -> Member:
        return states.inner_member(value, self._first.table.tensors, prefix)

    def _files(self, pattern: re.Pattern[str], template: str) -> list[str]:
        """One for each rank, and no more."""
        expected = [template.format(rank) for rank in range(self._rank_count)]
        check_present(expected, self._names, self._folder)
        if others := sorted(set(filter(pattern.fullmatch, self._names)).difference(expected)):
            cause = f"it is of {self._rank_count} ranks, and also has {listing(others)}."
            raise bad_file(self._folder.name, f"{cause} {FROM_ONE_SAVE}")
        return expected

    def _zero(self) -> Zero | None:
        """None at stage 0, or if only the model's file was kept."""
        shapes = self._root.get("param_shapes")
        example = min(filter(_OF_ZERO.fullmatch, self._names), default=None)
        if example is None and not self._is_stage_3:
            if shapes:
                self._notes.append(
                    "the ranks' optim_states files are not there, so its weights are those that "
                    "training ran with, and not the float32 master weights."
                )
            return None
        if not shapes:
            self._notes.append("its master weights have no names, so it gives the others.")
            return None
        template = re.sub(
            r"\d+(?=_?mp)", "{}", example or "zero_pp_rank_0_mp_rank_00_optim_states.pt"
        )
        ranks = read_archives(self._files(_OF_ZERO, template), self._folder)
        groups = shapes if isinstance(shapes, list) else [shapes]
        return Zero(ranks, list(map(_checked_shapes, groups)))

    def _model(
        self, zero: Zero | None, looks_at_all: bool
    ) -> tuple[dict[str, StoredTensor], dict[str, str]]:
        tensors = {}
        ties = {}
        first_names: dict[str, str] = {}
        for key, value in self._root["module"].items():
            name = storable(key)
            if not isinstance(value, TensorRef):
                self._notes.append(f"its model's {quote(name)} is no tensor, and is left out.")
                continue
            tensors[name] = self._first.tensor(value)
            stored = self._first.table.ties.get(value.name, value.name)
            is_whole = tensors[name].refusal is None and tensors[name].nbytes > 0
            if is_whole and first_names.setdefault(stored, name) != name:
                ties[name] = first_names[stored]
        exact = self._masters_in_model_file(tensors, ties) if zero is None else zero.masters()
        if self._is_stage_3:
            exact |= self._frozen(looks_at_all)
        if unknown := [name for name in exact if name not in tensors]:
            self._notes.append(f"its model's state dict lacks the parameters {listing(unknown)}.")
        tensors |= exact
        ties |= self._shared(tensors)
        for alias, name in list(ties.items()):
            if alias in exact and name in exact:
                del ties[alias]
            else:
                tensors[alias] = tensors[name] = tensors[alias if alias in exact else name]
        return {n: msgspec.structs.replace(t, name=n) for n, t in tensors.items()}, ties

    def _shared(self, tensors: dict[str, StoredTensor]) -> dict[str, str]:
        """Takes out the placeholder of a tie to a frozen parameter that was not saved."""
        shared = self._root.get("shared_params") or {}
        ties = {}
        for pair in shared.items() if isinstance(shared, Mapping) else shared:
            alias, name = map(_in_state_dict, pair)
            if name in tensors and alias != name:
                ties[alias] = name
            elif alias in tensors and tensors[alias].refusal is not None:
                del tensors[alias]
                self._notes.append(f"{quote(alias)} is tied to {quote(name)}, which was not saved.")
        return ties

    def _frozen(self, looks_at_all: bool) -> dict[str, StoredTensor]:
        """Only for these are the other ranks' model files needed."""
        names = self._files(_OF_STAGE_3, "zero_pp_rank_{}_mp_rank_00_model_states.pt")
        shapes = _checked_shapes(self._root.get("frozen_param_shapes") or {})
        if not (shapes or looks_at_all):
            return {}
        ranks = [self._first, *read_archives(names[1:], self._folder)]
        roots = [self._root, *(rank.root() for rank in ranks[1:])]
        check_one_step(
            {rank.name: root["global_steps"] for rank, root in zip(ranks, roots, strict=True)}
        )
        tensors: dict[str, StoredTensor] = {}
        for key, (name, shape) in zip(
            self._root.get("frozen_param_shapes") or (), shapes.items(), strict=True
        ):
            refs = [root["frozen_param_fragments"][key] for root in roots]
            shares = [Flat([rank.tensor(ref)]) for rank, ref in zip(ranks, refs, strict=True)]
            tensors |= each_cut({name: shape}, shares)
        return tensors

    def _masters_in_model_file(
        self, weights: Mapping[str, StoredTensor], ties: Mapping[str, str]
    ) -> dict[str, StoredTensor]:
        """Stage 0 names none, but one group of all the parameters has the model's order."""
        wrapper = self._root.get("optimizer") or {}
        groups = wrapper.get("fp32_groups")
        if not groups and not wrapper.get("fp32_groups_flat"):
            return {}
        buffers = set(self._root.get("buffer_names") or ())
        names = [name for name in weights if name not in buffers and name not in ties]
        if groups and len(groups) == 1:
            masters = list(map(self._first.tensor, groups[0]))
            own = [weights[name] for name in names]
            if len(own) == len(masters) and all(map(self._is_master_of, masters, own)):
                return dict(zip(names, masters, strict=True))
        self._notes.append("its master weights have no names, so it gives the others.")
        return {}

    def _is_master_of(self, master: StoredTensor, weight: StoredTensor) -> bool:
        """By its shape, and since its first values round to the weight's."""
        if master.shape != weight.shape or not (master.is_plain and weight.is_plain):
            return False
        rounded = self._first.start_of(master).astype(NUMPY[weight.dtype])
        return rounded.tobytes() == self._first.start_of(weight).tobytes()

    def _optimizer_in_model_file(self) -> Member | None:
        """With 16-bit weights, DeepSpeed has a state of its own around the optimizer's."""
        state = self._root.get("optimizer")
        if not isinstance(state, Mapping):
            return None
        if "optimizer_state_dict" in state:
            return self._member(state["optimizer_state_dict"], "optimizer.optimizer_state_dict.")
        return self._member(state, "optimizer.")


def _checked_shapes(group: Mapping[Any, Any]) -> dict[str, Shape]:
    return {_in_state_dict(name): sizes(shape) for name, shape in group.items()}


def _in_state_dict(parameter: Any) -> str:
    """Activation checkpointing adds to a parameter's name, but not to its key."""
    return storable(parameter).replace("_checkpoint_wrapped_module.", "")
