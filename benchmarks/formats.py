"""Paddle's and torch's own files, of 1 GB."""

import os
import warnings

import numpy as np
import paddle
import torch

import tensorhaul

import harness
from harness import Case, touch


def cases(folder, _model):
    warnings.simplefilter("ignore")
    files = {kind: str(folder / f"model.{kind}") for kind in ("pt", "pdparams", "pdiparams")}
    out = folder / "out.safetensors"

    def make():
        rng = np.random.default_rng(0)
        arrays = {f"w{i:03d}": rng.random((2048, 1024), np.float32) for i in range(120)}
        torch.save({name: torch.from_numpy(a) for name, a in arrays.items()}, files["pt"])
        paddle.save({name: paddle.to_tensor(a) for name, a in arrays.items()}, files["pdparams"])
        tensorhaul.save(arrays, files["pdiparams"])
        harness.warm(*files.values())

    harness.in_child(make)
    peers = {
        "pt": ("torch", {"torch.load": lambda _: touch(torch.load(files["pt"]))}),
        "pdparams": ("paddle", {"paddle.load": lambda _: touch(paddle.load(files["pdparams"]))}),
    }
    for kind, (framework, theirs) in peers.items():
        for io in ("auto", "read") if kind == "pt" else ("auto",):
            yield Case(
                f"Load a .{kind}, io={io}",
                lambda _, path=files[kind], name=framework, io=io: touch(
                    tensorhaul.load(path, name, io=io)
                ),
                theirs,
                memory=2 << 30,
            )
    for kind, path in files.items():
        yield Case(
            f"List a .{kind}",
            lambda _, path=path: list(tensorhaul.open(path)),
            {},
            check=len,
            loops=5,
        )
        yield Case(
            f"Convert a .{kind}",
            lambda _, path=path: tensorhaul.save(tensorhaul.open(path), out),
            {},
            setup=lambda: (out.unlink(missing_ok=True), os.sync()),
            check=lambda _: harness.digest(tensorhaul.load(out)),
            memory=1 << 30,
            most_repeats=3,
        )
