"""What a manager costs: checksums in a save and a restore, and finding the newest step."""

import os
import shutil

import torch

import tensorhaul

import harness
from harness import Case


def cases(folder, model):
    run, size = folder / "run", os.path.getsize(model)

    def state():
        return {"model": tensorhaul.load(model, "torch", io="read"), "step": 1}

    def fresh_state():
        shutil.rmtree(run, ignore_errors=True)
        os.sync()
        tensorhaul.CheckpointManager(run)  # its imports are not what is measured
        return state()

    def save(**options):
        manager = tensorhaul.CheckpointManager
        return lambda state: manager(run, **options).save(1, state).result()

    for title, options in (("a durable save", {}), ("a save to the cache", {"durable": False})):
        yield Case(
            f"Checksums in {title}",
            save(background=False, **options),
            {"without": save(background=False, checksums=False, **options)},
            setup=fresh_state,
            check=lambda _: harness.digest(tensorhaul.load(run / "step-00000001")),
            memory=size,
        )

    def restore(verify):
        def work(into):
            tensorhaul.CheckpointManager(run).restore(into, verify=verify)
            return into["model"]

        return work

    for title, prepare in (("cold", harness.evict), ("warm", harness.warm)):

        def empty_state(prepare=prepare):
            tensors = {
                name: torch.zeros(i.shape) for name, i in tensorhaul.open(model).info.items()
            }
            prepare(*run.glob("*/*"))
            return {"model": tensors}

        yield Case(
            f"Checksums in a {title} restore",
            restore(True),
            {"without": restore(False)},
            setup=empty_state,
            once=lambda: save()(fresh_state()),
            memory=size,
        )

    def many_steps():
        shutil.rmtree(run, ignore_errors=True)
        save()({"step": 1})
        for step in range(2, 10_001):
            shutil.copytree(run / "step-00000001", run / f"step-{step:08d}")

    calls = {"Restore the newest of": lambda m: m.restore({}), "List": lambda m: m.steps()[-1]}
    for title, call in calls.items():
        yield Case(
            f"{title} 10,000 steps",
            lambda _, call=call: call(tensorhaul.CheckpointManager(run)),
            {},
            once=lambda: (run / "step-00010000").exists() or many_steps(),
            check=int,
        )
