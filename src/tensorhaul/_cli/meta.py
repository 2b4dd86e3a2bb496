"""`meta`."""

from typing import Any

import click

import tensorhaul
from tensorhaul._cli import options, output
from tensorhaul._cli.options import pairs, source_of
from tensorhaul._common.text.messages import printable


@click.command()
@options.source
@click.argument("key", required=False)
@click.option("--set", "set_", multiple=True, metavar="KEY=VALUE", help="Repeatable.")
@click.option("--delete", multiple=True, metavar="KEY", help="Repeatable.")
@options.format
@options.storage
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
    changes.update(pairs("--set", "KEY=VALUE", set_))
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
