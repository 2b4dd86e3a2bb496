"""Spread a checkpoint over four CPU devices; only the shards are read."""

import sys

import jax

import tensorhaul

jax.config.update("jax_num_cpu_devices", 4)
mesh = jax.sharding.Mesh(jax.devices("cpu"), "model")
source = sys.argv[1]
with tensorhaul.open(source) as checkpoint:
    matrices = [n for n, i in checkpoint.info.items() if len(i.shape) == 2 and i.shape[1] % 4 == 0]

by_columns, replicated = (jax.NamedSharding(mesh, spec) for spec in (jax.P(None, "model"), jax.P()))
arrays = tensorhaul.load(source, "jax", {**dict.fromkeys(matrices, by_columns), "*": replicated})

equal = tensorhaul.dumps(arrays) == tensorhaul.dumps(tensorhaul.load(source))
print(f"{mesh.size} devices, {len(matrices)} sharded tensors, equal to the checkpoint: {equal}")
