"""Published checkpoints, bit for bit against the original package."""

import pytest
import safetensors
import safetensors.torch
import torch

import tensorhaul

import support

pytestmark = pytest.mark.hub
MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "facebook/bart-large-cnn"]


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    from huggingface_hub import hf_hub_download

    path = hf_hub_download(request.param, "model.safetensors")
    return path, safetensors.torch.load_file(path)


def by_name(tensors):
    return dict(sorted(tensors.items()))


@pytest.mark.parametrize("io", ["auto", "direct"])
def test_loads_aligned_and_equal(model, framework, io):
    path, expected = model
    loaded = tensorhaul.load(path, framework, io=io)
    support.assert_same(by_name(loaded), by_name(expected))
    if framework in ("numpy", "torch", "paddle"):
        assert all(support.address(t) % expected[k].itemsize == 0 for k, t in loaded.items())


def test_casts_as_torch_does_and_saves_what_the_original_reads(model, framework, path):
    source, expected = model
    tensorhaul.save(tensorhaul.load(source, framework, dtype="float16"), path)
    theirs = safetensors.torch.load_file(path)
    assert theirs.keys() == expected.keys()
    for name, tensor in expected.items():
        assert torch.equal(theirs[name].view(torch.int16), tensor.half().view(torch.int16))
    path.unlink()
