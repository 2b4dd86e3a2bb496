"""Each rank loads its part. Run it alone, or with `python -m paddle.distributed.launch`."""

import sys

import numpy as np
import paddle.distributed as dist

import tensorhaul

source = sys.argv[1]
with tensorhaul.open(source) as checkpoint:
    split = {name: len(info.shape) - 1 for name, info in checkpoint.info.items() if info.shape}

size = dist.get_world_size()
group = dist.init_parallel_env() if size > 1 else tensorhaul.Rank(0, 1)
parts = tensorhaul.load(source, "paddle", split=split, group=group)

# To check the result, pass the parts round as bytes and join them.
packed = [tensorhaul.dumps(parts)]
if size > 1:
    dist.all_gather_object(packed := [], tensorhaul.dumps(parts))
everyone = [tensorhaul.load(data) for data in packed]
joined = {
    name: np.concatenate([each[name] for each in everyone], split[name]) if name in split else part
    for name, part in parts.items()
}
equal = tensorhaul.dumps(joined) == tensorhaul.dumps(tensorhaul.load(source))
print(f"{size} ranks, {len(parts)} tensors, equal to the checkpoint: {equal}")
