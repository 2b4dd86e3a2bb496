"""`bench`."""

import collections
import contextlib
import functools
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import click
import numpy as np

import tensorhaul
from tensorhaul._cli import options, output
from tensorhaul._cli.options import files_of
from tensorhaul._common.text.messages import amount, printable

Seconds = dict[str, dict[str, float]]  # by io mode, and then by "warm" or "cold"
_SITUATIONS = {"warm": "When the file was read recently", "cold": "For a first read from disk"}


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
    source = options.located(source)
    infos = _tensors_within(source, format, max_size)
    size = sum(info.nbytes for info in infos)
    if not size:
        raise ValueError(f"no tensor's data fits in --max-size {max_size}; raise that")
    files = set(files_of(infos))
    is_local = all(map(os.path.isfile, files))
    load = functools.partial(
        _timed,
        source,
        "raw" if device == "cpu" else framework,
        None if device == "cpu" else device,
        dtype=dtype,
        format=format,
        select=[info.name for info in infos],
    )
    states = ["warm"]
    if is_local and hasattr(os, "posix_fadvise"):
        states.append("cold")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        seconds = _medians(load, _modes(is_local, device), states, repeats, files)
    report = {
        "bytes": size,
        "seconds": seconds,
        "best": {state: _best_mode(seconds, state) for state in states},
        "cast_kernel": tensorhaul.cast_kernel(),
        "notes": sorted({str(warning.message) for warning in caught}),
    }
    if json:
        output.show_json(report)
    else:
        title = f"{amount(size)} onto {printable(device)}, median of {repeats}"
        output.show([title, *_lines(report, is_local)])


def _tensors_within(source: str, format: Any, gigabytes: float) -> list[tensorhaul.TensorInfo]:
    infos = []
    room = gigabytes * 1e9
    with tensorhaul.open(source, format=format) as checkpoint:
        for info in checkpoint.info.values():
            if info.nbytes <= room:
                infos.append(info)
                room -= info.nbytes
    return infos


def _modes(is_local: bool, device: str) -> list[str]:
    if not is_local:
        return ["auto"]
    modes = ["auto", "map", "read", "direct"]
    return modes if device == "cpu" else [*modes, "gds"]


def _medians(
    load: Callable[..., float], modes: list[str], states: list[str], repeats: int, files: set[str]
) -> Seconds:
    """Time each mode in each state of the page cache, in shuffled order."""
    import random
    import statistics

    from rich.console import Console
    from rich.progress import track

    runs = []
    for state in states:
        for _ in range(repeats):
            runs += [(mode, state) for mode in random.sample(modes, len(modes))]
    load()  # fills the page cache, and starts the framework
    times = collections.defaultdict(list)
    console = Console(stderr=True)
    is_quiet = not sys.stderr.isatty()
    for mode, state in track(runs, "Timing", console=console, transient=True, disable=is_quiet):
        if state == "cold":
            _evict(files)
        times[mode, state].append(load(io=mode))
    return {
        mode: {state: statistics.median(times[mode, state]) for state in states} for mode in modes
    }


def _best_mode(seconds: Seconds, state: str) -> str:
    """Within a tenth of the best is noise, and the default is the simplest."""
    times = {mode: by_state[state] for mode, by_state in seconds.items()}
    times["auto"] /= 1.1
    return min(times, key=times.__getitem__)


def _lines(report: dict[str, Any], is_local: bool) -> Iterator[str]:
    rows = [["io", *(state.capitalize() for state in report["best"])]]
    for mode, by_state in report["seconds"].items():
        cells = [f"{s * 1e3:,.0f} ms, {amount(report['bytes'] / s)}/s" for s in by_state.values()]
        rows.append([mode, *cells])
    yield from output.table(rows, right=(1, 2))
    for state, mode in report["best"].items():
        situation = _SITUATIONS[state] if is_local else "For this source"
        yield f'{situation}, use io="{mode}".'
    if report["cast_kernel"] == "numpy":
        yield "The vector kernels are not built, so casts use NumPy."
    else:
        yield f"The vector kernels are active ({report['cast_kernel']})."
    yield from map(printable, report["notes"])
