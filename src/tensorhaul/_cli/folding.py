"""Folds `diff`'s lines whose names differ only in a layer's or an expert's number."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping

_NUMBER = re.compile(r"(?<![^.])(0|[1-9][0-9]{0,8})(?![^.])")
_VALUES = re.compile(r"(\d+) of (\d+) values differ, by up to (\S+)$")
_FEW = 3  # lines that are clearer as they are


def folded(lines: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """A folded line's counts are sums, and its distance the largest."""
    groups: dict[object, list[str]] = {}
    for name, how in lines.items():
        groups.setdefault((*_NUMBER.split(name)[::2], _VALUES.sub("*", how)), []).append(name)
    for names in groups.values():
        if len(names) <= _FEW:
            yield from ((name, lines[name]) for name in names)
        else:
            yield f"{_pattern(names)} x{len(names)}", _combined([lines[name] for name in names])


def _pattern(names: list[str]) -> str:
    parts = zip(*map(_NUMBER.split, names), strict=True)
    return "".join(_ranges(own) if len(set(own)) > 1 else own[0] for own in parts)


def _ranges(numbers: tuple[str, ...]) -> str:
    ordered = enumerate(sorted(set(map(int, numbers))))
    runs = [list(run) for _, run in itertools.groupby(ordered, lambda pair: pair[1] - pair[0])]
    shown = (f"{run[0][1]}-{run[-1][1]}" if len(run) > 1 else str(run[0][1]) for run in runs)
    return f"[{','.join(shown)}]"


def _combined(hows: list[str]) -> str:
    if not (found := list(filter(None, map(_VALUES.search, hows)))):
        return hows[0]
    differing, total = (sum(int(match[group]) for match in found) for group in (1, 2))
    largest = max((float(match[3]) for match in found), key=lambda gap: (math.isnan(gap), gap))
    return _VALUES.sub(f"{differing} of {total} values differ, by up to {largest:.3g}", hows[0])
