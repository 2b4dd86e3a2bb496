"""Folds `diff`'s lines whose names differ only in a layer's or an expert's number."""

import itertools
import math
import re
import statistics
from collections.abc import Iterator, Mapping

_NUMBER = re.compile(r"(?<![^.])(0|[1-9][0-9]{0,8})(?![^.])")
_VALUES = re.compile(r"\d+ of \d+ values differ.*")
_FEW = 3  # lines that are clearer as they are
_OUTLIER = 4  # times the median of its like

Numbers = Mapping[str, Mapping[str, float]]


def folded(lines: Mapping[str, str], numbers: Numbers) -> Iterator[tuple[str, str]]:
    """In the order of their first lines. A folded line has sums, and the largest distances."""
    groups: dict[object, list[str]] = {}
    for name, how in lines.items():
        groups.setdefault((*_NUMBER.split(name)[::2], _VALUES.sub("*", how)), []).append(name)
    group_of: dict[str, list[str]] = {}
    for names in groups.values():
        alike = _without_outliers(names, numbers)
        if len(alike) > _FEW:
            group_of |= dict.fromkeys(alike, alike)
    for name, how in lines.items():
        alike = group_of.get(name, [name])
        if len(alike) == 1:
            yield name, how
        elif name == alike[0]:
            yield f"{_pattern(alike)} x{len(alike)}", _combined(how, alike, numbers)


def _without_outliers(names: list[str], numbers: Numbers) -> list[str]:
    if names[0] not in numbers:
        return names
    kept = names
    for key in ("largest", "relative", "non_finite_a", "non_finite_b"):
        found = {name: numbers[name][key] for name in names}
        usual = statistics.median_low(math.inf if math.isnan(x) else x for x in found.values())
        if math.isfinite(usual):
            kept = [name for name in kept if found[name] <= _OUTLIER * usual]
    return kept


def _pattern(names: list[str]) -> str:
    parts = zip(*map(_NUMBER.split, names), strict=True)
    return "".join(_ranges(own) if len(set(own)) > 1 else own[0] for own in parts)


def _ranges(numbers: tuple[str, ...]) -> str:
    ordered = enumerate(sorted(set(map(int, numbers))))
    runs = [list(run) for _, run in itertools.groupby(ordered, lambda pair: pair[1] - pair[0])]
    shown = (f"{run[0][1]}-{run[-1][1]}" if len(run) > 1 else str(run[0][1]) for run in runs)
    return f"[{','.join(shown)}]"


def _combined(how: str, names: list[str], numbers: Numbers) -> str:
    if names[0] not in numbers:
        return how
    differing, total = (sum(numbers[name][key] for name in names) for key in ("differing", "total"))
    largest = max((numbers[name]["largest"] for name in names), key=lambda x: (math.isnan(x), x))
    relative = max(numbers[name]["relative"] for name in names)
    values = f"{differing} of {total} values differ, by up to {largest:.3g}"
    return _VALUES.sub(f"{values}; relative norm up to {relative:.3g}", how)
