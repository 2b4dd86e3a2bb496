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
            (pattern := re.compile(old)).sub(new, "")
        except (re.error, IndexError, OverflowError, TypeError) as error:
            cause = f" {quote(old)} is not a valid rule: {error}"
            raise ValueError(option("rename") + cause) from None
        compiled.append((pattern, new))

    return Substitutions(compiled)


def renamed(names: Iterable[str], rename: Renamer | None, source: str) -> dict[str, str]:
    """Each new name, with the stored one."""
    result: dict[str, str] = {}
    for name in names:
        if (new := name if rename is None else rename(name)) is None:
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
    known, fitting = set(wanted), [name for name in stored if name in wanted]
    others = [name for name in stored if name not in known]
    rules = [(rf"\.{wrapper}\.", ".") for wrapper in _WRAPPERS]
    for old, new in _likely_prefixes(others, missing):
        kept = sorted({name.partition(".")[0] for name in fitting if name.startswith(old)})
        guard = "|".join(rf"{re.escape(first)}\b" for first in kept[:8])
        rules.append(("^" + (f"(?!{guard})" if guard else "") + re.escape(old), new))
    best, most = "", len(fitting)
    for pattern, new in rules:
        names = [re.sub(pattern, lambda _, new=new: new, name) for name in stored]  # type: ignore[misc]
        if (count := len(known.intersection(names))) > most and len(set(names)) == len(names):
            shown = (
                f"r'{pattern}'" if pattern.isprintable() and "'" not in pattern else repr(pattern)
            )
            best, most = f"rename={{{shown}: {new.replace(chr(92), chr(92) * 2)!r}}}", count
            # What lies beside the prefix, such as an optimizer, is not the model's.
            prefix = re.fullmatch(r"\^((?:\w+\\\.)+)", pattern)
            is_rest_foreign = not fitting and any(
                a == b for a, b in zip(names, stored, strict=True)
            )
            if prefix and is_rest_foreign:
                best = f"select={prefix[1].replace(chr(92), '') + '*'!r}, {best}"
    return best


def _likely_prefixes(stored: Sequence[str], missing: Sequence[str]) -> list[tuple[str, str]]:
    """What is left of two names in front of their longest common ending, for a sample of them."""
    by_ending: dict[str, str] = {}
    for name in stored:
        for ending in _endings(name):
            by_ending.setdefault(ending, name)
    votes: collections.Counter[tuple[str, str]] = collections.Counter()
    for name in missing[:: len(missing) // 200 + 1]:
        if ending := next((ending for ending in _endings(name) if ending in by_ending), ""):
            votes[by_ending[ending].removesuffix(ending), name.removesuffix(ending)] += 1
    # One layer's prefix against another's is a guess, and not a wrapper.
    plain = [pair for pair, _ in votes.most_common() if not re.search(r"\b\d+\.", "".join(pair))]
    return [pair for pair in plain if not all(pair) or votes[pair] > len(missing[:200]) // 2][:5]


def _endings(name: str) -> list[str]:
    parts = name.split(".", 16)
    return [".".join(parts[start:]) for start in range(len(parts))]
