"""`verify`."""

import dataclasses
from typing import Any

import click

import tensorhaul
from tensorhaul._cli import options, output
from tensorhaul._cli.options import source_of
from tensorhaul._common.text.messages import plural, printable


@click.command()
@options.source
@click.option("--finite", is_flag=True, help="Count NaN and infinity as damage.")
@options.variant
@options.format
@options.storage
@options.json
def verify(source: str, json: bool, **keywords: Any) -> int:
    """Check structure, shards and checksums, and name each damaged tensor."""
    report = tensorhaul.verify(source_of(source), progress=True, **keywords)
    if json:
        output.show_json({"ok": report.ok, **dataclasses.asdict(report)})
    elif report.ok:
        sums = "no checksums, so changed values would not show"
        if report.checksummed:
            sums = f"{report.checksummed:,} match their checksums"
        verdict = click.style("OK", "green", bold=True)
        output.show([f"{verdict}: {plural(report.tensors, 'tensor')}; {sums}"])
    else:
        verdict = click.style("DAMAGED", "red", bold=True)
        verdict += f": {plural(len(report.problems), 'problem')}"
        output.show([*map(printable, report.problems), verdict])
    return int(not report.ok)
