"""Run benchmark suites, and print their tables."""

import argparse
import importlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import harness
import models

FRAMEWORKS = ["numpy", "torch", "paddle", "flax", "tensorflow", "mlx"]
SUITES = [
    "large",
    "programs",
    "core",
    *(f"dropin:{name}" for name in FRAMEWORKS),
    "shards",
    "formats",
    "distributed",
    "trainers",
    "runs",
    "porting",
    "quantized",
    "remote",
    "buckets",
]


def run_suite(suite, options):
    name, _, variant = suite.partition(":")
    model = options.model or models.download(models.BART)
    print(f"\n{suite}\n\n{harness.HEADER}", flush=True)
    rows = []
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        arguments = [Path(folder), model, *([variant] if variant else [])]
        for case in importlib.import_module(name).cases(*arguments):
            if options.only.lower() in case.title.lower():
                rows.append(row := harness.measure(case, options.repeats))
                print(harness.table_row(row), flush=True)
                with open(options.folder / "results.jsonl", "a") as results:
                    print(json.dumps({"suite": suite, **row}), file=results)
    if options.chart and suite == "programs":
        importlib.import_module("chart").draw(rows, options.chart)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=SUITES, help=", ".join(SUITES))
    parser.add_argument("--model", help="a float32 safetensors file; by default BART")
    parser.add_argument("--only", default="", help="rows whose title has this text")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--folder", type=Path, default=Path("build"), help="for scratch files")
    parser.add_argument("--chart", type=Path, help="where to draw the programs suite's rows")
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    if len(options.suites) == 1:
        return run_suite(options.suites[0], options)
    # A process for each suite, since not all frameworks can share one.
    flags = [
        f"--{key}={value}" for key, value in vars(options).items() if value and key != "suites"
    ]
    for suite in options.suites:
        subprocess.run([sys.executable, __file__, suite, *flags], check=True)


if __name__ == "__main__":
    main()
