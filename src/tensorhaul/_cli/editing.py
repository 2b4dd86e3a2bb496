"""`convert` and `meta`."""

import re
import sys
from typing import Annotated

import typer

import tensorhaul
from tensorhaul._cli import output
from tensorhaul._cli.options import Format, FormatText, Json, Select, Source, chosen, source_of
from tensorhaul._common.messages import plural, printable


def _pairs(option: str, form: str, items: list[str] | None) -> list[tuple[str, str]]:
    if bad := [item for item in items or () if "=" not in item]:
        raise ValueError(f"{option} takes {form}, not {bad[0]!r}")
    return [(left, right) for left, _, right in (item.partition("=") for item in items or ())]


def _renamed(names: list[str], rules: list[tuple[str, str]]) -> list[str]:
    for old, new in rules:
        try:
            before, names = names, [re.sub(old, new, name) for name in names]
        except (re.error, IndexError, OverflowError) as error:
            raise ValueError(f"--rename {old!r} is not a valid rule: {error}") from None
        if names == before:
            raise ValueError(f"--rename {old!r} changes no name; `inspect` lists the names")
    return names


def convert(
    source: Source,
    target: Annotated[str, typer.Argument(help="A file or folder; - is standard output.")],
    dtype: Annotated[
        str | None, typer.Option(help="Cast floats: float16, bfloat16, float32 or float64.")
    ] = None,
    max_shard_size: Annotated[
        str | None, typer.Option(help="Split into shards, such as 5GB.")
    ] = None,
    select: Select = None,
    rename: Annotated[
        list[str] | None,
        typer.Option(metavar="OLD=NEW", help="Replace a regular expression in names. Repeatable."),
    ] = None,
    dedupe: Annotated[bool, typer.Option("--dedupe", help="Store tied tensors once.")] = False,
    checksums: Annotated[
        bool, typer.Option("--checksums", help="Store checksums, for verify.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing checkpoint.")] = False,
    format: Format = None,
    to: Annotated[
        FormatText, typer.Option(help="The target's format. By default its suffix decides.")
    ] = None,
    json: Json = False,
) -> None:
    """Change format, dtype, sharding or names, in bounded memory. Metadata is kept."""
    rules = _pairs("--rename", "OLD=NEW", rename)
    if target == "-" and (json or sys.stdout.isatty()):
        raise ValueError(
            "the target - needs standard output to itself: a pipe or a file, and no --json"
        )
    with tensorhaul.open(source_of(source), "raw", format=format) as checkpoint:
        names = chosen(checkpoint, select)
        metadata = checkpoint._catalog.implied_metadata | checkpoint.metadata
        tensorhaul.save(
            list(zip(_renamed(names, rules), map(checkpoint.slice, names), strict=True)),
            sys.stdout.buffer if target == "-" else target,
            metadata=metadata,
            dtype=dtype,
            max_shard_size=max_shard_size,
            dedupe=dedupe,
            checksums=checksums,
            overwrite=force,
            format=to,
            progress=True,
        )
    if json:
        output.show_json({"target": target, "tensors": len(names)})
    elif target != "-":
        output.show([f"Wrote {plural(len(names), 'tensor')} to {printable(target)}"])


def meta(
    source: Source,
    key: Annotated[str | None, typer.Argument(help="Print only this key's value.")] = None,
    set_: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Repeatable.")
    ] = None,
    delete: Annotated[list[str] | None, typer.Option(metavar="KEY", help="Repeatable.")] = None,
    format: Format = None,
    json: Json = False,
) -> None:
    """Get, set and delete metadata. A change writes the file anew, and never risks it."""
    changes: dict[str, str | None] = dict.fromkeys(delete or ())
    changes.update(_pairs("--set", "KEY=VALUE", set_))
    if changes:
        tensorhaul.update_metadata(source, changes, format=format)
    with tensorhaul.open(source_of(source), format=format) as checkpoint:
        metadata = checkpoint.metadata
    if key is not None and key not in metadata:
        raise ValueError(f"there is no metadata key {key!r}; the keys are {list(metadata)[:20]}")
    if json:
        output.show_json(metadata if key is None else metadata[key])
    elif key is None:
        output.show(f"{printable(name)}: {printable(value)}" for name, value in metadata.items())
    else:
        output.show([printable(metadata[key])])
