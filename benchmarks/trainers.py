"""DeepSpeed's and verl's folders to safetensors, beside those trainers' own ways.

It needs 62 GB of disk. Run by itself under a launcher, it is one rank that saves.
"""

import os
import resource
import shutil
import sys
import warnings
from pathlib import Path

import direct_io
import large_models
import safetensors.torch
import torch
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

import tensorhaul

import harness
from harness import Case
from support import launching

LAYERS = 4  # which make 4.3 GB of float32
STEP = "global_step1"


def write_zero3(folder, ranks, tensors):
    """In DeepSpeed's layout, without the moments, which no contestant reads."""
    (folder / STEP).mkdir(parents=True)
    (folder / "latest").write_text(STEP)
    tensors = dict(tensors)
    model = {
        "module": {name: torch.empty(0) for name in tensors},
        "param_shapes": [{name: tensor.shape for name, tensor in tensors.items()}],
        "buffer_names": [],
        "shared_params": {},
        "dp_world_size": ranks,
        "global_steps": 1,
    }
    for rank in range(ranks):
        shares = torch.cat([tensor.view(ranks, -1)[rank] for tensor in tensors.values()])
        zero = {"zero_stage": 3, "partition_count": ranks, "fp32_flat_groups": [shares]}
        stem = folder / STEP / f"zero_pp_rank_{rank}_mp_rank_00"
        torch.save(model, f"{stem}_model_states.pt")
        torch.save({"optimizer_state_dict": zero}, f"{stem}_optim_states.pt")


def write_verl(folder):
    for code, output in launching.launch(2, __file__, folder, timeout=600):
        if code:
            raise RuntimeError(output)


def _save_as_one_rank(folder):
    torch.distributed.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    state = {
        name: DTensor.from_local(tensor.chunk(2)[mesh.get_rank()].clone(), mesh, [Shard(0)])
        for name, tensor in large_models.weights(LAYERS)
    }
    folder.mkdir(exist_ok=True)
    torch.save(state, folder / f"model_world_size_2_rank_{mesh.get_rank()}.pt")
    torch.distributed.destroy_process_group()


def files_of(folder):
    return sorted(folder.rglob("*.pt"))


def synced(folder):
    for file in folder.iterdir():
        os.fsync(os.open(file, os.O_RDONLY))


def merge_as_verl(source, out):
    ranks = [torch.load(file, weights_only=False) for file in files_of(source)]
    whole = {
        name: torch.cat([rank.pop(name)._local_tensor.bfloat16() for rank in ranks])
        for name in list(ranks[0])
    }
    safetensors.torch.save_file(whole, out / "model.safetensors")
    synced(out)


def cases(folder, _model):
    warnings.simplefilter("ignore")
    os.environ["DS_ACCELERATOR"] = "cpu"
    sys.path.append(str(Path(sys.prefix, "trainers")))
    from deepspeed.utils import zero_to_fp32

    source, out = folder / "source", folder / "out"

    def by_deepspeed(_):
        zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(
            source, out, safe_serialization=True
        )
        synced(out)

    def making(write, *arguments):
        def once():
            shutil.rmtree(source, ignore_errors=True)
            write(source, *arguments)

        return once

    def cold():
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        harness.evict(*files_of(source))
        os.sync()

    def conversion(title, once, peers, growth=1.0, **options):
        return Case(
            title,
            lambda _: tensorhaul.convert(source, out, durable=True, **options) and None,
            peers,
            {"direct I/O": lambda _: direct_io.copy(files_of(source), out / "raw", growth)},
            setup=cold,
            once=once,
            check=lambda _: (peers and harness.digest(tensorhaul.load(out, "torch"))) or None,
            checks=1,
        )

    zero3 = making(write_zero3, 8, large_models.weights(LAYERS))
    yield conversion("ZeRO-3, 4 GB of 8 ranks", zero3, {"zero_to_fp32.py": by_deepspeed})
    verls = {"verl's way": lambda _: merge_as_verl(source, out)}
    yield conversion(
        "Rank files, 4 GB to bfloat16", making(write_verl), verls, 0.5, dtype="bfloat16"
    )
    large = making(write_zero3, 8, large_models.weights(48))
    yield conversion("ZeRO-3, 40 GB of 8 ranks, to bfloat16", large, {}, 0.5, dtype="bfloat16")

    def opened(_):
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        return len(tensorhaul.open(source))

    small = ((f"layers.{number}.weight", torch.zeros(96, 16)) for number in range(300))
    yield Case(
        "Open 256 ranks and 300 tensors",
        opened,
        {},
        once=making(write_zero3, 256, small),
        check=int,
    )


if __name__ == "__main__":
    _save_as_one_rank(Path(sys.argv[1]))
