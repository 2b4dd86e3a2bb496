"""Runs the CUDA tests and the benchmark with no network, and writes one report."""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MACHINE = """
import os, sys, torch, tensorhaul
print("Python", sys.version.split()[0], "torch", torch.__version__, "CUDA", torch.version.cuda)
print(os.cpu_count(), "cores; casts:", tensorhaul.cast_kernel())
if not torch.cuda.is_available():
    sys.exit("torch sees no CUDA device")
print(*map(torch.cuda.get_device_name, range(torch.cuda.device_count())), sep="\\n")
"""
TESTS = ["-m", "pytest", "-q", "-rP", "--tb=short", "-m", "cuda", "tests/gpu/test_gpu.py"]
ESSENTIAL = "test_loads or test_saves_wait or test_direct_writes"
# Each step's title, arguments and seconds. Together they stay under nine minutes.
BUILD = ("Kernels", ["setup.py", "--quiet", "build_ext", "--inplace"], 30)
PROBE = ("Machine", ["-c", MACHINE], 40)
STEPS = [
    # What matters most comes first, in case the machine is not to be had for long.
    ("Loads and saves", [*TESTS, "-k", f"torch and ({ESSENTIAL})"], 45),
    ("A first load's speed", ["benchmarks/gpu.py", "--quick", "--repeats", "2"], 50),
    ("All tests", [*TESTS, "tests/distributed/test_ranks.py"], 160),
    ("Benchmark", ["benchmarks/gpu.py", "--repeats", "3"], 200),
]


def run(title, arguments, seconds, environment, report):
    start = time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-u", *arguments],
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            process.communicate(timeout=seconds)
            outcome = "failed" if process.returncode else "passed"
        except subprocess.TimeoutExpired:
            outcome = "ran out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # ranks too
        output = process.communicate()[0].strip()
    heading = f"{title}: {outcome} ({time.monotonic() - start:.0f} s)"
    print(heading, flush=True)
    print(f"## {heading}\n\n```\n{output}\n```\n", file=report, flush=True)
    return outcome == "passed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-report.md")
    path = parser.parse_args().report
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as site, open(path, "w") as report:
        for wheel in (ROOT / "build" / "gpu-wheels").glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
        installed = filter(importlib.util.find_spec, ("torch", "jax", "paddle"))
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), site]),
            "TENSORHAUL_TEST_FRAMEWORKS": ",".join(installed),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        run(*BUILD, environment, report)  # without a compiler, NumPy does the casts
        has_gpu = run(*PROBE, environment, report)
        results = [run(*step, environment, report) for step in STEPS] if has_gpu else [False]
    print(f"The report is {path}")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
