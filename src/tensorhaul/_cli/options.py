"""Arguments that several commands take."""

import sys
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorhaul import TensorInfo
from tensorhaul._common.patterns import matches

if TYPE_CHECKING:
    FormatText = Any
else:
    FormatText = str | None  # the library checks it

Source = Annotated[
    str, typer.Argument(help="A file, folder, shard index or URL; - is standard input.")
]
Format = Annotated[
    FormatText,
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
    return list(dict.fromkeys(info.file for info in infos))
