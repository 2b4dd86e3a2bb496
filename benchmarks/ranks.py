"""Two ranks over gloo on sharded BART; then the planner alone, at sizes that no one machine has."""

import ctypes
import json
import os
import random
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

import tensorhaul
import tensorhaul.fastsafetensors
from tensorhaul import DType, Rank
from tensorhaul._catalog.catalog import Catalog
from tensorhaul._distributed import exchange, schedule
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._read import planner
from tensorhaul._read.options import ReadOptions
from tensorhaul._read.session import LoadSession
from tensorhaul._storage.base import ReadTuning

import harness
import models

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support import launching

REPEATS = 5


def dimension(name, shape):
    """As tensor parallelism cuts: outputs by rows, the projections back by columns."""
    dim = 1 if name.endswith(("out_proj.weight", "fc2.weight")) else 0
    # fastsafetensors cannot cut unevenly, so such tensors stay whole for everyone.
    return dim if len(shape) == 2 and shape[dim] % 2 == 0 else None


def worker(name, folder):
    import fastsafetensors
    import safetensors

    warnings.simplefilter("ignore")
    if name == "torch":
        import torch.distributed as dist

        dist.init_process_group("gloo")
        group = dist.group.WORLD
    else:
        import paddle.distributed as dist

        group = dist.init_parallel_env()
    rank, files = int(os.environ["RANK"]), sorted(map(str, Path(folder).glob("*.safetensors")))
    with tensorhaul.open(folder) as checkpoint:
        split = {key: dimension(key, info.shape) for key, info in checkpoint.info.items()}

    def with_fastsafetensors():
        framework = "pytorch" if name == "torch" else name
        loader = fastsafetensors.SafeTensorsFileLoader(
            group, "cpu", nogds=True, framework=framework
        )
        loader.add_filenames({0: files[::2], 1: files[1::2]})
        buffer = loader.copy_files_to_device()
        parts = {
            key: buffer.get_sharded(key, -1 if dim is None else dim) for key, dim in split.items()
        }
        buffer.close()
        return parts

    def with_slices():
        parts = {}
        for path in files:
            with safetensors.safe_open(path, name) as file:
                for key in file.keys():  # noqa: SIM118
                    part, dim = file.get_slice(key), split[key]
                    if dim is None:
                        parts[key] = file.get_tensor(key)
                        continue
                    half = part.get_shape()[dim] // 2
                    index = (slice(None),) * dim + (slice(rank * half, (rank + 1) * half),)
                    parts[key] = part[index].contiguous()
        return parts

    def tensor_by_tensor(package):
        framework = "pytorch" if name == "torch" else name
        loader = package.SafeTensorsFileLoader(group, "cpu", nogds=True, framework=framework)
        many = sorted(map(str, Path(folder, "many").glob("*.safetensors")))
        loader.add_filenames({0: many[::2], 1: many[1::2]})
        buffer = loader.copy_files_to_device()
        tensors = {key: buffer.get_tensor(key) for key in buffer.key_to_rank_lidx}
        buffer.close()
        return tensors

    loops = {
        "get_tensor loop, the drop-in": lambda: tensor_by_tensor(tensorhaul.fastsafetensors),
        "get_tensor loop, fastsafetensors": lambda: tensor_by_tensor(fastsafetensors),
    }
    contestants = {
        "tensorhaul, group": lambda: tensorhaul.load(folder, name, split=split, group=group),
        "fastsafetensors": with_fastsafetensors,
        "tensorhaul, Rank": lambda: tensorhaul.load(folder, name, split=split, group=Rank(rank, 2)),
        "safetensors get_slice": with_slices,
    }
    contestants |= loops
    samples, digests, order = {label: [] for label in contestants}, set(), random.Random(0)
    for _ in range(REPEATS):
        for label in order.sample(list(contestants), len(contestants)):
            # As in a first load, no contestant finds memory that an earlier one faulted in.
            ctypes.CDLL(None).malloc_trim(0)
            harness.fresh(1 << 31)[::4096] = 1
            Path("/proc/self/clear_refs").write_text("5")
            resident, read = harness.resident(), bytes_read()
            dist.barrier()
            start = time.perf_counter()
            parts = harness.touch(contestants[label]())
            dist.barrier()
            seconds, share = (
                time.perf_counter() - start,
                sum(harness.as_array(t).nbytes for t in parts.values()),
            )
            samples[label].append(
                (seconds, bytes_read() - read, harness.resident("VmHWM") - resident - share)
            )
            digests.add((label in loops, harness.digest(parts)))
            del parts
    assert len(digests) == 2, "the contestants disagree"
    print("RESULT", json.dumps(samples))


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def two_ranks():
    model = models.download(models.BART)
    print("| Framework | Route | Median | Read / checkpoint | MiB over a rank's share |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir="build") as folder:
        tensorhaul.save(tensorhaul.open(model), folder, max_shard_size="450MB")
        values = np.random.default_rng(0).random((1000, 256, 256), np.float32)
        tensors = {f"layers.{number}.weight": matrix for number, matrix in enumerate(values)}
        tensorhaul.save(tensors, Path(folder, "many"), max_shard_size="70MB")
        harness.warm(*Path(folder).rglob("*.safetensors"))
        for name in ("torch", "paddle"):
            outputs = [
                output for _, output in launching.launch(2, __file__, name, folder, timeout=900)
            ]
            if not all("RESULT" in output for output in outputs):
                sys.exit("\n".join(outputs))
            ranks = [
                json.loads(output.partition("RESULT")[2].splitlines()[0]) for output in outputs
            ]
            for label, samples in ranks[0].items():
                read = sum(rank[label][-1][1] for rank in ranks) / os.path.getsize(model)
                over = max(sample[2] for rank in ranks for sample in rank[label]) >> 20
                cells = [name, label, harness.duration(statistics.median(s[0] for s in samples))]
                cells += [
                    "" if "loop" in label else f"{read:.3f}" if read > 0.5 else "mapped",
                    str(max(over, 0)),
                ]
                print(f"| {' | '.join(cells)} |", flush=True)


def planner_alone():
    """100,000 bfloat16 tensors, 1 TB: 49% cut by rows, 49% by columns, and small whole ones."""
    infos, offset = [], 0
    for number in range(100_000):
        kind = "whole" if number % 50 == 0 else ("rows", "columns")[number % 2]
        shape = (4096,) if kind == "whole" else (2048, 2560) if kind == "rows" else (2560, 2048)
        nbytes = 2 * int(np.prod(shape))
        infos.append(StoredTensor(f"{number}.{kind}", DType.BF16, shape, nbytes, "file", offset))
        offset += nbytes
    print("\n| Ranks | GB read by a rank, least and most | Even share | Planning, on one rank |")
    print("|---|---|---|---|")
    for size in (8, 64, 1024):
        start = time.perf_counter()
        split = {"*.rows": 0, "*.columns": 1}
        options = ReadOptions.parse("raw", split=split, rank=Rank(0, size))
        requests = LoadSession(Catalog("", []), options).requests(infos)
        shared = [exchange.as_shared(n, request, size) for n, request in enumerate(requests)]
        own = [request for request, tensor in zip(requests, shared, strict=True) if tensor is None]
        ranges = [part for request in own for _, part in request.selection.ranges]
        alone = sum(job.end - job.start for job in planner.plan(None, ranges, ReadTuning(1)))
        planned = schedule.plan_rounds([tensor for tensor in shared if tensor], size)
        seconds, read = time.perf_counter() - start, [alone] * size
        for turns in planned:
            for rank, blocks in enumerate(turns):
                read[rank] += sum(block.rows * block.tensor.row for block in blocks)
        cells = [
            str(size),
            f"{min(read) / 1e9:.3f}, {max(read) / 1e9:.3f}",
            f"{offset / size / 1e9:.3f}",
        ]
        print(f"| {' | '.join([*cells, harness.duration(seconds)])} |")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        worker(*sys.argv[1:])
    else:
        os.makedirs("build", exist_ok=True)
        two_ranks()
        planner_alone()
