"""Arguments that several commands take."""

import contextlib
import re
import sys
from collections.abc import Iterable
from typing import Any

import click

from tensorhaul import TensorInfo
from tensorhaul._common.text.renaming import in_order
from tensorhaul._storage.urls import with_options

source = click.argument("source")
format = click.option(
    "--format", help="safetensors, gguf, torch, pdparams or pdiparams. By default, by content."
)


def none_if_empty(context: click.Context, _: object, items: tuple[str, ...]) -> object:
    return items or None


def _as_renaming(context: click.Context, _: object, items: tuple[str, ...]) -> object:
    """Not a dict, since one pattern may be given twice."""
    return in_order([_rule(text) for text in items]) if items else None


def _rule(text: str) -> tuple[str, str]:
    """OLD ends at the first "=" that leaves it whole, since a lookahead has one of its own."""
    for position, character in enumerate(text):
        if character == "=":
            with contextlib.suppress(re.error, OverflowError):
                re.compile(text[:position])
                return text[:position], text[position + 1 :]
    return pairs("--rename", "OLD=NEW", [text])[0]


select = click.option(
    "--select",
    multiple=True,
    callback=none_if_empty,
    help="Only names that match this glob. Repeatable.",
)
exclude = click.option(
    "--exclude",
    multiple=True,
    callback=none_if_empty,
    help="Leave out names that match this glob. Repeatable.",
)
rename = click.option(
    "--rename",
    multiple=True,
    metavar="OLD=NEW",
    callback=_as_renaming,
    help="Replace a regular expression in names. Repeatable.",
)
variant = click.option("--variant", help="Such as fp16: read that variant, if there is one.")
dequantize = click.option(
    "--dequantize/--no-dequantize",
    default=None,
    help="Take quantised weights as their values. By default, only GGUF's.",
)
json = click.option("--json", is_flag=True, help="Print the report as JSON.")


def _keep_storage_options(context: click.Context, _: object, items: tuple[str, ...]) -> None:
    found: dict[str, Any] = {}
    if not all("=" in item for item in items):  # the text may be a key, so it is not shown
        raise ValueError("--storage-option takes KEY=VALUE")
    for name, value in pairs("--storage-option", "KEY=VALUE", items):
        start, slash, key = name.rpartition("/")
        (found.setdefault(start + slash, {}) if slash else found)[key] = value
    context.meta[__name__] = found


storage = click.option(
    "--storage-option",
    multiple=True,
    metavar="KEY=VALUE",
    expose_value=False,
    callback=_keep_storage_options,
    help="For URLs, such as region=eu-west-1; for one bucket, s3://name/profile=work. Repeatable.",
)


def source_of(argument: str) -> Any:
    return sys.stdin.buffer if argument == "-" else located(argument)


def located(argument: str) -> str:
    return with_options(argument, click.get_current_context().meta.get(__name__))


def files_of(infos: Iterable[TensorInfo]) -> list[str]:
    return list(dict.fromkeys(info.file for info in infos))


def pairs(option: str, form: str, items: Iterable[str]) -> list[tuple[str, str]]:
    if bad := [item for item in items if "=" not in item]:
        raise ValueError(f"{option} takes {form}, not {bad[0]!r}")
    return [(left, right) for left, _, right in (item.partition("=") for item in items)]
