"""Folders as they are published."""

import json
import os
import subprocess
import sys

import pytest

import tensorhaul
from tensorhaul import FormatError

from support import assert_same, floats

WEIGHTS = {"a": floats(4), "b": floats(4, seed=1)}
INDEX = "model.safetensors.index.json"


def write_index(folder, **files):
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))


@pytest.mark.parametrize(
    ("winner", "other"),
    [
        ("model.safetensors", "consolidated.safetensors"),
        ("model.safetensors", "model.fp16.safetensors"),
        ("model.safetensors", "master_weights.safetensors"),
        ("weights.safetensors", "optimizer.safetensors"),
        ("model_state.pdparams", "optimizer.safetensors"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_weights_win(tmp_path, winner, other):
    tensorhaul.save({"x": floats(9), "y": floats(9)}, tmp_path / other, max_shard_size=40)
    tensorhaul.save(WEIGHTS, tmp_path / winner)
    assert_same(tensorhaul.load(tmp_path), WEIGHTS)


def test_the_index_decides(tmp_path):
    old = {"a": WEIGHTS["a"], "b": floats(9), "unlisted": floats(1)}
    tensorhaul.save(old, first := tmp_path / "1.safetensors")
    tensorhaul.save({"b": WEIGHTS["b"]}, tmp_path / "2.safetensors")
    write_index(tmp_path, a="1.safetensors", b="2.safetensors")
    with pytest.warns(UserWarning, match="holds 'b', 'unlisted'.* left out"):
        assert_same(tensorhaul.load(tmp_path), WEIGHTS)
    assert "left out" in tensorhaul.verify(tmp_path).problems[0]
    tensorhaul.update_metadata(tmp_path, {"k": "v"})
    assert_same(tensorhaul.load(first), old)


def test_a_gap_in_an_index_is_an_error_where_it_is_asked_for(tmp_path):
    tensorhaul.save(WEIGHTS, tmp_path / "1.safetensors")
    write_index(tmp_path, **dict.fromkeys(["a", "b", "gone"], "1.safetensors"))
    assert_same(tensorhaul.load(tmp_path, select=list(WEIGHTS)), WEIGHTS)
    assert tensorhaul.load_into({"a": floats(4)}, tmp_path, strict=False).missing == []
    with pytest.raises(FormatError, match=r"'gone' in '1\.safetensors'"):
        tensorhaul.open(tmp_path)["gone"]
    assert tensorhaul.verify(tmp_path).damaged == ["gone"]


def test_a_stale_index_is_named(tmp_path):
    tensorhaul.save(WEIGHTS, tmp_path, max_shard_size=16)
    write_index(tmp_path, a="model-00001-of-00005.safetensors")
    with pytest.raises(FileNotFoundError, match=r"stale.*of-00002.*Remove the index"):
        tensorhaul.load(tmp_path)
    (tmp_path / INDEX).unlink()
    assert_same(tensorhaul.load(tmp_path), WEIGHTS)


def test_subfolders_and_repositories_are_suggested(tmp_path, monkeypatch):
    for part in ("unet", "vae"):
        tensorhaul.save(WEIGHTS, f"{tmp_path}/{part}/")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FileNotFoundError, match="subfolders, 'unet', 'vae'"):
        tensorhaul.load(tmp_path)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match="hf://owner/repo"):
        tensorhaul.load("owner/repo")


@pytest.mark.parametrize("name", ["m.safetensors", "m.pdparams"])
def test_convert_repairs_trailing_bytes(tmp_path, name):
    tensorhaul.save(WEIGHTS, path := tmp_path / name)
    path.write_bytes(path.read_bytes() + bytes(13))
    with pytest.raises(FormatError, match=r"trailing bytes.*tensorhaul convert"):
        tensorhaul.load(path)
    command = [sys.executable, "-m", "tensorhaul", "convert", path, tmp_path / "new.safetensors"]
    assert "13 bytes" in subprocess.run(command, check=True, capture_output=True, text=True).stderr
    assert_same(tensorhaul.load(tmp_path / "new.safetensors"), WEIGHTS)
