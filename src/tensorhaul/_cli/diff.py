"""`diff`."""

import dataclasses
from typing import Any

import click

import tensorhaul
from tensorhaul._cli import folding, options, output
from tensorhaul._cli.options import source_of
from tensorhaul._common.text.messages import plural, printable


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
@options.exclude
@options.rename
@options.variant
@options.dequantize
@options.format
@options.storage
@options.json
def diff(a: str, b: str, all: bool, json: bool, **keywords: Any) -> int:
    """Compare names, shapes, dtypes and values. Metadata is shown, and does not count.

    --rename changes the names of A.
    """
    report = tensorhaul.diff(source_of(a), source_of(b), progress=True, **keywords)
    if json:
        output.show_json({"equal": report.equal, **dataclasses.asdict(report)})
    else:
        output.show(_lines(report, folds=not all))
    return int(not report.equal)


def _with_numbers(name: str, report: "tensorhaul.DiffReport") -> str:
    how = report.changed[name]
    numbers = report.numbers.get(name)
    if numbers is None:
        return how
    if "relative" not in how:
        how += f"; relative norm {numbers['relative']:.3g}"
    if numbers["non_finite_a"] or numbers["non_finite_b"]:
        how += f"; not finite: {numbers['non_finite_a']} in A, {numbers['non_finite_b']} in B"
    return how


def _lines(report: "tensorhaul.DiffReport", folds: bool) -> list[str]:
    lines: list[str] = []
    for mark, colour, found in (
        ("-", "red", dict.fromkeys(report.only_in_a, "only in A")),
        ("+", "green", dict.fromkeys(report.only_in_b, "only in B")),
        ("~", "yellow", {name: _with_numbers(name, report) for name in report.changed}),
    ):
        for name, how in folding.folded(found, report.numbers) if folds else found.items():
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
    return lines
