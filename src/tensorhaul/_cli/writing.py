"""What `convert` and `merge` share: their flags, and the closing report."""

import dataclasses
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import click

import tensorhaul
from tensorhaul._cli import options, output
from tensorhaul._common.text.messages import amount, plural, printable

_LISTED_FILES = 12
_WORST = 3
_OPTIONS = (
    options.select,
    options.exclude,
    options.rename,
    click.option(
        "--transpose",
        multiple=True,
        callback=options.none_if_empty,
        help="Transpose matrices that match this. Repeatable.",
    ),
    click.option(
        "--dtype",
        multiple=True,
        metavar="[GLOB=]DTYPE",
        help="Cast floats: float16, bfloat16, float32, float64, or keep. Repeatable.",
    ),
    click.option("--max-shard-size", help="Split into shards, such as 5GB."),
    click.option("--variant", help="Such as fp16: read that variant, and name the result so."),
    click.option("--dedupe", is_flag=True, help="Store tied tensors once."),
    click.option("--checksums", is_flag=True, help="Store checksums, for verify."),
    click.option("--verify/--no-verify", default=True, help="Check the source's checksums."),
    click.option("--force", is_flag=True, help="Replace an existing checkpoint."),
    click.option("--dry-run", is_flag=True, help="Say what would be written, and write nothing."),
    options.dequantize,
    click.option(
        "--quantize-like", metavar="MODEL", help="Quantise as this copy of the model is quantised."
    ),
    options.format,
    options.storage,
    click.option("--to", help="The target's format. By default its suffix decides."),
    options.json,
)


def writing_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def run_and_report(
    call: Callable[..., object],
    target: str,
    *,
    dtype: tuple[str, ...],
    force: bool,
    format: str | None,
    to: str | None,
    dry_run: bool,
    json: bool,
    quantize_like: str | None,
    **same_as_keywords: Any,
) -> None:
    """Call `convert` or `merge`, which has its sources already, and say what it wrote."""
    started = time.perf_counter()
    is_piped = target == "-"
    if is_piped and (json or sys.stdout.isatty()):
        raise ValueError(
            "the target - needs standard output to itself: a pipe or a file, and no --json"
        )
    plans: list[Any] = []
    result = call(
        sys.stdout.buffer if is_piped else options.located(target),
        dtype=_casts(dtype),
        overwrite=force,
        source_format=format,
        format=to,
        quantize_like=quantize_like and options.located(quantize_like),
        dry_run=dry_run,
        on_plan=plans.append,
        progress=True,
        _prefers_folder=False,
        **same_as_keywords,
    )
    (plan,) = plans
    report = {
        "target": target,
        "tensors": len(plan.names),
        "bytes": plan.nbytes,
        "dtypes": plan.dtypes,
        "side_files": plan.side_files,
        "dry_run": dry_run,
        "seconds": round(time.perf_counter() - started, 3),
    }
    if isinstance(result, tensorhaul.QuantizationReport):
        report["quantization"] = dataclasses.asdict(result)
    if json:
        output.show_json(report)
    elif dry_run or not is_piped:
        output.show(_summary(report))


def _casts(flags: tuple[str, ...]) -> object:
    """The `dtype=` that the --dtype flags make."""
    by_pattern: dict[str, str | None] = {}
    default = None
    for flag in flags:
        pattern, has_pattern, name = flag.rpartition("=")
        dtype = None if name == "keep" else name
        if has_pattern:
            by_pattern[pattern] = dtype
        else:
            default = dtype
    if not by_pattern:
        return default
    by_pattern.setdefault("*", default)
    return by_pattern


def _summary(report: dict[str, Any]) -> Iterator[str]:
    what = f"{plural(report['tensors'], 'tensor')} to {printable(report['target'])}"
    size = amount(report["bytes"])
    if report["dry_run"]:
        yield from output.wrapped(f"Would write {what}: {size}")
    else:
        yield from output.wrapped(f"Wrote {what}: {size} in {report['seconds']:.1f} s")
    for dtype, sums in report["dtypes"].items():
        yield f"  {dtype}: {plural(sums['tensors'], 'tensor')}, {amount(sums['bytes'])}"
    files = report["side_files"]
    shown = [printable(file) for file in files[:_LISTED_FILES]]
    if len(files) > _LISTED_FILES:
        shown.append(f"and {len(files) - _LISTED_FILES} more")
    if shown:
        yield from output.wrapped(f"  Side files: {', '.join(shown)}")
    if "quantization" in report:
        yield from _of_quantization(**report["quantization"])


def _of_quantization(error: float, errors: dict[str, float], unchanged: list[str]) -> Iterator[str]:
    yield from output.wrapped(
        f"Quantised {plural(len(errors), 'weight')}, with a relative error of {error:.3g}; "
        f"{len(unchanged)} kept the reference's bytes"
    )
    for name in list(errors)[:_WORST]:
        yield f"  {errors[name]:.3g}  {printable(name)}"
