"""Trains under FSDP2, keeps some steps, stops on SIGTERM, and resumes on any number of ranks.

torchrun --nproc-per-node 2 examples/train_fsdp.py FOLDER STEPS
"""

import signal
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import tensorhaul

folder, total = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo")
world = dist.group.WORLD

model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 8))
fully_shard(model, mesh=init_device_mesh("cpu", (world.size(),)))
optimizer = torch.optim.AdamW(model.parameters())
state = {"model": model, "optimizer": optimizer}

with tensorhaul.CheckpointManager(
    folder, keep_last=2, keep_best=1, monitor="loss", stop_signals=[signal.SIGTERM], group=world
) as checkpoints:
    done = checkpoints.restore(into=state) or 0
    for step in range(done + 1, total + 1):
        loss = model(torch.randn(4, 8)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        stop = checkpoints.should_stop()
        if stop or step % 5 == 0:
            checkpoints.save(step, state, metrics={"loss": loss})
        if stop:
            break
    print(f"rank {world.rank()} went on from step {done}, and has {checkpoints.steps()}")

dist.destroy_process_group()
