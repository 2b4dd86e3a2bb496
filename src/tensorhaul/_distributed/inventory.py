"""What all ranks hold together: one list of tensors, one structure, and who has which part."""

import contextlib
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import xxhash

from tensorhaul._common.text.messages import listing, warn
from tensorhaul._common.values.dtypes import DType, byte_size
from tensorhaul._common.values.tensors import Shape
from tensorhaul._compute.evaluation import Evaluation
from tensorhaul._distributed.merging import Side, difference_error, merged_order, merged_state
from tensorhaul._distributed.save_schedule import Holdings, Numbers
from tensorhaul._formats import structure
from tensorhaul._write.plan import Alias
from tensorhaul._write.tensor_source import TensorSource

_FIRST_VALUES = 256
# Batch norm's statistics, which each rank keeps for its own data.
_STATISTICS = re.compile(r"(.*\.)?(running_mean|running_var|num_batches_tracked|_mean|_variance)")


class Entry(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What a rank tells the others of one tensor."""

    name: str
    dtype: DType = DType.U8
    shape: Shape = ()
    is_spread: bool = False  # whether ranks hold parts of it, and not copies
    digest: str | None = None  # of a copy; None if copies are expected to differ
    is_buffer: bool = False
    tied_to: str | None = None

    @property
    def nbytes(self) -> int:
        return byte_size(self.dtype, self.shape)


class Report(msgspec.Struct, frozen=True):
    """What a rank holds, but for its boxes. It is the same on ranks that are alike."""

    entries: list[Entry]
    state: bytes


def report(items: Sequence[TensorSource | Alias], state: list[Any], buffers: set[str]) -> bytes:
    """This rank's `Report`, encoded. `state` holds the root of its structure, if it has one."""
    entries = []
    for item in items:
        if isinstance(item, Alias):
            entries.append(Entry(item.name, tied_to=item.target))
            continue
        is_spread = item.parts is not None
        may_differ = is_spread or _STATISTICS.fullmatch(item.name)
        entry = Entry(
            item.name,
            item.dtype,
            item.shape,
            is_spread=is_spread,
            digest=None if may_differ else _digest(item),
            is_buffer=item.name in buffers,
        )
        entries.append(entry)
    return msgspec.msgpack.encode(Report(entries, structure.dumps(state)))


def _digest(tensor: TensorSource) -> str:
    """A hash of a tensor's first values and, after a colon, one of all that it stores.

    One that is still in a file has only the first, or every rank would do the others' reading.
    """
    if not tensor.nbytes:
        return "empty"
    count = min([_FIRST_VALUES, *tensor.shape[-1:]]) if tensor.dtype.bits >= 8 else 0
    if tensor.expression is not None:
        box = [range(1)] * len(tensor.shape)
        if box:
            box[-1] = range(count)
        values = Evaluation(tensor.expression()).values(tuple(box)).tobytes() if count else b""
        return xxhash.xxh3_64_hexdigest(values)
    first = b""
    first_size = count * tensor.dtype.bits // 8
    whole = xxhash.xxh3_64()
    with contextlib.closing(tensor.pieces()) as pieces:
        for piece in pieces:
            first += piece[: first_size - len(first)].tobytes()
            whole.update(piece.data)
    return f"{xxhash.xxh3_64_hexdigest(first)}:{whole.hexdigest()}"


def local_parts(tensor: TensorSource) -> list[tuple[Shape, Shape, TensorSource]]:
    """The origin, shape and values of each box that this rank holds."""
    if tensor.parts is not None:
        return [(origin, part.shape, part) for origin, part in tensor.parts if part.nbytes]
    if not tensor.nbytes:
        return []
    return [((0,), (tensor.nbytes,), tensor)]  # a copy is one box of bytes


def boxes(items: Sequence[TensorSource | Alias]) -> list[list[int]]:
    """A row for each box: its tensor's position, and where it begins and ends on each axis."""
    rows = []
    for number, item in enumerate(items):
        if isinstance(item, Alias):
            continue
        for origin, shape, _ in local_parts(item):
            row = [number]
            for low, size in zip(origin, shape, strict=True):
                row += (low, low + size)
            rows.append(row)
    return rows


def packed(rows: list[list[int]]) -> tuple[int, bytes]:
    """Rows as a table to send: its width, and its bytes. Short rows are filled with zeros."""
    width = max(map(len, rows), default=1)
    table = np.array([row + [0] * (width - len(row)) for row in rows], np.int64)
    return width, table.tobytes()


class Inventory:
    """All ranks' tensors as one list of `entries` with their `holdings`, and one `state`."""

    def __init__(self, reports: Sequence[bytes], boxes: Sequence[tuple[int, bytes]]) -> None:
        """Both have an item for each rank: from `report`, and from `packed`."""
        # The first of the ranks that sent one report stands for them all.
        first_senders: dict[bytes, int] = {}
        for rank, encoded in enumerate(reports):
            first_senders.setdefault(encoded, rank)
        entries_by_rank = {}
        states_by_rank = {}
        for encoded, rank in first_senders.items():
            decoded = msgspec.msgpack.decode(encoded, type=Report)
            entries_by_rank[rank] = decoded.entries
            states_by_rank[rank] = structure.loads(decoded.state)

        self.state = merged_state(states_by_rank, group_size=len(reports))
        entries = _merged_entries(entries_by_rank)
        names_by_rank = {
            rank: [entry.name for entry in its_entries]
            for rank, its_entries in entries_by_rank.items()
        }
        names = merged_order(names_by_rank.values())
        if self.state and len(first_senders) > 1:  # the joined structure gives the order
            names = list(dict.fromkeys([*structure.tensor_names(self.state), *names]))
        self.entries = [entries[name] for name in names]

        numbers = {name: number for number, name in enumerate(names)}
        numbers_by_rank = {
            rank: np.array([numbers[name] for name in its_names], np.int64)
            for rank, its_names in names_by_rank.items()
        }
        table = _all_boxes(boxes, [numbers_by_rank[first_senders[encoded]] for encoded in reports])
        self.holdings = _holdings(self.entries, table)


def _all_boxes(boxes: Sequence[tuple[int, bytes]], numbers: Sequence[Numbers]) -> Numbers:
    """Join the ranks' tables of boxes, in the order of their tensors.

    A row has a rank, a tensor's number, and the box's edges. `numbers` has, for each rank, the
    inventory's number of each of its tensors.
    """
    tables = [np.frombuffer(data, np.int64).reshape(-1, width) for width, data in boxes]
    widest = max(3, *(width for width, _ in boxes))  # a number, and the edges of one axis at least
    joined = np.zeros((sum(map(len, tables)), 1 + widest), np.int64)
    start = 0
    for rank, table in enumerate(tables):
        rows = joined[start : start + len(table)]
        rows[:, 0] = rank
        rows[:, 1] = numbers[rank][table[:, 0]]
        rows[:, 2 : 1 + table.shape[1]] = table[:, 1:]
        start += len(table)
    return joined[np.argsort(joined[:, 1], kind="stable")]


def _holdings(entries: Sequence[Entry], table: Numbers) -> list[Holdings]:
    """Cut the table of all boxes into the rows of each tensor."""
    starts = np.searchsorted(table[:, 1], np.arange(len(entries) + 1)).tolist()
    holdings = []
    for entry, (start, end) in zip(entries, itertools.pairwise(starts), strict=True):
        if entry.is_spread:
            shape = entry.shape
            width = entry.dtype.bits // 8
        else:
            shape = (entry.nbytes,)
            width = 1
            # Where copies may differ, the first rank's counts, whichever rank writes it.
            if not entry.digest or entry.is_buffer:
                end = min(end, start + 1)
        edges = table[start:end, 2 : 2 + 2 * len(shape)]
        ranks = table[start:end, 0]
        holdings.append(Holdings(shape, width, ranks, lows=edges[:, ::2], highs=edges[:, 1::2]))
    return holdings


def _merged_entries(entries_by_rank: Mapping[int, list[Entry]]) -> dict[str, Entry]:
    """One entry for each name. Raises if ranks hold different tensors under one name."""
    found: dict[str, tuple[int, Entry]] = {}  # with the first rank that has it
    differing_buffers: dict[str, None] = {}
    for rank, entries in entries_by_rank.items():
        for entry in entries:
            first_rank, first = found.setdefault(entry.name, (rank, entry))
            if entry is first or entry.tied_to is not None:
                continue
            if first.tied_to is not None:
                found[entry.name] = (rank, entry)  # a rank that holds it by itself gives it data
            elif _shown(first) != _shown(entry):
                one = Side(first_rank, _shown(first))
                raise difference_error(entry.name, one, Side(rank, _shown(entry)))
            elif _values_differ(first, entry):
                if not first.is_buffer:
                    one = Side(first_rank, "one tensor")
                    raise difference_error(entry.name, one, Side(rank, "another"))
                differing_buffers[entry.name] = None
    if differing_buffers:
        names = listing(differing_buffers)
        warn(f"the buffers {names} differ between ranks, and the first rank's are saved")
    return {name: entry for name, (_, entry) in found.items()}


def _shown(entry: Entry) -> str:
    kind = "spread " if entry.is_spread else ""
    return f"{kind}{entry.dtype} {entry.shape}"


def _values_differ(one: Entry, other: Entry) -> bool:
    """Compare the hashes that both digests have; see `_digest`."""
    hashes = (one.digest or "").split(":")
    other_hashes = (other.digest or "").split(":")
    return any(ours != theirs for ours, theirs in zip(hashes, other_hashes, strict=False))
