"""What a manager knows of its run's steps, and what it does about that."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from tensorhaul._calls import loading
from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.text.errors import Error, FormatError, GroupError
from tensorhaul._common.text.messages import printable, quote, warn
from tensorhaul._read.executor import Ranks
from tensorhaul._read.session import ALONE
from tensorhaul._state.retention import Policy
from tensorhaul._state.steps import Steps, is_damage, metrics_in, record_in

T = TypeVar("T")
_MOST_VANISHED = 10  # steps that the run's writer deletes from under a reader, before it gives up


class Run:
    """Methods that take `ranks` are collective. `tidy` is the first rank's, after a commit."""

    def __init__(self, steps: Steps, policy: Policy) -> None:
        self.steps = steps
        self._policy = policy
        self._name = printable(steps.folder.name)
        self._sound: set[int] = set()  # saved by this manager, or read to the end
        self._damaged: set[int] = set()
        self._metrics: dict[int, dict[str, float] | None] = {}  # None if no manager saved it
        self._replaceable: int | None = None  # the step that the caller's state came from
        self._has_leftovers = True  # perhaps

    def forget(self, step: int) -> None:
        self._sound.discard(step)
        self._damaged.discard(step)
        self._metrics.pop(step, None)

    def _opens(self, step: int) -> bool:
        """Read a step's headers anew, and note its metrics."""

        def read() -> None:
            with contextlib.closing(self.steps.open(step)) as catalog:
                self._metrics[step] = metrics_in(catalog)

        try:
            return self._attempt(step, read, ALONE)
        except Error as error:  # as of a later release's file
            warn(f"{self._name}: step {step} cannot be read, so it is kept: {error}")
            return False

    def scores(self, steps: list[int]) -> dict[int, float]:
        """The monitored metric of those that have it, and are not known to be damaged."""
        found = {}
        for step in steps:
            if step not in self._damaged and step not in self._metrics:
                self._opens(step)
            metrics = self._metrics.get(step) or {}
            if step not in self._damaged and self._policy.monitor in metrics:
                found[step] = metrics[str(self._policy.monitor)]
        return found

    def best(self, steps: list[int]) -> int | None:
        """The best that is sound."""
        ranked = self._policy.ranked(self.scores(steps))
        return next((step for step in ranked if self._is_sound(step, ALONE)), None)

    def restore(self, step: int, load: Callable[[Catalog], bool], ranks: Ranks) -> None:
        """`load` restores from an open step, and says whether it checked all of it."""
        with contextlib.ExitStack() as cleanup:
            with ranks.together():
                catalog = cleanup.enter_context(contextlib.closing(self.steps.open(step)))
            record = record_in(catalog)
            if record is not None and record.step != step:
                warn(f"{self._name}: the folder of step {step} holds step {record.step}")
            if load(catalog):
                self._sound.add(step)
        self._damaged.discard(step)
        self._replaceable = step

    def restore_newest(self, load: Callable[[Catalog], bool], ranks: Ranks) -> int | None:
        damaged: list[int] = []
        vanished = 0
        while (step := self._newest_but(damaged, ranks)) is not None:
            if self._attempt(step, functools.partial(self.restore, step, load, ranks), ranks):
                return step
            if step in self._damaged:
                damaged.append(step)
            elif (vanished := vanished + 1) == _MOST_VANISHED:
                raise self.steps.absent(step)
        if damaged:
            raise FormatError(
                f"{self._name}: all of its steps are damaged ({', '.join(map(str, damaged[:8]))}). "
                "Get one of them again; or, to start afresh, delete them or name another folder."
            )
        if doubt := from_first_rank(self.steps.why_there_may_be_none, ranks):
            warn(f"{self._name}: {doubt}; the run starts afresh")
        return None

    def _newest_but(self, passed_over: list[int], ranks: Ranks) -> int | None:
        return from_first_rank(lambda: self.steps.newest(but=passed_over), ranks)

    def check_may_save(self, step: int, ranks: Ranks) -> None:
        """Raise if a restart would not resume from this step, or if it is another run's."""

        def later_steps() -> list[int]:
            first = step + 1 if step == self._replaceable else step
            return self.steps.committed([other for other in self.steps.begun() if other >= first])

        for other in reversed(from_first_rank(later_steps, ranks)):
            if self._is_sound(other, ranks):
                raise ValueError(
                    f"{self._name}: step {step} cannot be saved, since the run already has step "
                    f"{other}. To go on from there, call `restore` first. To roll back, call "
                    f"`delete` for each of `steps()` from {step} on."
                )
            if other == step and other in self._damaged:
                warn(f"{self._name}: the damaged step {step} is replaced by the new one")

    def note_saved(self, step: int) -> None:
        self.forget(step)
        self._sound.add(step)
        self._replaceable = step

    def note_failure(self) -> None:
        self._has_leftovers = True

    def tidy(self, newest: int, is_durable: bool) -> None:
        """Remove what the policy lets go, and what killed saves and deletions left."""
        if is_durable:
            self.steps.make_durable(newest, with_files=False)
        if self._policy.keep_last is None and not self._has_leftovers:
            return
        try:
            self._remove_old(newest, is_durable)
        except OSError as error:
            self._has_leftovers = True
            warn(f"{self._name}: step {newest} is saved, but older ones are not removed: {error}")

    def _remove_old(self, newest: int, is_durable: bool) -> None:
        begun = self.steps.begun()
        committed = self.steps.committed(begun)
        if newest not in committed:
            return
        expired = self._expired([step for step in committed if step <= newest])
        if expired and not is_durable:
            self.steps.make_durable(newest, with_files=True)
        for step in [*expired, *sorted(set(begun) - set(committed))]:
            self.steps.delete(step)
            self.forget(step)
        if self._has_leftovers:
            self.steps.abort_uploads()
            self._has_leftovers = False

    def _expired(self, committed: list[int]) -> list[int]:
        """The steps to delete. They, and those that take their places, are known to be sound."""
        policy = self._policy
        if policy.keep_last is None:
            return []
        scores = self.scores(committed) if policy.keep_best else {}
        counted = {step for step in committed if step not in self._damaged}
        while expired := counted - policy.kept(counted, scores):
            deciding = sorted(expired | policy.contenders(counted, scores), reverse=True)
            unfit = next((step for step in deciding if not self._is_own_and_sound(step)), None)
            if unfit is None:
                break
            counted.remove(unfit)
        if expired and policy.keep_best and not scores:
            warn(
                f"{self._name}: no step has the metric {quote(policy.monitor)}, so none is the best"
            )
        return sorted(expired)

    def _is_own_and_sound(self, step: int) -> bool:
        return self._opens(step) and self._metrics[step] is not None and self._is_sound(step, ALONE)

    def _is_sound(self, step: int, ranks: Ranks) -> bool:
        """It is read to its end, unless that is known."""

        def check() -> None:
            with contextlib.ExitStack() as cleanup:
                with ranks.together():
                    catalog = cleanup.enter_context(contextlib.closing(self.steps.open(step)))
                loading.confirm(catalog, catalog.tensors.values(), ranks, io="auto")

        # The first rank may know more than the others, from tidying.
        is_sound, is_damaged = ranks.share([step in self._sound, step in self._damaged])[0]
        if is_damaged:
            self._damaged.add(step)
        elif is_sound or self._attempt(step, check, ranks):
            self._sound.add(step)
            return True
        return False

    def _attempt(self, step: int, read: Callable[[], object], ranks: Ranks) -> bool:
        """Whether a read of the step succeeds. If it fails for damage, that is noted and told.

        It also gives False for a step that is gone. Any other failure is raised.
        """
        try:
            read()
        except (FormatError, FileNotFoundError, GroupError) as error:
            cause = error.__cause__ if isinstance(error, GroupError) else error
            is_about_files = is_damage(cause) or isinstance(cause, FileNotFoundError)
            # Each rank knows only its own failure, and one that has none abstains.
            votes = ranks.share(None if cause is None else is_about_files)
            if False in votes or True not in votes:
                raise
            if not from_first_rank(lambda: self.steps.exists(step), ranks):
                return False
            if not any(ranks.share(is_damage(cause))):
                raise
            self._sound.discard(step)
            self._damaged.add(step)
            warn(f"{self._name}: step {step} is damaged, so it is passed over, and kept: {error}")
            return False
        return True


def _is_first(ranks: Ranks) -> bool:
    return ranks.rank is None or ranks.rank.index == 0


def from_first_rank(ask: Callable[[], T], ranks: Ranks) -> T:
    """One answer for all, though the storage may show each rank something else."""
    answer: Any = None
    with ranks.together():
        if _is_first(ranks):
            answer = ask()
    shared: T = ranks.share(answer)[0]
    return shared
