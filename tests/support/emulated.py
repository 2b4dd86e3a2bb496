"""The kernels as `make test-arm` builds them, called as the extension module is."""

import os
import shlex
import subprocess

import numpy as np
import pytest

ROUTES = ["native", "portable", pytest.param("emulated", marks=pytest.mark.emulated)]


def _run(name, numbers, inputs, out):
    buffers = [*map(bytes, inputs), *[b""] * (4 - len(inputs)), bytes(out)]
    command = [
        *shlex.split(os.environ["TENSORHAUL_TEST_DRIVER"]),
        name,
        *(f"{n:d}" for n in numbers),
    ]
    request = b"".join(len(data).to_bytes(8, "little") + data for data in buffers)
    reply = subprocess.run(command, input=request, capture_output=True, check=True).stdout
    out[:] = np.frombuffer(reply[:-1], np.uint8)
    return bool(reply[-1])


def cast(data, source, out, kind, _):
    return _run("cast", [source, kind], [data], out)


def blocks(data, number, out, kind, _):
    return _run("blocks", [number, kind], [data], out)


def scaled(codes, packing, table, scales, zeros, rows, group, lead, out, kind, _):
    numbers = kind, packing, rows, len(codes) // rows, group, lead, len(zeros)
    return _run("scaled", numbers, [codes, table, scales, zeros], out)
