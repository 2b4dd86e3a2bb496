"""One save, from its options to its commit."""

import contextlib
from collections.abc import Callable, Iterable, Sequence

import msgspec

from tensorhaul._common.runtime.process import OneProcess
from tensorhaul._common.runtime.progress import Meter, check_progress, metering
from tensorhaul._common.runtime.threads import cores, for_each
from tensorhaul._common.text.messages import Advice, listing, option, printable, warn
from tensorhaul._read.checking import Checking
from tensorhaul._storage.destination import Destination
from tensorhaul._storage.local import in_place
from tensorhaul._storage.sinks import Workload
from tensorhaul._write.facts import Facts
from tensorhaul._write.file_writer import FileWriter
from tensorhaul._write.inputs import SaveInputs, checked_metadata
from tensorhaul._write.options import SaveOptions
from tensorhaul._write.plan import Alias, FilePlan, SavePlan, SavePlanner
from tensorhaul._write.spool import Spool
from tensorhaul._write.target import SaveTarget
from tensorhaul._write.tensor_source import TensorSource, made_ahead

_WORTH_THREADS = 16 << 20


def run_plan(
    plan: SavePlan,
    tensors: Iterable[TensorSource],
    open_destination: Callable[[], Destination],
    meter: Meter,
    before_publishing: Callable[[], None] = lambda: None,
    *,
    in_background: bool = False,
) -> None:
    """Write every file of a plan, and publish them. `before_publishing` may still stop that."""
    by_name = {tensor.name: tensor for tensor in tensors}
    index = plan.index_maker()
    workload = Workload(sum(file.nbytes for file in plan.files), in_background)
    is_large = workload.nbytes >= _WORTH_THREADS
    is_only_file = len(plan.files) == 1
    with contextlib.ExitStack() as cleanup:
        destination = cleanup.enter_context(contextlib.closing(open_destination()))
        writer = FileWriter(destination, meter, workload)
        cleanup.callback(writer.close)

        # Writes to one file take turns on its lock; writes to different files do not.
        threads = 1
        if is_large and not is_only_file and all(t.any_thread() for t in by_name.values()):
            threads = destination.writers(len(plan.files), workload)
        has_spare_core = is_large and 2 * threads <= cores()

        def write_file(number: int) -> None:
            file = plan.files[number]
            writer.write(
                file,
                [by_name[name] for name in file.tensors],
                number=number,
                name=plan.names[number],
                is_only_file=is_only_file,
                one_of=threads,
                has_spare_core=has_spare_core,
            )

        for_each(range(len(plan.files)), lambda: write_file, threads)
        before_publishing()
        destination.publish(plan.names, index)


def _check_without_metadata(
    target: SaveTarget, options: SaveOptions, facts: Facts, metadata: dict[str, str]
) -> None:
    """For a format that holds none: refuse the options that need it, and say what is lost."""
    name = printable(target.name)
    format = target.format.name
    asked = {
        "max_shard_size": target.shard_size and not target.writer.has_shards,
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
            f"readers will take them for {expected}'s, whose Linear weights and others differ; "
            + Advice(
                f'save a model with convention="{expected}", or write safetensors',
                "pass --transpose for them, or write safetensors",
            )
        )
    if lost := sorted(metadata.keys() - {"format"}):
        warn(f"{name}: {format} holds no metadata, so {listing(lost)} is left out")


class SaveSession:
    """One save by one process. Creation checks the options and touches nothing.

    Then call either `save_all`, or `start`, `add` and `commit`; and `close` in any case.
    """

    def __init__(
        self, target: SaveTarget, options: SaveOptions, facts: Facts, has_group: bool = False
    ) -> None:
        self.target = target
        self.checksums = options.checksums
        self.progress = options.progress
        self.in_background = options.background
        metadata = checked_metadata(options.metadata)
        check_progress(options.progress)
        if target.writer.holds_metadata:
            self.facts = facts
            first_metadata = facts.as_metadata(metadata)
        else:
            _check_without_metadata(target, options, facts, metadata)
            self.facts = msgspec.structs.replace(facts, state=None)
            first_metadata = {}
        target.warn_if_misleading()
        is_paddles = facts.convention == "paddle" or metadata.get("format") == "np"
        writer = target.writer.for_paddle() if is_paddles else target.writer
        self.planner = SavePlanner(
            layout=writer.layout,
            metadata=metadata,
            single=None if target.has_loose_files else target.file,
            shard_size=target.shard_size,
            first_metadata=first_metadata,
            records=dict(options.records),
            has_checksums=options.checksums,
        )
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
        # New checksums would vouch for damaged data, so they never come without the check.
        self._checking = Checking(io="auto") if options.verify or options.checksums else None
        self._files: list[FilePlan] = []
        self._spool: Spool | None = None  # of the file that `add` is filling
        self._process = OneProcess()
        self._cleanup = contextlib.ExitStack()

    def confirm(self, items: Iterable[TensorSource | Alias]) -> None:
        """Raise if tensors that come from files have changed there. Call it once they are read."""
        if self._checking is not None:
            tensors = (item for item in items if not isinstance(item, Alias))
            self._checking.confirm_expressions(t.expression() for t in tensors if t.expression)

    def save_all(self, items: Sequence[TensorSource | Alias]) -> None:
        """Save tensors that are all at hand, and so are checked before anything is touched."""
        tensors = [item for item in items if not isinstance(item, Alias)]
        total = sum(tensor.nbytes for tensor in tensors)
        # The old bytes may be what is being saved, so all are read before any is replaced.
        if in_place.prepare(self.target.given):
            self.start(total)
            with made_ahead(tensors) as upcoming:
                for item in items:
                    self.add(item if isinstance(item, Alias) else next(upcoming))
            self.commit()
            return

        def before_publishing() -> None:
            self.confirm(tensors)
            self.inputs.report()

        self.target.check_fit(tensors)
        if self.target.folder is None:  # what a stream has been given cannot be taken back
            self.confirm(tensors)
        with metering(self.progress, total, "Saving") as meter:
            plan = self.planner.plan(items)
            run_plan(
                plan,
                tensors,
                self.target.open,
                meter,
                before_publishing=before_publishing,
                in_background=self.in_background,
            )

    def start(self, total: int = 0) -> None:
        """Open the destination, for tensors that come one by one."""
        in_place.prepare(self.target.given)
        meter = self._cleanup.enter_context(metering(self.progress, total, "Saving"))
        self._destination = self._cleanup.enter_context(contextlib.closing(self.target.open()))
        self._writer = FileWriter(self._destination, meter, Workload(total, self.in_background))
        self._cleanup.callback(self._writer.close)
        self._spool = self._start_file()

    def add(self, item: TensorSource | Alias) -> None:
        """Write a tensor now, so that the caller may change or drop it."""
        self._process.check(self.target.name)
        assert self._spool is not None
        if self._spool.items and self.planner.is_full(self._spool.nbytes, item):
            self._finish_file(self._spool, is_only_file=False)
            self._spool = self._start_file()
        self._spool.add(item)
        self.confirm([item])

    def commit(self) -> None:
        """Finish the last file, and publish all."""
        self._process.check(self.target.name)
        assert self._spool is not None
        self.target.check_fit(self._spool.tensors)
        self._finish_file(self._spool, is_only_file=not self._files)
        plan = self.planner.complete(self._files)
        self.inputs.report()  # a warning that is an error still stops the save
        self._destination.publish(plan.names, plan.index_maker())

    def close(self) -> None:
        if self._process.is_current():  # after a fork, the files are the parent's
            self._cleanup.close()

    def _start_file(self) -> Spool:
        return self._writer.start_spool(self.target.writer, checksums=self.checksums)

    def _finish_file(self, spool: Spool, *, is_only_file: bool) -> None:
        number = len(self._files)
        file = self.planner.file(number, spool.items, spool.digests)
        self._files.append(file)
        # A shard's name holds the count of shards, which is not known yet.
        name = self.planner.single if is_only_file else None
        self._writer.write_spooled(file, spool, number=number, name=name, is_only_file=is_only_file)
