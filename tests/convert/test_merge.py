"""`merge_lora` against PEFT, and `tensorhaul merge`."""

import json
import warnings

import numpy as np
import peft
import pytest
import torch
import transformers

import tensorhaul

from support import assert_same, floats
from support.architectures import as_trained
from support.shell import run

SMALL = {"vocab_size": 48, "bos_token_id": 0, "eos_token_id": 0}
TOKENS = torch.tensor([[1, 5, 9, 40]])


def llama(**settings):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, **sizes, **SMALL, **settings)
    return transformers.LlamaForCausalLM(config)


def tied():
    return llama(tie_word_embeddings=True)


def biased():
    return llama(attention_bias=True)


def gpt2():
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, **SMALL)
    return transformers.GPT2LMHeadModel(config)


def convolutions():
    nn = torch.nn
    layers = nn.Conv1d(4, 6, 3), nn.Conv2d(4, 4, 3), nn.Conv2d(4, 8, 1), nn.Conv3d(2, 4, 2)
    return nn.Sequential(*layers, nn.MultiheadAttention(8, 2))


def trained(model, folder, merges=True, **settings):
    """Saves the adapter, and gives the model as it was trained."""
    torch.manual_seed(0)
    is_language = hasattr(model, "config")
    defaults = {"r": 4, "lora_alpha": 6, "task_type": "CAUSAL_LM" if is_language else None}
    with warnings.catch_warnings(action="ignore"):
        wrapped = peft.get_peft_model(model, peft.LoraConfig(**defaults | settings))
        for parameter in wrapped.parameters():
            if parameter.requires_grad:
                parameter.data += torch.randn_like(parameter) / 8
        wrapped.save_pretrained(folder)
        return (as_trained(wrapped) if merges else wrapped).eval()


def on(*modules, **settings):
    return {"target_modules": list(modules), **settings}


CASES = {
    "plain": (llama, on("q_proj", "down_proj")),
    "rslora": (llama, on("q_proj", use_rslora=True)),
    "patterns": (
        llama,
        on("q_proj", "v_proj", rank_pattern={"v_proj": 2}, alpha_pattern={r"1\..*q_proj": 32}),
    ),
    "biases": (biased, on("q_proj", bias="all")),
    "lora bias": (biased, on("q_proj", lora_bias=True)),
    "embeddings": (llama, on("embed_tokens", "lm_head")),
    "saved": (llama, on("q_proj", modules_to_save=["lm_head", "norm"])),
    "dora": (llama, on("q_proj", "up_proj", "embed_tokens", use_dora=True)),
    "fan in": (gpt2, on("c_attn", "c_proj")),
    "fan in, dora": (gpt2, on("c_attn", "c_proj", use_dora=True)),
    "fan in and out": (gpt2, on("attn.c_proj", "lm_head")),
    "tied": (tied, on("q_proj")),
    "tied embedding": (tied, on("embed_tokens")),
    "tied head": (tied, on("lm_head")),
    "tied both": (tied, on("embed_tokens", "lm_head")),
    "untied head": (tied, on("q_proj", modules_to_save=["lm_head"])),
    "untied embedding": (tied, on("q_proj", modules_to_save=["embed_tokens"])),
    "saved tied": (tied, on("q_proj", modules_to_save=["embed_tokens"], ensure_weight_tying=True)),
    "tokens": (llama, on("q_proj", trainable_token_indices=[40, 5, 6, 1])),
    "tied tokens": (tied, on("q_proj", trainable_token_indices=[40, 5, 6, 1])),
    "tokens of the head": (tied, on("q_proj", trainable_token_indices={"lm_head": [3]})),
    "other tokens in each": (
        tied,
        on("q_proj", trainable_token_indices={"embed_tokens": [5], "lm_head": [7, 0]}),
    ),
}
STAY_TIED = ("fan in", "fan in, dora", "tied", "saved tied", "tied tokens")


@pytest.mark.parametrize("case", CASES)
def test_a_merged_folder_is_the_trained_model(case, tmp_path):
    make, settings = CASES[case]
    (model := make()).save_pretrained(base := tmp_path / "base")
    expected = trained(model, adapter := tmp_path / "adapter", **settings)
    tensorhaul.merge([base, adapter], out := tmp_path / "out")
    merged = type(model).from_pretrained(out)
    is_tied = merged.lm_head.weight is merged.get_input_embeddings().weight
    assert is_tied == merged.config.tie_word_embeddings == (case in STAY_TIED)
    torch.testing.assert_close(merged.state_dict(), expected.state_dict(), atol=1e-6, rtol=1e-6)
    torch.testing.assert_close(merged(TOKENS).logits, expected(TOKENS).logits)


@pytest.mark.parametrize("settings", [on("0", "1", "2", "3", "4"), on("1", "3", use_dora=True)])
def test_convolutions_and_attention(settings, tmp_path):
    base = tensorhaul.open(tensorhaul.dumps((model := convolutions()).state_dict())).lazy()
    expected = trained(model, tmp_path, **settings).state_dict()
    merged = tensorhaul.load(tensorhaul.merge_lora(base, tmp_path), "torch")
    torch.testing.assert_close(merged, dict(expected))


def test_bfloat16_is_rounded_once_and_ties_stay(tmp_path):
    tensorhaul.save(model := tied().bfloat16(), base := tmp_path / "base.safetensors")
    settings = on("q_proj", trainable_token_indices=[2])
    expected = trained(model, tmp_path, **settings).state_dict()
    with tensorhaul.open(base) as checkpoint:
        merged = tensorhaul.load(tensorhaul.merge_lora(checkpoint, tmp_path), "torch")
    assert merged["lm_head.weight"] is merged["model.embed_tokens.weight"]
    torch.testing.assert_close(merged, dict(expected), rtol=2**-7, atol=1e-3)


@pytest.fixture
def base(tmp_path):
    tensors = tensorhaul.open(tensorhaul.dumps((model := llama()).state_dict())).lazy()
    trained(model, tmp_path, **on("q_proj"))
    return tensors


NAME = "model.layers.0.self_attn.q_proj.weight"


def test_scale_and_a_base_without_the_prefix(base, tmp_path):
    whole = (tensorhaul.merge_lora(base, tmp_path)[NAME] - base[NAME]).read()
    bare = {name.removeprefix("model."): tensor for name, tensor in base.items()}
    merged = tensorhaul.merge_lora(bare, tmp_path / "adapter_model.safetensors", scale=-0.5)
    assert list(merged) == list(bare)
    np.testing.assert_allclose((merged[NAME[6:]] - base[NAME]).read(), whole / -2, atol=1e-6)


def test_a_scale_of_zero_changes_no_bit(tmp_path):
    weight = np.array([[-np.inf, -0.0], [np.inf, 1]], "f4")
    base = {"q.weight": weight, "q.bias": weight[0]}
    shapes = {"lora_A.weight": (1, 2), "lora_B.weight": (2, 1), "lora_B.bias": (2,)}
    diverged = {f"q.{part}": np.full(shape, np.inf, "f4") for part, shape in shapes.items()}
    tensorhaul.save(diverged, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"lora_bias": true}')
    assert_same(tensorhaul.load(tensorhaul.merge_lora(base, tmp_path, scale=0)), base)


def test_a_base_that_does_not_fit(base, tmp_path):
    for tensor, error, words in (
        (None, tensorhaul.NoMatchError, "which the base lacks"),
        (base[NAME][:8], ValueError, "does not fit"),
        (base[NAME].astype("float8_e4m3fn"), tensorhaul.UnsupportedError, "dequantize=True"),
    ):
        changed = {name: t for name, t in (base | {NAME: tensor}).items() if t is not None}
        with pytest.raises(error, match=words):
            tensorhaul.merge_lora(changed, tmp_path)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"peft_type": "IA3"}, "not LoRA"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed the base"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"lora_alpha": "six"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
    ],
)
def test_other_adapters_are_refused(base, tmp_path, setting, words):
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | setting))
    with pytest.raises(tensorhaul.Error, match=words):
        tensorhaul.merge_lora(base, tmp_path)


def test_an_update_of_tied_layers_counts_once(tmp_path):
    """PEFT's own merge adds it twice."""
    (model := tied()).save_pretrained(base := tmp_path / "base")
    settings = on("embed_tokens", ensure_weight_tying=True)
    expected = trained(model, adapter := tmp_path / "adapter", merges=False, **settings)
    run("merge", base, adapter, out := tmp_path / "out")
    merged = type(model).from_pretrained(out)
    torch.testing.assert_close(merged(TOKENS).logits, expected(TOKENS).logits)


def test_a_larger_vocabulary_reaches_the_config(tmp_path):
    (model := tied()).save_pretrained(base := tmp_path / "base")
    model.resize_token_embeddings(50, mean_resizing=False)
    saved = {"modules_to_save": ["embed_tokens", "lm_head"]}
    expected = trained(model, adapter := tmp_path / "adapter", **on("q_proj", **saved))
    run("merge", base, adapter, out := tmp_path / "out")
    merged = type(model).from_pretrained(out)
    torch.testing.assert_close(merged(TOKENS).logits, expected(TOKENS).logits)


def test_a_weighted_average(tmp_path):
    a, b = floats(9, 5).astype("bfloat16"), floats(9, 5, seed=1)
    files = [tmp_path / f"{name}.safetensors" for name in ("a", "b", "out")]
    tensorhaul.save({"w": a, "tie": a, "step": np.array(1)}, files[0], dedupe=True)
    tensorhaul.save({"w": b, "tie": b, "step": np.array(2)}, files[1], dedupe=True)
    run("merge", *files, "--weights", "1,3", "--dedupe")
    mean = (a.astype("f4") * 0.25 + b * 0.75).astype("bfloat16")
    assert_same(loaded := tensorhaul.load(files[2]), {"w": mean, "tie": mean, "step": np.array(1)})
    assert loaded["w"] is loaded["tie"]
    assert "a number for each" in run("merge", *files, "--weights", "1,2,3", status=2)
    assert "sum" in run("merge", *files, "--weights", "1,-1", "--force", status=2)
    tensorhaul.save({"w": b}, files[1])
    assert "only one of" in run("merge", *files, "--force", status=2)


_SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
_SIZES |= {"num_hidden_layers": 1}


def neox():
    return transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**_SIZES, **SMALL))


def mixtral():
    config = transformers.MixtralConfig(num_key_value_heads=2, **_SIZES, **SMALL)
    return transformers.MixtralForCausalLM(config)


def llava():
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **_SIZES)
    config = transformers.LlavaConfig(vision_config=vision, text_config=llama().config)
    return transformers.LlavaForConditionalGeneration(config)


def bart():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{side}coder_{key}": n for side in ("en", "de") for key, n in sizes.items()}
    config = transformers.BartConfig(d_model=16, **sizes, **SMALL)
    return transformers.BartForConditionalGeneration(config)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (neox, on("lm_head")),
        (neox, on("dense", modules_to_save=["embed_in", "lm_head"])),
        (mixtral, on("q_proj", modules_to_save=["gate"])),
        (tied, on("q_proj", modules_to_save=["embed_tokens"], task_type=None)),
        (llava, on("q_proj", "lm_head", task_type=None)),
        (bart, on("q_proj", task_type="SEQ_2_SEQ_LM")),
    ],
)
def test_models_whose_files_differ_from_their_memory(tmp_path, make, settings):
    base, adapter, out = (tmp_path / name for name in ("base", "adapter", "out"))
    make().save_pretrained(base)
    model = (kind := type(make())).from_pretrained(base)
    if make is bart:
        model.resize_token_embeddings(60)
    expected = trained(model, adapter, **settings)
    (adapter / "config.json").write_bytes((base / "config.json").read_bytes())
    run("merge", base, adapter, out)
    torch.testing.assert_close(kind.from_pretrained(out).state_dict(), expected.state_dict())
    assert "finite" in run("merge", base, adapter, out, "--scale", "nan", "--force", status=2)


def test_a_saved_module_is_rounded_only_to_the_results_dtype(tmp_path):
    model = llama()
    tensorhaul.save(model, f"{tmp_path}/base/", dtype="bfloat16")
    want = trained(model, tmp_path / "adapter", **on("q_proj", modules_to_save=["lm_head"]))
    for dtype in (torch.float32, None):
        tensorhaul.merge([tmp_path / "base", tmp_path / "adapter"], tmp_path / "out", dtype=dtype)
        got = tensorhaul.load(tmp_path / "out", "torch")["lm_head.weight"]
        assert torch.equal(got, want.lm_head.weight.to(dtype or torch.bfloat16))
