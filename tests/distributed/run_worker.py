"""One rank of an FSDP run with a data loader's workers, which a manager looks after.

Its arguments are the folder, the last step, and a fault: "none", "term STEP", or "kill CALLS",
which kills one rank at that call of the system's, counted from the start of its second save.
"""

import itertools
import os
import signal
import sys
import warnings

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import tensorhaul
from tensorhaul._storage.remote.clients import Client


def die_at_a_call(number):
    """Calls on files, and requests to a bucket."""
    calls, me = itertools.count(), os.getpid()

    def count(*_):
        if os.getpid() == me and next(calls) == number:
            os.kill(me, signal.SIGKILL)

    request = Client._call
    Client._call = lambda *given, **options: count() or request(*given, **options)
    sys.addaudithook(lambda event, _: event.startswith("os.") and count())


def main(folder, total, fault, when=None):
    warnings.filterwarnings("error", module="tensorhaul")
    dist.init_process_group("gloo")
    world, rank = dist.group.WORLD, dist.get_rank()
    torch.manual_seed(0)
    data = torch.randn(2, 2000, 8)[rank]
    layers = torch.nn.Linear(8, 32), torch.nn.Dropout(0.1), torch.nn.Linear(32, 8)
    model = fully_shard(torch.nn.Sequential(*layers), mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optim": optimizer, "rng": {rank: torch.default_generator}}
    options = {"keep_last": 2, "stop_signals": [signal.SIGTERM], "group": world}
    with tensorhaul.CheckpointManager(folder, **options) as checkpoints:
        done = checkpoints.restore(state) or 0
        loader = torch.utils.data.DataLoader(
            data[4 * done :], 4, num_workers=2, persistent_workers=True, generator=torch.Generator()
        )
        for step, batch in zip(range(done + 1, int(total) + 1), loader, strict=False):
            loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if fault == "term" and step == int(when) and rank == 1:
                for worker in loader._iterator._workers:
                    sender = f"import os; os.kill({worker.pid}, 15); os.kill({os.getpid()}, 15)"
                    os.spawnl(os.P_WAIT, sys.executable, sys.executable, "-c", sender)
            if fault == "kill" and step == done + 2 and rank == (int(when) % 5 == 0):
                die_at_a_call(int(when) // (1 + 4 * rank))
            stop = checkpoints.should_stop()
            checkpoints.save(step, state, metrics={"loss": loss})
            if stop:
                break
        last = checkpoints.steps()[-1]
        print(f"from {done} to {last}, with {checkpoints.metrics(last)}, finished")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
