"""Trains with JAX and optax, keeps some steps, stops on SIGTERM, and resumes.

python examples/train_jax.py FOLDER STEPS
"""

import signal
import sys

import jax
import optax

import tensorhaul

folder, total = sys.argv[1], int(sys.argv[2])
optimizer = optax.adamw(0.01)
params = {"w": jax.numpy.ones((8, 8))}
# JAX's arrays cannot change, so `restore` puts new ones in this dict.
state = {"params": params, "optimizer": optimizer.init(params), "key": jax.random.key(0)}


@jax.jit
def train(state):
    key, for_data = jax.random.split(state["key"])
    data = jax.random.normal(for_data, (4, 8))
    loss, grads = jax.value_and_grad(lambda p: ((data @ p["w"]) ** 2).mean())(state["params"])
    updates, moments = optimizer.update(grads, state["optimizer"], state["params"])
    params = optax.apply_updates(state["params"], updates)
    return {"params": params, "optimizer": moments, "key": key}, loss


with tensorhaul.CheckpointManager(
    folder, keep_last=2, keep_best=1, monitor="loss", stop_signals=[signal.SIGTERM]
) as checkpoints:
    done = checkpoints.restore(into=state) or 0
    for step in range(done + 1, total + 1):
        state, loss = train(state)
        stop = checkpoints.should_stop()
        if stop or step % 5 == 0:
            checkpoints.save(step, state, metrics={"loss": loss})
        if stop:
            break
    print(f"went on from step {done}, and has {checkpoints.steps()}")
