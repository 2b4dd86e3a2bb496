"""`CheckpointManager`."""

import contextlib
import functools
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any, Literal, Self, Unpack

import msgspec

from tensorhaul._api.checkpoint import Checkpoint
from tensorhaul._api.state import load_state
from tensorhaul._api.types import Path, RestoreKeywords
from tensorhaul._calls import save_sequence
from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.runtime.progress import ProgressOption
from tensorhaul._common.runtime.stop_signals import StopSignals
from tensorhaul._common.text.messages import listing
from tensorhaul._distributed import ranks_of
from tensorhaul._formats import annotations
from tensorhaul._read.executor import Ranks
from tensorhaul._read.options import ReadOptions
from tensorhaul._read.partition import Rank
from tensorhaul._read.session import LoadSession
from tensorhaul._state.capture import capture
from tensorhaul._state.retention import Policy, whole_number
from tensorhaul._state.run import Run
from tensorhaul._state.steps import Steps, metrics_in, record_of
from tensorhaul._storage.run_folder import run_folder
from tensorhaul._storage.urls import StorageOptions, with_options
from tensorhaul._write.contents import Contents
from tensorhaul._write.options import SaveOptions


class CheckpointManager:
    """Looks after a run's steps in one folder: saves them, keeps some, and resumes from the newest.

    Each step is an ordinary checkpoint in a subfolder such as `step-00000500`. Leaving a `with`
    block waits for the last save, and puts the signal handlers back. With a group, all ranks call
    `save`, `restore` and `should_stop`; any of them may call the rest.

    >>> import numpy, tempfile, tensorhaul
    >>> state = {"w": numpy.zeros(2)}
    >>> with tempfile.TemporaryDirectory() as run:
    ...     with tensorhaul.CheckpointManager(run, keep_last=2) as checkpoints:
    ...         for step in range((checkpoints.restore(into=state) or 0) + 1, 4):
    ...             saving = checkpoints.save(step, state)
    ...         checkpoints.steps()
    [2, 3]

    Args:
        folder: A folder, or a prefix in a bucket. It is made by the first save.
        keep_last: How many of the newest steps to keep. Without it, all steps are kept.
        keep_every: Also keep the steps whose numbers are multiples of this.
        keep_best: Also keep so many of the best steps.
        monitor: The name of the metric that tells the best.
        mode: Whether the best has the "min" or the "max" of it.
        stop_signals: Such as `[signal.SIGTERM]`. From now on they only make `should_stop` true.
        metadata: As for `save_state`, and so are `dtype`, `max_shard_size`, `dedupe`, `progress`,
            `group` and `storage_options`.
        checksums: Whether to store hashes, without which `restore` cannot notice changed values.
        durable: Whether to sync each step to disk. It is done anyway before an older one goes, or
            is replaced.
        background: Whether `save` returns as soon as the state is copied.
    """

    __module__ = "tensorhaul"

    def __init__(
        self,
        folder: Path,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: int = 0,
        monitor: str | None = None,
        mode: Literal["min", "max"] = "min",
        stop_signals: Iterable[int] = (),
        metadata: Mapping[str, str] | None = None,
        dtype: object = None,
        max_shard_size: int | str | None = None,
        dedupe: bool = True,
        checksums: bool = True,
        durable: bool = True,
        progress: ProgressOption = False,
        group: object = None,
        background: bool = True,
        storage_options: StorageOptions = None,
    ) -> None:
        if isinstance(group, Rank):
            raise TypeError("a run's ranks exchange data, so group is a process group, not a Rank")
        self._policy = Policy(
            keep_last=keep_last,
            keep_every=keep_every,
            keep_best=keep_best,
            monitor=monitor,
            mode=mode,
        )
        self._options = SaveOptions(
            metadata=metadata,
            dtype=dtype,
            max_shard_size=max_shard_size,
            dedupe=dedupe,
            checksums=checksums,
            durable=True if durable else None,
            progress=progress,
            group=group,
            background=background,
        )
        self._group = ranks_of(group)
        self._steps = Steps(run_folder(with_options(folder, storage_options)))
        self._run = Run(self._steps, self._policy)
        self._saving: Future[None] | None = None
        self._signals = StopSignals(stop_signals)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        # A save's failure has been logged, and must not hide why the block ends.
        hidden = () if error_type is None else (Exception,)
        with contextlib.closing(self._signals), contextlib.suppress(*hidden):
            self.wait()

    def __repr__(self) -> str:
        return f"<CheckpointManager {self._steps.folder.name!r}>"

    @functools.cached_property
    def _ranks(self) -> Ranks:
        """On the host, so that a vote waits for no GPU and may come late."""
        return self._group.for_long_waits()

    def save(
        self, step: int, state: Any, *, metrics: Mapping[str, Any] | None = None
    ) -> "Future[None]":
        """Save a step, and then remove the steps that are no longer kept.

        Args:
            step: Its number. The step that was last saved or restored may be saved again.
            state: As for `save_state`.
            metrics: Numbers, or tensors of one value, by name. A group stores its first rank's.

        Returns:
            A future that is done when the step is committed and the old ones are gone.

        Raises:
            ValueError: The run has a sound step from this number on.
            GroupError: A rank failed, or the ranks give different steps.
            OSError: The folder cannot be reached, or the save before this one failed.
        """
        ranks = self._ranks
        with ranks.together():
            self.wait()
            step = whole_number("step", step, least=0)
            record = record_of(step, metrics, has_checksums=self._options.checksums)
        ranks.agree({"saves another step than {other}": str(step)})
        self._run.check_may_save(step, ranks)
        records = {annotations.STEP: ranks.share(record)[0]}
        options = msgspec.structs.replace(self._options, records=records)
        target = self._steps.path(step)

        def describe() -> Contents:
            contents = capture(state, target)
            if options.group is None and save_sequence.own_group(contents) is not None:
                raise ValueError('other processes hold parts of it; give the manager group="jax"')
            return contents

        def tidy() -> None:
            if ranks.rank is None or ranks.rank.index == 0:
                self._run.note_saved(step)
                self._run.tidy(step, bool(options.durable))

        try:
            saving = save_sequence.run(describe, target, options, afterwards=tidy)
        except BaseException:
            self._run.note_failure()
            raise
        if saving is None:
            saving = Future()
            saving.set_result(None)
        self._saving = saving
        return saving

    def restore(
        self, into: Any, *, step: int | None = None, **options: Unpack[RestoreKeywords]
    ) -> int | None:
        """Restore the newest sound step in place. A damaged one is passed over, with a warning.

        Checksums are compared before anything changes, and a group's ranks share that work.

        Args:
            into: A dict or another state that can change in place, as for `load_state`.
            step: The step to restore, in the place of the newest. Damage to it is an error.
            **options: Those of `load_state`, except those that choose a source.

        Returns:
            The step's number, or None if the run has no step at all.

        Raises:
            FormatError: The run has steps, and none of them is sound.
            FileNotFoundError: It lacks the `step` that was asked for.
            GroupError: A rank failed.
            OSError: The folder cannot be reached.
        """
        ranks = self._ranks
        with ranks.together():
            self.wait()
            if step is not None:
                step = whole_number("step", step, least=0)
            if unknown := sorted(options.keys() - RestoreKeywords.__annotations__.keys()):
                raise TypeError(f"restore takes no {listing(unknown)}")
            if into is None:
                raise TypeError("into is the state to restore; for a new one, see `load_state`")
        ranks.agree({"restores another step than {other}": str(step)})

        def load(catalog: Catalog) -> bool:
            opened = Checkpoint[Any](LoadSession(catalog, ReadOptions.parse("raw")))
            restored = load_state(opened, into, group=self._options.group, **options)
            if restored is not into and not isinstance(into, dict | list):
                raise TypeError(
                    f"a {type(into).__name__} cannot be restored in place; put it in a dict, and "
                    "take it from there afterwards"
                )
            is_part = any(options.get(key) for key in ("select", "exclude", "rename"))
            return options.get("verify", True) and not is_part

        if step is None:
            return self._run.restore_newest(load, ranks)
        self._run.restore(step, load, ranks)
        return step

    def should_stop(self) -> bool:
        """Whether a stop signal has come to any rank. It raises if a background save has failed."""
        saving = self._saving
        has_failed = saving is not None and saving.done() and saving.exception() is not None
        answers = self._ranks.share([self._signals.has_come, has_failed])
        if any(failed for _, failed in answers):
            with self._ranks.together():
                self.wait()
        return any(has_come for has_come, _ in answers)

    def wait(self) -> None:
        """Wait for the save that is under way, and raise its error if it has failed."""
        saving = self._saving
        if saving is None:
            return
        error = saving.exception()
        self._saving = None
        if error is not None:
            self._run.note_failure()
            raise error

    def steps(self) -> list[int]:
        """The committed steps in ascending order, once the save that is under way has ended."""
        self.wait()
        return self._steps.committed(self._steps.begun())

    def best_step(self) -> int | None:
        """The sound step with the best value of the monitored metric; None if no step has one.

        A step that this manager has not saved or read yet is read once, to check it.
        """
        if self._policy.monitor is None:
            raise ValueError('the best step needs a metric to go by, such as monitor="loss"')
        return self._run.best(self.steps())

    def metrics(self, step: int) -> dict[str, float]:
        """The metrics that were saved with `step`."""
        self.wait()
        with contextlib.closing(self._steps.open(whole_number("step", step, least=0))) as catalog:
            return metrics_in(catalog) or {}

    def path(self, step: int) -> str:
        """The folder of `step`, for `load_state`, `convert` or any call that takes a source."""
        return self._steps.path(whole_number("step", step, least=0))

    def delete(self, step: int) -> None:
        """Remove `step`, if it is there. Other files that were put in its folder stay."""
        self.wait()
        step = whole_number("step", step, least=0)
        self._steps.delete(step)
        self._run.forget(step)
