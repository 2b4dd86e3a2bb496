"""Sorts the tensors of a PEFT adapter by their names, in the spellings of all of its releases."""

import re
from typing import NamedTuple

import msgspec

from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import listing, printable, quote
from tensorhaul._convert.adapters.peft_config import USE_PEFT
from tensorhaul._convert.models.places import are_equal
from tensorhaul._formats.base import bad_file
from tensorhaul._lazy.tensor import LazyTensor, LazyTensors

# What FSDP, activation checkpointing and torch.compile add to a name.
_TORCHS_WRAPPERS = re.compile(r"(?<![^.])(_(fsdp|checkpoint)_wrapped_module|_orig_mod)\.")
# The adapter's own name is there if a script saved part of a state dict.
_LORA_PART = re.compile(
    r"(?s)(?P<part>A|B|embedding_A|embedding_B|magnitude_vector)"
    r"(?:\.(?!(?:weight|bias)$)(?P<adapter>[^.]+))?(?:\.(?P<last>weight|bias))?"
)
_PARTS = {
    **dict.fromkeys([("A", "weight"), ("embedding_A", None)], "down"),
    **dict.fromkeys([("B", "weight"), ("embedding_B", None)], "up"),
    **dict.fromkeys([("magnitude_vector", None), ("magnitude_vector", "weight")], "magnitude"),
    ("B", "bias"): "bias",
}
# VeLoRA's and MonteCLoRA's own state. A trained model does not use it.
_FOR_TRAINING = ("velora_embed", "monteclora_sampler")
_TOKENS = re.compile(r"(?s)(.+)\.token_adapter\.trainable_tokens_delta(\.[^.]+)?")


class Layer(NamedTuple):
    module: str
    # PEFT wraps a module once for each of its parameters that it adapts. The outermost has 0.
    depth: int


class SortedTensors(msgspec.Struct, kw_only=True):
    """All are by the names that the model has without its adapter."""

    layers: dict[Layer, dict[str, LazyTensor]] = {}  # "down", "up", "magnitude" and "bias"
    embeddings: set[str] = set()  # those of the layers' modules that are embeddings
    tokens: dict[str, LazyTensor] = {}  # by module
    saved: dict[str, LazyTensor] = {}
    originals: dict[str, LazyTensor] = {}  # of the modules that were copied to be trained


def sorted_tensors(tensors: LazyTensors, file: str) -> SortedTensors:
    result = SortedTensors()
    adapters: set[str] = set()
    others = {}
    for key, tensor in tensors.items():
        path = _TORCHS_WRAPPERS.sub("", key).removeprefix("base_model.model.")
        module, is_lora, rest = path.partition(".lora_")
        if not is_lora:
            others[path] = tensor
        elif rest.partition(".")[0] not in _FOR_TRAINING:
            found = _LORA_PART.fullmatch(rest)
            if found is None or (found["part"], found["last"]) not in _PARTS:
                cause = f"{quote(key)} is not a part of LoRA or DoRA; {USE_PEFT}"
                raise UnsupportedError(f"{printable(file)}: {cause}")
            adapters.add(found["adapter"] or "default")
            _add_part(result, module, found, tensor, file)
    if len(adapters) > 1:
        cause = f"it holds the adapters {listing(sorted(adapters))}; save each with save_pretrained"
        raise UnsupportedError(f"{printable(file)}: {cause}")
    if not adapters:
        raise bad_file(file, "it has no tensor named like lora_A.weight. Save it with PEFT.")
    (adapter,) = adapters
    for path, tensor in others.items():
        if tokens := _TOKENS.fullmatch(path):
            result.tokens[_unwrapped(tokens[1], adapter)] = tensor
        elif _is_original(path):
            result.originals[_unwrapped(path, adapter)] = tensor
        else:
            name = _unwrapped(path, adapter)
            if not are_equal(result.saved.setdefault(name, tensor), tensor):
                raise _twice(file, name)
    return result


def _twice(file: str, name: str) -> Exception:
    """PEFT may save one tensor under several spellings, but then with equal values."""
    cause = f"it holds different values for {quote(name)}; {USE_PEFT}"
    return UnsupportedError(f"{printable(file)}: {cause}")


def _add_part(
    result: SortedTensors, path: str, found: re.Match[str], tensor: LazyTensor, file: str
) -> None:
    if _is_original(path):
        return  # the module's copy ran in its place
    depth = 0
    while path.endswith(".base_layer"):
        path = path.removesuffix(".base_layer")
        depth += 1
    module = _unwrapped(path, found["adapter"] or "default")
    part = _PARTS[found["part"], found["last"]]
    parts = result.layers.setdefault(Layer(module, depth), {})
    if not are_equal(parts.setdefault(part, tensor), tensor):
        raise _twice(file, module)
    if found["part"].startswith("embedding"):
        result.embeddings.add(module)


def _is_original(path: str) -> bool:
    return "original_module" in path.split(".")


def _unwrapped(path: str, adapter: str) -> str:
    path = f"{path}.".replace(f".modules_to_save.{adapter}.", ".")
    wrappers = ("base_layer", "original_module", "modules_to_save", "token_adapter")
    return ".".join(part for part in path.split(".")[:-1] if part not in wrappers)
