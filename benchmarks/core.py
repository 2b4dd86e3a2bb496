"""Single files on the CPU."""

import os
import shutil

import numpy as np
import safetensors
import safetensors.numpy
import safetensors.torch
import torch
import ztensor
from fastsafetensors import fastsafe_open

import tensorhaul

import harness
import models
from harness import Case, touch


def _listing(path):
    def theirs(_):
        with safetensors.safe_open(path, "np") as file:
            return file.keys()

    def ours(_):
        with tensorhaul.open(path) as checkpoint:
            return list(checkpoint)

    def with_ztensor(_):
        with ztensor.open(path) as file:
            return list(file.keys())

    return {
        "ours": ours,
        "peers": {"safetensors": theirs, "ztensor": with_ztensor},
        "check": lambda names: hash(tuple(sorted(names))),
    }


def _fastsafetensors(path):
    file = fastsafe_open([path], nogds=True, device="cpu").__enter__()
    tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    _fastsafetensors.keep = file  # its tensors die with it
    return tensors


def _ztensor(path):
    file = _ztensor.keep = ztensor.open(path)
    return {name: torch.from_dlpack(file[name]) for name in file.keys()}  # noqa: SIM118


def cases(folder, model):
    gpt2, many = models.download(models.GPT2), models.small_tensors(folder, 100_000)
    tiny, size = models.small_tensors(folder, 10), os.path.getsize(model)
    load_file = safetensors.torch.load_file

    def warm_up():
        """First calls import modules and start thread pools; that is not what is measured."""
        for load in (load_file, safetensors.numpy.load_file, _fastsafetensors, _ztensor):
            load(tiny)
        tensorhaul.load(tiny, "torch")
        torch.ones(1 << 20).half()

    def cold():
        warm_up()
        harness.evict(model)

    yield Case("Open and list GPT-2", **_listing(gpt2), loops=400)
    yield Case("Open and list 100,000 tensors", **_listing(many), memory=256 << 20)
    yield Case(
        "Load 100,000 tensors into torch",
        lambda _: tensorhaul.load(many, "torch"),
        {
            "safetensors": lambda _: load_file(many),
            "safetensors pread": lambda _: load_file(many, backend="pread"),
        },
        setup=warm_up,
        memory=256 << 20,
    )

    default = {
        "ours": lambda _: touch(tensorhaul.load(model, "torch")),
        "peers": {
            "safetensors": lambda _: touch(load_file(model)),
            "ztensor": lambda _: touch(_ztensor(model)),
        },
    }
    mapped = {"limits": {"bare mapping": lambda _: harness.raw_map(model)}, "setup": warm_up}
    warm = {"once": lambda: harness.warm(model)}
    yield Case("Warm, default, into torch", **default, **mapped, **warm)
    yield Case(
        "The same, cached by a safetensors load",
        **default,
        **mapped,
        once=lambda: (harness.evict(model), len(touch(load_file(model)))),
    )
    owned = {
        "safetensors pread": lambda _: touch(load_file(model, backend="pread")),
        "safetensors NumPy": lambda _: touch(safetensors.numpy.load_file(model)),
        "safetensors + clone": lambda _: touch({k: v.clone() for k, v in load_file(model).items()}),
        "fastsafetensors": lambda _: touch(_fastsafetensors(model)),
    }
    halved = lambda _: touch({k: v.half() for k, v in load_file(model).items()})  # noqa: E731
    for process, is_long_lived in (("a fresh process", False), ("a long-lived one", True)):
        common = {"setup": warm_up, "memory": size, "is_long_lived": is_long_lived, **warm}
        yield Case(
            f"Warm, into owned memory, in {process}",
            lambda _: touch(tensorhaul.load(model, "torch", io="read")),
            owned,
            {"memory copy": lambda _: harness.raw_read(model)},
            **common,
        )
        yield Case(
            f"Warm, float32 as float16, in {process}",
            lambda _: touch(tensorhaul.load(model, "torch", dtype="float16")),
            {"safetensors + .half()": halved},
            {"zeroing the result's pages": lambda _: _zero(size // 2)},
            **common,
        )

    disk = {"limits": {"direct read": lambda _: harness.raw_read(model, direct=True)}}
    disk |= {"setup": cold, "memory": 2 * size}
    default["peers"]["safetensors pread"] = owned["safetensors pread"]
    yield Case("Cold, default", **default, **disk)
    peers = default["peers"] | {"fastsafetensors": owned["fastsafetensors"]}
    direct = lambda _: touch(tensorhaul.load(model, "torch", io="direct"))  # noqa: E731
    yield Case("Cold, direct", direct, peers, **disk)
    yield from _saves(folder / "saved.safetensors", model, size)


def _zero(nbytes):
    out = harness.fresh(nbytes)
    harness.in_parallel(lambda at: np.copyto(out[at : at + harness.PIECE : 4096], 1), nbytes)
    return out


def _saves(target, model, size):
    def setup():
        target.unlink(missing_ok=True)
        os.sync()
        tensorhaul.dumps({})  # its imports are not what is measured
        return tensorhaul.load(model, "torch", io="read")

    def synced(tensors):
        safetensors.torch.save_file(tensors, target)
        os.fsync(os.open(target, os.O_RDONLY))

    common = {
        "setup": setup,
        "check": lambda _: harness.digest(safetensors.torch.load_file(target)),
        "memory": size,
    }
    yield Case(
        "Save to a new file",
        lambda tensors: tensorhaul.save(tensors, target),
        {"safetensors": lambda tensors: safetensors.torch.save_file(tensors, target)},
        {"raw write": lambda tensors: harness.raw_write(target, tensors)},
        **common,
    )
    shards = target.with_name("shards")

    def in_turn(tensors):
        shards.mkdir()
        for number, names in enumerate(np.array_split(list(tensors), 4)):
            part = {name: tensors[name] for name in names.tolist()}
            safetensors.torch.save_file(
                part, shards / f"model-0000{number + 1}-of-00004.safetensors"
            )

    def raw_shards(tensors):
        shards.mkdir()
        parts = [
            dict(list(tensors.items())[first :: harness.CORES]) for first in range(harness.CORES)
        ]
        harness.in_parallel(
            lambda n: harness.raw_write(shards / str(n), parts[n]), len(parts), piece=1
        )

    yield Case(
        "Save in shards",
        lambda tensors: tensorhaul.save(tensors, shards, max_shard_size=size // 4 + (16 << 20)),
        {"safetensors": in_turn},
        {"raw writes, a file for each core": raw_shards},
        setup=lambda: (shutil.rmtree(shards, ignore_errors=True), setup())[1],
        check=lambda _: harness.digest(tensorhaul.load(shards)),
        memory=size,
    )
    yield Case(
        "Save and sync",
        lambda tensors: tensorhaul.save(tensors, target, durable=True),
        {"safetensors + fsync": synced},
        {"raw write + fsync": lambda tensors: harness.raw_write(target, tensors, sync=True)},
        **common,
    )
