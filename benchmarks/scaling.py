"""Time and memory at a usual size and at ten times that. Linear growth is a factor of 10."""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np

import tensorhaul

import harness
from harness import Case, touch

# For the usual size: tensors, float32 values in each, and shards.
GROWTH = {
    "tensors": lambda times: (10_000 * times, 64, 1),
    "shards": lambda times: (500 * times, 64, 100 * times),
    "bytes": lambda times: (100, 1_000_000 * times, 1),
}


def cases(folder, count, values, shards):
    source, out = folder / "source", f"{folder}/out/"
    options = {"max_shard_size": 4 * values * count // shards, "durable": False}
    shutil.rmtree(source, ignore_errors=True)
    row = np.random.default_rng(0).random(values, np.float32)
    names = [f"layers.{i // 10}.part{i % 10}.weight" for i in range(count)]
    tensorhaul.save(dict.fromkeys(names, row), source, checksums=True, **options)
    harness.warm(*source.iterdir())

    def owned():
        shutil.rmtree(out, ignore_errors=True)
        os.sync()
        return tensorhaul.load(source, io="read")

    def convert(_):
        with tensorhaul.open(source) as checkpoint:
            tensorhaul.save(checkpoint, out, dtype="float16", **options)

    works = {
        "open": lambda _: list(tensorhaul.open(source)),
        "load": lambda _: touch(tensorhaul.load(source, io="read")),
        "stream": lambda _: sum(1 for _ in tensorhaul.stream(source, max_memory="128MiB")),
        "load_into": lambda tensors: tensorhaul.load_into(tensors, source),
        "save": lambda tensors: tensorhaul.save(tensors, out, **options),
        "save, one by one": lambda tensors: tensorhaul.save(iter(tensors.items()), out, **options),
        "convert": convert,
        "verify": lambda _: tensorhaul.verify(source),
        "diff": lambda _: tensorhaul.diff(source, source),
    }
    for title, work in works.items():

        def check(result, title=title):
            if title.startswith(("save", "convert")):
                assert tensorhaul.diff(out, source, ignore_dtype=True, atol=1e-3)
            elif title == "load":
                assert len(result) == count and np.array_equal(result[names[-1]], row)
            else:
                assert result

        yield Case(title, work, {}, setup=owned, check=check, memory=4 * values * count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=GROWTH, help=", ".join(GROWTH))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    Path("build").mkdir(exist_ok=True)
    print("| Ten times the | Work | Time | Factor | Peak MiB |\n|---|---|---|---|---|")
    for kind in options.kinds:
        with tempfile.TemporaryDirectory(dir="build") as folder:
            usual, tenfold = (
                [harness.measure(c, options.repeats) for c in cases(Path(folder), *sizes)]
                for sizes in map(GROWTH[kind], (1, 10))
            )
        for a, b in zip(usual, tenfold, strict=True):
            times = f"{harness.duration(a['ours'])}, {harness.duration(b['ours'])}"
            factor, peaks = b["ours"] / a["ours"], f"{a['peak'] >> 20}, {b['peak'] >> 20}"
            print(f"| {kind} | {a['title']} | {times} | {factor:.1f} | {peaks} |", flush=True)


if __name__ == "__main__":
    main()
