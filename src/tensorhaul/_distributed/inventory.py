"""What all ranks hold together: one list of tensors, one structure, and who has which part."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np
import xxhash

from tensorhaul._common.text.errors import GroupError
from tensorhaul._common.text.messages import listing, printable, quote, warn
from tensorhaul._common.values.dtypes import DType, byte_size
from tensorhaul._common.values.tensors import Shape
from tensorhaul._compute.evaluation import Evaluation
from tensorhaul._distributed.save_schedule import Holdings
from tensorhaul._formats import structure
from tensorhaul._formats.structure import Converted, Noted, TensorRef
from tensorhaul._write.plan import Alias
from tensorhaul._write.tensor_source import TensorSource

K = TypeVar("K", bound=Hashable)
_FIRST_VALUES = 256
_WORDED_RANK = re.compile(r"(?i)rank[-_. ]?\d+$")
_STATISTICS = re.compile(r"(.*\.)?(running_mean|running_var|num_batches_tracked|_mean|_variance)")


class Entry(msgspec.Struct, frozen=True, array_like=True, gc=False):
    name: str
    dtype: DType = DType.U8
    shape: Shape = ()
    is_spread: bool = False
    digest: str | None = None  # of a copy; None if copies are expected to differ
    is_buffer: bool = False
    tied_to: str | None = None

    @property
    def nbytes(self) -> int:
        return byte_size(self.dtype, self.shape)


class Report(msgspec.Struct, frozen=True):
    """What ranks that are alike hold."""

    entries: list[Entry]
    state: bytes


def report(items: Sequence[TensorSource | Alias], state: list[Any], buffers: set[str]) -> bytes:
    def entry(item: TensorSource) -> Entry:
        is_spread, name = item.parts is not None, item.name
        digest = None if is_spread or _STATISTICS.fullmatch(name) else _digest(item)
        return Entry(name, item.dtype, item.shape, is_spread, digest, name in buffers)

    entries = [Entry(i.name, tied_to=i.target) if isinstance(i, Alias) else entry(i) for i in items]
    return msgspec.msgpack.encode(Report(entries, structure.dumps(state)))


def _digest(tensor: TensorSource) -> str:
    """A hash of a tensor's first values and, after a colon, one of all that it stores.

    One that is still in a file has only the first, or every rank would do the others' reading.
    """
    if not tensor.nbytes:
        return "empty"
    count = min([_FIRST_VALUES, *tensor.shape[-1:]]) if tensor.dtype.bits >= 8 else 0
    if tensor.expression is not None:
        box = (*[range(1)] * (len(tensor.shape) - 1), range(count))[: len(tensor.shape)]
        values = Evaluation(tensor.expression()).values(box).tobytes() if count else b""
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
    if tensor.parts is None:
        return [((0,), (tensor.nbytes,), tensor)] if tensor.nbytes else []
    return [(origin, part.shape, part) for origin, part in tensor.parts if part.nbytes]


def boxes(items: Sequence[TensorSource | Alias]) -> list[list[int]]:
    """A row for each box: its tensor's position, and where it begins and ends on each axis."""
    return [
        [
            number,
            *(edge for low, size in zip(origin, shape, strict=True) for edge in (low, low + size)),
        ]
        for number, item in enumerate(items)
        if not isinstance(item, Alias)
        for origin, shape, _ in local_parts(item)
    ]


def packed(rows: list[list[int]]) -> tuple[int, bytes]:
    width = max(map(len, rows), default=1)
    return width, np.array([row + [0] * (width - len(row)) for row in rows], np.int64).tobytes()


class Inventory:
    def __init__(self, reports: Sequence[bytes], boxes: Sequence[tuple[int, bytes]]) -> None:
        """Both have an item for each rank."""
        firsts: dict[bytes, int] = {}
        kinds = [firsts.setdefault(text, rank) for rank, text in enumerate(reports)]
        decoded = {rank: msgspec.msgpack.decode(text, type=Report) for text, rank in firsts.items()}
        (_, first), *others = states = [(r, structure.loads(d.state)) for r, d in decoded.items()]
        self.state: list[Any] = _merged(states, "", len(reports), True) if others else first
        entries = _entries({rank: report.entries for rank, report in decoded.items()})
        names = merged_order([entry.name for entry in r.entries] for r in decoded.values())
        if self.state and others:
            names = list(dict.fromkeys([*structure.tensor_names(self.state), *names]))
        self.entries = [entries[name] for name in names]
        numbers = {name: number for number, name in enumerate(names)}
        renumbered = {
            rank: np.array([numbers[entry.name] for entry in report.entries], np.int64)
            for rank, report in decoded.items()
        }
        self.holdings = self._holdings([renumbered[kind] for kind in kinds], boxes)

    def _holdings(self, numbers: list[Any], boxes: Sequence[tuple[int, bytes]]) -> list[Holdings]:
        tables = [np.frombuffer(data, np.int64).reshape(-1, width) for width, data in boxes]
        rows = np.zeros(
            (sum(map(len, tables)), 1 + max(3, *(width for width, _ in boxes))), np.int64
        )
        start = 0
        for rank, table in enumerate(tables):
            own, start = rows[start : start + len(table)], start + len(table)
            own[:, 0], own[:, 1 : 1 + table.shape[1]] = rank, table
            own[:, 1] = numbers[rank][table[:, 0]]
        rows = rows[np.argsort(rows[:, 1], kind="stable")]
        edges = np.searchsorted(rows[:, 1], np.arange(len(self.entries) + 1)).tolist()
        holdings = []
        for entry, start, end in zip(self.entries, edges, edges[1:], strict=False):
            shape, width = (
                (entry.shape, entry.dtype.bits // 8) if entry.is_spread else ((entry.nbytes,), 1)
            )
            # Where copies may differ, the first rank's counts, whichever rank writes it.
            end = (
                end
                if entry.is_spread or (entry.digest and not entry.is_buffer)
                else min(end, start + 1)
            )
            corners = rows[start:end, 2 : 2 + 2 * len(shape)]
            holdings.append(
                Holdings(shape, width, rows[start:end, 0], corners[:, ::2], corners[:, 1::2])
            )
        return holdings


def _entries(reports: Mapping[int, list[Entry]]) -> dict[str, Entry]:
    found: dict[str, tuple[int, Entry]] = {}
    buffers: dict[str, None] = {}
    for rank, entries in reports.items():
        for entry in entries:
            first, known = found.setdefault(entry.name, (rank, entry))
            if entry is known or entry.tied_to is not None:
                continue
            one, other = (f"{'spread ' * e.is_spread}{e.dtype} {e.shape}" for e in (known, entry))
            digests = zip(*((e.digest or "").split(":") for e in (known, entry)), strict=False)
            if known.tied_to is not None:
                found[entry.name] = rank, entry  # a rank that holds it by itself gives it data
            elif one != other:
                raise _differs(entry.name, (first, one), (rank, other))
            elif any(ours != theirs for ours, theirs in digests):
                if not known.is_buffer:
                    raise _differs(entry.name, (first, "one tensor"), (rank, "another"))
                buffers[entry.name] = None
    if buffers:
        warn(f"the buffers {listing(buffers)} differ between ranks, and the first rank's are saved")
    return {name: entry for name, (_, entry) in found.items()}


def merged_order(orders: Iterable[Iterable[K]]) -> list[K]:
    """What only a later rank has goes before the next key that an earlier one has too."""
    merged: dict[K, None] = {}
    for order in orders:
        before, pending = dict[K, list[K]](), list[K]()
        for key in order:
            if key not in merged:
                pending.append(key)
            elif pending:
                before[key], pending = pending, []
        if before:
            merged = dict.fromkeys(new for key in merged for new in (*before.get(key, ()), key))
        merged.update(dict.fromkeys(pending))
    return list(merged)


def _merged(nodes: list[tuple[int, Any]], path: str, size: int, is_root: bool = False) -> Any:
    """Mappings are joined. All else has to be alike on the ranks, of `size`, that have it."""
    (first_rank, first), *others = nodes
    if not others:
        return first
    for rank, node in others:
        if _outline(node) != _outline(first):
            raise _differs(path, (first_rank, _shown(first)), (rank, _shown(node)))
    if isinstance(first, Converted | Noted):
        value = _merged([(rank, node.value) for rank, node in nodes], path, size)
        return msgspec.structs.replace(first, value=value)
    if structure.parts(first) is None:
        return first
    items = [(rank, structure.parts(node) or {}) for rank, node in nodes]
    by_key = defaultdict(list)
    for rank, own in items:
        for key, item in own.items():
            by_key[key].append((rank, item))
    keys = merged_order(own for _, own in items)
    inner = {}
    for key in keys:
        inner[key] = _merged(by_key[key], "" if is_root else structure.joined(path, key), size)
    holders = {key: [rank for rank, _ in by_key[key]] for key in keys}
    for key in _keys_of_ranks(holders, len(nodes), size):
        inner[key] = structure.with_notes(inner[key], {structure.RANKS: size})
    return structure.rebuilt(first, inner)


def _keys_of_ranks(holders: Mapping[Any, list[int]], count: int, size: int) -> list[Any]:
    """The keys under which ranks keep values of their own: `3` on rank 3, or such as `rank_3`.

    `holders` has, for each key of a mapping, which of the `count` ranks that differ have it.
    """
    numbered = [
        key
        for key, ranks in holders.items()
        if len(ranks) == 1 and key in (ranks[0], str(ranks[0]))
    ]
    worded = [
        key
        for key, ranks in holders.items()
        if isinstance(key, str) and len(ranks) < count and _WORDED_RANK.search(key)
    ]
    return numbered + worded if len(numbered) == size else worded


def _outline(node: Any) -> Any:
    if isinstance(node, Converted | Noted):
        return structure.dumps(msgspec.structs.replace(node, value=None))
    if (items := structure.parts(node)) is None:
        return structure.dumps(node)  # so that NaN equals NaN, and 1 is not True
    return "mapping" if isinstance(node, Mapping) else (type(node).__name__, list(items))


def _shown(node: Any) -> str:
    if isinstance(node, Converted | Noted | TensorRef) or structure.tensor_names(node):
        return "one object"
    return printable(structure.shown(node)[:80])


def _differs(path: str, *sides: tuple[int, str]) -> GroupError:
    (rank, one), (other_rank, other) = sides
    return GroupError(
        f"{quote(path)} differs between ranks: it is {one} on rank {rank}, and {other} on rank "
        f"{other_rank}. To keep one for each rank, put it under the rank's number, as in "
        f"{{{quote(path.partition('.')[0])}: {{rank: value}}}}. Nothing was written."
    )
