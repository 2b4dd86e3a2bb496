"""One save from all ranks of a group. Each file has one writer, and the first rank publishes."""

import contextlib
from collections.abc import Callable, Sequence

from tensorhaul._common.runtime.progress import metering
from tensorhaul._distributed import inventory, save_schedule
from tensorhaul._distributed.coordinator import Coordinator
from tensorhaul._distributed.gathering import Gathering, PartKey
from tensorhaul._distributed.group_plan import plan_group_save
from tensorhaul._storage.destination import Destination, JoinedDestination
from tensorhaul._storage.sinks import Workload
from tensorhaul._write.file_writer import FileWriter, digests_of
from tensorhaul._write.plan import Alias
from tensorhaul._write.session import SaveSession
from tensorhaul._write.snapshot import Buffers
from tensorhaul._write.tensor_source import TensorSource

# A group that pads gives every rank's message the size of the largest, so its rounds are smaller.
_PADDED_ROOM = 64 << 20
_SMALLEST_BUDGET = 256 << 10


class GroupSave:
    """One rank's side of a group's save.

    Every method is collective. Creation agrees on the plan, and touches nothing.
    """

    def __init__(
        self,
        ranks: Coordinator,
        session: SaveSession,
        items: Sequence[TensorSource | Alias],
        in_background: bool,
    ) -> None:
        self._session = session
        self._rank = ranks.group.index
        self._data_channel = ranks
        # Any rank may be late to any vote, since it hashes, writes and syncs in between.
        self._ranks = ranks.for_long_waits()
        # What this rank writes, if a snapshot has gathered it ahead.
        self._gathered: dict[str, TensorSource] | None = None

        state = session.facts.state
        roots = [] if state is None else [state.root]
        with self._ranks.together(), self._ranks.busy():  # it reads every copy
            report = inventory.report(items, roots, set(session.facts.buffers))
            boxes = inventory.packed(inventory.boxes(items))
        self._agree_on_options(in_background=in_background, has_state=state is not None)
        all_reports = self._ranks.share_once(report)
        all_boxes = self._ranks.share(boxes)

        with self._ranks.together():  # a `GroupError` in here is every rank's
            target = session.target
            may_shard = target.is_folder and target.writer.holds_metadata
            self._plan = plan_group_save(
                inventory.Inventory(all_reports, all_boxes),
                session.planner,
                ranks=ranks.group.size,
                deals_evenly=may_shard and not target.shard_size,
            )
            target.check_fit(self._plan.outlines)
            self._parts = self._parts_to_give(items)

    def snapshot(self, buffers: Buffers, copies: bool) -> None:
        """Take the tensors' values, so that `write` may run on another thread.

        Without `copies`, the tensors are known to stay as they are.
        """
        with self._ranks.together():
            if not self._data_channel.group.sends_data_beside:
                self._gather_now(buffers)
            elif copies:
                copied = buffers.copy(list(self._parts.values()), self._offsets())
                self._session.confirm(self._parts.values())
                self._parts = dict(zip(self._parts, copied, strict=True))
            self._session.inputs.report()
        self._data_channel = self._data_channel.beside("background")
        self._ranks = self._data_channel

    def write(self, afterwards: Callable[[], None] | None = None) -> None:
        """Write this rank's files, and publish all. `afterwards` runs before the last vote."""
        ranks = self._ranks
        target = self._session.target
        writers = self._plan.writers
        files = [number for number, writer in enumerate(writers) if writer == self._rank]
        with contextlib.ExitStack() as cleanup:
            destination: Destination | None = None
            join_details = None
            with ranks.together(), ranks.busy():
                if self._rank == 0:
                    destination = target.open()
                    cleanup.callback(destination.close)
                    if any(writer != 0 for writer in writers):
                        join_details = destination.join_details()
            join_details = ranks.share(join_details)[0]

            with ranks.together():
                if destination is None and files:
                    destination = target.join(join_details)
                    cleanup.callback(destination.close)
                self._write_files(files, destination, cleanup)
                with ranks.busy():
                    self._session.confirm(self._parts.values())
                self._session.inputs.report()
            finished = None
            if isinstance(destination, JoinedDestination):
                finished = destination.finished_files()
            all_finished = ranks.share(finished)

            with ranks.together(), ranks.busy():
                if destination is not None and self._rank == 0:
                    for theirs in filter(None, all_finished):
                        destination.add_finished(theirs)
                    destination.publish(self._plan.save.names, self._plan.index)
                cleanup.close()  # so that no rank returns to a folder that is being tidied
                if afterwards is not None:
                    afterwards()

    def _agree_on_options(self, *, in_background: bool, has_state: bool) -> None:
        session = self._session
        target = session.target
        place = (target.short_name(), target.is_folder, target.folder is None)
        options = (target.format.name, target.shard_size, session.checksums, in_background)
        metadata = sorted((session.planner.metadata or {}).items())
        self._ranks.agree(
            {
                "saves to another target than {other}": repr(place),
                "has other options than {other}": repr((options, has_state)),
                "has other metadata than {other}": repr(metadata),
            }
        )

    def _parts_to_give(self, items: Sequence[TensorSource | Alias]) -> dict[PartKey, TensorSource]:
        """The boxes of this rank's tensors that the plan takes from it, and not from a replica."""
        parts = {}
        for item in items:
            if isinstance(item, Alias):
                continue
            number = self._plan.numbers[item.name]
            held = self._plan.holdings[number]
            wanted_origins = set(map(tuple, held.lows[held.ranks == self._rank].tolist()))
            for origin, _, part in inventory.local_parts(item):
                if origin in wanted_origins:
                    parts[number, origin] = part
        return parts

    def _offsets(self) -> dict[str, int]:
        return self._plan.save.offsets(
            {tensor.name: tensor.nbytes for tensor in self._plan.outlines}
        )

    def _gather_now(self, buffers: Buffers) -> None:
        """Bring in all that this rank writes, for a group that cannot send from another thread."""
        gathering = self._start_gathering()
        sources = self._sources(gathering)
        copied = buffers.copy(list(sources.values()), self._offsets())
        self._gathered = dict(zip(sources, copied, strict=True))
        gathering.finish()
        self._session.confirm(self._parts.values())
        self._parts = {}

    def _start_gathering(self) -> Gathering:
        group = self._data_channel.group
        budget = save_schedule.BUDGET
        if group.pads:
            budget = min(budget, max(_SMALLEST_BUDGET, _PADDED_ROOM // group.size))
        rounds = save_schedule.rounds(self._plan.queues, self._plan.holdings, budget)
        return Gathering(self._ranks, group, rounds, self._parts)

    def _sources(self, gathering: Gathering) -> dict[str, TensorSource]:
        """The tensors that this rank writes, in the order in which they have to be read."""
        plan = self._plan
        outlines = {plan.numbers[outline.name]: outline for outline in plan.outlines}
        sources = [gathering.source(outlines[number]) for number in plan.queues[self._rank]]
        return {source.name: source for source in sources}

    def _write_files(
        self, files: list[int], destination: Destination | None, cleanup: contextlib.ExitStack
    ) -> None:
        """Write this rank's files, if it has any, and send the other ranks what they need."""
        gathering = None
        sources = self._gathered
        digests = None
        if sources is None:
            digests = self._digests_ahead()
            gathering = self._start_gathering()
            sources = self._sources(gathering)
        total = sum(source.nbytes for source in sources.values())
        with metering(self._session.progress, total, "Saving") as meter:
            if destination is not None:
                workload = Workload(total, self._session.in_background)
                writer = FileWriter(destination, meter, workload, long_step=self._ranks.busy)
                cleanup.callback(writer.close)
                for number in files:
                    self._write_file(writer, number, sources, digests)
        if gathering is not None:
            gathering.finish()

    def _digests_ahead(self) -> dict[str, str] | None:
        """Where a header cannot be written last, its checksums take an exchange of their own."""
        target = self._session.target
        if not self._session.checksums or (target.bucket is None and target.folder is not None):
            return None
        gathering = self._start_gathering()
        digests = digests_of(list(self._sources(gathering).values()))
        gathering.finish()
        return digests

    def _write_file(
        self,
        writer: FileWriter,
        number: int,
        sources: dict[str, TensorSource],
        digests: dict[str, str] | None,
    ) -> None:
        plan = self._plan.save
        file = plan.files[number]
        writer.write(
            file,
            [sources[tensor] for tensor in file.tensors],
            number=number,
            name=plan.names[number],
            is_only_file=len(plan.files) == 1,
            is_one_pass=self._gathered is None,
            digests=digests,
        )
