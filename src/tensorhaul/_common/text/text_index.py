"""Narrows many patterns to the few that could match a name, at a cost that hardly grows."""

import collections
import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

_FEW = 8  # patterns, which are quicker to try than to look up


class Needle(NamedTuple):
    """Text that every match of a pattern has, and where in the name."""

    place: Literal["start", "inside", "end"]
    text: str


class TextIndex:
    """Each pattern is filed under that one of its needles which the fewest others have."""

    def __init__(self, needles: Sequence[Sequence[Needle]]) -> None:
        """`needles` has those of each pattern."""
        self._always: list[int] = []
        # By where the text lies and its length, and then by the text.
        self._filed: dict[tuple[str, int], dict[str, list[int]]] = {}
        counts = collections.Counter(itertools.chain.from_iterable(needles))
        for number, its_needles in enumerate(needles):
            if its_needles and len(needles) > _FEW:
                place, text = min(
                    its_needles, key=lambda needle: (counts[needle], -len(needle.text))
                )
                self._filed.setdefault((place, len(text)), {}).setdefault(text, []).append(number)
            else:
                self._always.append(number)

    def candidates(self, name: str) -> Sequence[int]:
        """The positions of the patterns that could match, in order."""
        if not self._filed:
            return self._always
        found = set(self._always)
        for (place, length), filed in self._filed.items():
            last = max(0, len(name) - length)
            for start in {"start": (0,), "end": (last,)}.get(place) or range(last + 1):
                if numbers := filed.get(name[start : start + length]):
                    found.update(numbers)
        return sorted(found)
