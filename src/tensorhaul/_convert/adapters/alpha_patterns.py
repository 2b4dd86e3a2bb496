"""PEFT's `alpha_pattern`."""

import re
from collections.abc import Mapping

from tensorhaul._common.text.regexes import RegexIndex

_DOTTED_NAME = re.compile(r"\^?([\w.-]+)")


class AlphaPatterns:
    """A module takes the alpha of the first regular expression that matches the end of its path.

    There may be one for each module, so they are looked up and not tried in turn. Most are dotted
    names, in which a dot matches any character. Those are filed by their length and their dots.
    """

    def __init__(self, alphas: Mapping[str, float], default: float) -> None:
        self._alphas = alphas
        self._default = default
        self._positions = {key: position for position, key in enumerate(alphas)}
        self._names: set[str] = set()
        self._dots: dict[int, set[tuple[int, ...]]] = {}
        self._regexes: list[tuple[str, re.Pattern[str]]] = []
        for key in alphas:
            if dotted := _DOTTED_NAME.fullmatch(key):
                name = dotted[1]
                dots = tuple(place for place, character in enumerate(name) if character == ".")
                self._dots.setdefault(len(name), set()).add(dots)
                self._names.add(key)
            else:
                self._regexes.append((key, re.compile(rf"(.*\.)?({key})$")))
        self._index = RegexIndex([key for key, _ in self._regexes])

    def of(self, module: str) -> float:
        keys = self._matching_names(module)
        for number in self._index.candidates(module):
            key, regex = self._regexes[number]
            if regex.match(module):
                keys.append(key)
                break
        # With no match, PEFT still looks the path itself up.
        first = min(keys, key=self._positions.__getitem__, default=module)
        return self._alphas.get(first, self._default)

    def _matching_names(self, module: str) -> list[str]:
        keys = []
        parts = module.split(".")
        for start in range(len(parts)):
            ending = ".".join(parts[start:])
            for dots in self._dots.get(len(ending), ()):
                characters = list(ending)
                for place in dots:
                    characters[place] = "."
                key = "".join(characters)
                keys += [key, f"^{key}"] if start == 0 else [key]
        return [key for key in keys if key in self._names]
