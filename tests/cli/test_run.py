"""`tensorhaul run`."""

import os
import signal
import subprocess
import sys

import pytest

RUN = [sys.executable, "-m", "tensorhaul", "run"]
PROGRAM = """
import multiprocessing, subprocess, sys

def origin():
    from safetensors.numpy import load_file
    return load_file.__module__

if __name__ == "__main__":
    print("numpy" in sys.modules, getattr(sys, "customised", None), sys.argv[1:])
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(origin(), pool.apply(origin), flush=True)
    subprocess.run([sys.executable, "-c", "import fastsafetensors as f; print(f.__name__)"])
    sys.exit(7)
"""


@pytest.mark.parametrize("verbose", [False, True])
def test_a_program_and_its_workers_are_switched(tmp_path, verbose):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("import sys; sys.customised = 'kept'")
    paths = filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")])
    done = subprocess.run(
        [*RUN, *["--verbose"] * verbose, sys.executable, "program.py", "--help", "a b"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
    )
    assert done.stdout.splitlines() == [
        "False kept ['--help', 'a b']",
        "tensorhaul.safetensors.numpy tensorhaul.safetensors.numpy",
        "tensorhaul.fastsafetensors",
    ]
    assert done.returncode == 7
    assert done.stderr.count("routed safetensors.numpy") == 2 if verbose else not done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE])
def test_signals_reach_the_program(number):
    with subprocess.Popen([*RUN, "sh", "-c", "echo; exec sleep 60"], stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        run.send_signal(number)
        assert run.wait() == -number


def test_a_python_without_tensorhaul_keeps_its_own_package(tmp_path):
    (tmp_path / "safetensors.py").write_text("print('its own')")
    code = "import sys; sys.modules['tensorhaul'] = None; import safetensors"
    done = subprocess.run([*RUN, sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert done.stdout == b"its own\n" and b"is not switched over" in done.stderr


def test_a_missing_program():
    done = subprocess.run([*RUN, "no-such-program"], capture_output=True, text=True)
    assert done.returncode == 127 and "no-such-program" in done.stderr
