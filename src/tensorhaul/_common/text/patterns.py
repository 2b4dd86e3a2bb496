"""Names and globs: `select=`, and the options that take `{pattern: value}`."""

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Generic, TypeVar

from tensorhaul._common.text.errors import NoMatchError, NoMatchWarning
from tensorhaul._common.text.messages import Advice, near, option, printable, quote, warn
from tensorhaul._common.text.text_index import Needle, TextIndex

T = TypeVar("T")
Select = str | Iterable[str] | Callable[[str], object] | None
_GLOB = re.compile(r"[*?\[]")
_WILD = re.compile(r"\[!?\]?[^\]]*\]|[*?\[]")  # it may take in too much, but never too little


class Globs:
    """Finds the globs that match a name. Each is tried only on names that have its literal text."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._regexes = [re.compile(fnmatch.translate(pattern)) for pattern in patterns]
        self._index = TextIndex([_needles(pattern) for pattern in patterns])

    def matching(self, name: str) -> list[int]:
        """The positions of the patterns that match."""
        candidates = self._index.candidates(name)
        return [number for number in candidates if self._regexes[number].match(name)]


def _needles(pattern: str) -> list[Needle]:
    first, *rest = _WILD.split(pattern)
    needles = [Needle("start", first)]
    needles += [Needle("inside", text) for text in rest[:-1]]
    needles += [Needle("end", text) for text in rest[-1:]]
    return [needle for needle in needles if needle.text]


class Rule(Generic[T]):
    """One value for every tensor, or one by name: an exact name wins, then the first glob."""

    def __init__(self, name: str, spec: object, parse: Callable[[object], T]) -> None:
        self._option = name
        self.exact: dict[str, T] = {}
        self._patterns: list[str] = []
        if spec is not None and isinstance(spec, Mapping):
            for pattern, value in spec.items():
                if not isinstance(pattern, str):
                    raise TypeError(f"{name}'s keys are names or globs, not {quote(pattern)}")
                self.exact[pattern] = parse(value)
            self._patterns = list(filter(_GLOB.search, self.exact))
            spec = None
        self._globs = Globs(self._patterns) if self._patterns else None
        self.default = parse(spec)
        self.is_set = self.default is not None or any(v is not None for v in self.exact.values())

    def __call__(self, name: str) -> T:
        if name in self.exact:
            return self.exact[name]
        if self._globs is not None and (found := self._globs.matching(name)):
            return self.exact[self._patterns[min(found)]]
        return self.default

    def warn_of_idle_patterns(self, names: Collection[str], source: str) -> None:
        """Say so if one of its patterns matches none of the names."""
        used = {"*", *(pattern for pattern in self.exact if pattern in names)}
        for name in names:
            if self._globs is None or len(used) > len(self.exact):
                break
            used.update(self._patterns[number] for number in self._globs.matching(name))
        unmatched = [pattern for pattern in self.exact if pattern not in used]
        if unmatched:
            cause = f" {quote(unmatched[0])} matches no tensor.{near(unmatched[0], names)}"
            warn(f"{printable(source)}: " + option(self._option) + cause, NoMatchWarning)


def settled(select: Select, name: str = "select") -> Select:
    """An option that picks names, checked, and safe to use more than once."""
    if select is None or callable(select):
        return select
    patterns = [select] if isinstance(select, str | bytes) else select
    if isinstance(patterns, Iterable):
        patterns = list(patterns)
        if all(isinstance(pattern, str) for pattern in patterns):
            return patterns
    raise TypeError(f"{name} is a glob, a list of names or globs, or a function of the name")


def selected(
    select: Select, names: Collection[str], source: str, name: str = "select", kind: str = "tensor"
) -> list[str]:
    """The names that an option picks, in their order. It is an error if it picks none."""
    if select is None:
        return list(names)
    chosen = _picked(select, names, source, name, kind)
    if not chosen:
        raise NoMatchError(option(name) + f" matches no {kind} of {printable(source)}")
    return [own for own in names if own in chosen]


def excluded(exclude: Select, names: Collection[str], source: str) -> set[str]:
    return set() if exclude is None else _picked(exclude, names, source, "exclude", "tensor")


def _picked(
    picker: Iterable[str] | Callable[[str], object],
    names: Collection[str],
    source: str,
    name: str,
    kind: str,
) -> set[str]:
    if callable(picker):
        return set(filter(picker, names))
    chosen, unmatched = matches(picker, names)
    if unmatched:
        pattern = quote(unmatched[0])
        message = Advice(
            f"{printable(source)} has no {kind} that matches {pattern}.",
            f"{printable(source)}: --{name} {pattern} matches no {kind}.",
        )
        raise NoMatchError(message + near(unmatched[0], names))
    return chosen


def matches(patterns: Iterable[str], names: Collection[str]) -> tuple[set[str], list[str]]:
    """The names that any name or glob picks, and the patterns that pick none."""
    patterns = list(patterns)
    chosen = {pattern for pattern in patterns if pattern in names}
    others = [pattern for pattern in patterns if pattern not in chosen]
    globs = Globs(others)
    used = set()
    for name in names if others else ():
        if found := globs.matching(name):
            chosen.add(name)
            used.update(found)
    return chosen, [pattern for number, pattern in enumerate(others) if number not in used]
