"""`verify` and `diff`."""

import dataclasses
from typing import Any

import click

import tensorhaul
from tensorhaul._cli import folding, options, output
from tensorhaul._cli.options import source_of
from tensorhaul._common.text.messages import plural, printable


@click.command()
@options.source
@click.option("--finite", is_flag=True, help="Count NaN and infinity as damage.")
@options.format
@options.storage
@options.json
def verify(source: str, finite: bool, format: Any, json: bool) -> int:
    """Check structure, shards and checksums, and name each damaged tensor."""
    report = tensorhaul.verify(source_of(source), finite=finite, format=format, progress=True)
    if json:
        output.show_json({"ok": report.ok, **dataclasses.asdict(report)})
    elif report.ok:
        sums = f"{report.checksummed:,} match their checksums"
        sums = sums if report.checksummed else "no checksums, so changed values would not show"
        verdict = click.style("OK", "green", bold=True)
        output.show([f"{verdict}: {plural(report.tensors, 'tensor')}; {sums}"])
    else:
        verdict = click.style("DAMAGED", "red", bold=True)
        verdict += f": {plural(len(report.problems), 'problem')}"
        output.show([*map(printable, report.problems), verdict])
    return int(not report.ok)


@click.command()
@click.argument("a")
@click.argument("b")
@click.option("--atol", type=click.FloatRange(0), default=0, help="Absolute tolerance.")
@click.option(
    "--rtol", type=click.FloatRange(0), default=0, help="Tolerance relative to B's value."
)
@click.option("--ignore-dtype", is_flag=True, help="Compare only shapes and values.")
@click.option("--all", is_flag=True, help="List every tensor, with no layers folded together.")
@options.select
@options.dequantize
@options.format
@options.storage
@options.json
def diff(
    a: str,
    b: str,
    atol: float,
    rtol: float,
    ignore_dtype: bool,
    all: bool,
    select: tuple[str, ...],
    dequantize: bool | None,
    format: Any,
    json: bool,
) -> int:
    """Compare names, shapes, dtypes and values. Metadata is shown, and does not count."""
    report = tensorhaul.diff(
        source_of(a),
        source_of(b),
        atol=atol,
        rtol=rtol,
        ignore_dtype=ignore_dtype,
        select=select or None,
        dequantize=dequantize,
        format=format,
        progress=True,
    )
    if json:
        output.show_json({"equal": report.equal, **dataclasses.asdict(report)})
        return int(not report.equal)
    lines: list[str] = []
    for mark, colour, found in (
        ("-", "red", dict.fromkeys(report.only_in_a, "only in A")),
        ("+", "green", dict.fromkeys(report.only_in_b, "only in B")),
        ("~", "yellow", report.changed),
    ):
        for name, how in found.items() if all else folding.folded(found):
            parts = output.wrapped(f"{mark} {printable(name)}: {how}")
            lines += [click.style(part, colour) for part in parts]
    for key, values in report.metadata.items():
        old, new = ("unset" if value is None else repr(value[:200]) for value in values)
        lines += output.wrapped(f"metadata {printable(key)}: {old} against {new}")
    if report.equal:
        lines.append(
            click.style("EQUAL", "green", bold=True) + f": {plural(report.compared, 'tensor')}"
        )
    else:
        counts = f"{len(report.changed):,} of {plural(report.compared, 'tensor')} changed"
        counts += f", {len(report.only_in_a):,} only in A, {len(report.only_in_b):,} only in B"
        lines += output.wrapped(click.style("DIFFERENT", "red", bold=True) + f": {counts}")
    output.show(lines)
    return int(not report.equal)
