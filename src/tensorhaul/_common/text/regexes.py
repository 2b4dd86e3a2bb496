"""Many regular expressions, each tried only on the names that have its literal text."""

import re
from collections.abc import Sequence

from tensorhaul._common.text.text_index import Needle, TextIndex

_TOKEN = re.compile(
    r"""(?sx)
    (?P<opaque> \(\?[^:=!<P] | \\[0-9xuUN] )  # flags, comments, and escapes of several characters
    | (?P<repeat> [*+?] | \{[0-9,]*\} )
    | (?P<varying> \[\^?+\]?+(?:\\.|[^\]\\])*\] | \\[a-zA-Z] | [.^$] )
    | (?P<open> \( ) | (?P<close> \) ) | (?P<choice> \| )
    | \\?(?P<literal> . )
    """
)


class RegexIndex(TextIndex):
    def __init__(self, patterns: Sequence[str]) -> None:
        super().__init__([_needles(pattern) for pattern in patterns])


def _needles(pattern: str) -> list[Needle]:
    """The runs of literal text outside all groups; none, if that is in any doubt."""
    runs = [""]
    depth = 0
    for token in _TOKEN.finditer(pattern):
        kind = token.lastgroup
        if kind == "opaque" or (kind in ("choice", "close") and depth == 0):
            return []
        if kind == "literal" and depth == 0:
            runs[-1] += token["literal"]
            continue
        if kind == "repeat":
            runs[-1] = runs[-1][:-1]  # the last character may be absent
        depth += (kind == "open") - (kind == "close")
        runs.append("")
    return [Needle("inside", run) for run in runs if run]


class Substitutions:
    """Replacements that are made in order, each in what those before it left."""

    def __init__(self, rules: Sequence[tuple[re.Pattern[str], str]]) -> None:
        self._rules = rules
        # Flags that were given apart from the text, such as IGNORECASE, change what it matches.
        texts = [regex.pattern if regex.flags == re.UNICODE else "" for regex, _ in rules]
        self._index = RegexIndex(texts)
        self._used: set[int] = set()  # the positions of the rules that have changed a name

    def __call__(self, name: str) -> str:
        to_try = list(reversed(self._index.candidates(name)))
        while to_try:
            number = to_try.pop()
            regex, replacement = self._rules[number]
            changed = regex.sub(replacement, name)
            if changed != name:
                name = changed
                self._used.add(number)
                to_try = [
                    later for later in reversed(self._index.candidates(name)) if later > number
                ]
        return name

    def unused(self) -> list[str]:
        """The patterns of the rules that have changed no name so far."""
        rules = enumerate(self._rules)
        return [regex.pattern for number, (regex, _) in rules if number not in self._used]
