"""Llama-shaped checkpoints of real size, with random weights, written by the usual libraries."""

import functools
import json
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import launching

WIDTH, INNER, WORDS = 4096, 11008, 32000
RANK, BLOCK = 16, 128
SHARD = 5e9
LAYER = {
    **{f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"},
    "mlp.gate_proj": (INNER, WIDTH),
    "mlp.up_proj": (INNER, WIDTH),
    "mlp.down_proj": (WIDTH, INNER),
    "input_layernorm": (WIDTH,),
    "post_attention_layernorm": (WIDTH,),
}


def shapes(layers):
    found = {"model.embed_tokens.weight": (WORDS, WIDTH)}
    for number in range(layers):
        found |= {f"model.layers.{number}.{name}.weight": shape for name, shape in LAYER.items()}
    return found | {"model.norm.weight": (WIDTH,), "lm_head.weight": (WORDS, WIDTH)}


@functools.cache
def _pool(dtype):
    values = np.random.default_rng(0).standard_normal(WORDS * WIDTH + (1 << 20), np.float32)
    return torch.from_numpy(values).mul_(0.02).to(dtype)


def weights(layers, dtype=torch.float32, seed=0):
    """Each name and tensor. They are views of one pool, each from another place."""
    for number, (name, shape) in enumerate(shapes(layers).items()):
        yield name, _pool(dtype)[seed + 1009 * number :][: int(np.prod(shape))].view(shape)


def write_model(folder, layers, tensors, **settings):
    """As `save_pretrained` would, holding one shard at a time."""
    folder.mkdir()
    places, shard = {}, {}

    def flush():
        file = f"part-{len(set(places.values()))}.safetensors"
        safetensors.torch.save_file(shard, folder / file, {"format": "pt"})
        places.update(dict.fromkeys(shard, file))
        shard.clear()

    for name, tensor in tensors:
        if sum(held.nbytes for held in shard.values()) + tensor.nbytes > SHARD:
            flush()
        shard[name] = tensor.clone()
    flush()
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": WORDS}
    config |= {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": layers}
    (folder / "config.json").write_text(json.dumps(config | settings))


def write_fp8(folder, layers):
    def tensors():
        codes = weights(layers, torch.float8_e4m3fn)
        for (name, tensor), (_, coded) in zip(weights(layers, torch.bfloat16), codes, strict=True):
            if "_proj" not in name:
                yield name, tensor
                continue
            yield name, coded
            yield f"{name}_scale_inv", torch.rand([size // BLOCK for size in tensor.shape]) + 0.5

    scheme = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    write_model(folder, layers, tensors(), quantization_config=scheme)


def write_tuned_and_fp8(folder, layers):
    """No quantised weight of the one has the values of the other."""
    folder.mkdir()
    write_model(folder / "tuned", layers, weights(layers, torch.bfloat16))
    write_fp8(folder / "fp8", layers)


def write_adapter(folder, layers):
    """A LoRA on every projection, with a scale of 1. Its products are exact in float32."""
    folder.mkdir()
    factors = {}
    for name, shape in shapes(layers).items():
        if "_proj" in name:
            stem = "base_model.model." + name.removesuffix(".weight")
            factors[f"{stem}.lora_A.weight"] = torch.randint(-8, 8, (RANK, shape[1])) / 256
            factors[f"{stem}.lora_B.weight"] = torch.randint(-8, 8, (shape[0], RANK)) / 256
    safetensors.torch.save_file(factors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": ".*_proj"}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def write_distributed(folder, layers):
    for code, output in launching.launch(2, __file__, folder, layers, timeout=600):
        if code:
            raise RuntimeError(output)


def _save_as_one_rank(folder, layers):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    torch.distributed.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    state = {
        name: DTensor.from_local(tensor.chunk(2)[mesh.get_rank()], mesh, [Shard(0)])
        for name, tensor in weights(layers)
    }
    dcp.save(state, checkpoint_id=folder)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    _save_as_one_rank(sys.argv[1], int(sys.argv[2]))
