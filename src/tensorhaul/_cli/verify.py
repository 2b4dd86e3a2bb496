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
    """Check structure, shards and checksums, and name each damaged tensor.

    For a folder, check every checkpoint and JSON file in it, and the hashes of a Hub download.
    """
    report = tensorhaul.verify(source_of(source), progress=True, **keywords)
    if json:
        output.show_json({"ok": report.ok, **dataclasses.asdict(report)})
        return int(not report.ok)
    lines = [f"Checked {phrase}" for phrase in report.checked]
    lines += [click.style(f"Not checked: {phrase}", "yellow") for phrase in report.unchecked]
    lines += map(printable, report.problems)
    output.show([*lines, _verdict(report)])
    return int(not report.ok)


def _verdict(report: "tensorhaul.VerifyReport") -> str:
    if not report.ok:
        return (
            click.style("DAMAGED", "red", bold=True)
            + f": {plural(len(report.problems), 'problem')}"
        )
    verdict = click.style("OK", "green", bold=True) + f": {plural(report.tensors, 'tensor')}"
    if report.checksummed:
        verdict += f"; {report.checksummed:,} match their checksums"
    elif any("no checksum" in phrase for phrase in report.unchecked):
        verdict += "; no checksums, so changed values would not show"
    return verdict
