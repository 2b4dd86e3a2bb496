"""Time and memory at a usual size and at ten times that. Linear growth is a factor of 10."""

import argparse
import os
import shutil
import tempfile
from functools import partial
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
HOLDING = ("load_into", "save", "replace", "save, one by one")  # these begin with the tensors


def cases(folder, count, values, shards):
    source, out = folder / "source", f"{folder}/out/"
    options = {"max_shard_size": 4 * values * count // shards, "durable": False}
    shutil.rmtree(source, ignore_errors=True)
    row = np.random.default_rng(0).random(values, np.float32)

    def make():
        names = (f"layers.{i // 10}.part{i % 10}.weight" for i in range(count))
        tensorhaul.save(dict.fromkeys(names, row), source, checksums=True, **options)
        harness.warm(*source.iterdir())

    harness.in_child(make)  # or the samples would reuse the memory that it freed

    def setup(title):
        shutil.rmtree(out, ignore_errors=True)
        if title == "replace":
            shutil.copytree(source, out, copy_function=os.link)
        os.sync()
        return tensorhaul.load(source, io="read") if title in HOLDING else None

    def convert(_):
        with tensorhaul.open(source) as checkpoint:
            tensorhaul.save(checkpoint, out, dtype="float16", **options)

    works = {
        "open": lambda _: list(tensorhaul.open(source)),
        "load": lambda _: touch(tensorhaul.load(source, io="read")),
        "stream": lambda _: sum(1 for _ in tensorhaul.stream(source, max_memory="128MiB")),
        "load_into": lambda tensors: tensorhaul.load_into(tensors, source),
        "save": lambda tensors: tensorhaul.save(tensors, out, **options),
        "replace": lambda tensors: tensorhaul.save(tensors, out, **options),
        "save, one by one": lambda tensors: tensorhaul.save(iter(tensors.items()), out, **options),
        "convert": convert,
        "verify": lambda _: tensorhaul.verify(source),
        "diff": lambda _: tensorhaul.diff(source, source),
    }
    for title, work in works.items():

        def check(result, title=title):
            if title.startswith(("save", "replace", "convert")):
                assert len(saved := tensorhaul.load(out)) == count
                assert np.allclose(saved.popitem()[1], row, atol=1e-3)
            elif title == "load":
                assert len(result) == count and np.array_equal(result.popitem()[1], row)
            else:
                assert result

        memory = (256 << 20) + 4 * values * count
        yield Case(title, work, {}, setup=partial(setup, title), check=check, memory=memory)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=GROWTH, help=", ".join(GROWTH))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--start", type=int, default=1, help="a multiple of the usual size")
    parser.add_argument("--only", nargs="*", help="the kinds of work")
    options = parser.parse_args()
    Path("build").mkdir(exist_ok=True)
    print("| Ten times the | Work | Time | Factor | Peak MiB |\n|---|---|---|---|---|")
    for kind in options.kinds:
        with tempfile.TemporaryDirectory(dir="build") as folder:
            usual, tenfold = (
                [
                    harness.measure(c, options.repeats)
                    for c in cases(Path(folder), *sizes)
                    if c.title in (options.only or [c.title])
                ]
                for sizes in map(GROWTH[kind], (options.start, 10 * options.start))
            )
        for a, b in zip(usual, tenfold, strict=True):
            times = f"{harness.duration(a['ours'])}, {harness.duration(b['ours'])}"
            factor, peaks = b["ours"] / a["ours"], f"{a['peak'] >> 20}, {b['peak'] >> 20}"
            print(f"| {kind} | {a['title']} | {times} | {factor:.1f} | {peaks} |", flush=True)


if __name__ == "__main__":
    main()
