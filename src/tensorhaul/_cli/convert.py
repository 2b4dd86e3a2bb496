"""`convert`."""

import functools
from typing import Any

import click

import tensorhaul
from tensorhaul._cli import options, writing


@click.command()
@options.source
@click.argument("target")
@writing.writing_options
def convert(source: str, target: str, **flags: Any) -> None:
    """Change format, dtype, sharding or names, in bounded memory. Metadata is kept.

    TARGET is a file or a folder; - is standard output. From a folder to a folder, the config,
    tokenizer and other side files come along. --select and --exclude see the stored names, and
    --dtype and --transpose the new ones.
    """
    call = functools.partial(tensorhaul.convert, options.source_of(source))
    writing.run_and_report(call, target, **flags)
