"""Saves 1 GB of DTensors from two ranks beside torch's checkpointer, and plans for 1 TB."""

import concurrent.futures
import math
import random
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import direct_io
import msgspec
import numpy as np

import tensorhaul
from tensorhaul._distributed import inventory, save_schedule
from tensorhaul._distributed.group_plan import plan_group_save
from tensorhaul._formats import registry, structure
from tensorhaul._write.plan import SavePlanner

import harness
from harness import duration

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import launching

COUNT, PART, REPEATS, STEPS = 64, (1024, 2048), 5, 60


def one_rank(folder):
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    warnings.simplefilter("ignore")
    dist.init_process_group("gloo")
    world, mesh, target = dist.group.WORLD, init_device_mesh("cpu", (2,)), folder / "saved"
    its_own = dist.new_group()  # async_save's collectives would otherwise meet the training's
    state = {f"w{i}": DTensor.from_local(torch.randn(PART), mesh, [Shard(0)]) for i in range(COUNT)}
    local, work = {name: t.to_local() for name, t in state.items()}, torch.randn(1024, 1024)
    expected = harness.digest(local)

    def consolidated():
        options = {"save_distributed": True, "enable_consolidation": True}
        dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(target), **options))

    def train():
        for _ in range(STEPS):
            dist.all_reduce((work @ work).sum())

    def raw():
        target.mkdir(exist_ok=True)
        harness.raw_write(target / str(world.rank()), local, sync=True)

    snapshot = harness.fresh(sum(tensor.nbytes for tensor in local.values()))
    behind = concurrent.futures.ThreadPoolExecutor(1)

    def raw_in_background():
        target.mkdir(exist_ok=True)
        np.concatenate([t.numpy().ravel().view("u1") for t in local.values()], out=snapshot)
        return behind.submit(direct_io.write_buffer, target / str(world.rank()), snapshot)

    def each_alone():
        return tensorhaul.save_state(
            local, target / str(world.rank()), background=True, durable=True
        )

    ours = {"group": world, "durable": True}
    routes = {
        "tensorhaul": lambda: tensorhaul.save_state(state, target, **ours),
        "dcp.save": lambda: dcp.save(state, checkpoint_id=target) and None,
        "its Hugging Face writer, consolidating": consolidated,
        "each rank's bytes, synced": raw,
        "tensorhaul, background": lambda: tensorhaul.save_state(
            state, target, background=True, **ours
        ),
        "dcp.async_save": lambda: dcp.async_save(
            state, checkpoint_id=target, process_group=its_own
        ),
        "tensorhaul, background, each rank by itself": each_alone,
        "a copy of each rank's bytes, written directly": raw_in_background,
        "training alone": train,
    }
    pauses, totals, peaks, order = defaultdict(list), defaultdict(list), {}, random.Random(0)
    for _ in range(REPEATS):
        for label in order.sample(list(routes), len(routes)):
            dist.barrier()
            shutil.rmtree(target, ignore_errors=True)
            Path("/proc/self/clear_refs").write_text("5")
            dist.barrier()
            before, start = harness.resident(), time.perf_counter()
            future = routes[label]()
            dist.barrier()
            pauses[label].append(time.perf_counter() - start)
            if future is not None:
                train()
                totals[label].append(time.perf_counter() - start)
                future.result()
            peaks[label] = max(peaks.get(label, 0), harness.resident("VmHWM") - before)
            if label != "training alone" and "each rank" not in label:
                rank = tensorhaul.Rank(world.rank(), 2)
                check = lambda rank=rank: tensorhaul.load(target, split=0, group=rank)  # noqa: E731
                assert harness.digest(check()) == expected
    alone = statistics.median(pauses["training alone"])
    print("| Route | Until it returns | Training time lost | Extra MiB |\n|---|---|---|---|")
    for label in routes:
        lost = duration(max(0, statistics.median(totals[label]) - alone)) if totals[label] else ""
        pause = duration(statistics.median(pauses[label]))
        print(f"| {label} | {pause} | {lost} | {peaks[label] >> 20} |")
    dist.destroy_process_group()


def on_paper(ranks):
    """1 TB of bfloat16 in 4,096 tensors, half of them split by rows and half by columns."""
    shape, dtype = (8192, 15360), tensorhaul.DType.BF16
    entries = [inventory.Entry(f"w{number}", dtype, shape, True) for number in range(4096)]
    report = msgspec.msgpack.encode(inventory.Report(entries, structure.dumps([])))
    boxes = []
    for rank in range(ranks):
        rows = np.tile([0, 0, shape[0], 0, shape[1]], (len(entries), 1))
        rows[:, 0] = range(len(entries))
        for axis, size in enumerate(shape):
            rows[axis::2, 1 + 2 * axis : 3 + 2 * axis] = (
                rank * size // ranks,
                (rank + 1) * size // ranks,
            )
        boxes.append((5, rows.tobytes()))
    planner = SavePlanner(registry.DEFAULT.writer().layout, {}, "model.safetensors", None)
    start = time.perf_counter()
    held = inventory.Inventory([report] * ranks, boxes)
    plan = plan_group_save(held, planner, ranks=ranks, deals_evenly=True)
    planned = time.perf_counter()
    sent, written, count = np.zeros(ranks), np.zeros(ranks), 0
    for blocks in save_schedule.rounds(plan.queues, plan.holdings, save_schedule.BUDGET):
        count += 1
        for block in blocks:
            sent[block.parts.ranks] += block.sizes * (block.parts.ranks != block.writer)
            written[block.writer] += block.sizes.sum()
    assert written.sum() == len(entries) * math.prod(shape) * 2
    spans = (f"{each.min() / 1e9:.3f}, {each.max() / 1e9:.3f}" for each in (written, sent))
    times = duration(planned - start), duration(time.perf_counter() - planned)
    return f"| {ranks} | {' | '.join((*spans, str(count), *times))} |"


def main():
    Path("build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="build") as folder:
        (code, output), _ = launching.launch(2, __file__, folder, timeout=900)
    print(output[0 if code else output.index("| Route") :])
    print("| Ranks | GB written, least and most | GB sent | Rounds | Planning | Scheduling |")
    print("|---|---|---|---|---|---|", *map(on_paper, (8, 64, 1024)), sep="\n")


if __name__ == "__main__":
    one_rank(Path(sys.argv[1])) if sys.argv[1:] else main()
