"""One save from all ranks of a group. Each file has one writer, and the first rank publishes."""

import contextlib
from collections.abc import Callable, Generator, Sequence

import msgspec

from tensorhaul._common.runtime.progress import Meter, metering
from tensorhaul._common.text.errors import GroupError
from tensorhaul._common.text.messages import quote
from tensorhaul._common.values.tensors import Bytes
from tensorhaul._distributed import inventory, save_schedule
from tensorhaul._distributed.coordinator import Coordinator
from tensorhaul._distributed.gathering import Gathering, PartKey
from tensorhaul._formats import structure
from tensorhaul._formats.assembly import cover_fault
from tensorhaul._storage.destination import Destination, JoinedDestination
from tensorhaul._write.file_builder import FileBuilder
from tensorhaul._write.plan import Alias, SavePlanner
from tensorhaul._write.session import SaveSession
from tensorhaul._write.snapshot import Buffers
from tensorhaul._write.tensor_source import TensorSource
from tensorhaul._write.writer import fill

_PADDED_ROOM = 64 << 20


class GroupPlan:
    """Pure, and the same on every rank."""

    def __init__(
        self,
        held: inventory.Inventory,
        planner: SavePlanner,
        ranks: int,
        evenly: bool,
        spooled: bool,
        is_remote: bool = False,
    ) -> None:
        """`spooled` files take their tensors in the header's order, and not in that of the data."""
        is_foreign = structure.is_foreign(planner.first_metadata, "")
        ours = structure.encode(held.state[0], is_foreign) if held.state else {}
        self.planner = msgspec.structs.replace(
            planner, first_metadata=planner.first_metadata | ours
        )
        self.numbers = {entry.name: number for number, entry in enumerate(held.entries)}
        items = [_outline(entry) for entry in held.entries]
        self.files = save_schedule.deal_evenly(items, ranks) if evenly else planner.deal(items)
        self.plan = planner.complete([self.planner.file(*file) for file in enumerate(self.files)])
        self.index = self.plan.index_maker()
        orders = [
            file.tensors
            if spooled
            else [file.tensors[p] for p in file.layout if isinstance(p, int)]
            for file in self.plan.files
        ]
        contents = [[self.numbers[name] for name in order] for order in orders]
        self.holdings = list(held.holdings)
        self.writers = save_schedule.choose_writers(
            [[self.holdings[number] for number in file] for file in contents], ranks
        )
        if is_remote and len(self.files) == 1:  # its upload is what publishes it
            self.writers = [0]
        self.queues: list[list[int]] = [[] for _ in range(ranks)]
        for writer, file in zip(self.writers, contents, strict=True):
            self.queues[writer] += file
            for number in file:
                self.holdings[number] = save_schedule.without_replicas(
                    self.holdings[number], writer, number
                )
        checked = set()  # a model's layers repeat a few layouts
        for entry, own in zip(held.entries, self.holdings, strict=True):
            layout = own.shape, own.lows.tobytes(), own.highs.tobytes()
            if entry.is_spread and layout not in checked:
                _check_cover(entry.name, own)
                checked.add(layout)
        self.outlines = [item for item in items if not isinstance(item, Alias)]


def _outline(entry: inventory.Entry) -> TensorSource | Alias:
    if entry.tied_to is not None:
        return Alias(entry.name, entry.tied_to)
    return TensorSource(entry.name, entry.dtype, entry.shape, entry.nbytes, _no_pieces)


def _no_pieces() -> Generator[Bytes, None, None]:
    yield from ()


def _check_cover(name: str, held: save_schedule.Holdings) -> None:
    origins, shapes = (map(tuple, side.tolist()) for side in (held.lows, held.highs - held.lows))
    if fault := cover_fault(held.shape, list(zip(origins, shapes, strict=True))):
        cure = "Pass a group with all the ranks of its mesh. Nothing was written."
        raise GroupError(f"tensor {quote(name)} {fault}. {cure}")


class GroupSave:
    """All of it is collective. Creation agrees on the plan, and touches nothing."""

    def __init__(
        self,
        ranks: Coordinator,
        session: SaveSession,
        items: Sequence[TensorSource | Alias],
        in_background: bool,
    ) -> None:
        self._session = session
        self._me = ranks.group.index
        # Any rank may be late to any vote, since it hashes, writes and syncs in between.
        self._carrier = ranks  # of the tensors' data
        self._ranks = ranks = ranks.for_long_waits()
        target, planner = session.target, session.planner
        state = session.facts.state
        roots = [] if state is None else [state.root]
        with ranks.together(), ranks.busy():  # it reads every copy
            report = inventory.report(items, roots, set(session.facts.buffers))
            boxes = inventory.packed(inventory.boxes(items))
        options = target.format.name, target.shard_size, session.checksums, in_background
        ranks.agree(
            {
                "saves to another target than {other}": repr(
                    (target.short_name(), target.is_folder)
                ),
                "has other options than {other}": repr((options, len(roots))),
                "has other metadata than {other}": repr(sorted((planner.metadata or {}).items())),
            }
        )
        reports, all_boxes = ranks.share_once(report), ranks.share(boxes)
        with ranks.together():  # a `GroupError` in here is every rank's
            evenly = target.is_folder and target.writer.holds_metadata and not target.shard_size
            held = inventory.Inventory(reports, all_boxes)
            self._plan = GroupPlan(
                held,
                planner,
                ranks.group.size,
                evenly,
                session.checksums,
                target.bucket is not None,
            )
            target.check_fit(self._plan.outlines)
            self._mine = self._parts_to_give(items)
        self._gathered: dict[str, TensorSource] | None = None

    def _parts_to_give(self, items: Sequence[TensorSource | Alias]) -> dict[PartKey, TensorSource]:
        mine = {}
        for item in (item for item in items if not isinstance(item, Alias)):
            held = self._plan.holdings[number := self._plan.numbers[item.name]]
            origins = set(map(tuple, held.lows[held.ranks == self._me].tolist()))
            for origin, _, part in inventory.own_parts(item):
                if origin in origins:
                    mine[number, origin] = part
        return mine

    def snapshot(self, buffers: Buffers, copies: bool) -> None:
        """After this, `write` may run on another thread while the caller goes on."""
        with self._ranks.together():
            if self._carrier.group.sends_data_beside:
                mine = list(self._mine.values())
                self._mine = dict(
                    zip(self._mine, buffers.copy(mine) if copies else mine, strict=True)
                )
            else:
                sources, finish = self._sources()
                self._gathered = dict(
                    zip(sources, buffers.copy(list(sources.values())), strict=True)
                )
                finish()
                self._mine = {}
            self._session.inputs.report()
        self._ranks = self._carrier = self._carrier.beside("background")

    def _sources(self) -> tuple[dict[str, TensorSource], Callable[[], None]]:
        """The tensors that this rank writes, in order, and what to call after reading them."""
        if self._gathered is not None:
            return self._gathered, lambda: None
        plan, group, budget = self._plan, self._carrier.group, save_schedule.BUDGET
        if group.pads:
            budget = min(budget, max(256 << 10, _PADDED_ROOM // group.size))
        rounds = save_schedule.rounds(plan.queues, plan.holdings, budget)
        gathering = Gathering(self._ranks, group, rounds, self._mine)
        outlines = {plan.numbers[outline.name]: outline for outline in plan.outlines}
        sources = [gathering.source(outlines[number]) for number in plan.queues[self._me]]
        return {source.name: source for source in sources}, gathering.finish

    def write(self, afterwards: Callable[[], None] | None = None) -> None:
        ranks, plan, target = self._ranks, self._plan, self._session.target
        files = [number for number, writer in enumerate(plan.writers) if writer == self._me]
        with contextlib.ExitStack() as cleanup:
            destination: Destination | None = None
            join_details = None
            with ranks.together(), ranks.busy():
                if self._me == 0:
                    destination = cleanup.enter_context(contextlib.closing(target.open()))
                    join_details = destination.join_details() if any(plan.writers) else None
            join_details = ranks.share(join_details)[0]
            with ranks.together():
                if destination is None and files:
                    destination = cleanup.enter_context(
                        contextlib.closing(target.join(join_details))
                    )
                sources, finish = self._sources()
                total = sum(source.nbytes for source in sources.values())
                with metering(self._session.progress, total, "Saving") as meter:
                    for number in files:
                        assert destination is not None
                        self._write_file(number, sources, destination, meter, cleanup)
                finish()
                self._session.inputs.report()
            finished = ranks.share(
                destination.finished_files() if isinstance(destination, JoinedDestination) else None
            )
            with ranks.together(), ranks.busy():
                if destination is not None and self._me == 0:
                    for theirs in filter(None, finished):
                        destination.add_finished(theirs)
                    destination.publish(plan.plan.names, plan.index)
                cleanup.close()  # so that no rank returns to a folder that is being tidied
                if afterwards is not None:
                    afterwards()

    def _write_file(
        self,
        number: int,
        sources: dict[str, TensorSource],
        destination: Destination,
        meter: Meter,
        cleanup: contextlib.ExitStack,
    ) -> None:
        plan, session = self._plan, self._session
        name = plan.plan.names[number]
        with contextlib.ExitStack() as own:
            # A bucket completes a lone file only as it publishes, and may then need it again.
            closing = own if destination.takes_many and len(plan.files) > 1 else cleanup
            if session.checksums:
                builder = FileBuilder(destination, session.target.writer, True, meter)
                closing.callback(builder.close)
                for item in plan.files[number]:
                    builder.add(item if isinstance(item, Alias) else sources[item.name])
                with self._ranks.busy():
                    builder.finish(
                        number, plan.planner.file(number, builder.items, builder.checksums), name
                    )
            else:
                file, sink = plan.plan.files[number], destination.create(name, number)
                closing.callback(sink.close)
                tensors = [sources[name] for name in file.tensors]
                fill(file.layout, tensors, sink, meter, is_one_pass=self._gathered is None)
                with self._ranks.busy():
                    destination.finish(number, sink)
