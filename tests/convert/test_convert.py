"""`convert` makes folders that their libraries load."""

import json
import os

import diffusers
import peft
import pytest
import torch
import transformers

import tensorhaul

from support import assert_same, floats
from support.shell import run

Auto = transformers.AutoModelForCausalLM


def files(folder):
    return sorted(str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_file())


def contents(folder):
    return {name: (folder / name).read_bytes() for name in files(folder)}


@pytest.fixture
def model(tmp_path):
    """A folder as the Hub has them, with its weights in several formats."""
    settings = {"n_layer": 2, "n_embd": 16, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    network = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=32, **settings))
    network.save_pretrained(folder := tmp_path / "model", max_shard_size="40KB")
    torch.save(network.state_dict(), folder / "pytorch_model.bin")
    for name in ("vocab.json", "tf_model.h5", "onnx/model.onnx", "onnx/a.json", "extra/a.jinja"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    return folder


SIDE_FILES = ["config.json", "extra/a.jinja", "generation_config.json", "vocab.json"]


def test_a_transformers_folder(model, tmp_path):
    tensorhaul.convert(model, out := tmp_path / "out", dtype="float16")
    assert files(out) == sorted([*SIDE_FILES, "model.safetensors"])
    converted = Auto.from_pretrained(out, dtype="auto")
    assert converted.dtype == torch.float16
    assert_same(converted.state_dict(), Auto.from_pretrained(model).half().state_dict())


def test_from_torchs_format_into_shards(model, tmp_path):
    said = run(
        "convert", model, out := tmp_path / "out", "--format", "torch", "--max-shard-size", "9KB"
    )
    assert "Wrote 29 tensors" in said and "F32: 29 tensors" in said and "vocab.json" in said
    assert (out / "config.json").read_bytes() == (model / "config.json").read_bytes()
    assert_same(Auto.from_pretrained(out).state_dict(), Auto.from_pretrained(model).state_dict())


def test_a_file_target_takes_no_side_files(model, tmp_path):
    tensorhaul.convert(model, tmp_path / "out" / "one.safetensors")
    assert files(tmp_path / "out") == ["one.safetensors"]


@pytest.mark.parametrize("options", [[], ["--max-shard-size", "9KB"], ["--format", "torch"]])
def test_in_place(model, options):
    expected, before = Auto.from_pretrained(model).bfloat16().state_dict(), contents(model)
    assert "--force" in run("convert", model, model, "--dtype", "bf16", *options, status=2)
    assert contents(model) == before
    run("convert", model, model, "--dtype", "bf16", "--force", *options)
    assert_same(Auto.from_pretrained(model, dtype="auto").state_dict(), expected)
    assert {tensor.dtype for tensor in tensorhaul.load(model, "torch").values()} == {torch.bfloat16}


def test_a_dry_run_touches_nothing(model, tmp_path):
    report = run("convert", model, out := tmp_path / "out", "--dtype", "f16", "--dry-run", "--json")
    assert not out.exists() and sorted(report["side_files"]) == SIDE_FILES
    real = run("convert", model, out, "--dtype", "f16", "--json")
    assert report["bytes"] == real["bytes"] == sum(t.nbytes for t in tensorhaul.load(out).values())
    assert "--force" in run("convert", model, out, "--dry-run", status=2)


def test_the_targets_own_side_files_stay_without_force(model, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "vocab.json").write_text("mine")
    assert "'vocab.json' stay" in run("convert", model, out)
    assert (out / "vocab.json").read_text() == "mine"


def test_a_damaged_config_is_named_before_anything_is_written(model, tmp_path):
    (model / "config.json").write_text("{,}")
    with pytest.raises(tensorhaul.FormatError, match=r"config\.json.*not valid JSON"):
        tensorhaul.convert(model, tmp_path / "out", dtype="float16")
    assert not (tmp_path / "out").exists()


def test_in_the_background(model, tmp_path):
    tensorhaul.convert(model, out := tmp_path / "out", background=True).result()
    assert tensorhaul.diff(model, out) and (out / "vocab.json").exists()


def test_rules_by_name(path, tmp_path):
    w, norm = floats(3, 4), floats(4)
    tensorhaul.save(
        {"m.a.w": w, "m.tie.w": w, "m.norm.w": norm, "m.b": w, "x": w}, path, dedupe=True
    )
    rules = ["--exclude", "x", "--rename", r"^m\.=", "--transpose", "*.w", "--dedupe"]
    casts = ["--dtype", "f16", "--dtype", "norm.*=keep", "--dtype", "b=bf16"]
    run("convert", path, out := tmp_path / "out.safetensors", *rules, *casts)
    half = w.T.astype("f2")
    loaded = tensorhaul.load(out)
    assert_same(loaded, {"a.w": half, "tie.w": half, "norm.w": norm, "b": w.astype("bfloat16")})
    assert loaded["a.w"] is loaded["tie.w"]
    for flag, pattern in (("--exclude", "y"), ("--transpose", "*norm*"), ("--dtype", "y=f16")):
        assert f"{flag} " in run("convert", path, tmp_path / "none", flag, pattern, status=2)


@pytest.mark.filterwarnings("ignore")
def test_a_pipeline_and_its_variant(tmp_path):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(8, block_out_channels=[8], norm_num_groups=2, **blocks)
    vae = diffusers.VQModel(block_out_channels=[8], norm_num_groups=2, num_vq_embeddings=4)
    pipeline = diffusers.LDMPipeline(vae, unet, diffusers.DDIMScheduler())
    pipeline.save_pretrained(source := tmp_path / "source", safe_serialization=False)
    load = diffusers.DiffusionPipeline.from_pretrained
    run("convert", source, out := tmp_path / "out", "--max-shard-size", "20KB")
    assert not any(name.endswith(".bin") for name in files(out))
    assert_same(load(out, use_safetensors=True).vqvae.state_dict(), vae.state_dict())

    run("convert", out, out, "--dtype", "float16", "--variant", "fp16")
    assert_same(load(out).unet.state_dict(), unet.state_dict())
    tensorhaul.convert(out, half := tmp_path / "half", variant="fp16", max_shard_size="9KB")
    assert all("fp16" in name for name in files(half) if "safetensors" in name)
    loaded = load(half, variant="fp16", torch_dtype=torch.float16)
    assert_same(loaded.unet.state_dict(), unet.half().state_dict())


@pytest.mark.filterwarnings("ignore")
def test_an_adapter(model, tmp_path):
    config = peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM")
    original = peft.get_peft_model(Auto.from_pretrained(model), config)
    original.save_pretrained(source := tmp_path / "source", safe_serialization=False)
    tensorhaul.convert(source, out := tmp_path / "out")
    assert {"adapter_config.json", "adapter_model.safetensors"} <= set(os.listdir(out))
    loaded = peft.PeftModel.from_pretrained(Auto.from_pretrained(model), out)
    assert_same(loaded.state_dict(), original.state_dict())


def test_every_towers_dtype_follows(tmp_path):
    tensorhaul.save({"w": floats(2)}, tmp_path)
    old = {"torch_dtype": "float32", "text_config": {"dtype": "float32", "name": "é"}}
    (tmp_path / "config.json").write_text(json.dumps(old))
    tensorhaul.convert(tmp_path, tmp_path, dtype="bf16")
    new = json.loads((tmp_path / "config.json").read_text())
    assert new == {"torch_dtype": "bfloat16", "text_config": {"dtype": "bfloat16", "name": "é"}}
