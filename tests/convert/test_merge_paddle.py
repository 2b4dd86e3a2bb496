"""Adapters as PaddleNLP and PaddleFormers save them. `make test-integrations` has real ones."""

import json

import numpy as np
import paddle
import pytest

import tensorhaul

from support import floats

CONFIG = {"hidden_size": 8, "num_attention_heads": 4, "num_key_value_heads": 2}
ATTENTION = "layers.0.self_attn"
OUTPUTS = {"q_proj": 8, "k_proj": 4, "v_proj": 4, "o_proj": 8}


def write_base(folder, tensors, is_torchs=False, config=CONFIG, **options):
    """`tensors` have Paddle's layout."""
    stored = {
        name: t.T if is_torchs and "_proj.weight" in name else t for name, t in tensors.items()
    }
    tensorhaul.save(stored, f"{folder}/base/", **options)
    (folder / "base/config.json").write_text(json.dumps(config))


def write_adapter(folder, tensors, form="pdparams", **settings):
    (adapter := folder / "adapter").mkdir()
    if form == "pdparams":
        state = {name: paddle.to_tensor(tensor) for name, tensor in tensors.items()}
        paddle.save(state, str(adapter / "lora_model_state.pdparams"))
    else:
        size = 100 if form == "shards" else None
        tensorhaul.save(tensors, adapter / "peft_model.safetensors", max_shard_size=size)
    usual = {"r": 2, "lora_alpha": 4, "scaling": 2.0, "do_qat": False, "tensor_parallel_degree": -1}
    (adapter / "lora_config.json").write_text(json.dumps(usual | settings))


def merged(folder, is_torchs=False):
    tensorhaul.merge([folder / "base", folder / "adapter"], folder / "out")
    tensors = tensorhaul.load(folder / "out")
    return {name: t.T if is_torchs and "_proj.weight" in name else t for name, t in tensors.items()}


def factors(stem, inputs, outputs, *stack):
    return {
        f"{stem}lora_A": floats(*stack, inputs, 2, seed=1),
        f"{stem}lora_B": floats(*stack, 2, outputs, seed=2),
    }


def product(pair):
    first, second = pair.values()
    return first @ second


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("is_torchs", [False, True])
@pytest.mark.parametrize("form", ["pdparams", "safetensors", "shards"])
def test_attention_that_is_fused_by_heads(tmp_path, form, is_torchs):
    base = {f"model.{ATTENTION}.{name}.weight": floats(8, n) for name, n in OUTPUTS.items()}
    write_base(tmp_path, base, is_torchs)
    fused = factors(f"llama.{ATTENTION}.qkv_proj.", 8, 16)
    square = factors(f"llama.{ATTENTION}.o_proj.", 8, 8)
    write_adapter(tmp_path, fused | square, form)
    # For each of two groups: two query heads, a key head and a value head, all two wide.
    columns = {"q_proj": [0, 1, 2, 3, 8, 9, 10, 11], "k_proj": [4, 5, 12, 13]}
    columns["v_proj"] = [6, 7, 14, 15]
    gains = {name: product(fused)[:, own] for name, own in columns.items()}
    for name, gain in (gains | {"o_proj": product(square)}).items():
        base[f"model.{ATTENTION}.{name}.weight"] += 2 * gain
    assert_close(merged(tmp_path, is_torchs), base)


@pytest.mark.parametrize("is_torchs", [False, True])
def test_a_stack_of_experts_that_are_stored_apart(tmp_path, is_torchs):
    names = [f"experts.{e}.{part}_proj.weight" for e in range(3) for part in ("gate", "up")]
    base = {name: floats(8, 5, seed=seed) for seed, name in enumerate(names)}
    write_base(tmp_path, base, is_torchs)
    write_adapter(tmp_path, pair := factors("experts.gate_up_proj_", 8, 10, 3), rslora=True)
    gains = [half for gain in product(pair) for half in np.split(gain, 2, 1)]
    expected = {
        name: base[name] + gain * 4 / 2**0.5 for name, gain in zip(names, gains, strict=True)
    }
    assert_close(merged(tmp_path, is_torchs), expected)


def test_a_convolution_a_mixer_and_a_whole_layer(tmp_path):
    base = {"conv.weight": floats(4, 3, 2, 2), "a.weight": floats(8, 4), "b.weight": floats(8, 3)}
    write_base(tmp_path, base)
    down, up, mixer = floats(2, 3, 2, 2, seed=1), floats(4, 2, 1, 1, seed=2), floats(2, 2, seed=3)
    tensors = {"conv.lora_A": down, "conv.lora_B": up, "b.weight": floats(8, 3, seed=4)}
    tensors |= factors("a.", 8, 4) | {"a.lora_AB": mixer}
    write_adapter(tmp_path, tensors, lora_use_mixer=True)
    base["conv.weight"] += 2 * np.einsum("or,rikl->oikl", up[..., 0, 0], down)
    base["a.weight"] += 2 * tensors["a.lora_A"] @ mixer @ tensors["a.lora_B"]
    assert_close(merged(tmp_path), base | {"b.weight": tensors["b.weight"]})


@pytest.mark.parametrize("label", ["pt", "np"])
def test_a_square_weight_needs_its_layout_told(tmp_path, label):
    write_base(tmp_path, base := {"o_proj.weight": floats(8, 8)}, label == "pt")
    write_adapter(tmp_path, pair := factors("o_proj.", 8, 8))
    with pytest.raises(tensorhaul.UnsupportedError, match="--set format=pt"):
        merged(tmp_path)
    tensorhaul.update_metadata(tmp_path / "base", {"format": label})
    expected = {"o_proj.weight": base["o_proj.weight"] + 2 * product(pair)}
    assert_close(merged(tmp_path, label == "pt"), expected)


@pytest.mark.parametrize("setting", ["pissa", "use_mora", "do_qat", "enable_lora_list", "later"])
def test_what_is_not_understood_is_named(tmp_path, setting):
    write_base(tmp_path, {"a.weight": floats(8, 4)})
    write_adapter(tmp_path, factors("a.", 8, 4), **{setting: True})
    with pytest.raises(tensorhaul.UnsupportedError, match=setting):
        merged(tmp_path)


def test_a_saved_tensor_of_another_shape_is_refused(tmp_path):
    write_base(tmp_path, {"a.weight": floats(8, 4), "layers.0.b.weight": floats(8, 6)})
    write_adapter(tmp_path, factors("a.", 8, 4) | {"layers.0.b.weight": floats(8, 3)})
    with pytest.raises(ValueError, match="does not fit"):
        merged(tmp_path)


def test_the_parts_of_ranks_are_named(tmp_path):
    write_base(tmp_path, {"a.weight": floats(8, 4)})
    write_adapter(tmp_path, factors("a.", 8, 2), tensor_parallel_degree=2)
    file = tmp_path / "adapter/lora_model_state.pdparams"
    file.rename(file.with_suffix(".tp00.pdparams"))
    with pytest.raises(tensorhaul.UnsupportedError, match="one rank's part"):
        merged(tmp_path)


def test_a_paddle_models_header_has_the_order_of_its_data(tmp_path):
    """Its libraries' reader insists on that."""
    write_base(tmp_path, {"odd": floats(3), "a.weight": floats(8, 4)}, metadata={"format": "np"})
    write_adapter(tmp_path, factors("a.", 8, 4))
    assert list(merged(tmp_path)) == ["odd", "a.weight"]
    info = tensorhaul.open(tmp_path / "out").info
    assert info["odd"].offset < info["a.weight"].offset
