"""Loading onto one CUDA device, and saving from it. Needs torch and no network."""

import argparse
import functools
import importlib.util
import random
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import ml_dtypes  # noqa: F401 (gives NumPy the name bfloat16)
import numpy as np
import safetensors.torch
import torch

import tensorhaul

import harness


def llama(layers):
    shapes = {"embed_tokens": (128256, 4096)}
    block = {"q": (4096, 4096), "k": (1024, 4096), "v": (1024, 4096), "o": (4096, 4096)}
    block |= {"gate": (14336, 4096), "up": (14336, 4096), "down": (4096, 14336), "norm": (4096,)}
    return shapes | {f"layers.{i}.{k}": v for i in range(layers) for k, v in block.items()}


def experts(layers):
    parts = [f"{expert}.{part}" for expert in range(128) for part in ("gate", "up", "down")]
    return {f"layers.{i}.experts.{part}": (512, 1024) for i in range(layers) for part in parts}


def generate(shapes, folder):
    noise = np.random.default_rng(0).integers(0, 0x4000, 1 << 24, np.uint16).view("bfloat16")
    pairs = (
        (name, np.resize(noise[number:], shape))
        for number, (name, shape) in enumerate(shapes.items())
    )
    tensorhaul.save(pairs, folder, max_shard_size="2GB", metadata={"format": "pt"})
    return sorted(map(str, Path(folder).glob("*.safetensors")))


def fingerprint(tensors):
    def weighted(tensor):
        rows = tensor.view(torch.int16).reshape(-1, 512).sum(1)
        return (rows * torch.arange(1, len(rows) + 1, device=rows.device)).sum()

    return torch.stack([weighted(tensors[name]) for name in sorted(tensors)]).tolist()


def race(title, nbytes, contestants, repeats, before=lambda: None, check=fingerprint):
    times, extra, answers = {label: [] for label in contestants}, {}, []
    for _ in range(repeats + 1):
        for label in random.sample(list(contestants), len(contestants)):
            before()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            held, start = torch.cuda.memory_reserved(), time.perf_counter()
            result = contestants[label]()
            torch.cuda.synchronize()
            times[label].append(time.perf_counter() - start)
            extra[label] = torch.cuda.max_memory_reserved() - held - nbytes
            if not label.startswith("limit"):
                answers.append(check(result))
            del result
    assert all(answer == answers[0] for answer in answers), "the contestants disagree"
    print(f"\n{title}, {nbytes / 1e9:.1f} GB\n\n| Route | Median | GB/s | First call | MiB over |")
    print("|---|---|---|---|---|")
    for label, (first, *rest) in times.items():
        median = statistics.median(rest)
        cells = [label, harness.duration(median), f"{nbytes / median / 1e9:.1f}"]
        cells += [harness.duration(first), str(extra[label] >> 20) if extra[label] >= 0 else ""]
        print(f"| {' | '.join(cells)} |", flush=True)


def with_fastsafetensors(files):
    from fastsafetensors import SafeTensorsFileLoader, SingleGroup

    loader = SafeTensorsFileLoader(SingleGroup(), "cuda:0", nogds=True)
    loader.add_filenames({0: files})
    buffer = loader.copy_files_to_device()

    class Closing(dict):
        def __del__(self):
            buffer.close()
            loader.close()

    return Closing({name: buffer.get_tensor(name) for name in loader.get_keys()})


def with_prefetch(files):
    tensors = {}
    for file in files:
        with safetensors.safe_open(file, "pt", "cuda:0") as handle, handle.prefetch() as loader:
            tensors.update(loader)
    return tensors


def measure(title, shapes, folder, repeats, slow_rows):
    files = generate(shapes, folder / "model")
    nbytes = 2 * sum(int(np.prod(shape)) for shape in shapes.values())
    pinned = torch.empty(1 << 28, dtype=torch.uint8, pin_memory=True)
    room = torch.empty_like(pinned, device="cuda")

    def theirs(backend):
        load = safetensors.torch.load_file
        return lambda: {k: v for f in files for k, v in load(f, "cuda", backend=backend).items()}

    def ours(io):
        return lambda: tensorhaul.load(files, "torch", "cuda", io=io)

    def raw_copy():
        for start in range(0, nbytes, len(pinned)):
            room[: nbytes - start].copy_(pinned[: nbytes - start], non_blocking=True)

    peers = {"safetensors": theirs("mmap"), "safetensors pread": theirs("pread")}
    if hasattr(safetensors.safe_open, "prefetch"):
        peers["safetensors prefetch"] = lambda: with_prefetch(files)
    if importlib.util.find_spec("fastsafetensors"):
        peers["fastsafetensors"] = lambda: with_fastsafetensors(files)
    harness.warm(*files)
    race(
        f"{title}, warm",
        nbytes,
        {"tensorhaul": ours("auto"), **peers, "limit: pinned copy": raw_copy},
        repeats,
    )
    if slow_rows:
        modes = {f"tensorhaul {io}": ours(io) for io in ("auto", "direct", "gds")}
        modes["tensorhaul stream"] = lambda: dict(tensorhaul.stream(files, "torch", "cuda"))
        race(f"{title}, cold", nbytes, modes | peers, 1, lambda: harness.evict(*files))
        tensors, out = tensorhaul.load(files[0], "torch", "cuda"), folder / "saved.safetensors"
        savers = {
            "tensorhaul": tensorhaul.save,
            "tensorhaul, durable": functools.partial(tensorhaul.save, durable=True),
            "safetensors": safetensors.torch.save_file,
        }
        race(
            f"{title}, saving one shard",
            sum(tensor.nbytes for tensor in tensors.values()),
            {label: lambda save=save: save(tensors, out) for label, save in savers.items()},
            repeats,
            lambda: out.unlink(missing_ok=True),
            lambda _: fingerprint(tensorhaul.load(out, "torch", "cuda")),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", default=".", help="for scratch files")
    parser.add_argument("--quick", action="store_true", help="only a warm load of 2.4 GB")
    options = parser.parse_args()
    warnings.simplefilter("once")
    print(torch.cuda.get_device_name(), f"{harness.CORES} cores", f"torch {torch.__version__}")
    models = {"Llama-shaped": llama(16), "3,840 experts' tensors": experts(10)}
    if options.quick:
        models = {"Three layers of a Llama": llama(3)}
    for title, shapes in models.items():
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            measure(title, shapes, Path(folder), options.repeats, title.startswith("Llama"))


if __name__ == "__main__":
    main()
