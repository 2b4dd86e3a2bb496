"""Models of real size: cold, until the result is synced, and beside the disk's own limit.

It needs about 55 GB of disk.
"""

import dataclasses
import importlib.util
import os
import shutil
import warnings

import direct_io
import large_models
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
import xxhash

import tensorhaul

import harness
from harness import Case, touch

LAYERS = 19  # which make 16.4 GB of float32
SHARDS = {"max_shard_size": "5GB", "durable": True}


def files_of(*folders):
    files = [file for folder in folders for file in sorted(folder.iterdir())]
    return [file for file in files if file.suffix in (".safetensors", ".distcp")]


def size_of(folder):
    return sum(map(os.path.getsize, files_of(folder)))


def sums_of(pairs):
    """A hash of every value, whatever the order of the tensors."""
    sums = {name: xxhash.xxh3_64_digest(harness.as_array(t).ravel()) for name, t in pairs}
    return xxhash.xxh3_64_hexdigest(repr(sorted(sums.items())).encode())


def stored_sums(folder):
    return sums_of(tensorhaul.stream(files_of(folder), "torch"))


def save_synced(tensors, path):
    safetensors.torch.save_file(tensors, path)
    os.fsync(os.open(path, os.O_RDONLY))


def script(source, out, change):
    """What users write today: one mapped shard at a time. `change` gives its new tensors."""
    for file in files_of(source):
        save_synced(change(safetensors.torch.load_file(file)), out / file.name)


class Bench:
    """The folders that the rows share."""

    def __init__(self, folder):
        self.folder, self.out = folder, folder / "out"
        self.model = folder / "model"

    def making(self, name, write, *arguments):
        """A row's `once`. Only the float32 model and one other source are on the disk at a time."""

        def once():
            for other in set(self.folder.iterdir()) - {self.model, self.folder / name}:
                shutil.rmtree(other)
            if not self.model.exists():
                large_models.write_model(self.model, LAYERS, large_models.weights(LAYERS))
            if not (self.folder / name).exists():
                write(self.folder / name, *arguments)

        return once

    def cold(self, *sources):
        def setup():
            shutil.rmtree(self.out, ignore_errors=True)
            self.out.mkdir()
            harness.evict(*files_of(*sources))
            os.sync()

        return setup

    def conversion(self, title, source, ours, peers, growth=1.0, once=None):
        """`growth` is the bytes written for each one read."""
        return Case(
            title,
            ours,
            peers,
            {"direct I/O": lambda _: direct_io.copy(files_of(source), self.out / "raw", growth)},
            setup=self.cold(source),
            once=once or self.making("model", None),
            check=lambda _: stored_sums(self.out),
            checks=1,
            peers_once=True,
        )

    def reading(self, title, sources, ours, peers, check, once=None):
        return Case(
            title,
            ours,
            peers,
            {"direct read": lambda _: direct_io.read(files_of(*sources))},
            setup=self.cold(*sources),
            once=once or self.making("model", None),
            check=check,
            peers_once=True,
        )


def conversions(bench):
    model, out = bench.model, bench.out

    def convert(source=model, **options):
        return lambda _: tensorhaul.convert(source, out, **SHARDS, **options) and None

    def each(change):
        def run(_):
            script(model, out, lambda shard: {k: change(k, v) for k, v in shard.items()})

        return {"safetensors script": run}

    as_bfloat16 = each(lambda _, tensor: tensor.bfloat16())
    yield bench.conversion("Cast 16 GB", model, convert(dtype="bfloat16"), as_bfloat16, growth=0.5)
    yield bench.conversion("Reshard 16 GB", model, convert(), each(lambda _, tensor: tensor))
    transposed = each(lambda name, tensor: tensor.t().contiguous() if "_proj" in name else tensor)
    yield bench.conversion("Transpose 16 GB", model, convert(transpose="*_proj.*"), transposed)

    adapter = bench.folder / "adapter"
    assert transformers.LlamaForCausalLM  # so that the merge's import counts no more than torch's

    def merged(name, weight):
        factors = safetensors.torch.load_file(adapter / "adapter_model.safetensors")
        stem = "base_model.model." + name.removesuffix("weight")
        if "_proj" not in name:
            return weight
        return (factors[stem + "lora_B.weight"] @ factors[stem + "lora_A.weight"]).add_(weight)

    yield bench.conversion(
        "Merge a LoRA into 16 GB",
        model,
        lambda _: tensorhaul.merge([model, adapter], out, **SHARDS) and None,
        each(merged),
        once=bench.making("adapter", large_models.write_adapter, LAYERS),
    )

    fp8 = bench.folder / "fp8"
    yield bench.conversion(
        "FP8 to 16 GB of bfloat16",
        fp8,
        convert(fp8, dequantize=True, dtype="bfloat16"),
        {"safetensors script": lambda _: _dequantize_by_hand(fp8, out)},
        growth=1.94,
        once=bench.making("fp8", large_models.write_fp8, 2 * LAYERS + 1),
    )

    tuned, like = bench.folder / "pair/tuned", bench.folder / "pair/fp8"
    quantizing = bench.conversion(
        "16 GB of bfloat16 to block FP8",
        tuned,
        convert(tuned, quantize_like=like),
        {"torch script": lambda _: script(tuned, out, _quantized_by_hand)},
        growth=0.516,
        once=bench.making("pair", large_models.write_tuned_and_fp8, 2 * LAYERS + 1),
    )
    yield quantizing
    # It pins other versions of transformers and compressed-tensors, so it is optional. It rounds
    # its scales to bfloat16, so its bits are not compared.
    if importlib.util.find_spec("llmcompressor"):
        from llmcompressor import model_free_ptq

        def by_llm_compressor(_):
            model_free_ptq(tuned, out, "FP8_BLOCK", ignore=["lm_head", "model.embed_tokens"])
            for file in files_of(out):
                os.fsync(os.open(file, os.O_RDONLY))

        yield dataclasses.replace(
            quantizing,
            title="The same, beside llm-compressor",
            peers={"model_free_ptq": by_llm_compressor},
            check=lambda _: None,
        )

    ranks = bench.folder / "ranks"
    yield bench.conversion(
        "A distributed checkpoint of 16 GB to shards",
        ranks,
        convert(ranks),
        {"safetensors and dcp.load": lambda _: _consolidate_by_hand(ranks, out)},
        once=bench.making("ranks", large_models.write_distributed, LAYERS),
    )


def _dequantize_by_hand(source, out):
    stored = {}
    for file in files_of(source):
        stored |= safetensors.torch.load_file(file)

    def values(name):
        scale = stored.get(f"{name}_scale_inv")
        if scale is None:
            return stored[name]
        blocks = stored[name].float().view(len(scale), large_models.BLOCK, -1, large_models.BLOCK)
        return blocks.mul_(scale[:, None, :, None]).view(stored[name].shape).bfloat16()

    names = [name for name in stored if not name.endswith("_scale_inv")]
    for part in range(4):
        save_synced({name: values(name) for name in names[part::4]}, out / f"{part}.safetensors")


def _quantized_by_hand(shard):
    """The steps of transformers' quantiser, in place wherever torch allows."""
    result, size = dict(shard), large_models.BLOCK
    for name in [name for name in shard if "_proj" in name]:
        blocks = shard[name].view(len(shard[name]) // size, size, -1, size)
        factors = 448 / torch.maximum(blocks.amax((1, 3)), -blocks.amin((1, 3))).float()
        codes = blocks.float().mul_(factors[:, None, :, None]).clamp_(-448, 448)
        result[name] = codes.to(torch.float8_e4m3fn).view(shard[name].shape)
        result[f"{name}_scale_inv"] = 1 / factors
    return result


def _consolidate_by_hand(source, out):
    shapes = list(large_models.shapes(LAYERS).items())
    for part in range(4):
        shard = {name: torch.empty(shape) for name, shape in shapes[part::4]}
        dcp.load(shard, checkpoint_id=source, no_dist=True)
        save_synced(shard, out / f"{part}.safetensors")


def readings(bench):
    model, tuned = bench.model, bench.folder / "tuned"

    def mapped(folder):
        for file in files_of(folder):
            yield from safetensors.torch.load_file(file).items()

    def is_finite(tensor):
        return bool(torch.stack(tensor.aminmax()).isfinite().all())

    yield bench.reading(
        "verify --finite of 16 GB",
        [model],
        lambda _: tensorhaul.verify(model, finite=True).ok,
        {"safetensors script": lambda _: all(is_finite(t) for _, t in mapped(model))},
        check=bool,
    )

    def firsts(pairs):
        """Every page is touched, and one value of each is kept for the check."""
        return {name: tensor.numpy().ravel()[::1024].copy() for name, tensor in pairs}

    yield bench.reading(
        "stream of 16 GB",
        [model],
        lambda _: firsts(tensorhaul.stream(model, "torch")),
        {"safetensors": lambda _: firsts(mapped(model))},
        check=harness.digest,
    )

    def differences(_):
        found = {}
        for (name, one), (_, other) in zip(mapped(model), mapped(tuned), strict=True):
            found[name] = int((one != other).sum()), float((one - other).abs_().max())
        return found

    tuned_weights = large_models.weights(LAYERS, seed=1)
    yield bench.reading(
        "diff of two models of 16 GB",
        [model, tuned],
        lambda _: tensorhaul.diff(model, tuned).changed,
        {"safetensors script": differences},
        check=lambda found: tuple(sorted(found)),
        once=bench.making("tuned", large_models.write_model, LAYERS, tuned_weights),
    )


def saves(bench):
    out = bench.out

    def setup():
        bench.cold()()
        tensorhaul.dumps({})
        return {name: tensor.clone() for name, tensor in large_models.weights(9)}

    for title, shard_size in (("as shards", "2GB"), ("as one file", None)):
        yield Case(
            f"Save 8 GB durably, {title}",
            lambda tensors, size=shard_size: tensorhaul.save(
                tensors, out, max_shard_size=size, durable=True
            ),
            {"safetensors + fsync": lambda tensors: save_synced(tensors, out / "m.safetensors")},
            {"direct write": lambda tensors: direct_io.write(out / "raw", tensors)},
            setup=setup,
            check=lambda _: stored_sums(out),
            checks=1,
            peers_once=True,
        )


def loads(bench):
    model = bench.folder / "7b"

    def load(_):
        loaded = transformers.LlamaForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
        return touch(loaded.state_dict())

    def imported():
        tensorhaul.install()
        tensorhaul.uninstall()
        return transformers.LlamaForCausalLM

    bfloat16 = large_models.weights(32, torch.bfloat16)
    common = {"ours": load, "peers": {"safetensors": lambda _: load(None)}, "checks": 1}
    common |= {"our_setup": tensorhaul.install, "check": lambda got: sums_of(got.items())}
    make = bench.making("7b", large_models.write_model, 32, bfloat16)
    yield Case(
        "from_pretrained of 7B in bfloat16, cold",
        limits={"direct read": lambda _: direct_io.read(files_of(model))},
        setup=lambda: (imported(), bench.cold(model)()),
        once=make,
        memory=14 << 30,
        **common,
    )
    yield Case(
        "from_pretrained of 7B in bfloat16, warm",
        setup=lambda: (imported(), [len(harness.raw_map(file)) for file in files_of(model)]),
        once=make,
        **common,
    )


def cases(folder, _model):
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    bench = Bench(folder)
    for rows in (conversions, readings, saves, loads):
        yield from rows(bench)
