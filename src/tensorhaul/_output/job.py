"""One save, from its options to its commit."""

import contextlib

from tensorhaul import _formats
from tensorhaul._engine.cast import warn_overflow
from tensorhaul._engine.outgoing import Outgoing
from tensorhaul._engine.progress import ProgressOption, check_progress, metering
from tensorhaul._output import variables
from tensorhaul._output.files import Files
from tensorhaul._output.intake import Alias, Intake, checked_metadata
from tensorhaul._output.target import Target
from tensorhaul._storage import in_place
from tensorhaul._text import listing, printable, warn


class SaveJob:
    """Creation checks the options and touches nothing. `close` must follow `start`."""

    def __init__(
        self,
        target: Target,
        metadata: object,
        dtype: object,
        dedupe: bool,
        checksums: bool,
        progress: ProgressOption,
    ) -> None:
        self._target, self._metadata = target, checked_metadata(metadata)
        self._checksums, self._progress = checksums, progress
        check_progress(progress)
        name, format = printable(target.name), target.format
        if format != _formats.SAFETENSORS:
            asked = {"max_shard_size": target.shard_size, "dedupe": dedupe, "checksums": checksums}
            for option in filter(asked.get, asked):
                raise ValueError(f"{option} is for safetensors, not {format}; leave it out")
            if lost := sorted(self._metadata.keys() - {"format"}):
                warn(f"{name}: {format} holds no metadata, so {listing(lost)} is left out")
        if others := target.hidden_by():
            warn(f"{name}: a load of this folder takes {listing(others)}, unless format={format!r}")
        self.intake = Intake(target.name, self._check, dtype, dedupe, in_place.lost(target.given))
        self._cleanup = contextlib.ExitStack()

    def _check(self, item: Outgoing) -> None:
        self._target.module.check(item)
        if self._target.holds_variables:
            variables.check_name(item.name, self._target.module)

    def start(self, total: int | None) -> None:
        """`total` is None when tensors come one by one, and must be written as they come."""
        target = self._target
        meter = self._cleanup.enter_context(metering(self._progress, total or 0, "Saving"))
        self._output: variables.Variables | Files
        if target.holds_variables:
            self._output = variables.Variables(target, meter)
        else:
            # The old bytes may be what is being saved, so all are read before any is replaced.
            spooled = in_place.prepare(target.given) or total is None
            self._output = Files(target, self._metadata, self._checksums, spooled, meter)
        self._cleanup.callback(self._output.close)

    def add(self, item: Outgoing | Alias) -> None:
        self._output.add(item)

    def commit(self) -> None:
        self._output.commit(lambda: warn_overflow(self.intake.overflowed, self._target.name))

    def close(self) -> None:
        self._cleanup.close()
