"""Sharded variants under the names that other libraries use, and saves that others hide."""

import json
import os

import pytest

import tensorhaul

from support import assert_same, floats

OLD = {name: floats(100) for name in "xyz"}
NEW = {name: floats(100, seed=1) for name in "ab"}


@pytest.mark.parametrize(
    ("stem", "index"),
    [
        ("model.fp16", "model.safetensors.index.fp16.json"),
        ("model.v1.5", "model.safetensors.index.v1.5.json"),
        ("diffusion_pytorch_model.ema", "diffusion_pytorch_model.safetensors.index.ema.json"),
        ("llama-3.1", "llama-3.1.safetensors.index.json"),
    ],
)
def test_names(tmp_path, stem, index):
    tensorhaul.save(NEW, target := tmp_path / f"{stem}.safetensors", max_shard_size=1)
    shards = [f"{stem}-0000{number}-of-00002.safetensors" for number in (1, 2)]
    assert set(os.listdir(tmp_path)) == {index, *shards}
    for source in (tmp_path, target, tmp_path / index, f"{target}.index.json"):
        assert_same(tensorhaul.load(source), NEW)
    with pytest.raises(FileExistsError):
        tensorhaul.save(OLD, target, overwrite=False)
    tensorhaul.save(OLD, target)
    assert os.listdir(tmp_path) == [target.name]


@pytest.mark.parametrize("size", [None, 1])
@pytest.mark.parametrize(
    ("index", "shard"),
    [
        ("fp16.safetensors.index.json", "STEM.fp16-0000{}-of-00003.safetensors"),
        ("safetensors.index.fp16.json", "STEM.fp16-0000{}-of-00003.safetensors"),
        ("safetensors.fp16.index.json", "STEM-0000{}-of-00003.fp16.safetensors"),
    ],
)
def test_every_spelling_opens_and_is_replaced(tmp_path, index, shard, size):
    stem = "diffusion_pytorch_model"
    files = {name: shard.replace("STEM", stem).format(i) for i, name in enumerate(OLD, 1)}
    for name, file in files.items():
        tensorhaul.save({name: OLD[name]}, tmp_path / file)
    (tmp_path / f"{stem}.{index}").write_text(json.dumps({"weight_map": files}))
    target = tmp_path / f"{stem}.fp16.safetensors"
    assert_same(tensorhaul.load(tmp_path), OLD)
    tensorhaul.save(plain := {"p": floats(1)}, tmp_path / f"{stem}.safetensors")
    assert_same(tensorhaul.load(target), OLD)
    assert_same(tensorhaul.load(tmp_path), plain)
    tensorhaul.save(NEW, target, max_shard_size=size)
    assert_same(tensorhaul.load(target), NEW)
    assert_same(tensorhaul.load(tmp_path), plain)
    assert len(os.listdir(tmp_path)) == (2 if size is None else 4)


def test_transformers_reads_what_replaced_its_variant(tmp_path):
    import torch
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=20)
    transformers.GPT2LMHeadModel(config).save_pretrained(
        tmp_path, variant="fp16", max_shard_size=1500
    )
    new = {name: torch.full_like(t, 5) for name, t in tensorhaul.load(tmp_path, "torch").items()}
    tensorhaul.save(new, tmp_path / "model.fp16.safetensors", max_shard_size=3000)
    model = transformers.GPT2LMHeadModel.from_pretrained(tmp_path, variant="fp16")
    assert model.lm_head.weight.unique().tolist() == [5.0]


def test_files_that_another_index_needs_stay(tmp_path):
    tensorhaul.save(OLD, tmp_path / "part.safetensors")
    index = json.dumps({"weight_map": dict.fromkeys(OLD, "part.safetensors")})
    for other, stays in (("{", True), (index, True), ('{"weight_map": {}}', False)):
        (tmp_path / "w.safetensors.index.json").write_text(index)
        (tmp_path / "other.safetensors.index.json").write_text(other)
        tensorhaul.save(NEW, tmp_path / "w.safetensors", max_shard_size=1)
        assert (tmp_path / "part.safetensors").exists() == stays


def test_a_link_to_an_old_shard_keeps_the_new_file(tmp_path):
    tensorhaul.save(OLD, tmp_path, max_shard_size=1)
    (tmp_path / "model.safetensors").symlink_to("model-00001-of-00003.safetensors")
    tensorhaul.save(NEW, tmp_path)
    assert_same(tensorhaul.load(tmp_path), NEW)


@pytest.mark.parametrize(
    ("older", "target"),
    [
        ("diffusion_pytorch_model.safetensors", ""),
        ("weights.safetensors", ""),
        ("model.safetensors", "model_state.pdparams"),
        ("w.safetensors", "w.pdparams"),
    ],
)
@pytest.mark.parametrize("size", [None, 1])
def test_a_save_that_an_older_one_hides_warns(tmp_path, older, target, size):
    tensorhaul.save(OLD, tmp_path / older, max_shard_size=size)
    with pytest.warns(RuntimeWarning, match=older) as caught:
        tensorhaul.save(NEW, tmp_path / target)
    assert len(caught) == 1
    assert_same(tensorhaul.load(tmp_path / older), OLD)


@pytest.mark.parametrize("beside", ["model.fp16", "consolidated", "optimizer"])
def test_the_standard_name_wins(tmp_path, beside):
    tensorhaul.save(OLD, tmp_path / f"{beside}.safetensors", max_shard_size=1)
    tensorhaul.save(NEW, tmp_path)
    assert_same(tensorhaul.load(tmp_path), NEW)


def test_a_save_into_a_repository_of_the_hub_cache(tmp_path):
    tensorhaul.save(OLD, tmp_path / "snapshots" / "abc" / "model.safetensors")
    (tmp_path / "refs").mkdir()
    (tmp_path / "refs" / "main").write_text("abc")
    tensorhaul.save(NEW, tmp_path, max_shard_size=1)
    assert_same(tensorhaul.load(tmp_path), NEW)
