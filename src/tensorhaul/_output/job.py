"""One save, from its options to its commit."""

import contextlib
import re
from collections.abc import Iterable, Sequence
from typing import Any

from tensorhaul import _formats
from tensorhaul._engine import write
from tensorhaul._engine.outgoing import Outgoing
from tensorhaul._engine.progress import Meter, ProgressOption, check_progress, metering
from tensorhaul._formats import shard_index
from tensorhaul._output.assembly import FileBuilder
from tensorhaul._output.intake import Intake, checked_metadata
from tensorhaul._output.plan import Alias, FilePlan, SavePlan, SavePlanner
from tensorhaul._output.target import Target
from tensorhaul._process import OneProcess
from tensorhaul._sources.files import context_of
from tensorhaul._storage import in_place
from tensorhaul._storage.destination import Destination
from tensorhaul._storage.folder import LocalFolder
from tensorhaul._text import listing, option, printable, quote, warn


def write_plan(
    plan: SavePlan,
    tensors: Iterable[Outgoing],
    destination: Destination,
    meter: Meter,
    cleanup: contextlib.ExitStack,
) -> None:
    """Write every file of a plan. `cleanup` keeps the last one open, for `publish`."""
    by_name = {tensor.name: tensor for tensor in tensors}
    latest = cleanup.enter_context(contextlib.ExitStack())
    for file, name in zip(plan.files, plan.names, strict=True):
        latest.close()
        sink = latest.enter_context(contextlib.closing(destination.create(name)))
        write.fill(file.layout, [by_name[tensor] for tensor in file.tensors], sink, meter)
        destination.finish(sink)


class SaveJob:
    """Creation checks the options and touches nothing.

    Then either `save_all`, or `start`, `add` and `commit`; and `close` in any case.
    """

    def __init__(
        self,
        target: Target,
        metadata: object,
        dtype: object,
        dedupe: bool,
        checksums: bool,
        progress: ProgressOption,
    ) -> None:
        self._target, self._checksums, self._progress = target, checksums, progress
        checked = checked_metadata(metadata)
        check_progress(progress)
        name, format = printable(target.name), target.format
        if format != _formats.SAFETENSORS:
            asked = {"max_shard_size": target.shard_size, "dedupe": dedupe, "checksums": checksums}
            if refused := [key for key, value in asked.items() if value]:
                cause = f" is for safetensors, not {format}; leave it out"
                raise ValueError(option(refused[0]) + cause)
            if lost := sorted(checked.keys() - {"format"}):
                warn(f"{name}: {format} holds no metadata, so {listing(lost)} is left out")
        target.warn_if_misleading()
        single = None if target.holds_variables else target.file
        self._planner = SavePlanner(target.module.layout, checked, single, target.shard_size)
        self.intake = Intake(target.name, self._check, dtype, dedupe, in_place.lost(target.given))
        self._files: list[FilePlan] = []
        self._builder: FileBuilder | None = None
        self._process = OneProcess()
        self._cleanup = contextlib.ExitStack()

    def _check(self, item: Outgoing) -> None:
        self._target.module.check(item)
        name = item.name
        if self._target.holds_variables and not (
            re.fullmatch(r"[^./\\:\0][^/\\:\0]{0,200}", name)
            and self._target.module.is_variable(name)
            and not shard_index.is_index(name)
            and _formats.by_suffix(name) not in (_formats.SAFETENSORS, _formats.PDIPARAMS)
        ):
            raise ValueError(
                f"{quote(name)} cannot be a variable's file name; save one combined file"
            )

    def save_all(self, pairs: Iterable[tuple[str, Any]]) -> None:
        """For tensors that are all at hand, and so are checked before anything is touched."""
        items = self.intake.take_all(pairs)
        tensors = [item for item in items if not isinstance(item, Alias)]
        total = sum(tensor.nbytes for tensor in tensors)
        # The old bytes may be what is being saved, so all are read before any is replaced.
        if in_place.prepare(self._target.given) or self._checksums:
            self.start(total)
            for item in items:
                self.add(item)
            self.commit()
            return
        self._check_fit(items)
        plan = self._planner.plan(items)
        index = plan.index(plan.names) if plan.has_index else None  # which may be too large
        self._open(total)
        write_plan(plan, tensors, self._destination, self._meter, self._cleanup)
        self._publish(plan, index)

    def start(self, total: int = 0) -> None:
        in_place.prepare(self._target.given)
        self._open(total)
        self._builder = FileBuilder(self._destination, self._checksums, self._meter)

    def add(self, item: Outgoing | Alias) -> None:
        """Write a tensor now, so that the caller may change or drop it."""
        self._process.check(self._target.name)
        assert self._builder is not None
        if self._builder.items and self._planner.is_full(self._builder.nbytes, item):
            self._finish_file(self._builder)
            self._builder.close()
            self._builder = FileBuilder(self._destination, self._checksums, self._meter)
        self._builder.add(item)

    def commit(self) -> None:
        self._process.check(self._target.name)
        assert self._builder is not None
        self._check_fit(self._builder.items)
        self._finish_file(self._builder)
        self._publish(self._planner.complete(self._files))

    def close(self) -> None:
        if not self._process.is_current():  # the files are the parent's
            return
        with self._cleanup:
            if self._builder is not None:
                self._builder.close()

    def _open(self, total: int) -> None:
        self._meter = self._cleanup.enter_context(metering(self._progress, total, "Saving"))
        self._destination = self._cleanup.enter_context(contextlib.closing(self._target.open()))

    def _finish_file(self, builder: FileBuilder) -> None:
        self._files.append(self._planner.file(builder.items, builder.checksums))
        builder.finish(self._files[-1])

    def _check_fit(self, items: Sequence[Outgoing | Alias]) -> None:
        target = self._target
        if hasattr(target.module, "check_fit") and not target.holds_variables:
            folder = None if target.folder is None else LocalFolder(target.folder)
            target.module.check_fit(items, context_of(folder, target.file))

    def _publish(self, plan: SavePlan, index: bytes | None = None) -> None:
        def make_index(names: Sequence[str]) -> bytes:
            return index if index is not None and names == plan.names else plan.index(names)

        self.intake.report()  # a warning that is an error still stops the save
        self._destination.publish(plan.names, make_index if plan.has_index else None)
