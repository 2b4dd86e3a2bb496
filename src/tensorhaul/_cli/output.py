"""Printing. Text from a file is escaped before it gets here, so only our own styles are codes."""

import json
import math
import os
import re
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import click

from tensorhaul._common.text.messages import Advice, for_shell, printable


def complain(kind: str, problem: object) -> None:
    first, *_ = getattr(problem, "args", None) or [None]
    text = first if isinstance(first, Advice) else str(problem) or type(problem).__name__
    if isinstance(problem, OSError) and problem.strerror:
        text = f"{problem.filename}: " + problem.strerror if problem.filename else problem.strerror
    print(f"{kind}: {printable(for_shell(text))}", file=sys.stderr)


def width() -> int:
    """Room for a line; a pipe gets whole names."""
    if not sys.stdout.isatty():
        return 10_000
    import shutil

    return shutil.get_terminal_size().columns


def show(lines: Iterable[str]) -> None:
    encoding = sys.stdout.encoding or "ascii"
    styled = (
        sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    )
    for line in lines:
        text = line if styled else click.unstyle(line)
        click.echo(text.rstrip(" ").encode(encoding, "replace").decode(encoding), color=styled)


def show_json(report: Any) -> None:
    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [finite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    print(json.dumps(finite(report), indent=2))


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> list[str]:
    """Aligned columns under a heading row. A name that is too long gets lines of its own."""
    sizes = [max(map(columns, column)) for column in zip(*rows, strict=True)]
    room = max(4, width() - sum(sizes[1:]) - 2 * len(sizes[1:]))
    sizes[0] = max(size for row in rows if (size := columns(row[0])) <= room)
    lines = []
    for first, *rest in rows:
        if columns(first) > room:
            lines += wrapped(first)
            first = ""
        cells = []
        for number, (cell, size) in enumerate(zip((first, *rest), sizes, strict=True)):
            padding = " " * (size - columns(cell))
            cells.append(padding + cell if number in right else cell + padding)
        lines.append("  ".join(cells).rstrip(" "))
    return [click.style(lines[0], bold=True), *lines[1:]]


def bar(share: float, length: int) -> str:
    """A bar for a share of the whole, which would be `length` characters long."""
    eighths = round(8 * length * share)
    return "█" * (eighths // 8) + " ▏▎▍▌▋▊▉"[eighths % 8].strip()


def wrapped(text: str) -> list[str]:
    """Breaks between words; in one longer than a line, between numbers and other characters."""
    lines = [""]
    room = width()
    if columns(text) <= room:
        return [text]
    for word in re.findall(r" *\S+(?: [kMGT]?B\b| s$)?", text):
        for piece in [word] if columns(word) <= room - 4 else re.findall(r"\d{1,20}|.", word):
            if columns(lines[-1] + piece) > room:
                lines.append("    " + piece.lstrip(" "))
            else:
                lines[-1] += piece
    return lines


def columns(text: str) -> int:
    """Its width on a terminal."""
    plain = click.unstyle(text)
    if plain.isascii():
        return len(plain)
    visible = (character for character in plain if not unicodedata.combining(character))
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in visible)
