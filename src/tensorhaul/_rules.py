"""Names and globs: `select=`, and the options that take `{pattern: value}`."""

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Generic, TypeVar

from tensorhaul._text import NoMatchError, near, printable, quote

T = TypeVar("T")
Select = str | Iterable[str] | Callable[[str], object] | None
_GLOB = re.compile(r"[*?\[]")


class Rule(Generic[T]):
    """One value for every tensor, or one by name: an exact name wins, then the first glob."""

    def __init__(self, option: str, spec: object, parse: Callable[[object], T]) -> None:
        self.exact: dict[str, T] = {}
        self._globs: list[tuple[Callable[[str], object], T]] = []
        if spec is not None and isinstance(spec, Mapping):
            for pattern, value in spec.items():
                if not isinstance(pattern, str):
                    raise TypeError(f"{option}'s keys are names or globs, not {quote(pattern)}")
                self.exact[pattern] = parse(value)
                if _GLOB.search(pattern):
                    self._globs.append((_matcher(pattern), self.exact[pattern]))
            spec = None
        self.default = parse(spec)

    def __call__(self, name: str) -> T:
        if name in self.exact:
            return self.exact[name]
        for matches, value in self._globs:
            if matches(name):
                return value
        return self.default


def _matcher(pattern: str) -> Callable[[str], object]:
    return re.compile(fnmatch.translate(pattern)).match


def settled(select: Select) -> Select:
    """`select`, checked, and safe to use more than once."""
    if select is None or callable(select):
        return select
    patterns = [select] if isinstance(select, str | bytes) else select
    if isinstance(patterns, Iterable):
        patterns = list(patterns)
        if all(isinstance(pattern, str) for pattern in patterns):
            return patterns
    raise TypeError("select is a glob, a list of names or globs, or a function of the name")


def selected(select: Select, names: Collection[str], source: str) -> list[str]:
    """The chosen names, in the order of `names`."""
    if select is None:
        return list(names)
    chosen: set[str] = set()
    if callable(select):
        chosen.update(filter(select, names))
    else:
        for pattern in select:
            if pattern in names:
                chosen.add(pattern)
                continue
            found = list(filter(_matcher(pattern), names))
            if not found:
                raise NoMatchError(
                    f"{printable(source)} has no tensor that matches {quote(pattern)}."
                    f"{near(pattern, names)}"
                )
            chosen.update(found)
    if not chosen:
        raise NoMatchError(f"select matches no tensor of {printable(source)}")
    return [name for name in names if name in chosen]
