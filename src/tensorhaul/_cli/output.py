"""Printing. Text from a file is escaped, and never passes through rich's markup."""

import json
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from tensorhaul._common.messages import Advice, for_shell, printable

Cell = str | Text


def complain(kind: str, problem: object) -> None:
    first, *_ = getattr(problem, "args", None) or [None]
    text = first if isinstance(first, Advice) else str(problem) or type(problem).__name__
    if isinstance(problem, OSError) and problem.strerror:
        text = f"{problem.filename}: " + problem.strerror if problem.filename else problem.strerror
    print(f"{kind}: {printable(for_shell(text))}", file=sys.stderr)


def width() -> int:
    """Room for a line; a pipe gets whole names."""
    return Console().width if sys.stdout.isatty() else 10_000


def show(lines: Iterable[Cell]) -> None:
    console, encoding = Console(highlight=False), sys.stdout.encoding or "ascii"
    for line in lines:
        text = line if isinstance(line, str) else line.plain
        if isinstance(line, Text) and sys.stdout.isatty():
            with console.capture() as captured:
                console.print(line, soft_wrap=True, end="")
            text = captured.get()
        print(text.rstrip(" ").encode(encoding, "replace").decode(encoding))


def show_json(report: Any) -> None:
    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [finite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    print(json.dumps(finite(report), indent=2))


def table(rows: Sequence[Sequence[Cell]], right: Sequence[int] = ()) -> list[Text]:
    """Aligned columns under a heading row. The first gives way when the terminal is narrow."""
    cells = [[Text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    sizes = [max(cell_len(cell.plain) for cell in column) for column in zip(*cells, strict=True)]
    sizes[0] = min(sizes[0], max(16, width() - sum(sizes[1:]) - 2 * len(sizes[1:])))
    lines = []
    for row in cells:
        if cell_len(row[0].plain) > sizes[0]:
            half = sizes[0] // 3
            row[0] = row[0][:half] + "…" + row[0][half + 1 - sizes[0] :]
        for number, cell in enumerate(row):
            cell.align("right" if number in right else "left", sizes[number])
        lines.append(Text("  ").join(row))
    lines[0].stylize("bold")
    return lines
