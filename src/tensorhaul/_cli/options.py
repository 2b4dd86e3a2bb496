"""Arguments that several commands take."""

import os
import re
import sys
from collections.abc import Collection, Iterable
from typing import Annotated, Any

import typer

from tensorhaul import TensorInfo
from tensorhaul._rules import matches

Source = Annotated[
    str, typer.Argument(help="A file, folder, shard index or URL; - is standard input.")
]
Format = Annotated[
    str | None,
    typer.Option(help="safetensors, torch, pdparams or pdiparams. By default the suffix decides."),
]
Select = Annotated[
    list[str] | None, typer.Option(help="Only names that match this glob. Repeatable.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


def source_of(argument: str) -> Any:
    return sys.stdin.buffer if argument == "-" else argument


def chosen(names: Collection[str], patterns: list[str] | None) -> list[str]:
    found, unmatched = matches(patterns or (), names)
    if unmatched:
        raise ValueError(f"--select {unmatched[0]!r} matches no tensor; `inspect` lists the names")
    return [name for name in names if not patterns or name in found]


def files_of(infos: Iterable[TensorInfo]) -> list[str]:
    """Without the numbers that stand for a file's decoded parts."""
    found = dict.fromkeys(info.file for info in infos)
    return list(dict.fromkeys(f if os.path.exists(f) else re.sub(r"#\d+$", "", f) for f in found))
