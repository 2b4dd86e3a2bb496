"""What a user's own program gains: transformers, a slow mount, and the command line's start."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import mounting
import safetensors.torch
import torch
import transformers

import tensorhaul

import harness
import models
from harness import Case, touch


def _from_pretrained(kind, folder, **options):
    def load(_):
        return touch(kind.from_pretrained(folder, **options).state_dict())

    stock = {"safetensors": lambda _: load(None)}
    return {"ours": load, "our_setup": tensorhaul.install, "peers": stock}


def _warm_up():
    """Imports and first calls are not what is measured."""
    tensorhaul.install()
    tensorhaul.uninstall()
    tensorhaul.load(tensorhaul.dumps({"w": torch.ones(1)}), "torch")


def _on_a_slow_mount(source):
    with mounting.slow_view(source) as mount:
        file, size = mount / "model.safetensors", os.path.getsize(source / "model.safetensors")
        harness.warm(source / "model.safetensors")
        cold = {"setup": lambda: (_warm_up(), harness.evict(file)), "memory": size}
        cold["most_repeats"] = 3
        cold["limits"] = {
            f"{threads} direct readers": lambda _, threads=threads: harness.raw_read(
                file, True, threads, 1 << 20
            )
            for threads in (64, 256)
        }
        load_file = safetensors.torch.load_file
        peers = {
            "safetensors": lambda _: touch(load_file(file)),
            "safetensors pread": lambda _: touch(load_file(file, backend="pread")),
        }
        ours = lambda _: touch(tensorhaul.load(file, "torch"))  # noqa: E731
        yield Case("load, from a slow mount", ours, peers, **cold)
        loads = _from_pretrained(transformers.LlamaForCausalLM, mount)
        yield Case("from_pretrained, from a slow mount", **loads, **cold)


def _on_a_disk(folder):
    file, kind = folder / "model.safetensors", transformers.BartForConditionalGeneration
    size = os.path.getsize(file)
    for dtype in ("float32", "bfloat16"):
        loads = _from_pretrained(kind, folder, dtype=getattr(torch, dtype)) | {"memory": 2 * size}
        yield Case(
            f"from_pretrained, cold disk, {dtype}",
            **loads,
            limits={"direct read": lambda _: harness.raw_read(file, direct=True)},
            setup=lambda: (_warm_up(), harness.evict(file)),
        )
        warm = {"setup": _warm_up, "once": lambda: harness.warm(file)}
        yield Case(f"from_pretrained, warm, {dtype}", **loads, **warm)


def _command(*arguments):
    return lambda _: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def cases(folder, model):
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    small, large = folder / "small", folder / "large"
    for place, name in ((small, models.SMOL), (large, models.BART)):
        place.mkdir()
        for file in ("config.json", "model.safetensors"):
            shutil.copy(models.download(name, file), place / file)
    yield from _on_a_slow_mount(small)
    yield from _on_a_disk(large)
    package = str(Path(tensorhaul.__file__).parent)
    yield Case(
        "tensorhaul inspect of GPT-2",
        _command("-m", "tensorhaul", "inspect", models.download(models.GPT2)),
        {},
        {"import numpy": _command("-c", "import numpy")},
        once=lambda: _command("-m", "compileall", package)(None).returncode,  # as pip does
        check=lambda done: done.returncode,
        loops=3,
    )
