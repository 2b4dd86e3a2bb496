"""The checkpoints that the benchmarks read."""

import numpy as np

import tensorhaul

BART = "facebook/bart-large-cnn"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"


def download(repository, file="model.safetensors"):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, file)


def small_tensors(folder, count):
    path = folder / f"small-{count}.safetensors"
    values = np.random.default_rng(0).random((count, 4, 16), np.float32)
    tensorhaul.save(
        {f"layers.{i // 10}.part{i % 10}.weight": values[i] for i in range(count)}, path
    )
    return str(path)
