"""Wording that messages share. Text from a file is always quoted, so it stays text."""

import difflib
import inspect
import itertools
import os
import warnings
from collections.abc import Collection, Iterable

_PACKAGE = os.path.dirname(__file__) + os.sep


class NoMatchError(KeyError, ValueError):
    """A name or pattern finds no tensor: both a missing key and a bad argument."""

    def __str__(self) -> str:
        return str(self.args[0])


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


def near(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the closest of `known`, or nothing."""
    if not isinstance(name, str):
        return ""
    # difflib is slow, so a huge checkpoint is narrowed to names that share the most parts.
    parts = set(name.split("."))
    likely = sorted(known, key=lambda other: -len(parts.intersection(other.split("."))))[:500]
    close = difflib.get_close_matches(name[:200], [c for c in likely if len(c) < 400], 3, 0.5)
    close = close or [other for other in likely if name and name in other][:3]
    return f" Did you mean {listing(close)}?" if close else ""


def unknown_name(name: object, known: Iterable[str], source: str) -> NoMatchError:
    return NoMatchError(f"{printable(source)} has no tensor {quote(name)}.{near(name, known)}")


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Warn at the line of the user's code that called into the package."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
