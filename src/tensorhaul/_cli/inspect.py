"""`inspect`."""

import itertools
import math
import sys
from collections.abc import Iterator
from typing import Any

import click

import tensorhaul
from tensorhaul import Checkpoint, TensorInfo
from tensorhaul._calls.name_rules import NameRules
from tensorhaul._cli import options, output, quantized
from tensorhaul._cli.options import source_of
from tensorhaul._common.text.messages import amount, count, plural, printable
from tensorhaul._common.text.patterns import Select
from tensorhaul._common.values import tree

_ENTRIES = 12
_CURES = {"metadata": "`tensorhaul meta` shows all", "state": "--json shows all"}


@click.command()
@options.source
@options.select
@options.exclude
@options.variant
@click.option("--stats", is_flag=True, help="Read the values, and summarise each tensor's.")
@options.dequantize
@options.format
@options.storage
@options.json
def inspect(
    source: str, select: Select, exclude: Select, stats: bool, json: bool, **keywords: Any
) -> None:
    """Show metadata, sizes and tensors. Without --stats, only headers are read."""
    with tensorhaul.open(source_of(source), io="read", **keywords) as checkpoint:
        catalog = checkpoint._catalog
        names = NameRules(select, exclude).kept(catalog.tensors, catalog.name)
        infos = [checkpoint.info[name] for name in names]
        measured = _measure(checkpoint, [i for i in infos if not i.unreadable]) if stats else {}
        quantization = quantized.report(catalog, names)
    stored = catalog.tensors
    infos = quantized.as_stored(infos, catalog)
    unreadable = {info.name: info.unreadable for info in infos if info.unreadable}
    dtypes: dict[str, list[TensorInfo]] = {}
    for info in infos:
        dtypes.setdefault(info.dtype.value, []).append(info)
    report = {
        "files": list(dict.fromkeys(file for info in infos for file in stored[info.name].files)),
        "metadata": checkpoint.metadata,
        "total": _sum(infos),
        "dtypes": {dtype: _sum(group) for dtype, group in dtypes.items()},
    }
    extras: dict[str, Any] = {"unreadable": unreadable, "state": catalog.state_values()}
    extras["quantization"] = quantization
    report |= {key: value for key, value in extras.items() if value}
    if json:
        fields = ("name", "dtype", "shape", "nbytes", "file", "offset")
        tensors = [
            {f: getattr(info, f) for f in fields} | measured.get(info.name, {}) for info in infos
        ]
        output.show_json(report | {"tensors": tensors})
    else:
        output.show([*_summary(report), "", *(_stats(measured) if stats else _tree(infos))])


def _sum(infos: list[TensorInfo]) -> dict[str, int]:
    parameters = sum(math.prod(info.shape) for info in infos)
    return {"tensors": len(infos), "parameters": parameters, "bytes": sum(i.nbytes for i in infos)}


def _measure(checkpoint: Checkpoint[Any], infos: list[TensorInfo]) -> dict[str, dict[str, Any]]:
    from rich import progress
    from rich.console import Console

    from tensorhaul._cli import stats

    columns = (progress.BarColumn(), progress.TransferSpeedColumn(), progress.TimeRemainingColumn())
    settings = {"transient": True, "disable": not sys.stderr.isatty()}
    with progress.Progress("Reading", *columns, console=Console(stderr=True), **settings) as bar:  # type: ignore[arg-type]
        task = bar.add_task("", total=2 * sum(info.nbytes for info in infos))
        return {
            info.name: stats.measure(
                checkpoint.slice(info.name),
                lambda n, i=info: bar.advance(task, n * i.dtype.bits / 8),  # type: ignore[misc]
            )
            for info in infos
        }


def _summary(report: dict[str, Any]) -> Iterator[str]:
    total = report["total"]
    files, quantization = len(report["files"]), report.get("quantization", {})
    true_count = quantization.get("parameters", total["parameters"])
    yield click.style(
        f"{plural(total['tensors'], 'tensor')}, {count(true_count)} parameters, "
        f"{amount(total['bytes'])} in {plural(files, 'file')}",
        bold=True,
    )
    for dtype, sums in report["dtypes"].items():
        tensors, parameters = plural(sums["tensors"], "tensor"), count(sums["parameters"])
        yield f"  {dtype}: {tensors}, {parameters} parameters, {amount(sums['bytes'])}"
    yield from quantized.lines(quantization)
    if "unreadable" in report:
        yield click.style("Cannot be read", "yellow", bold=True)
    for name, cause in report.get("unreadable", {}).items():
        yield f"  {printable(name)}: {printable(cause)}"
    for section in ("metadata", "state"):
        if report.get(section):
            yield click.style(section.title(), bold=True)
        yield from _entries(report.get(section, {}), _CURES[section])


def _entries(entries: dict[str, str], cure: str) -> Iterator[str]:
    """One line each, for the first few."""
    shown = len(entries) if len(entries) <= _ENTRIES + 1 else _ENTRIES
    room, is_cut = min(output.width(), 200), False
    for key, value in itertools.islice(entries.items(), shown):
        line = f"  {printable(key[:200])}: {printable(value[:200])}"
        if output.columns(line) > room:
            end, is_cut = f"… ({plural(len(value), 'character')})", True
            while output.columns(line) + len(end) > room and line:
                line = line[:-1]
            line += end
        yield line
    if shown < len(entries):
        yield f"  and {len(entries) - shown:,} more; {cure}"
    elif is_cut:
        yield f"  {cure}"


def _tree(infos: list[TensorInfo]) -> list[str]:
    whole, length = sum(info.nbytes for info in infos) or 1, 10 if output.width() < 110 else 20
    rows: list[list[str]] = [[*tree.COLUMNS, ""]]
    for row in tree.rows(infos):
        eighths = round(8 * length * row.nbytes / whole)
        bar = click.style("█" * (eighths // 8) + " ▏▎▍▌▋▊▉"[eighths % 8].strip(), "cyan")
        rows.append([*row.cells(), bar])
    return output.table(rows, right=(3, 4))


def _stats(measured: dict[str, dict[str, Any]]) -> list[str]:
    rows: list[list[str]] = [["Name", "Min", "Max", "Mean", "NaN", "Inf", "Values"]]
    for name, found in measured.items():
        numbers = [
            "" if found[key] is None else f"{found[key]:.3g}" for key in ("min", "max", "mean")
        ]
        faults = [
            click.style(str(found[key]), "red" if found[key] else None) for key in ("nan", "inf")
        ]
        tallest = max(found["histogram"]) or 1
        bars = "".join(
            " ▁▂▃▄▅▆▇█"[math.ceil(8 * height / tallest)] for height in found["histogram"]
        )
        rows.append([printable(name), *numbers, *faults, click.style(bars, "cyan")])
    return output.table(rows, right=range(1, 6))
