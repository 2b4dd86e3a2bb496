"""Trains under FSDP2, checkpoints in the background, and resumes on any number of ranks.

torchrun --nproc-per-node 2 examples/train_fsdp.py FOLDER
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import tensorhaul

folder = sys.argv[1]
dist.init_process_group("gloo")
world = dist.group.WORLD

model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 8))
fully_shard(model, mesh=init_device_mesh("cpu", (world.size(),)))
optimizer = torch.optim.AdamW(model.parameters())
state = {"model": model, "optimizer": optimizer, "step": 0}
if os.path.exists(folder):
    tensorhaul.load_state(folder, into=state, group=world)

for _ in range(10):
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    state["step"] += 1
    if state["step"] % 5 == 0:
        tensorhaul.save_state(state, folder, group=world, background=True)

print(f"rank {world.rank()} reached step {state['step']}")
dist.destroy_process_group()  # the last save goes on, and the exit waits for it
