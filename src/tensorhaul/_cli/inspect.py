"""`inspect`."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import click

import tensorhaul
from tensorhaul import TensorInfo
from tensorhaul._calls.name_rules import NameRules
from tensorhaul._catalog.catalog import Catalog
from tensorhaul._cli import options, output, quantized
from tensorhaul._cli.options import source_of
from tensorhaul._common.runtime.progress import metering
from tensorhaul._common.text.messages import amount, count, plural, printable
from tensorhaul._common.text.patterns import Select
from tensorhaul._common.values import tree

_ENTRIES = 12
_NUMBERS = ("min", "max", "mean", "std", "norm")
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
    with tensorhaul.open(source_of(source), **keywords) as checkpoint:
        catalog = checkpoint._catalog
        names = NameRules(select, exclude).kept(catalog.tensors, catalog.name)
        infos = [checkpoint.info[name] for name in names]
        measured = _measure(catalog, infos) if stats else {}
        infos = quantized.as_stored(infos, catalog)
        report = _report(catalog, infos)
    if json:
        tensors = [_entry(info) | measured.get(info.name, {}) for info in infos]
        output.show_json(report | {"tensors": tensors})
    else:
        table = _stats(measured) if stats else _tree(infos)
        output.show([*_summary(report), "", *table])


def _report(catalog: Catalog, infos: list[TensorInfo]) -> dict[str, Any]:
    """All that is shown of the checkpoint as a whole."""
    files: dict[str, None] = {}
    by_dtype: dict[str, list[TensorInfo]] = {}
    for info in infos:
        files.update(dict.fromkeys(catalog.tensors[info.name].files))
        by_dtype.setdefault(info.dtype.value, []).append(info)
    report = {
        "files": list(files),
        "metadata": catalog.own_metadata(),
        "total": _sum(infos),
        "dtypes": {dtype: _sum(group) for dtype, group in by_dtype.items()},
    }
    optional = {
        "unreadable": {info.name: info.unreadable for info in infos if info.unreadable},
        "state": catalog.state_values(),
        "quantization": quantized.report(catalog, [info.name for info in infos]),
    }
    return report | {key: value for key, value in optional.items() if value}


def _entry(info: TensorInfo) -> dict[str, Any]:
    fields = ("name", "dtype", "shape", "nbytes", "file", "offset")
    return {field: getattr(info, field) for field in fields}


def _sum(infos: list[TensorInfo]) -> dict[str, int]:
    parameters = sum(math.prod(info.shape) for info in infos)
    return {"tensors": len(infos), "parameters": parameters, "bytes": sum(i.nbytes for i in infos)}


def _measure(catalog: Catalog, infos: list[TensorInfo]) -> dict[str, dict[str, Any]]:
    from tensorhaul._checks.statistics import summaries

    readable = [info for info in infos if not info.unreadable]
    with metering(True, sum(info.nbytes for info in readable), "Reading") as meter:
        found = summaries(catalog, [info.name for info in readable], meter)
    measured = {}
    for name, summary in found.items():
        numbers: dict[str, Any] = dict.fromkeys(_NUMBERS)
        if summary.finite:
            found_numbers = summary.low, summary.high, summary.mean, summary.deviation, summary.norm
            numbers = dict(zip(_NUMBERS, found_numbers, strict=True))
        counts = {"nan": summary.nan, "inf": summary.inf, "histogram": summary.histogram}
        measured[name] = numbers | counts
    return measured


def _summary(report: dict[str, Any]) -> Iterator[str]:
    total = report["total"]
    files = len(report["files"])
    quantization = report.get("quantization", {})
    true_count = quantization.get("parameters", total["parameters"])
    yield click.style(
        f"{plural(total['tensors'], 'tensor')}, {count(true_count)} parameters, "
        f"{amount(total['bytes'])} in {plural(files, 'file')}",
        bold=True,
    )
    for dtype, sums in report["dtypes"].items():
        tensors = plural(sums["tensors"], "tensor")
        parameters = count(sums["parameters"])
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
    room = min(output.width(), 200)
    is_cut = False
    for key, value in itertools.islice(entries.items(), shown):
        line = f"  {printable(key[:200])}: {printable(value[:200])}"
        if output.columns(line) > room:
            is_cut = True
            end = f"… ({plural(len(value), 'character')})"
            while output.columns(line) + len(end) > room and line:
                line = line[:-1]
            line += end
        yield line
    if shown < len(entries):
        yield f"  and {len(entries) - shown:,} more; {cure}"
    elif is_cut:
        yield f"  {cure}"


def _tree(infos: list[TensorInfo]) -> list[str]:
    whole = sum(info.nbytes for info in infos) or 1
    length = 10 if output.width() < 110 else 20  # of a full bar
    rows: list[list[str]] = [[*tree.COLUMNS, ""]]
    for row in tree.rows(infos):
        bar = click.style(output.bar(row.nbytes / whole, length), "cyan")
        rows.append([*row.cells(), bar])
    return output.table(rows, right=(3, 4))


def _stats(measured: dict[str, dict[str, Any]]) -> list[str]:
    rows: list[list[str]] = [["Name", "Min", "Max", "Mean", "Std", "Norm", "NaN", "Inf", "Values"]]
    for name, found in measured.items():
        numbers = ["" if found[key] is None else f"{found[key]:.3g}" for key in _NUMBERS]
        faults = [
            click.style(str(found[key]), "red" if found[key] else None) for key in ("nan", "inf")
        ]
        tallest = max(found["histogram"]) or 1
        bars = "".join(
            " ▁▂▃▄▅▆▇█"[math.ceil(8 * height / tallest)] for height in found["histogram"]
        )
        rows.append([printable(name), *numbers, *faults, click.style(bars, "cyan")])
    return output.table(rows, right=range(1, 8))
