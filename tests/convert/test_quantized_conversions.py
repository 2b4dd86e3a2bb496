"""After a conversion, the codes, their scales and the configs still agree."""

import json
import os

import pytest
import safetensors.torch
import torch

import tensorhaul

from support import assert_same
from support.quantized import (
    CASES,
    compressed,
    fp8,
    fp8_codes,
    random_blocks,
    write_gguf,
    write_model,
)
from support.shell import run

pytestmark = [
    pytest.mark.xdist_group("quantisers"),
    pytest.mark.filterwarnings("ignore::Warning:torch"),
]
FP8 = {"quant_method": "fp8"}
LAYER = {"l.weight": fp8_codes(4, 8), "l.weight_scale": torch.tensor(0.5)}
DECODED = {"l.weight": LAYER["l.weight"].float() / 2}
MISTRAL = {"dim": 8, "quantization": {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}}


def read(path):
    return json.loads(path.read_text())


def test_a_model_with_only_its_cache_quantised(tmp_path):
    settings = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}}
    source = write_model(tmp_path / "m", DECODED | {"k_scale": torch.ones(1)}, settings, a=1)
    tensorhaul.convert(source, tmp_path / "plain", dequantize=True)
    assert_same(tensorhaul.load(tmp_path / "plain"), DECODED)
    assert read(tmp_path / "plain/config.json") == {"a": 1}
    tensorhaul.convert(source, tmp_path / "same")
    assert read(tmp_path / "same/config.json") == read(source / "config.json")


@pytest.mark.parametrize("target", ["m", "other"])
def test_a_conversion_that_stopped_before_the_config_is_finished(target, tmp_path):
    source = write_model(tmp_path / "m", LAYER, FP8, a=1)
    write_model(tmp_path / target, DECODED, FP8, a=1)
    run("convert", source, tmp_path / target, "--dequantize", "--force")
    assert_same(tensorhaul.load(tmp_path / target), DECODED)
    assert read(tmp_path / target / "config.json") == {"a": 1}


@pytest.mark.parametrize("target", ["m", "other"])
def test_mistrals_params_are_corrected(target, tmp_path):
    source = write_model(tmp_path / "m", LAYER)
    (source / "model.safetensors").rename(source / "consolidated.safetensors")
    (source / "params.json").write_text(json.dumps(MISTRAL))
    run("convert", source, f"{tmp_path / target}/", "--dequantize", "--force")
    assert_same(tensorhaul.load(tmp_path / target), DECODED)
    assert read(tmp_path / target / "params.json") == {"dim": 8}


def test_in_place_the_params_of_mistrals_other_copy_stay(tmp_path):
    write_model(tmp_path, LAYER, FP8)
    safetensors.torch.save_file(LAYER, tmp_path / "consolidated.safetensors")
    (tmp_path / "params.json").write_text(json.dumps(MISTRAL))
    run("convert", tmp_path, tmp_path, "--dequantize", "--force")
    assert read(tmp_path / "config.json") == {}
    for name in ("consolidated", "model"):
        assert_same(tensorhaul.load(tmp_path / f"{name}.safetensors", dequantize=True), DECODED)
    assert read(tmp_path / "params.json") == MISTRAL


def test_quantisers_own_files_are_left_behind_or_named(tmp_path):
    source = write_model(tmp_path / "m", LAYER, a=1)
    (source / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    (source / "quantization_config.json").write_text(json.dumps(FP8))
    assert "warning" not in run("convert", source, tmp_path / "plain", "--dequantize")
    assert sorted(os.listdir(tmp_path / "plain")) == ["config.json", "model.safetensors"]
    stale = "hf_quant_config.json does not describe"
    assert stale not in run("convert", source, tmp_path / "copy")
    assert stale in run("convert", tmp_path / "plain", tmp_path / "copy", "--force")
    for _ in range(2):
        assert stale in run("convert", source, source, "--dequantize", "--force")


def test_a_config_that_a_variant_shares_is_named(tmp_path):
    write_model(tmp_path, LAYER, FP8)
    safetensors.torch.save_file(LAYER, tmp_path / "model.v.safetensors")
    said = run("convert", tmp_path, tmp_path, "--dequantize", "--force", "--variant", "v")
    assert "config.json stays" in said
    assert read(tmp_path / "config.json") == {"quantization_config": FP8}


TRANSPOSED = {
    **{name: CASES[name] for name in ("fp8-edges", "fp8-tensor", "FP8", "FP8_BLOCK")},
    "int8-tensor": lambda: compressed("W8A8", strategy="tensor"),
}
NOT_TRANSPOSED = {
    **{name: CASES[name] for name in ("fp8-powers", "W8A8", "W4A16", "awq", "nf4")},
    "square, by rows": lambda: compressed("FP8_DYNAMIC", (32, 32)),
    "oblong blocks": lambda: fp8((32, 16), (16, 8)),
}


@pytest.mark.parametrize("pattern", ["*.weight", "*"])
@pytest.mark.parametrize("name", TRANSPOSED)
def test_a_transpose_takes_the_scales_along(name, pattern, tmp_path):
    made = TRANSPOSED[name]()
    source = made.write(tmp_path / "m")
    run("convert", source, tmp_path / "t", "--transpose", pattern, "--rename", "layer=l")
    got = tensorhaul.load(tmp_path / "t", dequantize=True, select="l.*")
    assert_same(got, {"l.weight": made.values.T})


@pytest.mark.parametrize("name", NOT_TRANSPOSED)
def test_a_transpose_that_the_config_would_not_hold_of_is_refused(name, tmp_path):
    made = NOT_TRANSPOSED[name]()
    command = "convert", made.write(tmp_path / "m"), tmp_path / "t", "--transpose", "*weight*"
    assert "--dequantize" in run(*command, status=2)
    assert not (tmp_path / "t").exists()
    run(*command, "--dequantize")
    assert_same(tensorhaul.load(tmp_path / "t", select="l*"), {"layer.weight": made.values.T})


def test_scales_alone_and_blocks_are_not_transposed(tmp_path):
    source = fp8().write(tmp_path / "m")
    said = run("convert", source, tmp_path / "t", "--transpose", "*_inv", status=2)
    assert "only a part" in said
    (source / "config.json").unlink()
    said = run("convert", source, tmp_path / "t", "--transpose", "*weight", status=2)
    assert "no config says" in said
    file = write_gguf(tmp_path / "m.gguf", {"w": ("Q4_0", random_blocks("Q4_0", (2,), 1))})
    said = run("convert", file, tmp_path / "t", "--transpose", "w", "--no-dequantize", status=2)
    assert "blocks" in said


@pytest.mark.filterwarnings("ignore:.*the cast leaves")
def test_codes_in_a_float_dtype_do_not_give_the_config_theirs(tmp_path):
    made = CASES["nf4-for-fsdp"]()
    tensors = {f"l.{name}": part for name, part in made.parts.items()} | {"norm": torch.ones(2)}
    source = write_model(tmp_path / "m", tensors, made.settings, dtype="float32")
    tensorhaul.convert(source, tmp_path / "out", dtype="float16")
    assert read(tmp_path / "out/config.json")["dtype"] == "float16"
