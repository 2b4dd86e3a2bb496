"""One save, from its options to its commit."""

import contextlib
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from tensorhaul._common.messages import listing, option, printable, warn
from tensorhaul._common.process import OneProcess
from tensorhaul._common.progress import Meter, ProgressOption, check_progress, metering
from tensorhaul._common.threads import for_each
from tensorhaul._formats import annotations, structure
from tensorhaul._storage.base import cores
from tensorhaul._storage.destination import Destination
from tensorhaul._storage.local import in_place
from tensorhaul._write import writer
from tensorhaul._write.file_builder import FileBuilder
from tensorhaul._write.inputs import SaveInputs, checked_metadata
from tensorhaul._write.plan import Alias, FilePlan, SavePlan, SavePlanner
from tensorhaul._write.target import SaveTarget
from tensorhaul._write.tensor_source import TensorSource

_WORTH_THREADS = 16 << 20


def run_plan(
    plan: SavePlan,
    tensors: Iterable[TensorSource],
    open_destination: Callable[[], Destination],
    meter: Meter,
    before_publishing: Callable[[], None] = lambda: None,
) -> None:
    """Write every file of a plan, and publish them. `before_publishing` may still stop that."""
    by_name, index = {tensor.name: tensor for tensor in tensors}, plan.index_maker()
    with contextlib.ExitStack() as cleanup:
        destination = cleanup.enter_context(contextlib.closing(open_destination()))

        # Writes to one file take turns on its lock; writes to different files do not.
        is_large = sum(file.nbytes for file in plan.files) >= _WORTH_THREADS
        is_parallel = (
            is_large and len(plan.files) > 1 and all(t.any_thread() for t in by_name.values())
        )
        threads = destination.writers(len(plan.files)) if is_parallel else 1

        def write(number: int) -> None:
            file, sink = plan.files[number], destination.create(plan.names[number], number)
            with contextlib.ExitStack() as own:
                (own if destination.takes_many else cleanup).callback(sink.close)
                its_tensors = [by_name[name] for name in file.tensors]
                writer.fill(
                    file.layout, its_tensors, sink, meter, is_large and 2 * threads <= cores()
                )
                destination.finish(number, sink)

        for_each(range(len(plan.files)), lambda: write, threads)
        before_publishing()
        destination.publish(plan.names, index)


class SaveSession:
    """Creation checks the options and touches nothing.

    Then either `save_all`, or `start`, `add` and `commit`; and `close` in any case.
    """

    def __init__(
        self,
        target: SaveTarget,
        metadata: object,
        dtype: object,
        dedupe: bool | None,
        checksums: bool,
        progress: ProgressOption,
        state: Sequence[Any] = (),
        has_group: bool = False,
        uncast: Container[str] = (),
        convention: str | None = None,
    ) -> None:
        """`state` has the structure, if there is one. A `dedupe` of None means where it can."""
        dedupe = target.writer.holds_metadata if dedupe is None else dedupe
        self.target, self.checksums, self.progress = target, checksums, progress
        checked = checked_metadata(metadata)
        check_progress(progress)
        name, format = printable(target.name), target.format.name
        if not target.writer.holds_metadata:
            if state:
                warn(f"{name}: {format} holds no metadata, so the state's structure is left out")
                state = ()
            asked = {"max_shard_size": target.shard_size, "dedupe": dedupe, "checksums": checksums}
            if refused := [key for key, value in asked.items() if value]:
                cause = f" is for safetensors, not {format}; leave it out"
                raise ValueError(option(refused[0]) + cause)
            if lost := sorted(checked.keys() - {"format"}):
                warn(f"{name}: {format} holds no metadata, so {listing(lost)} is left out")
        target.warn_if_misleading()
        single = None if target.has_loose_files else target.file
        ours = structure.encode(state[0]) if state else {}
        ours |= annotations.encode_convention(convention) if target.writer.holds_metadata else {}
        self.planner = SavePlanner(target.writer.layout, checked, single, target.shard_size, ours)
        self.inputs = SaveInputs(
            target.name, target.check, dtype, dedupe, in_place.lost(target.given), has_group, uncast
        )
        self._files: list[FilePlan] = []
        self._builder: FileBuilder | None = None
        self._process = OneProcess()
        self._cleanup = contextlib.ExitStack()

    def save_all(self, items: Sequence[TensorSource | Alias]) -> None:
        """For tensors that are all at hand, and so are checked before anything is touched."""
        tensors = [item for item in items if not isinstance(item, Alias)]
        total = sum(tensor.nbytes for tensor in tensors)
        # The old bytes may be what is being saved, so all are read before any is replaced.
        if in_place.prepare(self.target.given) or self.checksums:
            self.start(total)
            for item in items:
                self.add(item)
            self.commit()
            return
        self.target.check_fit(tensors)
        with metering(self.progress, total, "Saving") as meter:
            run_plan(self.planner.plan(items), tensors, self.target.open, meter, self.inputs.report)

    def start(self, total: int = 0) -> None:
        in_place.prepare(self.target.given)
        self._meter = self._cleanup.enter_context(metering(self.progress, total, "Saving"))
        self._destination = self._cleanup.enter_context(contextlib.closing(self.target.open()))
        self._builder = self._new_builder()

    def add(self, item: TensorSource | Alias) -> None:
        """Write a tensor now, so that the caller may change or drop it."""
        self._process.check(self.target.name)
        assert self._builder is not None
        if self._builder.items and self.planner.is_full(self._builder.nbytes, item):
            self._finish_file(self._builder)
            self._builder.close()
            self._builder = self._new_builder()
        self._builder.add(item)

    def commit(self) -> None:
        self._process.check(self.target.name)
        assert self._builder is not None
        self.target.check_fit(self._builder.tensors)
        self._finish_file(self._builder, None if self._files else self.planner.single)
        plan = self.planner.complete(self._files)
        self.inputs.report()  # a warning that is an error still stops the save
        self._destination.publish(plan.names, plan.index_maker())

    def close(self) -> None:
        if not self._process.is_current():  # the files are the parent's
            return
        with self._cleanup:
            if self._builder is not None:
                self._builder.close()

    def _new_builder(self) -> FileBuilder:
        return FileBuilder(self._destination, self.target.writer, self.checksums, self._meter)

    def _finish_file(self, builder: FileBuilder, name: str | None = None) -> None:
        self._files.append(self.planner.file(len(self._files), builder.items, builder.checksums))
        builder.finish(len(self._files) - 1, self._files[-1], name)
