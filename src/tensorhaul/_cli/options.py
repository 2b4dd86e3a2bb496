"""Arguments that several commands take."""

import sys
from collections.abc import Collection, Iterable
from typing import Any

import click

from tensorhaul import TensorInfo
from tensorhaul._common.text.patterns import matches
from tensorhaul._storage.urls import with_options

source = click.argument("source")
format = click.option(
    "--format", help="safetensors, gguf, torch, pdparams or pdiparams. By default, by content."
)
select = click.option(
    "--select", multiple=True, help="Only names that match this glob. Repeatable."
)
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


def chosen(
    names: Collection[str], patterns: Collection[str], flag: str = "--select", kind: str = "tensor"
) -> list[str]:
    found, unmatched = matches(patterns, names)
    if unmatched:
        raise ValueError(f"{flag} {unmatched[0]!r} matches no {kind}; `inspect` lists the names")
    return [name for name in names if not patterns or name in found]


def files_of(infos: Iterable[TensorInfo]) -> list[str]:
    return list(dict.fromkeys(info.file for info in infos))


def pairs(option: str, form: str, items: Iterable[str]) -> list[tuple[str, str]]:
    if bad := [item for item in items if "=" not in item]:
        raise ValueError(f"{option} takes {form}, not {bad[0]!r}")
    return [(left, right) for left, _, right in (item.partition("=") for item in items)]
