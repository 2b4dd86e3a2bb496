"""Shards, and work that must stay in bounded memory."""

import os
import shutil

import ml_dtypes  # noqa: F401 (gives NumPy the name bfloat16)
import numpy as np
import safetensors.numpy

import tensorhaul

import harness
from harness import Case, touch


def cases(folder, model):
    size, out = os.path.getsize(model), folder / "out"
    one, many = folder / "one.safetensors", folder / "many"

    def prepare():
        with tensorhaul.open(model) as checkpoint:
            tensorhaul.save(checkpoint, one)
            tensorhaul.save(checkpoint, many, max_shard_size=size // 30, durable=False)
        harness.warm(one, *many.iterdir())

    for io in ("auto", "read"):
        yield Case(
            f"Load about 30 shards, io={io}",
            lambda _, io=io: touch(tensorhaul.load(many, io=io)),
            {"the same from one file": lambda _, io=io: touch(tensorhaul.load(one, io=io))},
            once=prepare,
            memory=size,
        )

    def recast(source):
        with tensorhaul.open(source) as checkpoint:
            tensorhaul.save(checkpoint, out, dtype="bfloat16", max_shard_size="200MB")

    def by_hand(_):
        out.mkdir()
        tensors = {k: v.astype("bfloat16") for k, v in safetensors.numpy.load_file(model).items()}
        safetensors.numpy.save_file(tensors, out / "model.safetensors")

    clean = {"setup": lambda: (shutil.rmtree(out, ignore_errors=True), os.sync())}
    yield Case(
        "Recast and reshard",
        lambda _: recast(model),
        {"safetensors + astype": by_hand},
        check=lambda _: harness.digest(tensorhaul.load(out)),
        memory=2 * size,
        **clean,
    )

    def tenfold():
        with tensorhaul.open(model) as source:
            copies = {f"{i}.{name}": source.slice(name) for i in range(10) for name in source}
            tensorhaul.save(copies, folder / "large", max_shard_size="5GB")

    def one_tensor():
        shutil.rmtree(folder / "large", ignore_errors=True)
        tensorhaul.save(
            {"huge": np.broadcast_to(np.ones(1 << 20, "f4"), (1200, 1 << 20))}, folder / "large"
        )

    for title, once in (("ten times the size", tenfold), ("one 5 GB tensor", one_tensor)):
        yield Case(
            f"The same, {title}",
            lambda _: recast(folder / "large"),
            {},
            once=once,
            check=lambda _: len(tensorhaul.open(out)),
            most_repeats=1,
            **clean,
        )
