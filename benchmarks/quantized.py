"""Dequantising 268 million weights from a warm file.

ggml's own C competes if llama.cpp's llama-quantize is on the PATH; conda-forge has it.
"""

import ctypes
import json
import os
import shutil
from pathlib import Path

import gguf
import numpy as np
import safetensors.torch
import torch
from compressed_tensors import quantization
from compressed_tensors.compressors import BaseCompressor
from transformers.integrations import finegrained_fp8, mxfp4

import tensorhaul

import harness
from harness import Case

LAYERS, SIZE = 16, 4096
WEIGHTS = LAYERS * SIZE * SIZE
# Where a block keeps its float16 scales. Random bytes elsewhere are valid.
SCALES = {"Q4_0": slice(0, 2), "Q8_0": slice(0, 2), "Q4_K": slice(0, 4), "Q6_K": slice(208, 210)}
rng = np.random.default_rng(0)


def write_gguf(path, kind="Q4_K", layers=LAYERS, rows=SIZE, tokens=0):
    number = gguf.GGMLQuantizationType[kind]
    values, nbytes = gguf.GGML_QUANT_SIZES[number]
    blocks = rng.integers(0, 256, (rows * SIZE // values, nbytes), np.uint8)
    scales = blocks[:, SCALES[kind]].view(np.float16)
    scales[:] = rng.uniform(0.001, 0.02, scales.shape)
    writer = gguf.GGUFWriter(path, "llama")
    if tokens:
        writer.add_token_list([f"token{n}" for n in range(tokens)])
        writer.add_token_types([1] * tokens)
        writer.add_token_merges([f"tok en{n}" for n in range(tokens)])
    for layer in range(layers):
        writer.add_tensor(f"blk.{layer}.weight", blocks.reshape(rows, -1), raw_dtype=number)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    harness.warm(path)


def by_gguf(path):
    return {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}


def by_ggml(path, decode):
    """From a mapping into huge pages, on all cores."""
    result = {}
    for tensor in gguf.GGUFReader(path).tensors:
        result[tensor.name] = out = harness.fresh(4 * SIZE * SIZE).view("f4").reshape(SIZE, SIZE)

        def work(row, data=tensor.data, out=out):
            decode(data[row].ctypes, out[row].ctypes, ctypes.c_int64(512 * SIZE))

        harness.in_parallel(work, SIZE, piece=512)
    return result


def zeroing(nbytes):
    def work(_):
        out = harness.fresh(nbytes)
        harness.in_parallel(lambda at: out[at : at + harness.PIECE : 4096].fill(1), nbytes)

    return {"zeroing the result's pages": work}


def gguf_cases(path):
    program = shutil.which("llama-quantize")
    ggml = program and ctypes.CDLL(Path(program).resolve().parents[1] / "lib/libggml-base.so")
    for kind in SCALES:
        peers = {"gguf-py": lambda _: by_gguf(path)}
        if ggml:
            decode = getattr(ggml, f"dequantize_row_q{kind[1:]}")
            peers["ggml's C"] = lambda _, decode=decode: by_ggml(path, decode)
        yield Case(
            f"{kind} to float32",
            lambda _: harness.touch(tensorhaul.load(path)),
            peers,
            zeroing(4 * WEIGHTS),
            once=lambda kind=kind: write_gguf(path, kind),
            memory=5 * WEIGHTS,
        )
    yield Case(
        "Open a GGUF with 150,000 tokens",
        lambda _: list(tensorhaul.open(path)),
        {"gguf-py": lambda _: [tensor.name for tensor in gguf.GGUFReader(path).tensors]},
        once=lambda: write_gguf(path, layers=300, rows=1, tokens=150_000),
        check=tuple,
        most_repeats=3,
    )


def random_bytes(*shape, low=0, high=256):
    return torch.from_numpy(rng.integers(low, high, shape, np.uint8))  # starts no threads to fork


def write_folder(folder, settings, parts, layers=LAYERS):
    tensors = {f"l{n}.{name}": part for n in range(layers) for name, part in parts.items()}
    tensorhaul.save(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    harness.warm(folder / "model.safetensors")


def write_fp8(folder, layers=LAYERS):
    # Powers of two, since the peers round other products twice.
    scale = 2.0 ** -random_bytes(SIZE // 128, SIZE // 128, low=5, high=12).float()
    weight = (torch.tensor(rng.standard_normal((SIZE, SIZE))) * 50).to(torch.float8_e4m3fn)
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    write_folder(folder, settings, {"weight": weight, "weight_scale_inv": scale}, layers)


def safetensors_cases(folder):
    def each_layer(decode, parts, name="weight"):
        def work(_):
            stored = safetensors.torch.load_file(folder / "model.safetensors")
            layers = {n: [stored[f"l{n}.{part}"] for part in parts] for n in range(LAYERS)}
            return {f"l{n}.{name}": decode(*held).bfloat16() for n, held in layers.items()}

        return work

    def compressed(preset, format, names, parts):
        scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
        decode = BaseCompressor.get_value_from_registry(format).decompress
        return each_layer(
            lambda *held: decode(dict(zip(names, held, strict=True)), scheme)["weight"], parts
        )

    def case(title, write, peers):
        options = {"dequantize": True, "dtype": "bfloat16"}
        return Case(
            f"{title} to bfloat16",
            lambda _: harness.touch(tensorhaul.load(folder, "torch", **options)),
            peers,
            zeroing(2 * WEIGHTS),
            once=write,
            memory=4 * WEIGHTS,
        )

    def by_transformers(weight, scale):
        return finegrained_fp8._dequantize_fp8_weight(weight, scale, (128, 128), torch.bfloat16)

    parts, names = ("weight", "weight_scale_inv"), ("weight", "weight_scale")
    peers = {
        "transformers": each_layer(by_transformers, parts),
        "compressed-tensors": compressed("FP8_BLOCK", "float-quantized", names, parts),
    }
    yield case("Block FP8", lambda: write_fp8(folder), peers)

    codes = random_bytes(SIZE, SIZE // 2)
    scales = random_bytes(SIZE, SIZE // 32, low=115, high=130)
    packed = {"weight_packed": codes, "weight_scale": scales}
    group = quantization.preset_name_to_scheme("MXFP4A16", ["Linear"]).model_dump(mode="json")
    settings = {"quant_method": "compressed-tensors", "config_groups": {"all": group}}
    peers = {"compressed-tensors": compressed("MXFP4A16", "mxfp4-pack-quantized", packed, packed)}
    yield case("MXFP4", lambda: write_folder(folder, settings, packed), peers)

    experts = {"up_blocks": codes.reshape(1, SIZE, -1, 16), "up_scales": scales[None]}
    yield case(
        "MXFP4 experts, transposed,",
        lambda: write_folder(folder, {"quant_method": "mxfp4"}, experts),
        {"transformers": each_layer(mxfp4.convert_moe_packed_tensors, experts, "up")},
    )


def conversions(source, out):
    def clear():
        shutil.rmtree(out, ignore_errors=True)
        os.sync()

    options = {"dequantize": True, "dtype": "bfloat16", "max_shard_size": "2GB"}
    for layers in (3 * LAYERS, 30 * LAYERS):
        yield Case(
            f"Convert {layers * SIZE * SIZE / 1e9:.1f} billion FP8 weights to bfloat16 shards",
            lambda _: tensorhaul.convert(source, f"{out}/", **options),
            {},
            setup=clear,
            once=lambda layers=layers: write_fp8(source, layers),
            check=lambda _: len(tensorhaul.open(out)),
            most_repeats=3 if layers < 100 else 1,
        )


def cases(folder, _):
    yield from gguf_cases(folder / "model.gguf")
    yield from safetensors_cases(folder / "model")
    yield from conversions(folder / "model", folder / "out")
