"""A manager on two ranks: kills, stop signals and damage, and the manual's examples."""

import random
import re
from pathlib import Path

import pytest

import tensorhaul

from support import flip, launching

WORKER = Path(__file__).with_name("run_worker.py")
EXAMPLES = Path(__file__).parents[2] / "examples"


def run(folder, total, *fault):
    """What both ranks say at their end."""
    results = launching.launch(2, WORKER, folder, total, *fault or ["none"], warm="torch")
    for code, output in results:
        assert code == 0 and "Traceback" not in output, output[-3000:]
    (said,) = {re.search(r"from .* finished", output)[0] for _, output in results}
    return said


def outcome(said):
    return said.partition(" to ")[2]


@pytest.mark.parametrize("kills", [3, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_a_run_that_is_killed_ends_as_one_that_is_not(tmp_path, request, place, kills):
    folder = tmp_path / "run" if place == "disk" else request.getfixturevalue("bucket").root
    rng = random.Random(0)
    for _ in range(kills):
        calls = rng.randrange(60 if place == "disk" else 30)
        results = launching.launch(2, WORKER, folder, 500, "kill", calls, warm="torch")
        assert -9 in [code for code, _ in results]
        assert not any("damaged" in output for _, output in results)
    total = max(tensorhaul.CheckpointManager(folder).steps(), default=0) + 3
    assert outcome(run(folder, total)) == outcome(run(tmp_path / "whole", total))
    steps = [f"step-{step:08d}" for step in (total - 1, total)]
    if place == "disk":
        assert sorted(path.name for path in folder.iterdir()) == steps
    else:
        objects = request.getfixturevalue("bucket").objects()
        assert sorted({key.partition("/")[0] for key in objects}) == steps


def test_a_signal_to_one_rank_and_its_workers_stops_all_at_one_step(tmp_path):
    assert run(tmp_path, 50, "term", 3).startswith("from 0 to 3,")
    # Only the rank that checks this tensor can see the damage.
    before = outcome(run(tmp_path, 4))
    shard = max(tmp_path.glob("step-00000004/*.safetensors"))
    flip(shard, shard.stat().st_size - 1)
    assert run(tmp_path, 4) == f"from 3 to {before}"


@pytest.mark.parametrize(("name", "warm"), [("paddle", "paddle"), ("jax", "jax")])
def test_the_examples_resume_exactly(tmp_path, name, warm):
    for folder, total in (("a", 10), ("a", 20), ("b", 20)):
        example = EXAMPLES / f"train_{name}.py"
        ((code, output),) = launching.launch(1, example, tmp_path / folder, total, warm=warm)
        assert code == 0 and f"{total}]" in output, output[-3000:]
    resumed, whole = (tensorhaul.CheckpointManager(tmp_path / name).metrics(20) for name in "ab")
    assert resumed == whole


def test_the_fsdp_example_resumes_on_more_ranks(tmp_path):
    example = EXAMPLES / "train_fsdp.py"
    for size, done in ((2, 0), (3, 10)):
        for code, output in launching.launch(size, example, tmp_path, done + 10, warm="torch"):
            assert code == 0 and f"from step {done}" in output, output[-3000:]
    assert tensorhaul.CheckpointManager(tmp_path).steps()[-2:] == [15, 20]
