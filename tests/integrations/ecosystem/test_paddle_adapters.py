"""PaddleFormers' LoRA, against the model that was trained, and against its own mergekit."""

import numpy as np
import paddle
import pytest
from paddleformers import transformers
from paddleformers.mergekit import MergeConfig, MergeModel
from paddleformers.peft import LoRAConfig, LoRAModel

import tensorhaul

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4, "pad_token_id": 0}
SIZES |= {"fuse_rms_norm": False, "_attn_implementation": "eager"}
EXPERTS = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2}
# Qwen's and DeepSeek's need paddlefleet, which is not on PyPI.
MODELS = {
    "llama": ("LlamaForCausalLM", "LlamaConfig", {}),
    "ernie": ("Ernie4_5ForCausalLM", "Ernie4_5Config", {"use_bias": True}),  # fused by heads
    "gemma": ("Gemma3ForCausalLM", "Gemma3TextConfig", {}),  # so too, and tied
    "phi3": ("Phi3ForCausalLM", "Phi3Config", {}),  # fused in its file too
    "experts": ("GptOssForCausalLM", "GptOssConfig", EXPERTS),
}
TORCHS = {"save_checkpoint_format": "flex_checkpoint", "save_to_hf": True}
PADDLES = {"save_checkpoint_format": None, "save_to_hf": False}


def train(name, folder, layout, adapter_format, **settings):
    """Saves the base and the adapter. Returns the model, with the library's merge in memory."""
    kind, config, more = MODELS[name]
    paddle.seed(0)
    model = getattr(transformers, kind)(getattr(transformers, config)(**SIZES | more))
    model.save_pretrained(str(folder / "base"), **layout)
    targets = [".*_proj.*", ".*mlp.experts"] if name == "experts" else [".*_proj.*"]
    settings = {"target_modules": targets, "r": 2, "lora_alpha": 3, "dtype": "float32"} | settings
    adapted = LoRAModel(model, LoRAConfig(**settings))
    adapted.mark_only_lora_as_trainable()
    for parameter in adapted.parameters():
        if not parameter.stop_gradient:
            parameter.set_value(parameter + paddle.randn(parameter.shape) / 8)
    adapted.save_pretrained(str(folder / "adapter"), save_checkpoint_format=adapter_format)
    adapted.merge()
    return model


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-6, err_msg=name)


def assert_is_trained_model(folder, model, layout):
    tensorhaul.merge([folder / "base", folder / "adapter"], folder / "merged")
    options = {"load_checkpoint_format": layout["save_checkpoint_format"]}
    options["convert_from_hf"] = layout["save_to_hf"]
    merged = type(model).from_pretrained(str(folder / "merged"), dtype="float32", **options)
    expected = {k: v.numpy() for k, v in model.state_dict().items() if "lora_" not in k}
    # Wrapping gpt-oss's experts makes the trained model lose their biases.
    found = {k: v.numpy() for k, v in merged.state_dict().items() if "_proj_bias" not in k}
    assert_close(found, expected)


@pytest.mark.parametrize("adapter_format", ["flex_checkpoint", "pdparams"])
@pytest.mark.parametrize("layout", [TORCHS, PADDLES], ids=["torch", "paddle"])
@pytest.mark.parametrize("name", MODELS)
def test_the_result_is_the_trained_model(tmp_path, name, layout, adapter_format):
    assert_is_trained_model(tmp_path, train(name, tmp_path, layout, adapter_format), layout)


@pytest.mark.parametrize(
    "settings",
    [
        {"rslora": True},
        {"target_modules": [".*o_proj"]},  # which is square
        {"trainable_bias": "all"},
        {"trainable_modules": [".*embed_tokens.*", ".*norm.*", ".*lm_head.*"]},
    ],
    ids=str,
)
def test_settings(tmp_path, settings):
    model = train("ernie", tmp_path, TORCHS, "flex_checkpoint", **settings)
    assert_is_trained_model(tmp_path, model, TORCHS)


def test_it_equals_mergekit(tmp_path):
    train("llama", tmp_path, TORCHS, "flex_checkpoint")
    paths = {"base_model_path": "base", "lora_model_path": "adapter", "output_path": "theirs"}
    paths = {key: str(tmp_path / name) for key, name in paths.items()}
    MergeModel(MergeConfig(**paths, convert_from_hf=True, save_to_hf=False)).merge_model()
    sources = [tmp_path / "base", tmp_path / "adapter"]
    tensorhaul.merge(sources, tmp_path / "ours", transpose="*_proj.weight")
    assert_close(tensorhaul.load(tmp_path / "ours"), tensorhaul.load(tmp_path / "theirs"))
