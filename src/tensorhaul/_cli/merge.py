"""`merge`."""

import functools
from typing import Any

import click

import tensorhaul
from tensorhaul._cli import options, writing


@click.command()
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@click.argument("target")
@click.option("--weights", metavar="A,B,...", help="Each checkpoint's share. Equal by default.")
@click.option("--scale", metavar="A,B,...", help="A factor for each adapter, or one for all.")
@writing.writing_options
def merge(
    sources: tuple[str, ...], target: str, weights: str | None, scale: str | None, **flags: Any
) -> None:
    """Average checkpoints, and add LoRA adapters to the result, in bounded memory.

    A SOURCE that has an adapter_config.json or a lora_config.json is an adapter. The first of the
    others gives the config, the tokenizer, the dtypes and the tensors that are not floats.
    """
    call = functools.partial(
        tensorhaul.merge,
        [options.source_of(source) for source in sources],
        weights=_numbers("--weights", weights),
        scale=_numbers("--scale", scale),
    )
    writing.run_and_report(call, target, **flags)


def _numbers(flag: str, text: str | None) -> list[float] | None:
    if text is None:
        return None
    try:
        return [float(number) for number in text.split(",")]
    except ValueError:
        raise ValueError(f"{flag} takes numbers with commas between them, not {text!r}") from None
