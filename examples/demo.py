"""Save, load and cast a checkpoint, beside safetensors: a generated one, or a file you name."""

import collections
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import safetensors.numpy

import tensorhaul

FLOATS = ("float64", "float32", "bfloat16")


def gpt2_shaped():
    shapes = {"wte.weight": (50257, 768), "wpe.weight": (1024, 768)}
    layers = {"attn.c_attn": (768, 2304), "attn.c_proj": (768, 768), "ln_1": (768,)}
    layers |= {"mlp.c_fc": (768, 3072), "mlp.c_proj": (3072, 768), "ln_2": (768,)}
    for block in range(12):
        for name, shape in layers.items():
            shapes |= {f"h.{block}.{name}.weight": shape, f"h.{block}.{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    return {name: rng.random(shape, np.float32) for name, shape in shapes.items()}


def timed(work, before):
    """The median of three runs in milliseconds, and the last one's result."""
    times = []
    for _ in range(3):
        result = before()
        start = time.perf_counter()
        result = work()
        times.append((time.perf_counter() - start) * 1e3)
    return statistics.median(times), result


def race(label, ours, theirs, before=lambda: None):
    """Time both, and give our result."""
    try:
        their_time, _ = timed(theirs, before)
    except (TypeError, AttributeError, safetensors.SafetensorError):  # a dtype that it lacks
        their_time = None
    our_time, result = timed(ours, before)
    beside = "cannot" if their_time is None else f"{their_time:.1f} ms"
    ratio = "" if their_time is None else f"{their_time / our_time:.1f}x"
    print(f"{label:<26}{our_time:9.1f} ms{beside:>14}{ratio:>8}")
    return result


def touched(tensors):
    """A mapped tensor is read when it is used, so use every page."""
    for array in tensors.values():
        array.reshape(-1).view(np.uint8)[::4096].sum()
    return tensors


def main(folder, source=None):
    weights = gpt2_shaped() if source is None else tensorhaul.load(source, io="read")
    size, path = sum(array.nbytes for array in weights.values()), folder / "model.safetensors"
    print(f"{'':<26}{'tensorhaul':>12}{'safetensors':>14}")

    def our_load(**options):
        return lambda: touched(tensorhaul.load(path, **options))

    def their_load():
        return touched(safetensors.numpy.load_file(path))

    def their_cast():
        tensors = safetensors.numpy.load_file(path)
        return {k: v.astype("f2") if v.dtype.name in FLOATS else v for k, v in tensors.items()}

    race(
        "save",
        lambda: tensorhaul.save(weights, path),
        lambda: safetensors.numpy.save_file(weights, path),
        before=lambda: path.unlink(missing_ok=True),
    )
    for label, ours in (("mapped", our_load()), ("into owned memory", our_load(io="read"))):
        loaded = race(f"load, {label}", ours, their_load)
        if any(loaded[name].tobytes() != array.tobytes() for name, array in weights.items()):
            sys.exit("the loaded tensors differ from the saved ones")
    race("load as float16", our_load(dtype="float16"), their_cast)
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
