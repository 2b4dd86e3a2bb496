"""Exports tiny models with each of Model Optimizer's recipes, and prints what we make of them.

It runs in a process of its own, since importing Model Optimizer changes transformers.
"""

import contextlib
import copy
import itertools
import json
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
import transformers
from modelopt.torch.export import export_hf_checkpoint, quant_format, quant_utils
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

import tensorhaul

from support import assert_same, floats
from support.quantized import Case

SIZES = {"vocab_size": 32, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def llama4():
    """Its experts are fused."""
    sizes = SIZES | {"intermediate_size_mlp": 256, "num_local_experts": 2, "head_dim": 64}
    return transformers.Llama4ForCausalLM(transformers.Llama4TextConfig(**sizes))


def gpt2():
    """Its layers are Conv1D."""
    sizes = {"vocab_size": 32, "n_embd": 64, "n_layer": 1, "n_head": 2, "n_positions": 16}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))


def check_bits(folder):
    """Our values are those of its own tensors."""
    weight = torch.tensor(floats(40, 96))
    packed, scale, whole = NVFP4QTensor.quantize(weight, 16)
    parts = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": whole}
    values = packed.dequantize(scale=scale, double_scale=whole, block_sizes={-1: 16})
    cases = [("NVFP4", parts, values)]
    for algorithm, axis in (("FP8", None), ("FP8_PER_CHANNEL_PER_TOKEN", 0)):
        packed, scale = FP8QTensor.quantize(weight, axis=axis)
        parts = {"weight": packed._quantized_data, "weight_scale": scale.squeeze()}
        cases.append((algorithm, parts, packed.dequantize(scale=scale)))
    for algorithm, parts, values in cases:
        Case({"quant_method": "modelopt", "quant_algo": algorithm}, parts, values).write(folder)
        loaded = tensorhaul.load(folder, dequantize=True)
        assert_same({"w": loaded["layer.weight"] + 0}, {"w": values + 0})  # it has no -0


def accepted_algorithms(folder):
    """Among all that it can name in hf_quant_config.json, with those that need a GPU to make."""
    tensorhaul.save({"norm": floats(1)}, f"{folder}/")
    accepted = set()
    for name, kind in vars(quant_format).items():
        if name.startswith("QUANTIZATION_") and isinstance(kind, str):
            blocks = quant_utils.GGML_FORMAT_REGISTRY.get(kind)
            layer = {"a.quantization": kind, "a.awq_block_size": getattr(blocks, "block_size", 16)}
            settings = quant_utils.process_layer_quant_config(layer)
            (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
            with contextlib.suppress(tensorhaul.UnsupportedError):
                tensorhaul.load(folder, dequantize=True)
                accepted.add(settings["quant_algo"])
    return sorted(accepted)


def export(make_model, recipe, folder):
    """Quantise a new model into the folder, and give its weights as they were."""
    torch.manual_seed(0)
    model = make_model()
    model.config.architectures = [type(model).__name__]
    model.config.dtype = torch.float32
    original = copy.deepcopy(dict(model.named_parameters()))
    mtq.quantize(model, copy.deepcopy(recipe), lambda model: model(torch.arange(16)[None]))
    export_hf_checkpoint(model, export_dir=folder)
    return original


def check_values(folder, original, algorithm):
    """All the plain model's weights are there, within the error that rounding explains."""
    got = tensorhaul.load(folder, "torch", dequantize=True)
    assert got.keys() == original.keys()
    limit = 0.04 if algorithm.startswith("FP8") else 0.15
    for name, weight in original.items():
        assert (got[name] - weight).norm() <= limit * weight.norm(), (folder, name)


def main(root):
    folders = (Path(root, str(number)) for number in itertools.count())
    check_bits(next(folders))
    right, refused = set(), set()
    for name in sorted(mtq.config.choices):
        folder = next(folders)
        try:
            original = export(llama, getattr(mtq, name), folder)
        except Exception:  # it needs a GPU or experts, or is only an addition to another recipe
            continue
        config = json.loads((folder / "config.json").read_text())
        algorithm = config["quantization_config"]["quant_algo"]
        try:
            check_values(folder, original, algorithm)
            right.add(algorithm)
        except tensorhaul.UnsupportedError:
            refused.add(algorithm)

    only_the_cache = [{"quantizer_name": "*", "enable": False}, *mtq.FP8_KV_CFG["quant_cfg"]]
    for make_model, recipe, algorithm in [
        (llama, {"quant_cfg": only_the_cache, "algorithm": "max"}, "FP8"),
        (llama4, mtq.FP8_DEFAULT_CFG, "FP8"),
        (llama4, mtq.NVFP4_DEFAULT_CFG, "NVFP4"),
        (gpt2, mtq.FP8_DEFAULT_CFG, "FP8"),
    ]:
        folder = next(folders)
        check_values(folder, export(make_model, recipe, folder), algorithm)
    found = {"right": sorted(right), "refused": sorted(refused)}
    print(json.dumps(found | {"accepted": accepted_algorithms(next(folders))}))
