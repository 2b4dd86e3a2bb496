"""Opens a step of PaddleFormers' or PaddleNLP's trainer as one state.

The trainer keeps the optimizer's tensors under their parameters' names. They are given the shape of
a Paddle optimizer's state dict here, with notes of which parameter each belongs to.
"""

from collections.abc import Callable

import msgspec

from tensorhaul._catalog import model_folder
from tensorhaul._catalog.catalog import Catalog, OpenFile
from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import listing, printable, quote
from tensorhaul._common.values.dtypes import DType
from tensorhaul._formats import annotations, states, structure
from tensorhaul._formats.base import bad_file
from tensorhaul._formats.states import Member
from tensorhaul._formats.structure import UNORDERED, Noted, TensorRef
from tensorhaul._storage.folder import Folder

_SCHEDULER = "scheduler.pdparams"  # which every step has, unless it holds only the model
_SCALER = "scaler.pdparams"
_PICKLED_OPTIMIZER = "optimizer.pdopt"
# PaddleNLP's unified checkpoint.
_OPTIMIZER_INDEX = "optimizer.safetensors.index.json"
_MASTERS_INDEX = "master_weights.safetensors.index.json"
# PaddleFormers' three distributed checkpoints.
_MODEL_FOLDER = "model_state"
_OPTIMIZER_FOLDER = "optimizer_state"
_MASTERS_FOLDER = "master_weight"
_WEIGHT = ".w_0"  # how Paddle's own name for a parameter ends, and so a master's in that folder

Open = Callable[[Folder, list[str] | None], list[OpenFile]]


def is_a_step(folder: Folder) -> bool:
    if not folder.has(_SCHEDULER):
        return False
    names, subfolders = folder.contents()
    # Anyone's script may use the pickles' names.
    has_pickle = _PICKLED_OPTIMIZER in names and any(n.startswith("trainer_state.") for n in names)
    return has_pickle or _OPTIMIZER_INDEX in names or _OPTIMIZER_FOLDER in subfolders


def as_one_state(folder: Folder, open_files: Open) -> list[OpenFile]:
    """The step's model, optimizer, scheduler and scaler, as one file."""
    step = _Step(folder, open_files)
    model = step.open(_MODEL_FOLDER) if _MODEL_FOLDER in step.subfolders else step.open(None)
    flat = states.flat_member(model.tensors, model.ties, "paddle")
    of_model = {UNORDERED: True, structure.FOR_TORCH: model.convention() == "torch"}
    members = {states.MODEL: flat._replace(nesting=Noted(flat.nesting, of_model))}
    for name in (_SCHEDULER, _SCALER):
        if name in step.names:
            members[name.partition(".")[0]] = _pickled(step.open(name))
    members["optimizer"] = _optimizer(step, model, members.get("scheduler"))

    first = model.files[0]
    tables = [file.table for catalog in step.opened for file in catalog.files]
    notes = [note for table in tables for note in (*table.faults, *table.notes)]
    table = states.joined_state(members, first.table.size, notes)
    # With `save_to_hf`, the trainer transposes the model and labels it so. It never does the rest.
    metadata = annotations.encode_convention(model.convention() or "paddle")
    table = msgspec.structs.replace(table, metadata=metadata)
    stores = tuple(store for catalog in step.opened for store in catalog.stores.values())
    return [msgspec.structs.replace(first, table=table, parts=stores, indexed=None)]


class _Step:
    """A step's folder, and what has been opened of it."""

    def __init__(self, folder: Folder, open_files: Open) -> None:
        self.folder = folder
        self.names, self.subfolders = folder.contents()
        self.opened: list[Catalog] = []
        self._open_files = open_files

    def open(self, name: str | None) -> Catalog:
        """A file or a subfolder; or, for None, the folder's own checkpoint."""
        subfolder = self.folder.subfolder(name) if name and name in self.subfolders else None
        if subfolder is not None:
            files = self._open_files(subfolder, None)
        else:
            files = self._open_files(self.folder, None if name is None else [name])
        self.opened.append(Catalog(self.folder.name, files))
        return self.opened[-1]


def _pickled(catalog: Catalog) -> Member:
    return Member(catalog.structure(), catalog.tensors, catalog.ties)


def _optimizer(step: _Step, model: Catalog, scheduler: Member | None) -> Member:
    if _OPTIMIZER_FOLDER in step.subfolders:
        if _MASTERS_FOLDER not in step.subfolders:
            cause = (
                f"it lacks {quote(_MASTERS_FOLDER)}, so the save did not finish. Use another step."
            )
            raise bad_file(step.folder.name, cause)
        moments = step.open(_OPTIMIZER_FOLDER)
        return _by_names(model, moments, ".", step.open(_MASTERS_FOLDER), scheduler)
    if _OPTIMIZER_INDEX not in step.names:
        return _pickled(step.open(_PICKLED_OPTIMIZER))

    index = model_folder.read_config(step.folder, _OPTIMIZER_INDEX)
    if index.get("ckpt_quant_stage", "O0") != "O0":
        raise UnsupportedError(
            f"{printable(step.folder.name)}: its optimizer was compressed with ckpt_quant_stage, "
            "which is not read; take only the model, with `load` or `load_into`"
        )
    masters = step.open(_MASTERS_INDEX) if index.get("master_weights") else None
    return _by_names(model, step.open(_OPTIMIZER_INDEX), "/", masters, scheduler)


def _by_names(
    model: Catalog,
    moments: Catalog,
    separator: str,
    masters: Catalog | None,
    scheduler: Member | None,
) -> Member:
    """An optimizer from tensors that are called `PARAMETER.moment1_0`, or with a slash."""
    tensors = dict(moments.tensors)
    state: dict[str, object] = {}
    parameters: dict[str, None] = {}
    for name in moments.tensors:
        parameter, _, accumulator = name.rpartition(separator)
        parameters[parameter] = None
        state[f"{parameter}{_WEIGHT}_{accumulator}"] = TensorRef(name, "paddle")
    if unknown := [name for name in parameters if name not in model.tensors]:
        cause = f"its optimizer has state for {listing(unknown)}, which its model lacks."
        raise bad_file(model.name, f"{cause} Open the parts one by one.")

    own_masters = {}
    for name, tensor in ({} if masters is None else masters.tensors).items():
        parameter = name.removesuffix(_WEIGHT) if separator == "." else name
        # A unified checkpoint lists float32 parameters again, though they have no master.
        if model.dtype_of(parameter) is not DType.F32:
            parameters[parameter] = None
            tensors[f"master_weights.{parameter}"] = tensor
            own_masters[parameter + _WEIGHT] = TensorRef(f"master_weights.{parameter}", "paddle")
    if own_masters:
        state["master_weights"] = own_masters
    if scheduler is not None and not scheduler.tensors:
        state["LR_Scheduler"] = scheduler.nesting
    notes = {
        "stepped": [parameter + _WEIGHT for parameter in parameters],
        structure.STORED_NAMES: [[parameter] for parameter in parameters],
    }
    return Member(Noted(state, notes), tensors)
