"""torch's distributed checkpoints: converting, opening and filling DTensors.

Run by itself under a launcher, it is one rank of the last.
"""

import json
import pickle
import random
import shutil
import statistics
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import filesystem, metadata
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import tensorhaul

import harness
from harness import Case

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import launching

SHAPE = 2048, 2048  # 16 MiB of float32


def write(*arguments):
    """In a child, since torch's threads would not survive the forks that follow."""
    return harness.in_child(lambda: _write(*arguments))


def _write(folder, ranks, count, shape):
    """What `ranks` FSDP ranks would save, from one process and with torch's own classes."""
    folder.mkdir()
    rows, described, places = shape[0] // ranks, {}, {}
    properties = metadata.TensorProperties(torch.float32)
    for rank in range(ranks):
        piece, origin = torch.randn(rows, shape[1]), torch.Size([rank * rows, 0])
        with open(folder / (path := f"__{rank}_0.distcp"), "wb") as file:
            for number in range(count):
                name, start = f"model.layers.{number}.weight", file.tell()
                torch.save(piece + number, file)
                whole = metadata.TensorStorageMetadata(properties, torch.Size(shape), [])
                chunk = metadata.ChunkStorageMetadata(torch.Size(list(origin)), piece.size())
                described.setdefault(name, whole).chunks.append(chunk)
                place = filesystem._StorageInfo(path, start, file.tell() - start)
                places[metadata.MetadataIndex(name, list(origin), rank)] = place
    (folder / ".metadata").write_bytes(pickle.dumps(metadata.Metadata(described, None, places)))
    return folder


def _conversion(title, source, target, with_peer):
    def ours(_):
        with tensorhaul.open(source) as checkpoint:
            tensorhaul.save(checkpoint, target, format="safetensors")

    return Case(
        title,
        ours,
        {"dcp_to_torch_save": lambda _: dcp_to_torch_save(source, target)} if with_peer else {},
        setup=lambda: target.unlink(missing_ok=True),
        once=lambda: harness.warm(*source.iterdir()),
        check=lambda _: tensorhaul.diff(source, target).equal or sys.exit("they differ"),
        memory=2 << 30,
        most_repeats=5 if with_peer else 1,
    )


def cases(folder, _model):
    warnings.simplefilter("ignore")
    small = write(folder / "small", 2, 64, SHAPE)
    yield _conversion("Convert 1 GB from two ranks", small, folder / "out", True)
    for rank, (code, output) in enumerate(launching.launch(2, __file__, small)):
        if code:
            raise RuntimeError(output)
        if not rank:
            print(harness.table_row(json.loads(output.splitlines()[-1])))
    wide = write(folder / "wide", 64, 1000, (64, 8))
    read_metadata = dcp.FileSystemReader(wide).read_metadata
    yield Case(
        "Open 64 ranks and 1,000 tensors",
        lambda _: list(tensorhaul.open(wide)),
        {"torch's read_metadata": lambda _: list(read_metadata().state_dict_metadata)},
        check=tuple,
    )
    shutil.rmtree(small)
    large = write(folder / "large", 2, 640, SHAPE)
    yield _conversion("Convert 10 GB from two ranks", large, folder / "out", False)


def fill_dtensors(source):
    from torch.distributed.tensor import Shard, init_device_mesh, zeros

    torch.distributed.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    state = {
        n: zeros(SHAPE, device_mesh=mesh, placements=[Shard(0)]) for n in tensorhaul.open(source)
    }
    routes = {
        "ours": lambda: tensorhaul.load_into(state, source),
        "dcp.load": lambda: dcp.load(state, checkpoint_id=source),
    }
    times, digests, order = {label: [] for label in routes}, set(), random.Random(0)
    for _ in range(7):
        for label in order.sample(list(routes), len(routes)):
            local = {name: tensor.to_local().zero_() for name, tensor in state.items()}
            torch.distributed.barrier()
            start = time.perf_counter()
            routes[label]()
            torch.distributed.barrier()
            times[label].append(time.perf_counter() - start)
            digests.add(harness.digest(local))
    assert len(digests) == 1
    torch.distributed.destroy_process_group()
    ours, theirs = map(statistics.median, times.values())
    row = {"title": "Fill DTensors on two ranks", "ours": ours, "peers": {"dcp.load": theirs}}
    print(json.dumps(row | {"limits": {}, "peak": 0}))


if __name__ == "__main__":
    fill_dtensors(sys.argv[1])
