"""The manual's page on quantised checkpoints, on a tiny Llama and on a published one."""

import shutil
import subprocess
import types

import pytest
import torch
import transformers
from transformers.integrations.finegrained_fp8 import Fp8Quantize

import tensorhaul

from support import assert_same
from support.manual import run_examples
from support.quantized import gguf_values, save_as_fp8, save_as_gguf, tiny_llama

pytestmark = [pytest.mark.xdist_group("quantisers"), pytest.mark.filterwarnings("ignore")]
GGUF, SMOL = "llama-Q4_K_M.gguf", "HuggingFaceTB/SmolLM2-135M-Instruct"
load = transformers.AutoModelForCausalLM.from_pretrained


def check_the_page(model, folder):
    save_as_fp8(model, folder / "llama-fp8")
    run_examples("docs/quantized.md", folder)
    for framework in ("numpy", "torch", "paddle"):
        assert_same(tensorhaul.load(folder / GGUF, framework), gguf_values(folder / GGUF))
    tokens = torch.arange(1, 20)[None]
    theirs = load(folder, gguf_file=GGUF, dtype=torch.float32)
    torch.testing.assert_close(load(folder / "llama")(tokens).logits, theirs(tokens).logits)
    converted = load(folder / "llama-bf16")
    assert_same(converted.state_dict(), model.bfloat16().state_dict())
    return converted


def test_a_tiny_model(tmp_path):
    save_as_gguf(model := tiny_llama(), tmp_path / GGUF, "Q8_0")
    check_the_page(model, tmp_path)


@pytest.mark.hub
def test_a_published_model(tmp_path):
    """It needs llama.cpp's llama-quantize, which conda-forge has."""
    plain = save_as_gguf(model := load(SMOL), tmp_path / "plain.gguf")
    subprocess.run(["llama-quantize", plain, tmp_path / GGUF, "Q4_K_M"], check=True)
    converted = check_the_page(model, tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    assert "Paris" in tokenizer.decode(converted.generate(**prompt, max_new_tokens=5)[0])


@pytest.mark.hub
def test_a_lora_on_a_published_model_in_fp8(tmp_path):
    import peft

    save_as_fp8(model := load(SMOL), base := tmp_path / "base", block=(64, 64))
    torch.manual_seed(0)
    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(model, lora).save_pretrained(tmp_path / "adapter")
    sources = [base, tmp_path / "adapter"]
    report = tensorhaul.merge(sources, tmp_path / "tuned", scale=0.1, quantize_like=base)
    assert (len(report.errors), len(report.unchanged)) == (60, 150)
    old, new = tensorhaul.load(base), tensorhaul.load(tmp_path / "tuned")
    untouched = [name for name in old if "q_proj" not in name and "v_proj" not in name]
    assert all(old[name].tobytes() == new[name].tobytes() for name in untouched)

    tensorhaul.merge(sources, tmp_path / "floats", scale=0.1, dequantize=True)
    config = transformers.FineGrainedFP8Config(weight_block_size=(64, 64))
    maker = Fp8Quantize(types.SimpleNamespace(quantization_config=config))
    floats = tensorhaul.load(tmp_path / "floats", "torch", select=list(report.errors))
    tensorhaul.save(old | maker.convert(floats), f"{tmp_path}/theirs/", metadata={"format": "pt"})
    shutil.copy(base / "config.json", tmp_path / "theirs")
    tokens = torch.arange(1, 40)[None]
    exact, ours, theirs = (load(tmp_path / f)(tokens).logits for f in ("floats", "tuned", "theirs"))
    assert (ours - exact).norm() <= (theirs - exact).norm()
