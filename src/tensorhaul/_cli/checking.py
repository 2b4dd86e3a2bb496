"""`verify` and `diff`."""

import dataclasses
from typing import Annotated

import typer
from rich.text import Text

import tensorhaul
from tensorhaul._cli import output
from tensorhaul._cli.options import Format, Json, Select, Source, source_of
from tensorhaul._cli.output import Cell
from tensorhaul._common.messages import plural, printable


def verify(
    source: Source,
    finite: Annotated[
        bool, typer.Option("--finite", help="Count NaN and infinity as damage.")
    ] = False,
    format: Format = None,
    json: Json = False,
) -> int:
    """Check structure, shards and checksums, and name each damaged tensor."""
    report = tensorhaul.verify(source_of(source), finite=finite, format=format, progress=True)
    if json:
        output.show_json({"ok": report.ok, **dataclasses.asdict(report)})
    elif report.ok:
        sums = f"{report.checksummed:,} match their checksums"
        sums = sums if report.checksummed else "no checksums, so changed values would not show"
        output.show(
            [Text.assemble(("OK", "bold green"), f": {plural(report.tensors, 'tensor')}; {sums}")]
        )
    else:
        verdict = Text.assemble(
            ("DAMAGED", "bold red"), f": {plural(len(report.problems), 'problem')}"
        )
        output.show([*map(printable, report.problems), verdict])
    return int(not report.ok)


def diff(
    a: Source,
    b: Source,
    atol: Annotated[float, typer.Option(min=0, help="Absolute tolerance.")] = 0,
    rtol: Annotated[float, typer.Option(min=0, help="Tolerance relative to B's value.")] = 0,
    ignore_dtype: Annotated[
        bool, typer.Option("--ignore-dtype", help="Compare only shapes and values.")
    ] = False,
    select: Select = None,
    format: Format = None,
    json: Json = False,
) -> int:
    """Compare names, shapes, dtypes and values. Metadata is shown, and does not count."""
    report = tensorhaul.diff(
        source_of(a),
        source_of(b),
        atol=atol,
        rtol=rtol,
        ignore_dtype=ignore_dtype,
        select=select or None,
        format=format,
        progress=True,
    )
    if json:
        output.show_json({"equal": report.equal, **dataclasses.asdict(report)})
        return int(not report.equal)
    lines: list[Cell] = [
        Text(f"- {printable(name)}: only in A", "red") for name in report.only_in_a
    ]
    lines += [Text(f"+ {printable(name)}: only in B", "green") for name in report.only_in_b]
    lines += [Text(f"~ {printable(name)}: {how}", "yellow") for name, how in report.changed.items()]
    for key, values in report.metadata.items():
        old, new = ("unset" if value is None else repr(value[:200]) for value in values)
        lines.append(f"metadata {printable(key)}: {old} against {new}")
    if report.equal:
        lines.append(
            Text.assemble(("EQUAL", "bold green"), f": {plural(report.compared, 'tensor')}")
        )
    else:
        counts = f"{len(report.changed):,} of {plural(report.compared, 'tensor')} changed"
        counts += f", {len(report.only_in_a):,} only in A, {len(report.only_in_b):,} only in B"
        lines.append(Text.assemble(("DIFFERENT", "bold red"), f": {counts}"))
    output.show(lines)
    return int(not report.equal)
