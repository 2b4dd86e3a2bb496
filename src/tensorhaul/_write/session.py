"""One save, from its options to its commit."""

import contextlib
from collections.abc import Callable, Iterable, Sequence

import msgspec

from tensorhaul._common.runtime.process import OneProcess
from tensorhaul._common.runtime.progress import Meter, check_progress, metering
from tensorhaul._common.runtime.threads import for_each
from tensorhaul._common.text.messages import Advice, listing, option, printable, warn
from tensorhaul._storage.base import cores
from tensorhaul._storage.destination import Destination
from tensorhaul._storage.local import in_place
from tensorhaul._write import writer
from tensorhaul._write.facts import Facts
from tensorhaul._write.file_builder import FileBuilder
from tensorhaul._write.inputs import SaveInputs, checked_metadata
from tensorhaul._write.options import SaveOptions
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


def _check_without_metadata(
    target: SaveTarget, options: SaveOptions, facts: Facts, metadata: dict[str, str]
) -> None:
    """For a format that holds none: refuse the options that need it, and say what is lost."""
    name = printable(target.name)
    format = target.format.name
    asked = {
        "max_shard_size": target.shard_size,
        "dedupe": options.dedupe,
        "checksums": options.checksums,
    }
    if refused := [key for key, value in asked.items() if value]:
        raise ValueError(option(refused[0]) + f" is for safetensors, not {format}; leave it out")
    if facts.state is not None:
        warn(f"{name}: {format} holds no metadata, so the state's structure is left out")
    expected = target.format.convention
    if facts.convention not in (None, expected) and not facts.is_transposed:
        warn(
            f"{name}: the tensors are {facts.convention}'s, which {format} cannot record, so "
            f"readers will take Linear weights for {expected}'s, the other way round; "
            + Advice(
                f'save a model with convention="{expected}", or write safetensors',
                "pass --transpose for them, or write safetensors",
            )
        )
    if lost := sorted(metadata.keys() - {"format"}):
        warn(f"{name}: {format} holds no metadata, so {listing(lost)} is left out")


class SaveSession:
    """Creation checks the options and touches nothing.

    Then either `save_all`, or `start`, `add` and `commit`; and `close` in any case.
    """

    def __init__(
        self, target: SaveTarget, options: SaveOptions, facts: Facts, has_group: bool = False
    ) -> None:
        self.target = target
        self.checksums = options.checksums
        self.progress = options.progress
        metadata = checked_metadata(options.metadata)
        check_progress(options.progress)
        if target.writer.holds_metadata:
            self.facts = facts
            ours = facts.as_metadata(metadata)
        else:
            _check_without_metadata(target, options, facts, metadata)
            self.facts = msgspec.structs.replace(facts, state=None)
            ours = {}
        target.warn_if_misleading()
        single = None if target.has_loose_files else target.file
        self.planner = SavePlanner(target.writer.layout, metadata, single, target.shard_size, ours)
        self.inputs = SaveInputs(
            target.name,
            target.check,
            dtype=options.dtype,
            dedupe=target.writer.holds_metadata if options.dedupe is None else options.dedupe,
            lost=in_place.lost(target.given),
            facts=facts,
            has_group=has_group,
            checks_patterns=not options.has_checked_patterns,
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
