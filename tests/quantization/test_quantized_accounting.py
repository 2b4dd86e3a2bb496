"""Dequantising accounts for every tensor: each is decoded, passed on as it is, or named."""

import json

import pytest
import torch

import tensorhaul
from tensorhaul import UnsupportedError

from support import assert_same
from support.quantized import fp8_codes, write_model
from support.shell import run

FP8 = {"quant_method": "fp8"}
GPTQ = {"quant_method": "gptq", "bits": 4}
KV_CACHE = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}}
CODES, HALF = fp8_codes(4, 8), torch.tensor(0.5)
LAYER = {"attn.k_proj.weight": CODES, "attn.k_proj.weight_scale": HALF}
DECODED = {"attn.k_proj.weight": CODES.float() / 2}


def values_of(source, **options):
    return dict(sorted(tensorhaul.load(source, "torch", dequantize=True, **options).items()))


def integers(dtype, *shape):
    return torch.ones(shape, dtype=dtype)


LEFT_OVER = {
    "codes alone": {"x.weight": CODES},
    "a parameter's codes": {"x.w": CODES},
    "an unfamiliar scale": {"x.weight": CODES, "x.scale_weight": HALF},
    "a scale that is not named so": {"x.weight": CODES, "x.weight_sf": HALF},
    "integers": {"x.weight": integers(torch.int8, 4, 8)},
    "integer experts": {"x.up": integers(torch.int8, 2, 4, 8), "x.up_scale": HALF},
    "packed": {"x.qweight": integers(torch.int32, 4, 8)},
    "Paddle's": {"x.quant_weight": integers(torch.int8, 4, 8), "x.quant_scale": torch.ones(4)},
    "a scale alone": {"x.weight_scale": HALF},
    "zeros alone": {"x.qzeros": integers(torch.int32, 1, 1)},
    "widened codes": {"x.weight": CODES.float(), "x.weight_scale_inv": HALF},
    "floats and codes": {"x.weight": CODES.float(), "x.qweight": integers(torch.int32, 4, 8)},
}


@pytest.mark.parametrize("settings", [None, FP8, GPTQ], ids=["no config", "fp8", "gptq"])
@pytest.mark.parametrize("name", LEFT_OVER)
def test_what_is_left_over_fails_by_name_where_it_is_asked_for(name, settings, tmp_path):
    write_model(tmp_path, LEFT_OVER[name] | {"norm": torch.ones(2)}, settings)
    with pytest.raises(UnsupportedError, match="dequantize=False") as caught:
        values_of(tmp_path)
    assert all(repr(stored) in str(caught.value) for stored in LEFT_OVER[name])
    assert list(values_of(tmp_path, select="norm")) == ["norm"]
    assert len(tensorhaul.load(tmp_path, dequantize=False)) == len(LEFT_OVER[name]) + 1


def test_floats_that_are_rounded_as_the_model_runs_are_refused(tmp_path):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4}}
    settings = {"quant_method": "compressed-tensors", "config_groups": {"a": group}}
    write_model(tmp_path, {"x.weight": CODES.float(), "x.weight_scale": HALF}, settings)
    with pytest.raises(UnsupportedError, match="weight_scale"):
        values_of(tmp_path)


ORDINARY = {
    "logit_scale": torch.tensor(2.0),
    "attn.q_scale": torch.rand(8),
    "attn.k_scale": torch.rand(8),
    "attn.per_dim_scale": torch.rand(8),
    "attn.bias": integers(torch.uint8, 1, 1, 4, 4),
    "attn.relative_position_index": integers(torch.int32, 4, 4),
    "block.scale_shift_table": torch.rand(6, 8),
    "block.output_scale": torch.tensor(3.0),
    "norm.weight": torch.rand(8),
    "norm.scale": torch.rand(8),
    "norm.input_scale": torch.tensor(3.0),
    "observer.scale": torch.ones(1),
    "observer.zero_point": integers(torch.int32, 1),
    "sample_weight": integers(torch.int32, 5),
    "loss": integers(torch.int32),
    "loss_weight_scale": torch.tensor(0.5),
    "loss_scale": torch.tensor(1024.0),
    "rng": integers(torch.uint8, 16),
}


def test_an_ordinary_model_loads_as_it_is(tmp_path):
    tensors = ORDINARY | {"p.weight": torch.rand(2, 2), "p.weight_scale": HALF}
    write_model(tmp_path, tensors, model_type="x")
    (tmp_path / "params.json").write_text("[another program's")
    assert_same(values_of(tmp_path), dict(sorted(tensors.items())))


@pytest.mark.parametrize("settings", [FP8, FP8 | {"kv_cache_scheme": "static"}])
def test_learnt_parameters_of_a_quantised_model_stay(settings, tmp_path):
    own = ORDINARY | {"attn.k_proj.output_bias": torch.rand(4)}
    write_model(tmp_path, LAYER | own, settings)
    assert_same(values_of(tmp_path), dict(sorted((DECODED | own).items())))


def test_the_caches_scales_go_only_if_the_config_has_them(tmp_path):
    cache = {"attn.k_scale": torch.ones(1), "attn.v_scale": torch.ones(2, 1, 1)}
    write_model(tmp_path, LAYER | cache, FP8 | {"kv_cache_scheme": "static"})
    assert_same(values_of(tmp_path), DECODED)
    write_model(tmp_path, LAYER | cache, FP8)
    assert_same(values_of(tmp_path), DECODED | cache)


@pytest.mark.parametrize(
    "extra", [{"input_scale": torch.ones(8)}, {"output_scale": HALF}, {"weight_scale_2": HALF}]
)
def test_a_scale_that_the_scheme_does_not_explain_is_not_dropped(extra, tmp_path):
    ((part, tensor),) = extra.items()
    write_model(tmp_path, LAYER | {f"attn.k_proj.{part}": tensor}, FP8)
    with pytest.raises(UnsupportedError, match=f"does not explain 'attn.k_proj.{part}'"):
        values_of(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        FP8 | {"novel": True},
        GPTQ | {"novel": {"a": 1}},
        GPTQ | {"dynamic": {"+:a": {"novel": 1}}},
        KV_CACHE | {"config_groups": {"a": {"targets": [], "weights": {"novel": "x"}}}},
    ],
)
def test_an_unknown_setting_is_refused_if_it_is_switched_on(settings, tmp_path):
    write_model(tmp_path, {"norm": HALF}, settings)
    with pytest.raises(UnsupportedError, match="what 'novel' would change"):
        values_of(tmp_path)
    write_model(tmp_path, LAYER, FP8 | {"novel": None, "other": False})
    assert_same(values_of(tmp_path), DECODED)


def test_weight_deltas_are_refused(tmp_path):
    tensorhaul.save({n: integers(torch.uint8, 9) for n in "ab"}, tmp_path, max_shard_size=9)
    index = tmp_path / "model.safetensors.index.json"
    metadata = {"metadata": {"delta_encoding": "xor", "base_version": "000003"}}
    index.write_text(json.dumps(json.loads(index.read_text()) | metadata))
    with pytest.raises(UnsupportedError, match=r"weight deltas .*'xor'.* list of the shards"):
        tensorhaul.load(tmp_path)
    assert "weight deltas" in run("convert", tmp_path, tmp_path / "out", status=2)
    assert list(tensorhaul.load(sorted(tmp_path.glob("*.safetensors")))) == ["a", "b"]


def test_a_scale_of_bytes_is_an_exponent_only_in_the_mx_formats(tmp_path):
    weights = {"num_bits": 8, "type": "float", "strategy": "channel"}
    groups = {"g": {"targets": ["Linear"], "weights": weights}}
    tensors = {"x.weight": CODES, "x.weight_scale": integers(torch.uint8, 4, 1)}
    write_model(tmp_path, tensors, {"quant_method": "compressed-tensors", "config_groups": groups})
    with pytest.raises(UnsupportedError, match="weight_scale"):
        values_of(tmp_path)
