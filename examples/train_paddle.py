"""Trains a Paddle model, keeps some steps, stops on SIGTERM, and resumes.

python examples/train_paddle.py FOLDER STEPS
"""

import signal
import sys

import paddle

import tensorhaul

folder, total = sys.argv[1], int(sys.argv[2])
paddle.seed(0)
model = paddle.nn.Sequential(paddle.nn.Linear(8, 32), paddle.nn.ReLU(), paddle.nn.Linear(32, 8))
optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
state = {"model": model, "optimizer": optimizer, "rng": paddle.base.core.default_cpu_generator()}

with tensorhaul.CheckpointManager(
    folder, keep_last=2, keep_best=1, monitor="loss", stop_signals=[signal.SIGTERM]
) as checkpoints:
    done = checkpoints.restore(into=state) or 0
    for step in range(done + 1, total + 1):
        loss = model(paddle.randn([4, 8])).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        stop = checkpoints.should_stop()
        if stop or step % 5 == 0:
            checkpoints.save(step, state, metrics={"loss": loss})
        if stop:
            break
    print(f"went on from step {done}, and has {checkpoints.steps()}")
