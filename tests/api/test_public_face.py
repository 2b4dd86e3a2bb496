"""What an editor, a type checker and a notebook see."""

import inspect
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tensorhaul

from support import floats

EXPORTED = [getattr(tensorhaul, name) for name in tensorhaul.__all__]


@pytest.mark.parametrize("value", EXPORTED, ids=tensorhaul.__all__)
def test_it_is_documented_with_every_parameter(value):
    members = vars(value) if inspect.isclass(value) else {}
    public = [
        m
        for n, m in members.items()
        if n[0] != "_" and (inspect.isfunction(m) or isinstance(m, property))
    ]
    documented = [(member, member.__doc__) for member in (value, *public)]
    for member, text in [*documented, (members.get("__init__", print), value.__doc__)]:
        assert text, member
        for name in inspect.signature(member).parameters if inspect.isfunction(member) else ():
            assert name == "self" or name[0] == "_" or re.search(rf"\b{name}[:`]", text), name
    assert not inspect.isclass(value) or value.__module__ == "tensorhaul"


def test_a_type_checker_knows_the_tensors(tmp_path):
    (program := tmp_path / "program.py").write_text(
        """import tensorhaul
from tensorhaul.safetensors import safe_open
from tensorhaul.safetensors.torch import load_file
reveal_type(tensorhaul.load("m", "torch", dtype="f16")["w"])
reveal_type(tensorhaul.open("m", "torch").slice("w")[0])
reveal_type(next(tensorhaul.stream(b"m", "raw"))[1])
reveal_type(load_file("m")["w"])
reveal_type(safe_open("m", "pt").get_tensor("w"))
tensorhaul.load("m", io="mapped")
"""
    )
    # A stand-in for torch. The installed packages' annotations would take a minute to read.
    (tmp_path / "torch.pyi").write_text("class Tensor: ...")
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {Path(tensorhaul.__file__).parents[1]}\nfollow_imports = silent"
    )
    command = [sys.executable, "-m", "mypy", "--no-site-packages", program.name]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    kinds = re.findall(r'Revealed type is "(?:.*\.)?(\w+)"', output)
    assert kinds == ["Tensor", "Tensor", "RawTensor", "Tensor", "Tensor"], output
    assert re.findall(r"program.py:(\d+): error", output) == ["9"]


def test_a_large_checkpoint_shows_itself_briefly():
    tensors = {f"layers.{i}.<b>w</b>": floats(2, 3) for i in range(500)}
    checkpoint = tensorhaul.open(tensorhaul.dumps(tensors))
    assert "500 tensors" in repr(checkpoint.info) and len(repr(checkpoint.info)) < 150
    page = checkpoint._repr_html_()
    assert "layers.[0-499].&lt;b&gt;w&lt;/b&gt; x500" in page and page.count("<tr>") == 2
    assert isinstance(checkpoint.slice("layers.0.<b>w</b>"), tensorhaul.Slice)
    with pytest.raises(tensorhaul.NoMatchError):
        checkpoint["absent"]


@pytest.mark.parametrize("path", ["_loading load", "_saving save", "_engine.team GroupError"])
def test_a_released_pickle_may_name_a_function_or_an_error(path):
    module, name = path.split()
    assert pickle.loads(f"ctensorhaul.{module}\n{name}\n.".encode()) is getattr(tensorhaul, name)
