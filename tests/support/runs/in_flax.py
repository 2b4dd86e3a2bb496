import jax
import numpy as np
import optax
from flax import linen, nnx
from flax.training.train_state import TrainState


class NnxRun:
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        layers = (
            nnx.Linear(4, 4, rngs=rngs),
            nnx.BatchNorm(4, rngs=rngs),
            nnx.Dropout(0.5, rngs=rngs),
        )
        model = nnx.Sequential(*layers)
        optimizer = nnx.Optimizer(
            model, optax.adamw(optax.linear_schedule(0.1, 0, 9)), wrt=nnx.Param
        )
        self.state = {"model": model, "optimizer": optimizer, "data": nnx.Rngs(seed + 9)}

    def step(self):
        model, optimizer, data = self.state.values()
        x = jax.random.normal(data(), (3, 4))
        loss, gradients = nnx.value_and_grad(lambda model: (model(x) ** 2).sum())(model)
        optimizer.update(model, gradients)
        return loss.item()


class LinenRun:
    def __init__(self, seed):
        model, key = linen.Dense(2), jax.random.key(seed)
        params = model.init(key, np.ones((1, 4)))
        train = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(0.1))
        self.state = {"train": train, "key": key}

    def step(self):
        self.state["key"], key = jax.random.split(self.state["key"])
        train, x = self.state["train"], jax.random.normal(key, (3, 4))
        loss, grads = jax.value_and_grad(lambda p: (train.apply_fn(p, x) ** 2).sum())(train.params)
        self.state["train"] = train.apply_gradients(grads=grads)
        return loss.item()
