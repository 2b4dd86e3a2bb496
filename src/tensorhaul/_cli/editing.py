"""`convert` and `meta`."""

import re
import sys
from typing import Any

import click

import tensorhaul
from tensorhaul._cli import options, output
from tensorhaul._cli.options import chosen, source_of
from tensorhaul._common.messages import plural, printable


def _pairs(option: str, form: str, items: tuple[str, ...]) -> list[tuple[str, str]]:
    if bad := [item for item in items if "=" not in item]:
        raise ValueError(f"{option} takes {form}, not {bad[0]!r}")
    return [(left, right) for left, _, right in (item.partition("=") for item in items)]


def _renamed(names: list[str], rules: list[tuple[str, str]]) -> list[str]:
    for old, new in rules:
        try:
            before, names = names, [re.sub(old, new, name) for name in names]
        except (re.error, IndexError, OverflowError) as error:
            raise ValueError(f"--rename {old!r} is not a valid rule: {error}") from None
        if names == before:
            raise ValueError(f"--rename {old!r} changes no name; `inspect` lists the names")
    return names


@click.command()
@options.source
@click.argument("target")
@click.option("--dtype", help="Cast floats: float16, bfloat16, float32 or float64.")
@click.option("--max-shard-size", help="Split into shards, such as 5GB.")
@options.select
@click.option(
    "--rename",
    multiple=True,
    metavar="OLD=NEW",
    help="Replace a regular expression in names. Repeatable.",
)
@click.option("--dedupe", is_flag=True, help="Store tied tensors once.")
@click.option("--checksums", is_flag=True, help="Store checksums, for verify.")
@click.option("--force", is_flag=True, help="Replace an existing checkpoint.")
@options.format
@click.option("--to", help="The target's format. By default its suffix decides.")
@options.json
def convert(
    source: str,
    target: str,
    dtype: str | None,
    max_shard_size: str | None,
    select: tuple[str, ...],
    rename: tuple[str, ...],
    dedupe: bool,
    checksums: bool,
    force: bool,
    format: Any,
    to: Any,
    json: bool,
) -> None:
    """Change format, dtype, sharding or names, in bounded memory. Metadata is kept.

    TARGET is a file or a folder; - is standard output.
    """
    rules = _pairs("--rename", "OLD=NEW", rename)
    if target == "-" and (json or sys.stdout.isatty()):
        raise ValueError(
            "the target - needs standard output to itself: a pipe or a file, and no --json"
        )
    with tensorhaul.Checkpoint._to_convert(source_of(source), format) as checkpoint:
        names = chosen(checkpoint, select)
        metadata = checkpoint._catalog.implied_metadata | checkpoint.metadata
        pairs = list(zip(_renamed(names, rules), map(checkpoint.slice, names), strict=True))
        tensorhaul.save(
            pairs if select or rules else checkpoint,  # which keeps a state's structure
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


@click.command()
@options.source
@click.argument("key", required=False)
@click.option("--set", "set_", multiple=True, metavar="KEY=VALUE", help="Repeatable.")
@click.option("--delete", multiple=True, metavar="KEY", help="Repeatable.")
@options.format
@options.json
def meta(
    source: str,
    key: str | None,
    set_: tuple[str, ...],
    delete: tuple[str, ...],
    format: Any,
    json: bool,
) -> None:
    """Get, set and delete metadata. A change writes the file anew, and never risks it.

    With KEY, only that key's value is printed.
    """
    changes: dict[str, str | None] = dict.fromkeys(delete)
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
