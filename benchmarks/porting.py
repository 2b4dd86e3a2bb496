"""Merging a LoRA, and transposing. The model repeated ten times shows how they grow."""

import os
import shutil
import warnings
from pathlib import Path

import peft
import safetensors.torch
import torch
import transformers

import tensorhaul

import harness
import models
from harness import Case

LAYERS = ["q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"]


def cases(folder, model):
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    base, out = Path(models.download(models.BART, "config.json")).parent, folder / "out"
    adapter, larger, larger_adapter = (folder / name for name in ("lora", "large", "large-lora"))

    def load():
        return transformers.BartModel.from_pretrained(base)

    def make_adapter():
        config = peft.LoraConfig(r=16, target_modules=LAYERS, init_lora_weights=False)
        peft.get_peft_model(load(), config).save_pretrained(adapter)
        harness.warm(model)

    def repeated(source, prefix=""):
        lazy = tensorhaul.open(source).lazy().items()
        return {f"{prefix}c{n}.{k.removeprefix(prefix)}": t for n in range(10) for k, t in lazy}

    def make_larger():
        if not larger.exists():
            inner = repeated(model)
            tensorhaul.save({k.replace(".model.", "."): t for k, t in inner.items()}, f"{larger}/")
            name = larger_adapter / "adapter_model.safetensors"
            tensorhaul.save(repeated(adapter, "base_model.model."), name)
            shutil.copy(adapter / "adapter_config.json", larger_adapter)

    def clear():
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        os.sync()

    def merge(source, lora):
        with tensorhaul.open(source) as checkpoint:
            tensorhaul.save(tensorhaul.merge_lora(checkpoint.lazy(), lora), out)

    def transpose(source):
        with tensorhaul.open(source) as checkpoint:
            tensorhaul.save({name: tensor.T for name, tensor in checkpoint.lazy().items()}, out)

    def by_peft(_):
        peft.PeftModel.from_pretrained(load(), adapter).merge_and_unload().save_pretrained(out)

    def by_hand(_):
        tensors = safetensors.torch.load_file(model)
        transposed = {name: tensor.t().contiguous() for name, tensor in tensors.items()}
        safetensors.torch.save_file(transposed, out / "model.safetensors")

    def is_merged(_):
        """Products round differently, so each result is held against one worked out here."""
        got = tensorhaul.load(out, "torch", rename={r"^model\.": ""})
        lora = tensorhaul.load(adapter, "torch", rename={r"^base_model\.model\.": ""})
        for name, weight in tensorhaul.load(model, "torch", rename={r"^model\.": ""}).items():
            if (down := lora.get(name.replace(".weight", ".lora_A.weight"))) is not None:
                weight = weight + lora[name.replace(".weight", ".lora_B.weight")] @ down / 2
            if name in got and not torch.allclose(got[name], weight, atol=1e-6):
                raise RuntimeError(f"{name} is wrong")
        return sum(".layers." in name for name in got)

    def plain(source):
        return {"plain conversion": lambda _: tensorhaul.save(tensorhaul.open(source), out)}

    assert transformers.BartModel and transformers.BartForConditionalGeneration  # imports them
    harness.in_child(make_adapter)
    common = {"setup": clear, "memory": 2 << 30}
    yield Case(
        "Merge a LoRA into BART",
        lambda _: merge(model, adapter),
        {"PEFT": by_peft},
        plain(model),
        check=is_merged,
        **common,
    )
    yield Case(
        "Transpose every matrix of BART",
        lambda _: transpose(model),
        {"safetensors and torch": by_hand},
        plain(model),
        check=lambda _: harness.digest(tensorhaul.load(out)),
        **common,
    )
    common |= {"once": make_larger, "most_repeats": 1, "check": lambda _: len(tensorhaul.open(out))}
    for title, work in (
        ("Merge, at ten times the size", lambda _: merge(larger, larger_adapter)),
        ("Transpose, at ten times the size", lambda _: transpose(larger)),
    ):
        yield Case(title, work, {}, plain(larger), **common)
