"""Ranks that write distributed checkpoints with the frameworks' own code: `FRAMEWORK FOLDER`."""

import os
import sys
from pathlib import Path

import numpy as np

import tensorhaul

from support import assert_same, floats, sample
from support.launching import finish_rank

ARRAYS = {"rows": floats(7, 5), "columns": floats(4, 7, seed=1), "few": floats(1, 3)}
ARRAYS |= {"cube": sample("BF16", (3, 8, 2)), "copied": sample("I64", (4,)), "scalar": floats()}
ARRAYS |= {"large": floats(600, 2000), "none": floats(0, 3)}
AXES = {"rows": 0, "columns": 1, "few": 0, "cube": 1, "large": 0}


def torch_model():
    import torch

    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.ReLU(), torch.nn.Linear(7, 1))


def with_torch(folder, rank, size):
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    torch.distributed.init_process_group("gloo")
    mesh, whole = init_device_mesh("cpu", (size,)), tensorhaul.load(tensorhaul.dumps(ARRAYS), "pt")

    def spread(tensors, axis_of):
        return {
            name: distribute_tensor(
                t, mesh, [Shard(axis_of(t, name)) if name in AXES else Replicate()]
            )
            for name, t in tensors.items()
        }

    state = spread(whole, lambda _, name: AXES[name])
    dcp.save(state, checkpoint_id=folder / "plain")
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder / "threads", thread_count=2))
    dcp.save(state, checkpoint_id=folder / "alone", use_collectives=False)
    files = {name: 1 + number % 2 for number, name in enumerate(state)}
    writer = dcp.HuggingFaceStorageWriter(str(folder / "safetensors"), files, save_distributed=True)
    dcp.save(state, storage_writer=writer)
    if size == 4:
        grid = init_device_mesh("cpu", (2, 2))
        cuts = {"rows": [Shard(0), Shard(1)], "columns": [Replicate(), Shard(1)]}
        both = {name: distribute_tensor(whole[name], grid, cut) for name, cut in cuts.items()}
        dcp.save(whole | both, checkpoint_id=folder / "grid")

    model = fully_shard(torch_model(), mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.full((2, 4), rank + 1.0)).sum().backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    extra = {"step": 7, "random": (torch.arange(3), "text")}
    dcp.save({"model": weights, "optimizer": moments, **extra}, checkpoint_id=folder / "trained")
    with torch.no_grad():
        np.save(folder / f"output{rank}.npy", model(torch.ones(2, 4)))

    torch.distributed.barrier()
    for source in sorted(folder.parent.glob("*/plain")):  # also those of other numbers of ranks
        zeros = {name: torch.zeros_like(tensor) for name, tensor in whole.items()}
        target = spread(zeros, lambda tensor, _: tensor.ndim - 1)
        tensorhaul.load_into(target, source)
        assert_same({name: tensor.full_tensor() for name, tensor in target.items()}, whole)
        loaded = tensorhaul.load(source, group=torch.distributed.group.WORLD)
        assert_same({name: loaded[name] for name in whole}, whole)
    torch.distributed.destroy_process_group()


def paddle_model():
    import paddle

    paddle.seed(0)
    return paddle.nn.Sequential(paddle.nn.Linear(4, 6), paddle.nn.ReLU(), paddle.nn.Linear(6, 1))


def with_paddle(folder, rank, size):
    import paddle
    import paddle.distributed as dist

    dist.init_parallel_env()

    def piece(name, array):
        start, shape = [0] * array.ndim, array.shape
        if (axis := AXES.get(name)) is not None:
            parts = np.array_split(array, size, axis)
            start[axis], array = sum(part.shape[axis] for part in parts[:rank]), parts[rank]
        local = tensorhaul.load(tensorhaul.dumps({"": array}), "paddle")[""]
        return dist.ShardedWeight(name, local, array.shape, shape, tuple(start))

    def flattened(name, array):
        start, stop = (array.size * r // size for r in (rank, rank + 1))
        local = tensorhaul.load(tensorhaul.dumps({"": array.ravel()[start:stop]}), "paddle")[""]
        box = array.shape, array.shape, (0,) * array.ndim
        return dist.ShardedWeight(name, local, *box, True, slice(start, stop))

    state = {name: piece(name, array) for name, array in ARRAYS.items()}
    dist.save_state_dict(state, str(folder / "plain"))
    dist.save_state_dict(state, str(folder / "replicas"), save_replicas=True)
    dist.save_state_dict(state, str(folder / "safetensors"), safetensors=True)
    flat = {name: flattened(name, ARRAYS[name]) for name in ("rows", "cube", "large")}
    dist.save_state_dict(state | flat, str(folder / "flattened"))

    model, mesh = paddle_model(), dist.ProcessMesh(list(range(size)))
    np.save(folder / f"output{rank}.npy", model(paddle.ones([2, 4])).numpy())
    weights = {
        name: dist.shard_tensor(
            p, mesh, [dist.Shard(p.ndim - 1) if name[0] == "0" else dist.Replicate()]
        )
        for name, p in model.state_dict().items()
    }
    dist.save_state_dict({"model": weights}, str(folder / "trained"))
    dist.barrier()


if __name__ == "__main__":
    run = {"torch": with_torch, "paddle": with_paddle}[sys.argv[1]]
    run(Path(sys.argv[2]), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    finish_rank()
