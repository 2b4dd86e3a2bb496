"""`rename=`, and the search for one that would make two sets of names fit."""

import collections
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from tensorhaul._common.text.messages import check_text, option, printable, quote
from tensorhaul._common.text.regexes import Substitutions

Rename = Mapping[str, str] | Callable[[str], str | None] | None
Renamer = Callable[[str], str | None]
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "module")


def renamer(rename: object) -> Renamer | None:
    if rename is None or callable(rename):
        return rename
    if not isinstance(rename, Mapping):
        raise TypeError("rename maps regular expressions to replacements, or is a function")
    return in_order(list(rename.items()))


def in_order(rules: Sequence[tuple[str, str]]) -> Substitutions:
    compiled = []
    for old, new in rules:
        try:
            pattern = re.compile(old)
            pattern.sub(new, "")  # checks the replacement
        except (re.error, IndexError, OverflowError, TypeError) as error:
            cause = f" {quote(old)} is not a valid rule: {error}"
            raise ValueError(option("rename") + cause) from None
        compiled.append((pattern, new))

    return Substitutions(compiled)


def renamed(names: Iterable[str], rename: Renamer | None, source: str) -> dict[str, str]:
    """Each new name, with the stored one."""
    result: dict[str, str] = {}
    for name in names:
        new = name if rename is None else rename(name)
        if new is None:
            continue
        check_text(new, f"the new name of {quote(name)}")
        if result.setdefault(new, name) != name:
            raise ValueError(
                f"{printable(source)}: {quote(result[new])} and {quote(name)} would both be named "
                f"{quote(new)}, a duplicate; narrow the rule, or select only one of them"
            )
    return result


def suggestion(stored: Collection[str], wanted: Collection[str], missing: Sequence[str]) -> str:
    """The options that would make more of the names fit, as they are typed; or nothing."""
    wanted_names = set(wanted)
    fitting = [name for name in stored if name in wanted_names]
    unfitting = [name for name in stored if name not in wanted_names]
    best = ""
    most_fitting = len(fitting)
    for pattern, new in _likely_rules(fitting, unfitting, missing):
        replacement = new.replace("\\", "\\\\")  # so that it is taken literally
        names = [re.sub(pattern, replacement, name) for name in stored]
        count = len(wanted_names.intersection(names))
        if count <= most_fitting or len(set(names)) < len(names):
            continue
        most_fitting = count
        best = f"rename={{{_as_typed(pattern)}: {replacement!r}}}"
        # What lies beside the prefix, such as an optimizer, is not the model's.
        prefix = re.fullmatch(r"\^((?:\w+\\\.)+)", pattern)
        leaves_some = any(old == name for old, name in zip(stored, names, strict=True))
        if prefix and leaves_some and not fitting:
            select = prefix[1].replace("\\", "") + "*"
            best = f"select={select!r}, {best}"
    return best


def _likely_rules(
    fitting: Sequence[str], unfitting: Sequence[str], missing: Sequence[str]
) -> list[tuple[str, str]]:
    """Patterns and their literal replacements, which take out a wrapper or change a prefix."""
    rules = [(rf"\.{wrapper}\.", ".") for wrapper in _WRAPPERS]
    for old, new in _likely_prefixes(unfitting, missing):
        # The names that fit already have to stay as they are.
        kept = sorted({name.partition(".")[0] for name in fitting if name.startswith(old)})
        any_kept = "|".join(rf"{re.escape(first)}\b" for first in kept[:8])
        guard = f"(?!{any_kept})" if any_kept else ""
        rules.append((f"^{guard}{re.escape(old)}", new))
    return rules


def _as_typed(pattern: str) -> str:
    if pattern.isprintable() and "'" not in pattern:
        return f"r'{pattern}'"
    return repr(pattern)


def _likely_prefixes(stored: Sequence[str], missing: Sequence[str]) -> list[tuple[str, str]]:
    """What is left of two names in front of their longest common ending, for a sample of them."""
    by_ending: dict[str, str] = {}
    for name in stored:
        for ending in _endings(name):
            by_ending.setdefault(ending, name)
    votes: collections.Counter[tuple[str, str]] = collections.Counter()
    for name in missing[:: len(missing) // 200 + 1]:
        ending = next((ending for ending in _endings(name) if ending in by_ending), "")
        if ending:
            votes[by_ending[ending].removesuffix(ending), name.removesuffix(ending)] += 1
    half_of_sample = min(len(missing), 200) // 2
    likely = []
    for (old, new), count in votes.most_common():
        # One layer's prefix against another's is a guess, and not a wrapper.
        if re.search(r"\b\d+\.", old + new):
            continue
        only_adds_or_removes = not (old and new)
        if only_adds_or_removes or count > half_of_sample:
            likely.append((old, new))
    return likely[:5]


def _endings(name: str) -> list[str]:
    parts = name.split(".", 16)
    return [".".join(parts[start:]) for start in range(len(parts))]
