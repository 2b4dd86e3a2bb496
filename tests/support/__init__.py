"""What the tests share. Tensors are inspected with each framework's own calls, not ours."""

import contextlib
import ctypes
import json
import math
import os
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import ml_dtypes  # noqa: F401 (gives NumPy the names of its dtypes)
import numpy as np

from tensorhaul import DType, RawTensor
from tensorhaul._common.values.dtypes import NUMPY

from support import processes

ALL = "numpy,torch,paddle,jax,tensorflow,mlx,raw"
# An environment that holds only some frameworks names them; a missing one is a failure.
FRAMEWORKS = os.environ.get("TENSORHAUL_TEST_FRAMEWORKS", ALL).split(",")
_PATHS = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
FIND_SUPPORT = {"PYTHONPATH": os.pathsep.join(_PATHS)}
WHOLE = [dtype for dtype in DType if dtype.bits >= 8]


def is_old_torch():
    import torch

    return torch.__version__ < "2.8"


def wide_jax():
    import jax.experimental

    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True)


def sample(dtype, shape, seed=0):
    """Random bits of that dtype, except that 64-bit values would also fit in 32."""
    rng = np.random.default_rng(seed)
    if dtype == "BOOL" or dtype in ("I64", "U64", "F64"):
        return np.asarray(rng.integers(0, 2 if dtype == "BOOL" else 1000, shape), NUMPY[dtype])
    kind = NUMPY[dtype]
    data = rng.integers(
        0, 1 << min(8, DType(dtype).bits), math.prod(shape) * kind.itemsize, np.uint8
    )
    return data.view(kind).reshape(shape)


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def file_bytes(header, data=b""):
    if not isinstance(header, bytes):
        header = json.dumps(header).encode()
    return len(header).to_bytes(8, "little") + header + data


def entry(dtype, shape, begin, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def handmade(arrays, start=0):
    """A file with its data in the given order, beginning at `start` modulo 64."""
    header, data = {}, b""
    for name, array in arrays.items():
        code = next(dtype for dtype in DType if NUMPY[dtype] == array.dtype)
        header[name] = entry(code, array.shape, len(data), len(data) + array.nbytes)
        data += array.tobytes()
    text = json.dumps(header).encode()
    return file_bytes(text + b" " * ((start - 8 - len(text)) % 64), data)


def header_of(data):
    length = int.from_bytes(data[:8], "little")
    return json.loads(data[8 : 8 + length]), 8 + length


def package(tensor):
    name = type(tensor).__module__.partition(".")[0]
    return {"tensorhaul": "raw", "jaxlib": "jax", "ml_dtypes": "numpy"}.get(name, name)


def dtype_name(tensor):
    if isinstance(tensor, RawTensor):
        return NUMPY[tensor.dtype].name
    return str(getattr(tensor.dtype, "name", tensor.dtype)).rpartition(".")[2].lower().rstrip("_")


def content(tensor):
    """The tensor's row-major bytes."""
    kind = package(tensor)
    if kind == "raw":
        return bytes(tensor.data)
    if 0 in tuple(tensor.shape):
        return b""
    if kind == "torch":
        dense = tensor.detach().cpu().contiguous()
        return ctypes.string_at(dense.data_ptr(), dense.nbytes)
    if kind == "mlx":
        return memoryview(tensor).tobytes()
    return np.asarray(tensor.numpy() if kind in ("paddle", "tensorflow") else tensor).tobytes()


def summary(tensor):
    return dtype_name(tensor), tuple(tensor.shape), content(tensor)


def summaries(tensors):
    return [(name, summary(tensor)) for name, tensor in tensors.items()]


def assert_same(got, expected):
    """Equal names, order, dtypes, shapes and bits."""
    assert list(got) == list(expected)
    for name in expected:
        same = summary(got[name]) == summary(expected[name])
        assert same, f"{name}: {got[name]!r} is not {expected[name]!r}"


def address(tensor):
    if hasattr(tensor, "data_ptr"):
        return tensor.data_ptr()
    if isinstance(tensor, RawTensor):
        return np.frombuffer(tensor.data, np.uint8).ctypes.data
    return np.asarray(tensor).ctypes.data


def scribble(tensor):
    """Zero a tensor in place, the way its framework's users would."""
    if isinstance(tensor, RawTensor):
        tensor.data[:] = bytes(len(tensor.data))
    elif hasattr(tensor, "zero_"):
        tensor.zero_()
    else:
        tensor[...] = 0


def is_mapped(tensor, path):
    for line in Path("/proc/self/maps").read_text().splitlines():
        low, high = (int(bound, 16) for bound in line.split()[0].split("-"))
        if low <= address(tensor) < high:
            return line.endswith(str(path))
    return False


def join_threads(threads):
    """One that is still being started cannot be joined, and its starter waits for it anyway."""
    for thread in threads:
        if thread.is_alive():
            thread.join()


def open_files():
    """Compare with `<=`: what earlier tests left, such as idle connections, closes at any time."""
    found = set()
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            found.add((number, os.readlink(f"/proc/self/fd/{number}")))
    return found


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


PRELUDE = """
import os, sys
import numpy as np
import tensorhaul

def growth(work):
    "MiB by which resident memory peaked above its level before `work`."
    def status(field):
        return next(int(l.split()[1]) for l in open("/proc/self/status") if l.startswith(field))
    open("/proc/self/clear_refs", "w").write("5")
    before = status("VmRSS")
    work()
    return (status("VmHWM") - before) >> 10
"""


def run_python(code, *arguments, returncode=0, prelude=PRELUDE, warm=None, **options):
    """Run code in a process of its own; give what it printed.

    With `warm="torch"`, `"paddle"` or `"jax"` it is a fork, which finds that framework imported.
    """
    program = prelude + textwrap.dedent(code)
    if warm:
        with processes.python("-c", program, *arguments, warm=warm, **options) as started:
            process, stdout, stderr = started
            assert process.wait(240) == returncode, stderr.read_text()[-3000:]
            return stdout.read_text().strip()
    command = [sys.executable, "-c", program, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
    assert done.returncode == returncode, done.stderr[-3000:]
    return done.stdout.strip()


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def piped(data):
    read, write = os.pipe()

    def feed():
        try:
            with open(write, "wb") as file:
                file.write(data)
        except BrokenPipeError:
            pass

    threading.Thread(target=feed).start()
    return open(read, "rb", buffering=0)
