"""Each rank loads its part. Run it alone, or with `torchrun --nproc-per-node 2`."""

import os
import sys

import torch
import torch.distributed as dist

import tensorhaul

source = sys.argv[1]
with tensorhaul.open(source) as checkpoint:
    # Matrices are cut by columns, and vectors by rows.
    split = {name: len(info.shape) - 1 for name, info in checkpoint.info.items() if info.shape}

if "RANK" in os.environ:
    dist.init_process_group("gloo")
    group, size = dist.group.WORLD, dist.get_world_size()
else:
    group, size = tensorhaul.Rank(0, 1), 1
parts = tensorhaul.load(source, "torch", split=split, group=group)

everyone = [parts] * size
if size > 1:
    dist.all_gather_object(everyone, parts)
    dist.destroy_process_group()
joined = {
    name: torch.cat([theirs[name] for theirs in everyone], split[name]) if name in split else part
    for name, part in parts.items()
}
equal = tensorhaul.dumps(joined) == tensorhaul.dumps(tensorhaul.load(source))
print(f"{size} ranks, {len(parts)} tensors, equal to the checkpoint: {equal}")
