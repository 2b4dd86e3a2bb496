"""Opens a folder of Accelerate's, or of transformers' Trainer, as one state."""

import re
from collections.abc import Callable, Mapping

import msgspec

from tensorhaul._catalog.catalog import Catalog, OpenFile
from tensorhaul._catalog.files import Wants
from tensorhaul._formats import annotations, states
from tensorhaul._formats.states import Member
from tensorhaul._formats.structure import UNORDERED, Noted
from tensorhaul._storage.folder import Folder

# A file's stem is its key in the state.
_FILE = re.compile(
    r"((?:optimizer|scheduler|scaler|sampler|random_states|rng_state|custom_checkpoint)(?:_\d+)?"
    r"|(?:pytorch_)?model_\d+)\.(?:bin|pt|pth|pkl|safetensors)"
)
# Under FSDP, Accelerate writes these as distributed checkpoints, each of a dict with one key.
_SUBFOLDER = re.compile(r"(?:pytorch_(model)_fsdp|(optimizer))_(\d+)")
_ONLY_OF_A_RUN = re.compile(r"(optimizer|scheduler|lr_scheduler|scaler)(_\d+)?")

Open = Callable[[Folder, list[str] | None], list[OpenFile]]


def wanted_for(into: object) -> Wants:
    """What `load_state` opens of a trainer's folder."""
    if into is None:
        return Wants.STATE
    if not isinstance(into, Mapping):
        return Wants.MODEL
    if any(_ONLY_OF_A_RUN.fullmatch(str(key)) for key in into):
        return Wants.STATE_BESIDE_THE_MODEL
    return Wants.STATE if states.MODEL in into else Wants.MODEL


def with_run_files(folder: Folder, open_files: Open) -> list[OpenFile]:
    """The folder's checkpoint, as one file with all the parts of its run that lie beside it."""
    names, subfolders = folder.contents()
    parts: dict[str, Catalog] = {}
    members: dict[str, Member] = {}
    for found in filter(None, map(_SUBFOLDER.fullmatch, sorted(subfolders))):
        if (subfolder := folder.subfolder(found[0])) is not None:
            kind = found[1] or found[2]
            key = kind if found[3] == "0" else f"{kind}_{found[3]}"
            parts[key] = Catalog(subfolder.name, open_files(subfolder, None))
            members[key] = _member(parts[key], only_key=kind)
    files = list(filter(None, map(_FILE.fullmatch, sorted(names))))
    if states.MODEL not in parts:
        model = Catalog(folder.name, _model_among(folder, names, open_files))
        place = model.files[0].place
        is_a_step = place is not None and place[0].name != folder.name and _has_a_model(model)
        if not (files or parts) or (_is_a_state(model) and not is_a_step):
            return list(model.files)
        parts[states.MODEL] = model
        members |= _members_of_step(model) if is_a_step else {states.MODEL: _member(model)}
    for found in files:
        key = found[1].removeprefix("pytorch_")
        if key not in members:
            parts[key] = Catalog(folder.name, open_files(folder, [found[0]]))
            members[key] = _member(parts[key])

    first = parts[states.MODEL].files[0]
    tables = [file.table for catalog in parts.values() for file in catalog.files]
    notes = [note for table in tables for note in (*table.faults, *table.notes)]
    table = states.joined_state(
        {states.MODEL: members[states.MODEL]} | members, first.table.size, notes
    )
    stores = [store for catalog in parts.values() for store in catalog.stores.values()]
    return [msgspec.structs.replace(first, table=table, parts=tuple(stores), indexed=None)]


def _model_among(folder: Folder, names: list[str], open_files: Open) -> list[OpenFile]:
    """A second model would make the folder's own choice fail."""
    for stem, suffix in (("model", "safetensors"), ("pytorch_model", "bin")):
        if f"{stem}_1.{suffix}" in names and f"{stem}.{suffix}" in names:
            return open_files(folder, [f"{stem}.{suffix}"])
    return open_files(folder, None)


def _is_a_state(catalog: Catalog) -> bool:
    """Whether the checkpoint is more than a model by itself."""
    if annotations.STATE in (catalog.metadata or ()):
        return True
    root = catalog.structure() if catalog.has_nesting() else {}
    return not isinstance(root, Mapping) or any(isinstance(item, Mapping) for item in root.values())


def _has_a_model(catalog: Catalog) -> bool:
    root = catalog.structure()
    return (
        isinstance(root, Mapping)
        and isinstance(root.get(states.MODEL), Mapping)
        and catalog.convention() == "torch"
    )


def _members_of_step(step: Catalog) -> dict[str, Member]:
    """The parts of a state that a trainer such as DeepSpeed keeps in a subfolder."""
    members = {}
    for key, value in step.structure().items():
        prefix = "" if key == states.MODEL else f"{key}."
        members[key] = states.inner_member(value, step.tensors, prefix)
    members[states.MODEL] = members[states.MODEL]._replace(ties=step.ties)
    return members


def _member(catalog: Catalog, only_key: str = "") -> Member:
    if not catalog.has_nesting():
        flat = states.flat_member(catalog.tensors, catalog.ties, "torch")
        return flat._replace(nesting=Noted(flat.nesting, {UNORDERED: True}))  # as safetensors does
    root = catalog.structure()
    if isinstance(root, Mapping) and list(root) == [only_key]:
        return states.inner_member(root[only_key], catalog.tensors, f"{only_key}.")
    return Member(root, catalog.tensors, catalog.ties)
