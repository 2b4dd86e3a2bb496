"""The manual's page on quantised checkpoints, on a tiny Llama and on a published one."""

import subprocess

import pytest
import torch
import transformers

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
