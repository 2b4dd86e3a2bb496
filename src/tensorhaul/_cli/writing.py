"""What `convert` and `merge` share: the options of their result, and the closing report."""

import collections
import contextlib
import dataclasses
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import click

from tensorhaul._cli import options, output
from tensorhaul._common.values.dtypes import byte_size
from tensorhaul._common.text.messages import amount, plural, printable

if TYPE_CHECKING:
    from tensorhaul._convert.job import Conversion
    from tensorhaul._convert.edits import Edit
    from tensorhaul._convert.model_source import ModelSource

_OPTIONS = (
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
    click.option("--force", is_flag=True, help="Replace an existing checkpoint."),
    click.option("--dry-run", is_flag=True, help="Say what would be written, and write nothing."),
    options.dequantize,
    options.format,
    options.storage,
    click.option("--to", help="The target's format. By default its suffix decides."),
    options.json,
)


def writing_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@dataclasses.dataclass(frozen=True)
class Writing:
    target: str
    dtype: tuple[str, ...]
    max_shard_size: str | None
    variant: str | None
    dedupe: bool
    checksums: bool
    force: bool
    dry_run: bool
    dequantize: bool | None
    format: Any
    to: Any
    json: bool

    def run(self, source: str, edit: "Edit") -> None:
        from tensorhaul._convert import job
        from tensorhaul._distributed import ranks_of
        from tensorhaul._write.options import SaveOptions

        started, is_piped = time.perf_counter(), self.target == "-"
        if is_piped and (self.json or sys.stdout.isatty()):
            raise ValueError(
                "the target - needs standard output to itself: a pipe or a file, and no --json"
            )
        patterns, casts = self._casts()
        target = sys.stdout.buffer if is_piped else options.located(self.target)
        settings = SaveOptions(
            dtype=casts,
            max_shard_size=self.max_shard_size,
            dedupe=self.dedupe,
            checksums=self.checksums,
            overwrite=self.force,
            format=self.to,
            progress=True,
        )
        with contextlib.ExitStack() as cleanup:
            planned = job.plan(self.source(source), edit, target, settings, cleanup)
            names = {name for result in planned.outputs for name in result.tensors}
            options.chosen(names, patterns, "--dtype")
            if not self.dry_run:
                job.run(planned, ranks_of(None), cleanup)
        report = {"target": self.target, **_totals(planned), "dry_run": self.dry_run}
        report["seconds"] = round(time.perf_counter() - started, 3)
        if self.json:
            output.show_json(report)
        elif self.dry_run or not is_piped:
            output.show(_summary(report))

    def source(self, argument: str) -> "ModelSource":
        from tensorhaul._convert.model_source import ModelSource

        return ModelSource(
            given=options.source_of(argument),
            format=self.format,
            variant=self.variant,
            dequantize=self.dequantize,
            prefers_folder=False,
        )

    def _casts(self) -> tuple[list[str], object]:
        """The patterns, and the `dtype=` that they make."""
        rules: dict[str, str | None] = {}
        default = None
        for pattern, has_pattern, name in (rule.rpartition("=") for rule in self.dtype):
            dtype = None if name == "keep" else name
            if has_pattern:
                rules[pattern] = dtype
            else:
                default = dtype
        return list(rules), rules | {"*": rules.get("*", default)} if rules else default


def _totals(conversion: "Conversion") -> dict[str, Any]:
    dtypes: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for result in job.outputs:
        for name, (dtype, shape) in result.tensors.items():
            nbytes = 0 if name in result.aliases else byte_size(dtype, shape)
            dtypes[dtype.value].update(tensors=1, bytes=nbytes)
    return {
        "tensors": sum(sums["tensors"] for sums in dtypes.values()),
        "bytes": sum(sums["bytes"] for sums in dtypes.values()),
        "dtypes": dtypes,
        "side_files": [file.path for file in job.side_files],
    }


def _summary(report: dict[str, Any]) -> Iterator[str]:
    what = f"{plural(report['tensors'], 'tensor')} to {printable(report['target'])}"
    size, seconds = amount(report["bytes"]), f"{report['seconds']:.1f} s"
    line = (
        f"Would write {what}: {size}" if report["dry_run"] else f"Wrote {what}: {size} in {seconds}"
    )
    yield from output.wrapped(line)
    for dtype, sums in report["dtypes"].items():
        yield f"  {dtype}: {plural(sums['tensors'], 'tensor')}, {amount(sums['bytes'])}"
    if files := report["side_files"]:
        shown = [*map(printable, files[:12]), *[f"and {len(files) - 12} more"] * (len(files) > 12)]
        yield from output.wrapped(f"  Side files: {', '.join(shown)}")
