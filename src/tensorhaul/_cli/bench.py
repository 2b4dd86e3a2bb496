"""`bench`."""

import contextlib
import os
import sys
import time
import warnings
from typing import Any

import click
import numpy as np

import tensorhaul
from tensorhaul._cli import options, output
from tensorhaul._cli.options import files_of
from tensorhaul._common.text.messages import amount, printable


def _evict(files: set[str]) -> None:
    for file in files:
        with open(file, "rb") as opened:
            with contextlib.suppress(OSError):
                os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _timed(source: str, framework: str, device: str | None, **settings: Any) -> float:
    start = time.perf_counter()
    tensors = tensorhaul.load(source, framework, device, **settings)
    if device is None:  # a mapped tensor is not read until it is used
        for tensor in tensors.values():
            np.frombuffer(tensor.data, np.uint8)[::4096].sum()
    return time.perf_counter() - start


@click.command()
@options.source
@click.option("--device", default="cpu", help="Such as cuda:0.")
@click.option("--framework", default="torch", help="The one that loads onto a device.")
@click.option("--dtype", help="Cast while loading.")
@click.option("--repeats", type=click.IntRange(1), default=3)
@click.option(
    "--max-size",
    type=click.FloatRange(0),
    default=2,
    help="Load at most so many GB of the tensors.",
)
@options.format
@options.storage
@options.json
def bench(
    source: str,
    device: str,
    framework: str,
    dtype: str | None,
    repeats: int,
    max_size: float,
    format: Any,
    json: bool,
) -> None:
    """Time each io mode on your own file and device, and say which to use."""
    import random
    import statistics

    from rich.console import Console
    from rich.progress import track

    source = options.located(source)
    with tensorhaul.open(source, format=format) as checkpoint:
        infos, size = [], 0
        for info in checkpoint.info.values():
            if size + info.nbytes <= max_size * 1e9:
                infos.append(info)
                size += info.nbytes
    if not size:
        raise ValueError(f"no tensor's data fits in --max-size {max_size}; raise that")
    files = set(files_of(infos))
    local = all(map(os.path.isfile, files))
    states = ["warm", "cold"] if local and hasattr(os, "posix_fadvise") else ["warm"]
    modes = ["auto", "map", "read", "direct"] if local else ["auto"]
    modes += ["gds"] * (local and device != "cpu")
    where = ("raw", None) if device == "cpu" else (framework, device)
    settings: dict[str, Any] = {
        "dtype": dtype,
        "format": format,
        "select": [info.name for info in infos],
    }

    times: dict[str, dict[str, list[float]]] = {mode: {s: [] for s in states} for mode in modes}
    runs = [
        (m, s) for s in states for _ in range(repeats) for m in random.sample(modes, len(modes))
    ]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _timed(source, *where, **settings)  # fills the page cache, and starts the framework
        quiet = not sys.stderr.isatty()
        for mode, state in track(
            runs, "Timing", console=Console(stderr=True), transient=True, disable=quiet
        ):
            if state == "cold":
                _evict(files)
            times[mode][state].append(_timed(source, *where, io=mode, **settings))

    seconds = {
        m: {s: statistics.median(t) for s, t in by_state.items()} for m, by_state in times.items()
    }
    # Within a tenth of the best is noise, and the default is the simplest.
    best = {
        s: min(modes, key=lambda m: seconds[m][s] / (1.1 if m == "auto" else 1)) for s in states
    }
    notes, kernel = sorted({str(w.message) for w in caught}), tensorhaul.cast_kernel()
    if json:
        output.show_json(
            {"bytes": size, "seconds": seconds, "best": best, "cast_kernel": kernel, "notes": notes}
        )
        return
    rows: list[list[str]] = [["io", *(state.capitalize() for state in states)]]
    for mode, found in seconds.items():
        rows.append([mode, *(f"{s * 1e3:,.0f} ms, {amount(size / s)}/s" for s in found.values())])
    lines = [
        f"{amount(size)} onto {printable(device)}, median of {repeats}",
        *output.table(rows, (1, 2)),
    ]
    situations = {"warm": "When the file was read recently", "cold": "For a first read from disk"}
    lines += [
        f'{situations[state] if local else "For this source"}, use io="{mode}".'
        for state, mode in best.items()
    ]
    active = "not built, so casts use NumPy" if kernel == "numpy" else f"active ({kernel})"
    output.show([*lines, f"The vector kernels are {active}.", *map(printable, notes)])
