"""`steps`, and the numbers of `diff`."""

import json
import os

import numpy as np
import pytest
import torch

import tensorhaul
from tensorhaul._checks import trainer_steps

from support import flip, floats
from support.shell import run


@pytest.fixture
def managed(tmp_path):
    with tensorhaul.CheckpointManager(tmp_path) as manager:
        for step, (a, b) in enumerate([(1, 1), (2, 1), (2, 50), (np.nan, 50), (np.nan, np.inf)], 1):
            state = {
                "a": np.full(4, a, "f4"),
                "b": np.full(4, b, "f4"),
                "mask": np.array([-np.inf]),
            }
            manager.save(step, state, metrics={"loss": 1 / step})
    return tmp_path


def test_a_managers_steps(managed):
    (managed / "step-00000009").mkdir()
    file = managed / "step-00000005" / "model.safetensors"
    flip(file, -1)
    rows = run("steps", managed, "--json", status=1)["steps"]
    assert [row["whole"] for row in rows] == [True] * 5 + [False]
    assert (rows[4]["metrics"], rows[4]["bytes"]) == ({"loss": 0.2}, file.stat().st_size)
    assert "Step 5: " in run("steps", managed, "--verify", status=1)
    assert str(managed / "step-00000004") in run("steps", managed, "--latest").splitlines()
    assert "`tensorhaul steps`" in run("inspect", managed, status=2)


def test_where_a_run_went_wrong(managed):
    report = run("steps", managed, "--stats", "--json")
    assert report["first_jump"] == {"step": 3, "tensors": ["b"]}
    assert report["first_non_finite"] == {"step": 4, "tensors": ["a"]}
    assert report["steps"][0]["norm"] == pytest.approx(8**0.5)
    assert "At step 4, 'a' first went non-finite" in run("steps", managed, "--stats")


def test_steps_in_a_bucket(bucket):
    tensorhaul.CheckpointManager(bucket.root + "run").save(7, {"w": floats(3)}).result()
    (row,) = run("steps", bucket.root + "run", "--stats", "--json")["steps"]
    assert row["whole"] and row["time"] and row["bytes"] == len(bucket.get(bucket.objects()[0]))


@pytest.mark.parametrize("fault", ["unfinished", "cut off", "no optimizer", "a flipped bit"])
def test_a_trainers_steps(tmp_path, fault):
    for step in (900, 1000):
        tensorhaul.save({"w": floats(3)}, f"{(folder := tmp_path / f'checkpoint-{step}')}/")
        torch.save({"state": {0: {"exp_avg": torch.ones(4096)}}}, folder / "optimizer.pt")
        torch.save({"last_epoch": step}, folder / "scheduler.pt")
        history = [{"step": 1, "loss": 9.0}, {"step": step, "loss": 0.5}]
        (folder / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    {
        "unfinished": (folder / "trainer_state.json").unlink,
        "cut off": lambda: os.truncate(folder / "optimizer.pt", 1000),
        "no optimizer": (folder / "optimizer.pt").unlink,
        "a flipped bit": lambda: flip(folder / "optimizer.pt", 9000),
    }[fault]()
    latest = run("steps", tmp_path, "--latest", "--json")
    assert (latest["path"], latest["metrics"]) == (str(tmp_path / "checkpoint-900"), {"loss": 0.5})


def test_no_steps(tmp_path):
    assert "No step in this folder" in run("steps", tmp_path, status=2)


@pytest.mark.parametrize("bad", [1e4, np.nan, np.inf])
def test_the_worst_layer_comes_first_and_is_not_folded(tmp_path, bad):
    a = {f"layers.{n}.weight": np.ones((8, 8), "f4") for n in range(12)}
    b = {name: weight + 2**-10 for name, weight in a.items()}
    b["layers.7.weight"][0, 0] = bad
    for name, tensors in (("a", a), ("b", b)):
        tensorhaul.save(tensors, tmp_path / name)
    first, second, _ = run("diff", tmp_path / "a", tmp_path / "b", status=1).splitlines()
    assert "layers.7.weight" in first and "layers.[0-6,8-11].weight x11" in second
    numbers = run("diff", tmp_path / "a", tmp_path / "b", "--json", status=1)["numbers"]
    assert numbers["layers.7.weight"]["non_finite_b"] == (not np.isfinite(bad))
    assert numbers["layers.0.weight"] == {
        "differing": 64,
        "total": 64,
        "largest": 2**-10,
        "relative": pytest.approx(1 / 1025),
        "non_finite_a": 0,
        "non_finite_b": 0,
    }


@pytest.mark.parametrize(
    ("gone", "phrase"),
    [
        ([], ""),
        (["optimizer.shard01.pdopt"], "optimizer.shard01.pdopt"),
        (["model_state.pdparams"], "weights"),
        (["scheduler.pdparams"], "its scheduler"),
        (["optimizer.shard01.pdopt", "rng_state_1.pth"], ""),  # a run on fewer ranks
    ],
)
def test_what_a_paddle_trainers_step_lacks(gone, phrase):
    whole = {"model_state.pdparams", "trainer_state.json", "scheduler.pdparams"}
    whole |= {f"optimizer.shard0{n}.pdopt" for n in (0, 1)} | {"rng_state_0.pth", "rng_state_1.pth"}
    fault = trainer_steps.what_it_lacks(whole.difference(gone), whole)
    assert phrase in fault and bool(phrase) == bool(fault)
