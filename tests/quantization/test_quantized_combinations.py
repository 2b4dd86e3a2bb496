"""Quantised models whose layers must be understood together: towers, experts, caches, adapters."""

import json

import pytest
import safetensors.torch
import torch

import tensorhaul
from tensorhaul import UnsupportedError

from support import assert_same
from support.quantized import CASES, fp8, write_model
from support.shell import run

pytestmark = [
    pytest.mark.xdist_group("quantisers"),
    pytest.mark.filterwarnings("ignore::Warning:torch"),
    pytest.mark.filterwarnings("ignore:.*zero points are ambiguous"),  # they are random here
]


def values_of(source, **options):
    return dict(sorted(tensorhaul.load(source, "torch", dequantize=True, **options).items()))


def within(layer, parts):
    return {f"{layer}.{name}": part for name, part in parts.items()}


def write_gptq(folder, kind, zeros, **settings):
    folder.mkdir()
    parts = {
        "qweight": torch.full((8, 8), 0x77777777).int(),
        "qzeros": torch.full((2, 1), zeros).int(),
        "scales": torch.ones(2, 8).half(),
    }
    safetensors.torch.save_file(within(folder.name, parts), folder / "model.safetensors")
    settings |= {"quant_method": "gptq", "bits": 4, "group_size": 32, "checkpoint_format": kind}
    config = {"quantization_config": settings | {"sym": False}}
    (folder / "config.json").write_text(json.dumps(config))


def test_groups_in_the_order_of_activations_need_their_index(tmp_path):
    write_gptq(tmp_path / "a", "gptq_v2", 0x77777777, desc_act=True)
    with pytest.raises(UnsupportedError, match="but no g_idx"):
        values_of(tmp_path / "a")
    write_gptq(tmp_path / "b", "gptq_v2", 0x77777777, desc_act=True, static_groups=True)
    assert not values_of(tmp_path / "b")["b.weight"].any()


def test_a_file_that_lands_beside_another_schemes_config(tmp_path):
    write_gptq(tmp_path / "a", "gptq", 0x66666666)
    write_gptq(tmp_path / "b", "gptq_v2", 0x77777777)
    with pytest.warns(RuntimeWarning, match="has another quantisation"):
        tensorhaul.convert(tmp_path / "a/model.safetensors", tmp_path / "b")


def test_each_source_of_a_list_is_decoded_by_its_own_config(tmp_path):
    """GPTQ's two formats store the same zero point as different codes."""
    write_gptq(tmp_path / "a", "gptq", 0x66666666)
    write_gptq(tmp_path / "b", "gptq_v2", 0x77777777)
    tensorhaul.save({"head": torch.zeros(2)}, tmp_path / "head.safetensors")
    sources = [tmp_path / "head.safetensors", tmp_path / "b", tmp_path / "a"]
    loaded = tensorhaul.load(sources, "torch", dequantize=True)
    assert list(loaded) == ["head", "b.weight", "a.weight"]
    assert not any(tensor.any() for tensor in loaded.values())


@pytest.mark.heavy
@pytest.mark.parametrize("name", CASES)
def test_every_route_casts_every_scheme(name, tmp_path):
    made = CASES[name]()
    folder = made.write(tmp_path / "m", dtype="bfloat16")
    expected = {key: t.half() for key, t in values_of(folder, dtype="float32").items()}
    options = {"dequantize": True, "dtype": "float16"}
    assert_same(values_of(folder, dtype="float16"), expected)
    assert_same(dict(tensorhaul.stream(folder, "torch", **options)), expected)
    renamed = values_of(folder, dtype="float16", select="layer.*", rename={"layer.*": "w"})
    assert_same(renamed, {"w": expected[f"layer.{made.name}"]})
    tensorhaul.convert(folder, tmp_path / "converted/", **options)
    assert_same(values_of(tmp_path / "converted"), expected)
    run("merge", folder, folder, tmp_path / "merged", "--dequantize", "--dtype", "float16")
    assert {t.dtype for t in values_of(tmp_path / "merged").values()} == {torch.float16}


@pytest.mark.parametrize(
    ("towers", "conv1d", "linear"),
    [
        (("decoder", "encoder"), "decoder.transformer", "encoder"),
        (("encoder", "decoder"), "encoder", "decoder.transformer"),
        (("text_config", "vision_config"), "model.language_model", "model.vision_tower"),
    ],
)
def test_each_tower_has_its_own_kind_of_layer(towers, conv1d, linear, tmp_path):
    made = CASES["nf4"]()
    config = {towers[0]: {"model_type": "gpt2"}, towers[1]: {"model_type": "gpt_bigcode"}}
    tensors = within(f"{conv1d}.c_fc", made.parts) | within(f"{linear}.c_fc", made.parts)
    write_model(tmp_path, tensors, made.settings, model_type="both", **config)
    expected = {f"{conv1d}.c_fc.weight": made.values.T, f"{linear}.c_fc.weight": made.values}
    assert_same(values_of(tmp_path), dict(sorted(expected.items())))


def experts_as_transformers_saves_them(names, rows):
    """The stored tensors, the settings, and the values that the fused experts have."""
    gate_up, down = fp8((3, 2 * rows, 32), (8, 16)), fp8((3, 32, rows), (8, 16))
    stored = {
        "experts.gate_up_proj_scale_inv": gate_up.parts["weight_scale_inv"],
        "experts.down_proj_scale_inv": down.parts["weight_scale_inv"],
        "experts.down_proj_activation_scale": torch.ones(3),
    }
    values = {}
    for expert in range(3):
        keys = [f"experts.{expert}.{name}.weight" for name in names]
        codes = [*gate_up.parts["weight"][expert].chunk(2), down.parts["weight"][expert]]
        stored.update(zip(keys, codes, strict=True))
        decoded = [*gate_up.values[expert].chunk(2), down.values[expert]]
        values.update(zip(keys, decoded, strict=True))
    return stored, down.settings, dict(sorted(values.items()))


@pytest.mark.parametrize("names", [("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")])
def test_experts_get_their_share_of_fused_scales(names, tmp_path):
    stored, settings, values = experts_as_transformers_saves_them(names, rows=16)
    folder = write_model(tmp_path / "whole", stored, settings)
    assert_same(values_of(folder), values)
    tensorhaul.convert(folder, tmp_path / "shards/", max_shard_size=1)
    one = f"experts.2.{names[1]}.weight"
    assert_same(values_of(tmp_path / "shards", select=one), {one: values[one]})
    assert "other experts" in run("convert", folder, tmp_path / "t", "--transpose", one, status=2)


def test_fused_scales_that_cannot_be_shared_out_are_refused(tmp_path):
    stored, settings, _ = experts_as_transformers_saves_them(("w1", "w3", "w2"), rows=6)
    write_model(tmp_path, stored, settings)
    for name in ("experts.0.w3.weight", "experts.gate_up_proj_scale_inv"):
        with pytest.raises(UnsupportedError, match="save_original_format=False"):
            values_of(tmp_path, select=name)


# What auto-round 0.16.1 records for its scheme FP8_BLOCK.
AUTO_ROUND_FP8 = json.loads(
    """{"bits": 8, "act_bits": 8, "data_type": "fp", "act_data_type": "fp", "sym": true,
    "group_size": [128, 128], "act_group_size": 128, "act_sym": true, "act_dynamic": true,
    "amp": false, "enable_quanted_input": false, "autoround_version": "0.16.1", "fmt": "e4m3",
    "weight_block_size": [128, 128], "block_name_to_quantize": "model.layers",
    "quant_method": "fp8", "activation_scheme": "dynamic"}"""
)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"quant_method": "auto-round", "packing_format": "auto_round:fp8"},
        {"iters": 10, "extra_config": {"other": {"bits": 16, "data_type": "float"}}},
    ],
)
def test_auto_rounds_fp8(changes, tmp_path):
    made = fp8()
    write_model(tmp_path, within("a", made.parts), AUTO_ROUND_FP8 | changes)
    assert_same(values_of(tmp_path), {"a.weight": made.values})


MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8"}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (AUTO_ROUND_FP8 | {"group_size": [64, 64]}, "group_size"),
        (AUTO_ROUND_FP8 | {"extra_config": {"a": {"group_size": [1, 8]}}}, "'a' a scheme of its"),
        (AUTO_ROUND_FP8 | {"rotation_config": {"a": 1}}, "rotation_config"),
        (AUTO_ROUND_FP8 | {"bits": 4}, "its bits is 4, and those that are read are 8;"),
        (MODELOPT | {"quant_algo": "MXFP8"}, "quant_algo is 'MXFP8', and those .* FP8, FP8_PER"),
        (MODELOPT | {"group_size": "x"}, "its group_size is not understood"),
        ({"quant_method": "auto-round", "bits": 4}, "it has no packing_format"),
    ],
)
def test_settings_are_refused_in_plain_words(settings, cause, tmp_path):
    write_model(tmp_path, {"norm": torch.ones(1)}, settings)
    with pytest.raises(UnsupportedError, match=cause):
        values_of(tmp_path)


def test_the_caches_offsets_go_with_its_scales(tmp_path):
    learnt = {"attn.v_bias": torch.ones(8), "other.k_proj.k_bias": torch.ones(8)}
    offsets = {f"attn.{kind}_proj.{kind}_bias": torch.ones(1, 2, 1, 4) for kind in "kv"}
    write_model(tmp_path, learnt | offsets, MODELOPT | {"kv_cache_quant_algo": "FP8"})
    assert_same(values_of(tmp_path), learnt)
    write_model(tmp_path, learnt | offsets, MODELOPT)
    assert values_of(tmp_path).keys() == (learnt | offsets).keys()


@pytest.mark.parametrize("is_saved_whole", [False, True])
@pytest.mark.parametrize("name", ["nf4", "nf4-for-fsdp", "fp8"])
def test_an_adapter_asks_for_a_dequantised_base(name, is_saved_whole, tmp_path):
    made = CASES[name]()
    rows, columns = made.values.shape
    tensors = within("layer", made.parts) | {"plain.weight": made.values}
    base = write_model(tmp_path / "base", tensors, made.settings)
    target = "plain" if is_saved_whole else "layer"
    trained = {
        f"{target}.lora_A.weight": torch.ones(1, columns),
        f"{target}.lora_B.weight": torch.ones(rows, 1),
    }
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": [target]}
    if is_saved_whole:
        trained["layer.weight"] = made.values + 1
        config["modules_to_save"] = ["layer"]
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    stored = within("base_model.model", trained)
    safetensors.torch.save_file(stored, adapter / "adapter_model.safetensors")
    assert "with --dequantize" in run("merge", base, adapter, tmp_path / "out", status=2)
    run("merge", base, adapter, tmp_path / "out", "--dequantize")
    assert torch.equal(values_of(tmp_path / "out")["layer.weight"], made.values + 1)
