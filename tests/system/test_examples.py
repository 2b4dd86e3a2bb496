import subprocess
import sys
from pathlib import Path

import pytest

import tensorhaul

from support import floats

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=240).stdout


def test_own_tensor_type():
    assert "Weight(values=array([0., 1., 2.], dtype=float16))" in run_example("own_tensor_type.py")


def test_bad_adapters_are_refused():
    methods = {"is_tensor": len, "from_numpy": len, "to_numpy": len}
    with pytest.raises(ValueError, match="built-in"):
        tensorhaul.register_framework(type("Adapter", (), {"name": "pt", **methods})())
    with pytest.raises(TypeError, match="is_tensor"):
        tensorhaul.register_framework(type("Adapter", (), {"name": "mine"})())


def test_demo_on_a_named_file(path):
    tensorhaul.save({"w": floats(3)}, path)
    shown = run_example("demo.py", path)
    assert "1 tensors" in shown and shown.count(" ms") == 8
