"""Saving from ranks, with real processes."""

import os
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensorhaul
from tensorhaul._distributed import merging, save_schedule
from tensorhaul._write.plan import Alias

import save_worker
from support import launching

pytestmark = pytest.mark.xdist_group("ranks")
WORKER = save_worker.__file__
IN_EVERY_FRAMEWORK = ["as_one_process_would", "in_the_background", "disagreements", "failures"]
IN_TORCH_AND_PADDLE = ["a_conversion", "dequantising", "a_commit_beside_a_group_on_gpus"]
SIZES = [2, pytest.param(3, marks=pytest.mark.slow)]


def run_scenario(size, name, folder, scenario):
    launching.run_ranks(size, WORKER, name, folder, scenario, warm=name)


@pytest.mark.parametrize("scenario", IN_EVERY_FRAMEWORK + IN_TORCH_AND_PADDLE)
@pytest.mark.parametrize("name", ["torch", "paddle"])
@pytest.mark.parametrize("size", SIZES)
def test_ranks_save_one_checkpoint(tmp_path, name, size, scenario):
    run_scenario(size, name, tmp_path, scenario)


@pytest.mark.parametrize("name", ["torch", "paddle"])
@pytest.mark.parametrize("size", SIZES)
def test_ranks_save_to_a_bucket(tmp_path, name, size, bucket):
    os.environ["BUCKET"] = bucket.root
    run_scenario(size, name, tmp_path, "to_a_bucket")
    assert bucket.objects() == ["m.safetensors", "model.safetensors"]


@pytest.mark.parametrize("scenario", [*IN_EVERY_FRAMEWORK, "without_a_group"])
def test_jax_over_several_processes(tmp_path, scenario):
    run_scenario(2, "jax", tmp_path, scenario)


def test_a_paddle_layer_with_distributed_weights(tmp_path):
    run_scenario(2, "paddle", tmp_path, "a_layer_with_distributed_weights")


@pytest.mark.parametrize("size", SIZES)
def test_the_rows_of_paddles_gather_stay_on_the_host(tmp_path, size):
    run_scenario(size, "paddle", tmp_path, "rows_of_a_gather_stay_on_the_host")


def test_paddles_side_group_does_not_take_an_old_address(tmp_path):
    run_scenario(3, "paddle", tmp_path, "a_late_rank_joins_a_side_group")


@pytest.mark.slow
def test_paddles_ranks_are_kept_from_timing_out(tmp_path):
    run_scenario(2, "paddle", tmp_path, "a_slow_commit")


@pytest.mark.parametrize("scenario", ["two_dimensions", "stages"])
def test_four_ranks(tmp_path, scenario):
    run_scenario(4, "torch", tmp_path, scenario)


@pytest.mark.parametrize(("name", "culprit"), [("torch", 0), ("paddle", 1)])
def test_a_killed_rank_leaves_the_old_checkpoint(tmp_path, monkeypatch, name, culprit):
    monkeypatch.setenv("CULPRIT", str(culprit))
    results = launching.launch(2, WORKER, name, tmp_path, "killed", warm=name)
    assert results[culprit][0] == -9 and "finished" in results[1 - culprit][1], results
    assert list(tensorhaul.load(tmp_path / "kept")) == ["old"]
    tensorhaul.save({}, tmp_path / "kept")
    assert [file.name for file in (tmp_path / "kept").iterdir()] == ["model.safetensors"]


def test_a_run_that_is_killed_in_an_upload_resumes(tmp_path, bucket):
    def losses(death):
        os.environ |= {"BUCKET": bucket.root, "DEATH": death}
        ranks = launching.launch(2, WORKER, "torch", tmp_path, "training_to_a_bucket", warm="torch")
        assert ranks[1][0] == (-9 if death else 0), ranks
        return dict(re.findall(r"loss (\d) (\S+)", ranks[0][1]))

    killed = losses("3")
    assert tensorhaul.load_state(bucket.root)["step"] == 2 and len(killed) == 3
    assert losses("") == {"3": killed["3"]}
    assert tensorhaul.load_state(bucket.root)["step"] == 3
    assert len(bucket.objects()) == 3 and not bucket.unfinished()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.slow
def test_a_llama_resumes_on_any_number_of_ranks(tmp_path):
    import transformers

    for size in (2, 2, 1, 3):
        run_scenario(size, "torch", tmp_path, "llama")
    model, tokens = (
        transformers.LlamaForCausalLM.from_pretrained(tmp_path / "model"),
        torch.arange(9),
    )
    loss = model(tokens[None], labels=tokens[None]).loss.item()
    assert loss == pytest.approx(np.load(tmp_path / "losses0.npy")[0], rel=1e-6)


class Sized(Alias):
    nbytes: int = 0


@given(st.lists(st.integers(0, 50), max_size=20), st.integers(1, 6))
def test_every_rank_gets_a_file(sizes, ranks):
    items = [Sized(str(number), "", size) for number, size in enumerate(sizes)]
    files = save_schedule.deal_evenly(items, ranks)
    assert [item for file in files for item in file] == items
    assert len(files) == max(1, min(ranks, sum(map(bool, sizes))))
    totals = [sum(item.nbytes for item in file) for file in files]
    assert max(totals) <= sum(sizes) / len(files) + 2 * max(sizes, default=0)
    assert min(totals) or not any(sizes)


@given(st.integers(1, 9), st.lists(st.tuples(st.integers(1, 40), st.booleans()), max_size=9))
def test_rounds_are_bounded_and_bring_every_byte(ranks, tensors):
    holdings = []
    for length, by_rows in tensors:
        edges = np.linspace(0, length, ranks + 1).astype(int)
        lows, highs = np.zeros((ranks, 2), int), np.full((ranks, 2), length)
        lows[:, int(by_rows)], highs[:, int(by_rows)] = edges[:-1], edges[1:]
        holdings.append(save_schedule.Holdings((length, length), 2, np.arange(ranks), lows, highs))
    queues = [list(range(rank, len(holdings), ranks)) for rank in range(ranks)]
    arrived = [0] * len(holdings)
    for blocks in save_schedule.rounds(queues, holdings, 200):
        traffic = np.zeros((ranks, ranks), int)
        for block in blocks:
            traffic[block.parts.ranks, block.writer] += block.sizes
            arrived[block.tensor] += block.sizes.sum()
        assert max(*traffic.sum(0), *(traffic.sum(1) - traffic.diagonal())) <= 200
    assert arrived == [2 * length**2 for length, _ in tensors]


def test_names_that_only_some_ranks_hold_keep_their_place():
    assert "".join(merging.merged_order(["a1b4z", "a2b5z", "a3b6z"])) == "a123b456z"
    assert "".join(merging.merged_order(["ab", "cd"])) == "abcd"
