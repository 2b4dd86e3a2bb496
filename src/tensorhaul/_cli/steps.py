"""`steps`."""

import datetime
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from tensorhaul._cli import options, output
from tensorhaul._common.text.messages import amount, listing, printable

if TYPE_CHECKING:
    from tensorhaul._cli.run_listing import RunListing, Step

_METRICS = 4  # columns at most
_BAR = 20


@click.command()
@click.argument("folder")
@click.option("--latest", is_flag=True, help="Print only the path of the newest whole step.")
@click.option("--verify", is_flag=True, help="Read each step, and compare it with its checksums.")
@click.option("--stats", is_flag=True, help="Chart each step's norm, and say where it went wrong.")
@options.storage
@options.json
def steps(folder: str, latest: bool, verify: bool, stats: bool, json: bool) -> int:
    """List a run's steps: a CheckpointManager's, or a trainer's checkpoint-N."""
    from tensorhaul._cli.run_listing import RunListing

    run = RunListing(options.located(folder))
    if latest:
        return _show_latest(run, json)
    rows = [_row(run, step, reads_data=verify) for step in run.steps]
    report: dict[str, Any] = {"steps": rows}
    if stats:
        report |= _add_statistics(run, rows)
    if json:
        output.show_json(report)
    else:
        output.show([*_table(rows), *_faults(rows), *(_findings(report) if stats else ())])
    return int(not all(row["whole"] for row in rows))


def _show_latest(run: "RunListing", json: bool) -> int:
    for step in reversed(run.steps):
        row = _row(run, step, reads_data=True)
        if not row["whole"]:
            output.complain("warning", f"step {step.number} is passed over: {row['fault']}")
        elif json:
            output.show_json(row)
            return 0
        else:
            click.echo(row["path"])  # as it is, since a shell takes it
            return 0
    output.complain("error", f"{run.folder.name}: none of its steps is whole")
    return 1


def _row(run: "RunListing", step: "Step", *, reads_data: bool) -> dict[str, Any]:
    condition = run.condition(step, reads_data=reads_data)
    usage = run.folder.usage(step.subfolder)
    time = None
    if usage.modified is not None:
        time = datetime.datetime.fromtimestamp(int(usage.modified)).astimezone().isoformat()
    return {
        "step": step.number,
        "path": run.folder.path(step.subfolder).rstrip("/\\"),
        "bytes": usage.nbytes,
        "time": time,
        "metrics": condition.metrics,
        "whole": not condition.fault,
        "fault": condition.fault or None,
    }


def _add_statistics(run: "RunListing", rows: list[dict[str, Any]]) -> dict[str, Any]:
    from tensorhaul._checks import drift

    followed = drift.Drift()
    for step, row in zip(run.steps, rows, strict=True):
        row |= {"norm": None, "non_finite": None}
        if row["whole"]:
            summaries = run.summaries(step)
            followed.add(step.number, summaries)
            row["norm"] = drift.norm_of(summaries)
            row["non_finite"] = sum(found.nan + found.inf for found in summaries.values())
    findings = {"first_non_finite": followed.first_non_finite, "first_jump": followed.first_jump}
    return {key: finding and finding._asdict() for key, finding in findings.items()}


def _table(rows: list[dict[str, Any]]) -> list[str]:
    names = list(dict.fromkeys(name for row in rows for name in row["metrics"]))
    names = sorted(names, key=lambda name: "loss" not in name)[:_METRICS]
    has_norms = "norm" in rows[0]
    largest = max(row.get("norm") or 0 for row in rows) or 1
    lines = [["Step", "Size", "Time", "Whole", *map(printable, names), *["Norm", ""] * has_norms]]
    for row in rows:
        whole = click.style("yes", "green") if row["whole"] else click.style("no", "red")
        time = (row["time"] or "")[:19].replace("T", " ")
        metrics = [f"{row['metrics'][n]:.4g}" if n in row["metrics"] else "" for n in names]
        lines.append([str(row["step"]), amount(row["bytes"]), time, whole, *metrics])
        if has_norms:
            lines[-1] += _norm_cells(row, largest)
    return output.table(lines, right=(0, 1, *range(4, 4 + len(names) + has_norms)))


def _norm_cells(row: dict[str, Any], largest: float) -> list[str]:
    if row["norm"] is None:
        return ["", ""]
    share = row["norm"] / largest
    bar = click.style(output.bar(share if share <= 1 else 1, _BAR), "cyan")
    if row["non_finite"]:
        bar += click.style(f" {row['non_finite']:,} not finite", "red")
    return [f"{row['norm']:.4g}", bar]


def _faults(rows: list[dict[str, Any]]) -> Iterator[str]:
    for row in rows:
        if not row["whole"]:
            yield from output.wrapped(f"Step {row['step']}: {printable(row['fault'])}")


def _findings(report: dict[str, Any]) -> Iterator[str]:
    from tensorhaul._checks.drift import JUMP

    events = {"first_non_finite": "went non-finite", "first_jump": f"grew over {JUMP} times"}
    found = {event: report[key] for key, event in events.items() if report[key]}
    for event, finding in sorted(found.items(), key=lambda item: item[1]["step"]):
        text = f"At step {finding['step']}, {listing(finding['tensors'], 5)} first {event}"
        yield from (click.style(line, "red") for line in output.wrapped(text))
    if not found:
        yield f"No tensor went non-finite, or grew over {JUMP} times from one step to the next"
