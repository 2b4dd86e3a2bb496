"""What each rank does in test_ranks.py: `rank_worker.py FRAMEWORK FOLDER SCENARIO`."""

import datetime
import os
import sys
import warnings

import numpy as np
import pytest

import tensorhaul
from tensorhaul._distributed import schedule
from tensorhaul._storage.local.local_store import LocalStore

import support
from support import assert_same, floats, sample
from support.launching import finish_rank

ARRAYS = {
    "rows": floats(3, 5),
    "cols": floats(3, 5, seed=1),
    "scalar": floats(),
    "none": floats(4, 0),
}
ARRAYS |= {"narrow": floats(6, 1), "middle": floats(4, 7, 3), "whole": floats(700, 300)}
ARRAYS |= {"wide": floats(900, 1001), "tall": floats(1001, 400)}
ARRAYS |= {f"as.{d}": sample(d, (3, 5)) for d in ("BOOL", "I16", "BF16", "F8_E4M3", "I64", "C64")}
SPLIT = {
    "rows": 0,
    "cols": 1,
    "none": 1,
    "narrow": -1,
    "middle": 1,
    "wide": 1,
    "tall": 0,
    "as.*": 1,
}


def part(name, array, index, size):
    dim = SPLIT.get("as.*" if name.startswith("as.") else name)
    if dim is None:
        return array
    chunk = -(-array.shape[dim] // size)
    return array.take(range(array.shape[dim])[index * chunk : (index + 1) * chunk], dim)


def parts(index, size, dtype=None):
    cut = {name: part(name, array, index, size) for name, array in ARRAYS.items()}
    return tensorhaul.load(tensorhaul.dumps(cut, dtype=dtype))


def every_call(group, index, size, device=None):
    options = {"split": SPLIT, "group": group}
    for budget in (100_000, schedule.BUDGET):
        schedule.BUDGET = budget
        for dtype in (None, "bf16", "f64"):
            loaded = tensorhaul.load(source, name, device, dtype=dtype, **options)
            assert_same(loaded, parts(index, size, dtype))
    streamed = tensorhaul.stream(source, name, device, max_memory="1MB", **options)
    assert_same(dict(streamed), parts(index, size))
    zeros = {key: np.zeros_like(array) for key, array in parts(index, size, "f16").items()}
    target = tensorhaul.load(tensorhaul.dumps(zeros), name, device)
    target["cols"] = np.zeros(zeros["cols"].shape[::-1], "f2").T
    tensorhaul.load_into(target, source, **options)
    assert_same(target, parts(index, size, "f16"))
    assert_same(tensorhaul.load(source, group=group), ARRAYS)


def results():
    every_call(world, rank, size)
    before = support.bytes_read()
    tensorhaul.load(source, name, split=SPLIT, group=world)
    # 16 KiB of each shard is read with its header.
    share = sum(array.nbytes for array in ARRAYS.values()) / size
    assert 0.95 * share < support.bytes_read() - before < 1.02 * share + 60_000
    with pytest.warns(tensorhaul.CastOverflowWarning, match="'big'"):
        tensorhaul.load(
            tensorhaul.dumps({"big": np.float32([1e9, 0, 0])}), dtype="f16", group=world
        )


def on_cuda():
    every_call(world, rank, size, "cuda:0")
    every_call(world, rank, size)


def subgroup():
    group = distributed.new_group([1, 2])
    if rank:
        every_call(group, rank - 1, 2)
    else:
        with pytest.raises((TypeError, ValueError), match="group"):
            tensorhaul.load(source, group=group)


def failures():
    odd = rank == 1
    cases = [
        ({"source": source + "x"}, "rank 1 failed: FileNotFoundError"),
        (
            {"source": tensorhaul.dumps(ARRAYS | {"wide": ARRAYS["wide"] + 1})},
            "different checkpoint",
        ),
        ({"select": "rows"}, "rank 1 asks for other tensors"),
        ({"split": {"*": 7}}, "rank 1 failed: ValueError.*no dimension 7"),
        ({"split": SPLIT | {"wide": 0}}, "rank 1 has another split"),
        ({"framework": "tourch"}, "rank 1 failed: ValueError: unknown framework"),
    ]
    usual = {"source": tensorhaul.dumps(ARRAYS), "framework": name, "split": SPLIT, "group": world}
    for change, phrase in cases:
        with pytest.raises(tensorhaul.Error, match=phrase):
            tensorhaul.load(**usual | (change if odd else {}))

    schedule.BUDGET, read_into = 100_000, LocalStore.read_into
    for allowed in (0, 1_000, 400_000, 1_500_000):
        budget = [allowed]

        def failing(self, offset, out, budget=budget):
            budget[0] -= len(out)
            if odd and budget[0] < 0:
                raise OSError(5, "Input/output error")
            read_into(self, offset, out)

        LocalStore.read_into = failing
        with pytest.raises(tensorhaul.Error, match=r"rank 1 failed: OSError.*Input/output"):
            tensorhaul.load(source, name, split=SPLIT, group=world)
    LocalStore.read_into = read_into

    stream = tensorhaul.stream(source, name, max_memory=1, group=world)
    if odd:
        next(stream)
        stream.close()
    else:
        with pytest.raises(tensorhaul.Error, match="rank 1 failed: it stopped iterating"):
            list(stream)
    for _ in tensorhaul.stream(source, name, max_memory=1, group=world):
        break
    assert_same(tensorhaul.load(source, group=world), ARRAYS)


def killed():
    schedule.BUDGET = 100_000
    die = lambda done, total: rank == 1 and done and os.kill(os.getpid(), 9)  # noqa: E731
    tensorhaul.load(source, name, split=SPLIT, group=world, progress=die)


def dtensors():
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    def make():
        return torch.nn.Sequential(
            torch.nn.Linear(5, 12), torch.nn.Linear(12, 7), torch.nn.Linear(7, 1)
        )

    torch.manual_seed(0)
    whole, x = make(), torch.randn(4, 5)
    data = tensorhaul.dumps(whole.state_dict())
    mesh = init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("data", "model"))
    for device, group in (("cpu", None), ("meta", world)):
        with torch.device(device):
            model = make()
        parallelize_module(model, mesh["model"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        fully_shard(model, mesh=mesh["data"])
        tensorhaul.load_into(model, data, group=group)
        assert_same({k: v.full_tensor() for k, v in model.state_dict().items()}, whole.state_dict())
        with torch.no_grad():
            assert torch.allclose(model(x), whole(x), atol=1e-6)


def drop_in():
    import fastsafetensors

    import tensorhaul.fastsafetensors

    files = [f"{folder}/{stem}.safetensors" for stem in "bac"]

    def program(package):
        options = {"nogds": True, "framework": "pytorch" if name == "torch" else name}
        group = world if size > 1 else None
        loader = package.SafeTensorsFileLoader(group, "cpu", **options)
        loader.set_tensor_filter(lambda key: key != "b.3")
        loader.add_filenames({0: files[:2], 1: files[2:]} if size > 1 else {0: files})
        buffer = loader.copy_files_to_device()
        seen = [loader.get_keys(), loader.get_shape("a.0"), list(buffer.key_to_rank_lidx.items())]
        seen += [buffer.get_filename("c.1"), buffer.get_shape("c.1")]
        tensors = [
            buffer.get_tensor("a.0"),
            buffer.get_sharded("a.1", 0),
            buffer.get_sharded("c.0", 1),
        ]
        tensors += [
            buffer.get_multi_cols(["b.0", "b.1"], 0).get_raw(),
            buffer.push_tensor("c.1", 0),
        ]
        tensors += [t.get_raw() for t in buffer.as_dict({"a.2": 1, "c.2": -1}).values()]
        with pytest.raises(ValueError, match=r"key b\.3 was not found"):
            buffer.get_tensor("b.3")
        buffer.close()
        loader.reset()
        seen.append(loader.get_keys())
        loader.close()
        with package.fastsafe_open(files, pg=group, **options) as file:
            seen += [file.keys(), file.metadata()]
            tensors.append(file.get_tensor("b.2"))
        if name == "paddle" and package is fastsafetensors:
            group = None  # its ParallelLoader fails on a Paddle group
        weights = package.ParallelLoader(group, files, use_tqdm_on_load=False, **options)
        seen.append([(key, support.summary(tensor)) for key, tensor in weights.iterate_weights()])
        return seen + [None if tensor is None else support.summary(tensor) for tensor in tensors]

    for theirs, ours in zip(
        program(fastsafetensors), program(tensorhaul.fastsafetensors), strict=True
    ):
        assert theirs == ours, (theirs, ours)
    loader = tensorhaul.fastsafetensors.SafeTensorsFileLoader(world, framework=name)
    loader.add_filenames({0: [f"{source}/{file}" for file in sorted(os.listdir(source))[:-1]]})
    uneven = loader.copy_files_to_device().get_sharded("cols", 1)
    assert_same({"": uneven}, {"": part("cols", ARRAYS["cols"], rank, size)})


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    name, folder, scenario = sys.argv[1:]
    name, _, backend = name.partition(":")
    source, rank, size = folder + "/model", int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if name == "torch":
        import torch.distributed as distributed

        distributed.init_process_group(backend or "gloo", timeout=datetime.timedelta(seconds=60))
        world = distributed.group.WORLD
    else:
        import paddle.distributed as distributed

        world = distributed.init_parallel_env() if size > 1 else None
    globals()[scenario]()
    if size > 1:
        distributed.barrier()
    if name == "torch":
        distributed.destroy_process_group()
    finish_rank()
