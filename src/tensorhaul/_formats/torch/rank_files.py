"""A sharded state dict in one `torch.save` file for each rank, as verl and SkyRL write."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec

from tensorhaul._common.text.messages import listing, quote
from tensorhaul._formats import assembly, states
from tensorhaul._formats.base import Context, Siblings, Table, bad_file, unsupported_tensor
from tensorhaul._formats.states import Member
from tensorhaul._formats.stored_tensor import ByteSource, StoredTensor
from tensorhaul._formats.torch import archive
from tensorhaul._formats.torch.names import RANK_FILE
from tensorhaul._formats.torch.rank_archives import (
    FROM_ONE_SAVE,
    Archive,
    check_one_step,
    check_present,
    read_archives,
)

_EACH_RANKS_OWN = "is a flat buffer that differs between ranks, with no record of what lies where"


def parse(first: ByteSource, context: Context) -> Table:
    folder = context.folder
    assert folder is not None
    files = _files_by_kind(folder)
    models = [Archive(first, archive.parse(first)), *read_archives(files["model"][1:], folder)]
    model = _joined_archives(models)
    if not context.with_state:
        return model
    members = {states.MODEL: states.member_of(model, "torch")}
    notes = list(model.notes)
    if "optim" in files:
        ranks = read_archives(files["optim"], folder)
        with assembly.reading_metadata(ranks[0].source, "torch"):
            check_one_step({rank.name: _step_of(rank) for rank in ranks})
        members["optimizer"] = states.member_of(
            _joined_archives(ranks, are_plain_alike=False), "torch"
        )
    if "extra_state" in files:
        members["extra_state"] = _of_each_rank(read_archives(files["extra_state"], folder))
    return states.joined_state(members, model.size, notes)


def _files_by_kind(folder: Siblings) -> dict[str, list[str]]:
    """For each kind that is there, the names that its files should have, in the ranks' order."""
    names = folder.names()
    found = list(filter(None, map(RANK_FILE.fullmatch, names)))
    counts = sorted({int(file[2]) for file in found})
    if len(counts) > 1 or any(int(file[3]) >= counts[0] for file in found):
        cause = f"its files are not of one number of ranks, but of {counts}."
        raise bad_file(folder.name, f"{cause} {FROM_ONE_SAVE}")
    files = {}
    for kind in {file[1] for file in found}:
        files[kind] = [f"{kind}_world_size_{counts[0]}_rank_{n}.pt" for n in range(counts[0])]
    check_present(files["model"], names, folder)
    return files


def _joined_archives(ranks: list[Archive], are_plain_alike: bool = True) -> Table:
    return joined({rank.name: rank.table for rank in ranks}, are_plain_alike)


def joined(tables: Mapping[str, Table], are_plain_alike: bool = True) -> Table:
    """Of a tensor that every rank has whole, such as a buffer, the first rank's is read."""
    (source, first), *others = sorted(tables.items(), key=_how_late)
    for file, table in others:
        if odd := sorted(table.tensors.keys() ^ first.tensors.keys()):
            cause = f"only one of it and {quote(source)} has {listing(odd)}."
            raise bad_file(file, f"{cause} {FROM_ONE_SAVE}")
    tensors = {}
    for name, tensor in first.tensors.items():
        dtype = tensor.info().dtype
        shape = tensor.shape
        if any(_outline(table, name) != _outline(first, name) for _, table in others):
            fault = "has other shapes or dtypes in the other ranks' files"
            tensors[name] = assembly.inconsistent_tensor(name, dtype, shape, source, fault)
        elif name in first.pieces:
            pieces = [piece for table in tables.values() for piece in table.pieces[name]]
            tensors[name] = assembly.assemble(name, dtype, shape, pieces, source)
        elif others and _may_be_one_ranks(tensor, are_plain_alike):
            tensors[name] = unsupported_tensor(name, dtype, shape, source, _EACH_RANKS_OWN)
        else:
            tensors[name] = tensor
    ties = {
        alias: name
        for alias, name in first.ties.items()
        if all(table.ties.get(alias) == name for _, table in others)
    }
    ties |= _ties_of_pieces(tensors, first)
    return msgspec.structs.replace(first, tensors=tensors, ties=ties, pieces={})


def _how_late(file: tuple[str, Table]) -> tuple[int, int, int, str]:
    """The first rank has a piece of every tensor, at its origin. Its replicas go by their names."""
    name, table = file
    lacking = sum(not chunks for chunks in table.pieces.values())
    offsets = sum(sum(chunks[0].origin) for chunks in table.pieces.values() if chunks)
    return lacking, offsets, len(name), name


def _outline(table: Table, name: str) -> object:
    tensor = table.tensors[name]
    return tensor.dtype, tensor.shape, name in table.pieces


def _may_be_one_ranks(tensor: StoredTensor, are_plain_alike: bool) -> bool:
    """FSDP1 keeps its optimizer's state, and perhaps its weights, in flat parameters."""
    return "flat_param" in tensor.name or not (are_plain_alike or math.prod(tensor.shape) <= 1)


def _ties_of_pieces(tensors: Mapping[str, StoredTensor], first: Table) -> dict[str, str]:
    ties = {}
    names: dict[object, str] = {}
    for name in first.pieces:
        tensor = tensors[name]
        if tensor.refusal is None and tensor.nbytes:
            known = names.setdefault((tensor.dtype, *tensor.chunks), name)
            if known != name:
                ties[name] = known
    return ties


def _step_of(rank: Archive) -> Any:
    entries = rank.root().get("state", {}).values()
    return next((rank.number(each["step"]) for each in entries if "step" in each), None)


def _of_each_rank(ranks: list[Archive]) -> Member:
    """A list, since each rank has random generators of its own."""
    members = {str(n): states.member_of(rank.table, "torch") for n, rank in enumerate(ranks)}
    table = states.joined_state(members, 0, [])
    assert table.nesting is not None
    return Member(list(table.nesting().values()), table.tensors)
