"""Layouts that differ from their scheme's usual one, and bytes that can be read in two ways."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import tensorhaul
from tensorhaul import UnsupportedError

from support import assert_same
from support.quantized import CASES, Case, fp8_codes, gpt_oss, write_model

pytestmark = [
    pytest.mark.xdist_group("quantisers"),
    pytest.mark.filterwarnings("ignore::Warning:torch"),
]
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
BY_GPTQMODEL = GPTQ | {"meta": {"quantizer": ["optimum:2.0.0", "gptqmodel:2.2.0"]}}
# Layers that auto-round 0.16.1 packed, the values that it computes from them, and its settings.
AUTO_ROUND = Path(__file__).parents[1] / "data" / "auto-round-0.16.safetensors"
with safetensors.safe_open(AUTO_ROUND, "pt") as _file:
    AUTO_ROUND_SETTINGS = dict(sorted(_file.metadata().items()))


def values_of(source, **options):
    return tensorhaul.load(source, "torch", dequantize=True, **options)


def within(layer, parts):
    return {f"{layer}.{name}": part for name, part in parts.items()}


@pytest.mark.parametrize("name", AUTO_ROUND_SETTINGS)
def test_auto_round(name, tmp_path):
    stored = safetensors.torch.load_file(AUTO_ROUND)
    parts = {key.split("/")[1]: t for key, t in stored.items() if key.startswith(f"{name}/")}
    expected = parts.pop("values")
    layer = "model.layers.7.self_attn.k_proj"
    write_model(tmp_path, within(layer, parts), json.loads(AUTO_ROUND_SETTINGS[name]))
    assert torch.equal(values_of(tmp_path)[f"{layer}.weight"], expected)


@pytest.mark.parametrize(
    "changes",
    [
        {"packing_format": "auto_round:llm_compressor"},
        {"data_type": "mx_fp"},
        {"act_bits": 8},
        {"rotation_config": {"block_size": 32}},
    ],
)
def test_auto_rounds_other_packings_are_refused(changes, tmp_path):
    write_model(tmp_path, {"w": torch.ones(1)}, json.loads(AUTO_ROUND_SETTINGS["gptq-4"]) | changes)
    with pytest.raises(UnsupportedError, match=next(iter(changes))):
        values_of(tmp_path)


@pytest.mark.parametrize("blocks", [{}, {"block_size_out": 2, "block_size_in": 4}])
def test_mistrals_own_files(blocks, tmp_path):
    codes = fp8_codes(4, 8)
    scale = torch.rand(2, 2) if blocks else torch.tensor(0.1)
    parts = {"wq.weight": codes, "wq.qscale_weight": scale, "wq.qscale_act": torch.ones(1)}
    parts["k_fake_quantizer.qscale_act"] = torch.ones(1)
    safetensors.torch.save_file(parts, tmp_path / "consolidated.safetensors")
    scheme = {"qformat_weight": "fp8_e4m3", "qscheme_weight": "BLOCK" if blocks else "TENSOR"}
    (tmp_path / "params.json").write_text(json.dumps({"quantization": scheme | blocks}))
    spread = torch.kron(scale, torch.ones(2, 4)) if blocks else scale
    assert_same(values_of(tmp_path), {"wq.weight": codes.float() * spread})


@pytest.mark.parametrize("is_fp4", [False, True])
def test_deepseek_v4(is_fp4, tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    codes = fp8_codes(128, 256).view(torch.int8) if is_fp4 else fp8_codes(128, 256)
    scale = (torch.rand((128, 16) if is_fp4 else (1, 2)) * 9).to(torch.float8_e8m0fnu)
    settings = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    write_model(tmp_path, {"w1.weight": codes, "w1.scale": scale}, settings)
    expected = Fp8Dequantize(None)._dequantize_one(codes, scale, torch.float32)
    assert_same(values_of(tmp_path), {"w1.weight": expected})


def test_static_fp8_experts(tmp_path):
    codes, scale = fp8_codes(3, 4, 8), torch.rand(3, 1, 1)
    parts = {"up": codes, "up_scale_inv": scale, "up_activation_scale": torch.ones(3)}
    write_model(tmp_path, parts, {"quant_method": "fp8", "activation_scheme": "static"})
    assert_same(values_of(tmp_path), {"up": codes.float() * scale})


def test_modelopts_experts_with_a_scale_for_each_channel(tmp_path):
    settings = {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}
    codes, scale = fp8_codes(2, 4, 8), torch.rand(2, 8)
    write_model(tmp_path, {"up": codes, "up_weight_scale": scale}, settings)
    assert_same(values_of(tmp_path), {"up": codes.float() * scale[:, None]})
    write_model(tmp_path, {"up": fp8_codes(2, 8, 8), "up_weight_scale": scale}, settings)
    with pytest.raises(UnsupportedError, match="fit their rows and columns"):
        values_of(tmp_path)


def test_gpt_oss_originals_need_no_config_and_keep_their_axes(tmp_path):
    made = gpt_oss()
    parts = {name.replace("down_proj_", "mlp1_weight."): t for name, t in made.parts.items()}
    tensorhaul.save(parts, tmp_path, max_shard_size=1)
    expected = {"mlp1_weight": made.values.transpose(1, 2)}
    assert_same(values_of(tmp_path, select="mlp1_weight"), expected)


def pack(fields, bits):
    """Along the last axis, from the lowest bit."""
    grouped = np.asarray(fields, np.uint32).reshape(len(fields), -1, 32 // bits)
    return (grouped << np.arange(0, 32, bits, dtype=np.uint32)).sum(-1, dtype=np.uint32)


def gptq_layer(zeros, bits=4, group_size=32):
    """Its zero points are stored as GPTQModel does: less one in each field, a word at a time."""
    codes = np.random.default_rng(0).integers(0, 1 << bits, (len(zeros), 32))
    groups = 32 // group_size
    stored_zeros = pack([zeros] * groups, bits) - pack([[1] * len(zeros)], bits)
    parts = {
        "qweight": pack(codes, bits).T.view(np.int32),
        "qzeros": stored_zeros.view(np.int32),
        "scales": np.ones((groups, len(zeros)), np.float16),
    }
    return Case(GPTQ, parts, torch.tensor(codes - np.array(zeros)[:, None]).float())


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gptqmodels_zeros_borrow_from_their_neighbours(bits, tmp_path):
    made = gptq_layer([3, 0, 2, 0, 0, 1, 3, 0] * 4, bits)
    write_model(tmp_path, within("a", made.parts), BY_GPTQMODEL | {"bits": bits})
    with pytest.warns(RuntimeWarning, match="ambiguous"):
        assert_same(values_of(tmp_path), {"a.weight": made.values})


def test_ambiguous_zeros_warn_once_and_only_when_they_are_read(tmp_path):
    clear, unclear = gptq_layer([7, 1, 5, 15] * 2), gptq_layer([7, 0, 5, 8] * 2)
    tensors = within("a", clear.parts) | within("b", unclear.parts) | within("c", unclear.parts)
    write_model(tmp_path, tensors, GPTQ)
    assert_same(values_of(tmp_path, select="a.*"), {"a.weight": clear.values})
    with pytest.warns(RuntimeWarning, match="'[bc].weight'.* ambiguous") as caught:
        values_of(tmp_path)
    assert len(caught) == 1


def test_a_symmetric_model_that_names_the_wrong_format_warns(tmp_path):
    made = gptq_layer([8] * 8)
    write_model(tmp_path, within("a", made.parts), GPTQ | {"sym": True})
    assert_same(values_of(tmp_path), {"a.weight": made.values})
    write_model(tmp_path, within("a", made.parts), GPTQ | {"sym": True, "format": "gptq_v2"})
    with pytest.warns(RuntimeWarning, match="wrong version"):
        values_of(tmp_path)


def test_three_bits_from_an_old_gptqmodel_are_refused(tmp_path):
    made = CASES["gptq-3"]()
    write_model(tmp_path, within("a", made.parts), BY_GPTQMODEL | {"bits": 3})
    with pytest.raises(UnsupportedError, match="before version 7"):
        values_of(tmp_path)


def test_gptqmodels_dynamic(tmp_path):
    made = {
        "m.q": gptq_layer([8] * 8),
        "m.k": gptq_layer([128] * 8, bits=8),
        "m.v": gptq_layer([8] * 8, group_size=16),
        "m.k2": gptq_layer([128] * 8, bits=8),
    }
    dynamic = {
        "+:.*k": {"bits": 8},
        r"m\.[kv]": {"group_size": 16},
        "+:q": {"bits": 2},
        "-:.*2": {},
    }
    tensors = {k: t for layer, case in made.items() for k, t in within(layer, case.parts).items()}
    write_model(tmp_path, tensors, GPTQ | {"dynamic": dynamic})
    with tensorhaul.open(tmp_path, "torch", dequantize=True) as checkpoint:
        for layer in ("m.q", "m.k", "m.v"):
            assert torch.equal(checkpoint[f"{layer}.weight"], made[layer].values)
        with pytest.raises(UnsupportedError, match="says that it is not quantised"):
            checkpoint["m.k2.weight"]


@pytest.mark.parametrize("name", ["gptq-shuffled", "nf4"])
def test_conv1d_comes_as_the_plain_model_has_it(name, tmp_path):
    made = CASES[name]()
    tensors, key = within("h.0.c_attn", made.parts), "h.0.c_attn.weight"
    write_model(tmp_path, tensors, made.settings, model_type="gpt2")
    assert_same(values_of(tmp_path), {key: made.values.T})
    write_model(tmp_path, tensors, made.settings, model_type="x", decoder={"model_type": "gpt2"})
    with pytest.warns(RuntimeWarning, match="does not say which part it is in"):
        assert_same(values_of(tmp_path), {key: made.values.T})
    write_model(tmp_path, tensors, made.settings, model_type="gpt_bigcode")
    assert_same(values_of(tmp_path), {key: made.values})
    write_model(tmp_path, tensors, made.settings, model_type="x", auto_map={"AutoModel": "x.X"})
    with pytest.warns(RuntimeWarning, match="named like GPT-2's Conv1D"):
        assert_same(values_of(tmp_path), {key: made.values})
