"""Every way to install, into an empty environment outside the checkout: `make test-packaging`.

It installs what is committed, and needs python3.11, python3.12 and python3.13 on the PATH.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
JOB = """
import numpy as np, tensorhaul
from tensorhaul.safetensors.numpy import load_file

assert "site-packages" in tensorhaul.__file__
weights = {name: np.random.default_rng(0).random((700, 700), np.float32) for name in "ab"}
tensorhaul.save(weights, "out/", max_shard_size="2MB", checksums=True)
for io in ("auto", "read", "direct"):
    assert (tensorhaul.load("out/", io=io, dtype="f16")["b"] == weights["b"].astype("f2")).all()
assert (load_file("out/model-00001-of-00002.safetensors")["a"] == weights["a"]).all()
print(tensorhaul.cast_kernel())
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout.strip()


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    run("git", "clone", ROOT, folder / "clone")
    run(sys.executable, "-m", "build", "--outdir", folder, folder / "clone")
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    assert "cp311-abi3" in wheel.name
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{(folder / 'clone').as_uri()}"}


@pytest.mark.parametrize("compiler", ["compiler", "no-compiler"])
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
@pytest.mark.parametrize("version", ["3.11", "3.12", "3.13"])
def test_install(sources, version, kind, compiler, tmp_path):
    environment = os.environ | ({} if compiler == "compiler" else {"CC": "/no/such/compiler"})
    options = {"cwd": tmp_path, "env": environment}
    run(f"python{version}", "-m", "venv", "env", **options)
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/tensorhaul"
    # Without the cache, or pip would reuse the wheel that it built with a compiler.
    run(python, "-m", "pip", "install", "--no-cache-dir", "--no-compile", sources[kind], **options)

    has_kernels = run(python, "-W", "error", "-c", JOB, **options) != "numpy"
    assert has_kernels == (kind == "wheel" or compiler == "compiler")
    assert list(tmp_path.glob("env/lib/*/site-packages/tensorhaul/py.typed"))
    run(command, "convert", "out/", "one.safetensors", "--dtype", "bfloat16", **options)
    assert json.loads(run(command, "verify", "out/", "--json", **options))["checksummed"] == 2
    assert "BF16: 2 tensors" in run(command, "inspect", "one.safetensors", **options)
    run(command, "diff", "out/", "one.safetensors", "--ignore-dtype", "--rtol", "0.004", **options)


@pytest.mark.parametrize("platform", ["linux", "macos", "windows"])
def test_cibuildwheel_takes_its_configuration(platform):
    arguments = ["--platform", platform, "--print-build-identifiers"]
    assert "cp311-" in run(sys.executable, "-m", "cibuildwheel", *arguments, cwd=ROOT)
