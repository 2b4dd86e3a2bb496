"""Save, inspect, load and cast a checkpoint: a generated one, or the file that you name."""

import collections
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tensorhaul


def gpt2_shaped():
    shapes = {"wte.weight": (50257, 768), "wpe.weight": (1024, 768)}
    layers = {"attn.c_attn": (768, 2304), "attn.c_proj": (768, 768), "ln_1": (768,)}
    layers |= {"mlp.c_fc": (768, 3072), "mlp.c_proj": (3072, 768), "ln_2": (768,)}
    for block in range(12):
        for name, shape in layers.items():
            shapes |= {f"h.{block}.{name}.weight": shape, f"h.{block}.{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    return {name: rng.random(shape, np.float32) for name, shape in shapes.items()}


def timed(label, nbytes, work):
    start = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - start
    print(f"{label:<28}{seconds * 1e3:8.1f} ms {nbytes / seconds / 1e9:7.1f} GB/s")
    return result


def touched(tensors):
    """A mapped tensor is read when it is used, so use every page."""
    for array in tensors.values():
        array.reshape(-1).view(np.uint8)[::4096].sum()
    return tensors


def main(folder, source=None):
    weights = gpt2_shaped() if source is None else tensorhaul.load(source, io="read")
    size, path = sum(array.nbytes for array in weights.values()), folder / "model.safetensors"
    timed("save", size, lambda: tensorhaul.save(weights, path))
    for label, options in [
        ("load, mapped", {}),
        ("load, into owned memory", {"io": "read"}),
        ("load as float16", {"dtype": "float16"}),
    ]:
        loaded = timed(label, size, lambda: touched(tensorhaul.load(path, **options)))  # noqa: B023
        if "dtype" not in options and any(
            loaded[k].tobytes() != weights[k].tobytes() for k in weights
        ):
            sys.exit("the loaded tensors differ from the saved ones")
        del loaded
    with tensorhaul.open(path) as checkpoint:
        dtypes = collections.Counter(str(info.dtype) for info in checkpoint.info.values())
        print(f"\n{len(checkpoint)} tensors, {size / 1e6:.0f} MB, by dtype: {dict(dtypes)}")
        for info in list(checkpoint.info.values())[:4]:
            print(f"  {info.name!r:<40} {info.dtype} {info.shape}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        try:
            main(Path(scratch), *sys.argv[1:2])
        except (tensorhaul.Error, OSError) as error:
            sys.exit(f"error: {error}")
