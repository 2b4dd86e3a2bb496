"""Quantised checkpoints, and their values as their makers' own code computes them."""

import functools
import importlib.util
import json
import sys
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import safetensors.torch
import torch

from support import floats

ORACLES = Path(sys.prefix, "oracles")  # `make test` fills it
KINDS = [
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ4_NL", "IQ4_XS", "MXFP4"),
]


def random_blocks(kind, rows, count, seed=0):
    """Random bytes are valid blocks. Those whose values are not finite are passed over."""
    number = gguf.GGMLQuantizationType[kind]
    needed = int(np.prod(rows)) * count
    size = 2 * needed + 20, gguf.GGML_QUANT_SIZES[number][1]
    blocks = np.random.default_rng(seed).integers(0, 256, size, np.uint8)
    with np.errstate(all="ignore"):
        is_finite = np.isfinite(gguf.dequantize(blocks, number)).all(1)
    return blocks[is_finite][:needed].reshape(*rows, -1)


def write_gguf(path, tensors, metadata=lambda writer: None, **options):
    """A tensor is an array, or the name of a type and its blocks."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    metadata(writer)
    for name, tensor in tensors.items():
        kind, data = tensor if isinstance(tensor, tuple) else (None, tensor)
        writer.add_tensor(name, data, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def gguf_values(path):
    tensors = gguf.GGUFReader(path).tensors
    return {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in tensors}


class Case(NamedTuple):
    settings: dict
    parts: dict  # by their names within a layer
    values: torch.Tensor
    name: str = "weight"

    def write(self, folder, **config):
        """The largest part is in one shard, and the others in another."""
        folder.mkdir(exist_ok=True)
        parts = sorted(self.parts.items(), key=lambda item: -item[1].nbytes)
        parts = [(f"layer.{name}", part.detach().contiguous()) for name, part in parts]
        files = {}
        for number, held in enumerate([parts[:1], [*parts[1:], ("norm", torch.ones(3))]], 1):
            file = f"model-0000{number}-of-00002.safetensors"
            safetensors.torch.save_file(dict(held), folder / file)
            files |= dict.fromkeys(dict(held), file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
        config = {"quantization_config": self.settings} | config
        (folder / "config.json").write_text(json.dumps(config))
        return folder


def write_model(folder, tensors, settings=None, **config):
    """A folder with one file of weights, and a config if there is anything to put in it."""
    folder.mkdir(exist_ok=True)
    stored = {name: torch.as_tensor(t).contiguous().clone() for name, t in tensors.items()}
    safetensors.torch.save_file(stored, folder / "model.safetensors")
    if settings is not None:
        config["quantization_config"] = settings
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def fp8_codes(*shape):
    return (torch.tensor(floats(*shape)) * 50).to(torch.float8_e4m3fn)


def _random(shape, dtype=torch.int32):
    data = np.random.default_rng(len(shape)).bytes(int(np.prod(shape)) * dtype.itemsize)
    return torch.frombuffer(bytearray(data), dtype=dtype).reshape(shape)


def _scales(*shape):
    return torch.tensor(floats(*shape, seed=1)).abs() / 50 + 0.001


def _oracle(file):
    """One file of a package whose other files no longer import."""
    spec = importlib.util.spec_from_file_location("oracle", ORACLES / file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def fp8(shape=(256, 384), block=(128, 128), scale_dtype=torch.float32):
    from transformers.integrations import finegrained_fp8

    weight = (torch.tensor(floats(*shape)) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    tiles = (
        [-(-size // step) for size, step in zip(shape[-2:], block, strict=True)] if block else []
    )
    scale = _scales(*shape[:-2], *tiles).to(scale_dtype)
    if scale_dtype is torch.float8_e8m0fnu:
        values = finegrained_fp8.Fp8Dequantize(None)._dequantize_one(weight, scale, torch.float32)
    else:
        values = finegrained_fp8._dequantize_fp8_weight(weight, scale, block, torch.float32)
    settings = {"quant_method": "fp8", "weight_block_size": block}
    parts = {"weight": weight, "weight_scale_inv": scale, "input_scale": torch.ones(1)}
    return Case(settings, parts, values)


def gpt_oss(shape=(3, 70, 5)):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks, scales = _random((*shape, 16), torch.uint8), _random(shape, torch.uint8) % 20 + 115
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    parts = {"down_proj_blocks": blocks, "down_proj_scales": scales}
    return Case({"quant_method": "mxfp4"}, parts, values, "down_proj")


def compressed(preset, shape=(136, 256), **changes):
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors.base import compress_module, decompress_module
    from compressed_tensors.quantization import utils

    scheme = q.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = arguments = q.QuantizationArgs(**scheme.weights.model_dump() | changes)
    layer = torch.nn.Linear(shape[1], shape[0], bias=False).requires_grad_(False)
    layer.weight.data = weight = torch.tensor(floats(*shape))
    q.initialize_module_for_quantization(layer, scheme)
    whole = None
    if hasattr(layer, "weight_global_scale"):
        layer.weight_global_scale.data = whole = utils.generate_gparam(weight.min(), weight.max())
    reach = _scales(*layer.weight_scale.shape) * 100 + 1
    scale, zero = utils.calculate_qparams(-reach, reach * 0.7, arguments, whole)
    layer.weight_scale.data = scale.float().reshape(reach.shape)
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.data = zero.reshape(reach.shape)
    compress_module(layer)
    parts = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    config = q.QuantizationConfig(config_groups={"group_0": scheme}, format=scheme.format)
    decompress_module(layer)
    return Case(config.model_dump(mode="json"), parts, layer.weight.data)


def gptq(bits, group=32, is_shuffled=False, shape=(64, 192)):
    """A stored zero of all ones is 0. Only AutoGPTQ's layer for unshuffled groups knows that."""
    (rows, columns), file = shape, "qlinear_cuda.py" if is_shuffled else "qlinear_cuda_old.py"
    kind = _oracle(f"auto_gptq/nn_modules/qlinear/{file}").QuantLinear
    layer = kind(bits, group, columns, rows, False, weight_dtype=torch.float32)
    layer.qweight, layer.qzeros = _random(layer.qweight.shape), _random(layer.qzeros.shape)
    if is_shuffled or bits == 3:
        mask = np.resize(np.arange(bits) > 0, 32 * layer.qzeros.shape[1])
        layer.qzeros &= torch.tensor(np.packbits(mask, bitorder="little").view(np.int32))
    layer.scales = _scales(*layer.scales.shape).half().float()
    if is_shuffled:
        layer.g_idx = layer.g_idx[np.random.default_rng(0).permutation(columns)]
    parts = layer.state_dict() | {"scales": layer.scales.half()}
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group}
    return Case(settings, parts, layer(torch.eye(columns)).T)


def awq(shape=(72, 128), group=32):
    (rows, columns), oracle = shape, _oracle("awq/utils/packing_utils.py")
    words, zeros = _random((columns, rows // 8)), _random((columns // group, rows // 8))
    scales = _scales(columns // group, rows).half()
    values = oracle.dequantize_gemm(words, zeros, scales.float(), 4, group).T
    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}
    return Case(settings, {"qweight": words, "qzeros": zeros, "scales": scales}, values)


def bitsandbytes(kind, is_nested, shape=(130, 192), storage=torch.uint8):
    from bitsandbytes import functional

    options = {"quant_type": kind, "compress_statistics": is_nested, "quant_storage": storage}
    packed, state = functional.quantize_4bit(torch.tensor(floats(*shape)), **options)
    parts = {f"weight.{name}": part for name, part in state.as_dict(packed=True).items()}
    values = functional.dequantize_4bit(packed, state).reshape(shape)
    values += 0  # its FP4 kernel has a -0, which the map that it stores lacks
    return Case({"quant_method": "bitsandbytes"}, parts | {"weight": packed}, values)


_partial = functools.partial
CASES = {
    "fp8": fp8,
    "fp8-edges": _partial(fp8, (200, 300)),
    "fp8-experts": _partial(fp8, (3, 40, 64), (8, 16)),
    "fp8-tensor": _partial(fp8, (30, 50), None),
    "fp8-powers": _partial(fp8, (16, 128), (1, 32), torch.float8_e8m0fnu),
    "gpt-oss": gpt_oss,
    **{
        preset: _partial(compressed, preset)
        for preset in (
            *("W2A16", "W3A16", "W4A16", "W4A16_ASYM", "W5A16", "W7A16", "W8A16", "W8A8"),
            *("W4AFP8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "MXFP4A16", "MXFP8A16"),
        )
    },
    "W8-asymmetric": _partial(compressed, "W8A8", symmetric=False),
    "W4-channels": _partial(compressed, "W4A16", (9, 21), strategy="channel", group_size=None),
    **{f"gptq-{bits}": _partial(gptq, bits) for bits in (2, 3, 4, 8)},
    "gptq-shuffled": _partial(gptq, 4, 64, True),
    "gptq-rows": _partial(gptq, 4, -1),
    "awq": awq,
    "nf4": _partial(bitsandbytes, "nf4", False),
    "nf4-nested": _partial(bitsandbytes, "nf4", True),
    "nf4-odd": _partial(bitsandbytes, "nf4", False, (7, 27)),
    "nf4-for-fsdp": _partial(bitsandbytes, "nf4", True, storage=torch.bfloat16),
    "fp4": _partial(bitsandbytes, "fp4", False),
}


def tiny_llama():
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes, **heads))


def save_as_fp8(model, folder, block=(128, 128)):
    """The model is left with the values that transformers decodes."""
    from transformers.integrations import finegrained_fp8

    stored = {name: weight.detach() for name, weight in model.named_parameters()}
    for name in [name for name in stored if "proj" in name]:
        weight = stored[name]
        largest = torch.max_pool2d(weight.abs().float()[None], block, ceil_mode=True)[0]
        spread = torch.kron(scale := largest / 448, torch.ones(block))
        codes = (weight / spread[: len(weight), : weight.shape[1]]).to(torch.float8_e4m3fn)
        stored |= {name: codes, f"{name}_scale_inv": scale}
        weight.copy_(finegrained_fp8._dequantize_fp8_weight(codes, scale, block, torch.float32))
    settings = {"quantization_config": {"quant_method": "fp8", "weight_block_size": block}}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(model.config.to_diff_dict() | settings))
    safetensors.torch.save_file(stored, folder / "model.safetensors", {"format": "pt"})


def save_as_gguf(model, path, kind=None):
    """A Llama in llama.cpp's names and layout, with a vocabulary of numbers."""
    config, tensors = model.config, {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        values = weight.detach().float().numpy()
        if "q_proj" in name or "k_proj" in name:
            halves = values.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if kind and values.ndim == 2:
            values = kind, gguf.quantize(values, gguf.GGMLQuantizationType[kind])
        tensors[names.get_name(name, (".weight",))] = values

    def describe(writer):
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
        writer.add_rope_dimension_count(config.head_dim)
        writer.add_vocab_size(config.vocab_size)
        writer.add_tokenizer_model("gpt2")
        writer.add_token_list([str(number) for number in range(config.vocab_size)])

    return write_gguf(path, tensors, describe)
