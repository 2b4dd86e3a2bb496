"""Wording that messages share. Text from a file is always quoted, so it stays text."""

import contextlib
import inspect
import itertools
import numbers
import os
import re
import warnings
from collections.abc import Collection, Iterable, Sequence

from tensorhaul._common.text.errors import NoMatchError

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_NOT_THE_CALLER = (_PACKAGE + os.sep, contextlib.__file__)


class Advice(str):
    """Text that names options of the Python API. `for_shell` has them as flags instead.

    Join it to other text with `+`; an f-string keeps only the Python spelling.
    """

    for_shell: str

    def __new__(cls, text: str, for_shell: str = "") -> "Advice":
        advice = super().__new__(cls, text)
        advice.for_shell = for_shell
        return advice

    def __add__(self, other: str) -> "Advice":
        return Advice(f"{self}{other}", self.for_shell + for_shell(other))

    def __radd__(self, other: str) -> "Advice":
        return Advice(f"{other}{self}", other + self.for_shell)


def for_shell(text: str) -> str:
    return text.for_shell if isinstance(text, Advice) else text


def option(name: str, value: str | None = None, flag: str = "") -> Advice:
    """An option, with a value or without. `flag` is needed where the command's name differs."""
    flag = flag or "--" + name.replace("_", "-")
    if value is None:
        return Advice(name, flag)
    return Advice(f'{name}="{value}"', f"{flag} {value}")


def quote(text: object, limit: int = 200) -> str:
    shown = repr(text[: limit + 1] if isinstance(text, str | bytes) else text)
    return shown if len(shown) <= limit else f"{shown[:limit]}..."


def printable(text: str) -> str:
    """`text` with its control characters spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def listing(names: Collection[str], limit: int = 8) -> str:
    shown = ", ".join(quote(name) for name in itertools.islice(names, limit))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def amount(value: float, units: Sequence[str] = ("B", "kB", "MB", "GB", "TB")) -> str:
    power = 0
    while value >= 999.95 and power + 1 < len(units):
        value /= 1000
        power += 1
    decimals = 1 if power else 0
    return f"{value:.{decimals}f} {units[power]}".rstrip()


def count(value: int) -> str:
    return amount(value, ("", "K", "M", "B", "T"))


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def near(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the closest of `known`, or nothing."""
    if not isinstance(name, str):
        return ""
    import difflib

    # difflib is slow, so a huge checkpoint is narrowed to names that share the most parts.
    parts = set(name.split("."))
    likely = sorted(known, key=lambda other: -len(parts.intersection(other.split("."))))[:500]
    short_enough = [other for other in likely if len(other) < 400]
    close = difflib.get_close_matches(name[:200], short_enough, n=3, cutoff=0.5)
    close = close or [other for other in likely if name and name in other][:3]
    return f" Did you mean {listing(close)}?" if close else ""


def unknown_name(name: object, known: Iterable[str], source: str) -> NoMatchError:
    return NoMatchError(f"{printable(source)} has no tensor {quote(name)}.{near(name, known)}")


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Warn at the line of the user's code that called into the package."""
    frame = inspect.currentframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_NOT_THE_CALLER):
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)


def parse_size(size: object, name: str) -> int:
    """Bytes in a number, or in text such as "5GB" (powers of 1000) or "1GiB" (of 1024)."""
    if isinstance(size, str):
        match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", size.lower())
        if match is None:
            raise ValueError(
                option(name) + f' is a size such as "5GB" or "512MiB", not {quote(size)}'
            )
        import fractions

        number, prefix, is_binary = match.groups()
        base = 1024 if is_binary else 1000
        power = "kmgt".index(prefix) + 1 if prefix else 0
        nbytes = int(fractions.Fraction(number) * base**power)
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        nbytes = int(size)  # type: ignore[call-overload]
    else:
        raise TypeError(f'{name} is a number of bytes or text such as "5GB", not {quote(size)}')
    if nbytes <= 0:
        raise ValueError(option(name) + f" must be at least one byte, not {quote(size)}")
    return nbytes


def check_text(text: object, what: str) -> None:
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a string, not {type(text).__name__}: {quote(text)}")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError(f"{what} is not valid Unicode: {quote(text)}") from None
