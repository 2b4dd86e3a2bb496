"""The plan of a group's save: its files, who writes each, and who sends which part.

Nothing here communicates. Every rank makes the same plan from the same inventory.
"""

from collections.abc import Callable, Generator, Sequence

import msgspec

from tensorhaul._common.text.errors import GroupError
from tensorhaul._common.text.messages import quote
from tensorhaul._common.values.tensors import Bytes
from tensorhaul._distributed import save_schedule
from tensorhaul._distributed.inventory import Entry, Inventory
from tensorhaul._distributed.save_schedule import Holdings
from tensorhaul._formats import structure
from tensorhaul._formats.assembly import cover_fault
from tensorhaul._write.plan import Alias, FilePlan, SavePlan, SavePlanner
from tensorhaul._write.tensor_source import TensorSource


class GroupPlan(msgspec.Struct, frozen=True, kw_only=True):
    """A save's plan, and the ranks' shares of it. A tensor's number is its inventory position."""

    save: SavePlan
    index: Callable[[Sequence[str]], bytes] | None
    numbers: dict[str, int]  # by name
    outlines: list[TensorSource]  # every tensor that has data, without that data
    writers: list[int]  # for each file, the rank that writes it
    queues: list[list[int]]  # for each rank, the tensors that it writes, in that order
    holdings: list[Holdings]  # for each tensor, the one rank that gives each box of it


def plan_group_save(
    inventory: Inventory,
    planner: SavePlanner,
    *,
    ranks: int,
    deals_evenly: bool,
) -> GroupPlan:
    """Plan a save for so many ranks.

    With `deals_evenly`, each rank gets files of about one size, whatever the planner's shard size.
    """
    planner = _with_state(planner, inventory)
    items = [_outline(entry) for entry in inventory.entries]
    file_items = save_schedule.deal_evenly(items, ranks) if deals_evenly else planner.deal(items)
    save = planner.complete([planner.file(number, part) for number, part in enumerate(file_items)])
    index = save.index_maker()

    numbers = {entry.name: number for number, entry in enumerate(inventory.entries)}
    file_tensors = [[numbers[name] for name in _in_data_order(file)] for file in save.files]

    holdings = list(inventory.holdings)
    file_holdings = [[holdings[number] for number in tensors] for tensors in file_tensors]
    writers = save_schedule.choose_writers(file_holdings, ranks)
    queues: list[list[int]] = [[] for _ in range(ranks)]
    for writer, tensors in zip(writers, file_tensors, strict=True):
        queues[writer] += tensors
        for number in tensors:
            holdings[number] = save_schedule.without_replicas(holdings[number], writer, turn=number)
    _check_covers(inventory.entries, holdings)

    return GroupPlan(
        save=save,
        index=index,
        numbers=numbers,
        outlines=[item for item in items if not isinstance(item, Alias)],
        writers=writers,
        queues=queues,
        holdings=holdings,
    )


def _with_state(planner: SavePlanner, inventory: Inventory) -> SavePlanner:
    """A planner that stores the structure of all ranks' state, in the place of this rank's."""
    if not inventory.state:
        return planner
    is_foreign = structure.is_foreign(planner.first_metadata, "")
    state = structure.encode(inventory.state[0], is_foreign)
    return msgspec.structs.replace(planner, first_metadata=planner.first_metadata | state)


def _outline(entry: Entry) -> TensorSource | Alias:
    if entry.tied_to is not None:
        return Alias(entry.name, entry.tied_to)
    return TensorSource(entry.name, entry.dtype, entry.shape, entry.nbytes, _no_pieces)


def _no_pieces() -> Generator[Bytes, None, None]:
    yield from ()


def _in_data_order(file: FilePlan) -> list[str]:
    return [file.tensors[part] for part in file.layout if isinstance(part, int)]


def _check_covers(entries: Sequence[Entry], holdings: Sequence[Holdings]) -> None:
    """Raise unless the boxes of each spread tensor make up the whole of it."""
    checked = set()  # a model's layers repeat a few layouts
    for entry, held in zip(entries, holdings, strict=True):
        layout = (held.shape, held.lows.tobytes(), held.highs.tobytes())
        if not entry.is_spread or layout in checked:
            continue
        origins = map(tuple, held.lows.tolist())
        shapes = map(tuple, (held.highs - held.lows).tolist())
        fault = cover_fault(held.shape, list(zip(origins, shapes, strict=True)))
        if fault:
            cure = "Pass a group with all the ranks of its mesh. Nothing was written."
            raise GroupError(f"tensor {quote(entry.name)} {fault}. {cure}")
        checked.add(layout)
