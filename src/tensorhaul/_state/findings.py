"""What a checkpoint and `into` do not have in common, and how the caller is told."""

import contextlib
from collections.abc import Container, Iterator

from tensorhaul._common.text.errors import NoMatchError
from tensorhaul._common.text.messages import listing, near, plural, printable, quote, warn


class Findings:
    def __init__(self, source: str) -> None:
        self._source = printable(source)
        self.missing: list[str] = []
        self.unexpected: list[str] = []
        self.passed_over: list[str] = []  # saved keys beside a missing one, which may be meant
        self.unbuilt: list[str] = []  # a pickle's objects, for which the caller's stay
        self.classless: list[str] = []  # objects that an object held, and now has no example of
        self._of_other_ranks: list[str] = []

    def add_other_ranks(self, path: str, saved_count: int, count: int) -> None:
        self._of_other_ranks.append(
            f"{quote(path)} was kept for one of {saved_count} ranks, and this run has "
            f"{plural(count, 'rank')}, so leave it out of `into`"
        )

    def report(
        self, strict: bool, claimed_elsewhere: Container[str], likely_causes: Iterator[str]
    ) -> None:
        """Raise if `strict`, or else warn. What is `claimed_elsewhere` is not unexpected."""
        if self.unbuilt:
            cause = "are objects that are never built from a file, and keep their present values"
            warn(f"{self._source}: {listing(self.unbuilt)} {cause}", UserWarning)

        unexpected = [name for name in self.unexpected if printable(name) not in claimed_elsewhere]
        faults = []
        if self.missing:
            faults.append(f"it lacks {listing(self.missing)}")
        if unexpected:
            faults.append(f"`into` lacks {listing(unexpected)}")
        if self.classless:
            faults.append(
                f"`into` has no object at {listing(self.classless)} to take the class from, so "
                "plain values would stand in"
            )
        faults += self._of_other_ranks[:3]
        if not faults:
            return

        text = f"{self._source} does not fit `into`: {'; '.join(faults)}."
        if self.missing:
            text += near(self.missing[0], dict.fromkeys(unexpected + self.passed_over))
        if (self.missing or unexpected) and (likely := next(likely_causes, None)):
            text += f" {likely}"
        if strict:
            raise NoMatchError(
                f"{text} Nothing was changed; pass strict=False to restore the rest."
            )
        warn(text, UserWarning)

    def misfit(self, path: str, cause: str, outcome: str = "Nothing was changed.") -> ValueError:
        where = f"{quote(path)} of `into`" if path else "`into`"
        return ValueError(f"{self._source} does not fit {where}: {cause}. {outcome}")

    @contextlib.contextmanager
    def misfits(self, path: str) -> Iterator[None]:
        """Around a check whose ValueError gives only the cause."""
        try:
            yield
        except ValueError as error:
            raise self.misfit(path, str(error)) from None
