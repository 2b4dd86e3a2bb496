"""`inspect`."""

import math
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from rich.text import Text

import tensorhaul
from tensorhaul import Checkpoint, TensorInfo
from tensorhaul._cli import output
from tensorhaul._cli.options import Format, Json, Select, Source, chosen, files_of, source_of
from tensorhaul._cli.output import Cell
from tensorhaul._common import tree
from tensorhaul._common.messages import amount, count, plural, printable


def inspect(
    source: Source,
    select: Select = None,
    stats: Annotated[
        bool, typer.Option("--stats", help="Read the values, and summarise each tensor's.")
    ] = False,
    format: Format = None,
    json: Json = False,
) -> None:
    """Show metadata, sizes and tensors. Without --stats, only headers are read."""
    with tensorhaul.open(source_of(source), format=format, io="read") as checkpoint:
        infos = [checkpoint.info[name] for name in chosen(checkpoint, select)]
        measured = _measure(checkpoint, infos) if stats else {}
    dtypes: dict[str, list[TensorInfo]] = {}
    for info in infos:
        dtypes.setdefault(info.dtype.value, []).append(info)
    report = {
        "files": files_of(infos),
        "metadata": checkpoint.metadata,
        "total": _sum(infos),
        "dtypes": {dtype: _sum(group) for dtype, group in dtypes.items()},
    }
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
    options = {"transient": True, "disable": not sys.stderr.isatty()}
    with progress.Progress("Reading", *columns, console=Console(stderr=True), **options) as bar:  # type: ignore[arg-type]
        task = bar.add_task("", total=2 * sum(info.nbytes for info in infos))
        return {
            info.name: stats.measure(
                checkpoint.slice(info.name),
                lambda n, i=info: bar.advance(task, n * i.dtype.bits / 8),  # type: ignore[misc]
            )
            for info in infos
        }


def _summary(report: dict[str, Any]) -> Iterator[Cell]:
    total = report["total"]
    files = len(report["files"])
    yield Text(
        f"{plural(total['tensors'], 'tensor')}, {count(total['parameters'])} parameters, "
        f"{amount(total['bytes'])} in {plural(files, 'file')}",
        "bold",
    )
    for dtype, sums in report["dtypes"].items():
        tensors, parameters = plural(sums["tensors"], "tensor"), count(sums["parameters"])
        yield f"  {dtype}: {tensors}, {parameters} parameters, {amount(sums['bytes'])}"
    if report["metadata"]:
        yield Text("Metadata", "bold")
    for key, value in report["metadata"].items():
        line = Text(f"  {printable(key[:200])}: {printable(value[:200])}{'…' * (len(value) > 200)}")
        line.truncate(output.width(), overflow="ellipsis")
        yield line


def _tree(infos: list[TensorInfo]) -> list[Text]:
    whole, length = sum(info.nbytes for info in infos) or 1, 10 if output.width() < 110 else 20
    rows: list[list[Cell]] = [[*tree.COLUMNS, ""]]
    for row in tree.rows(infos):
        eighths = round(8 * length * row.nbytes / whole)
        bar = Text("█" * (eighths // 8) + " ▏▎▍▌▋▊▉"[eighths % 8].strip(), "cyan")
        rows.append([*row.cells(), bar])
    return output.table(rows, right=(3, 4))


def _stats(measured: dict[str, dict[str, Any]]) -> list[Text]:
    rows: list[list[Cell]] = [["Name", "Min", "Max", "Mean", "NaN", "Inf", "Values"]]
    for name, found in measured.items():
        numbers = [
            "" if found[key] is None else f"{found[key]:.3g}" for key in ("min", "max", "mean")
        ]
        faults = [Text(str(found[key]), "red" if found[key] else "") for key in ("nan", "inf")]
        tallest = max(found["histogram"]) or 1
        bars = "".join(
            " ▁▂▃▄▅▆▇█"[math.ceil(8 * height / tallest)] for height in found["histogram"]
        )
        rows.append([printable(name), *numbers, *faults, Text(bars, "cyan")])
    return output.table(rows, right=range(1, 6))
