"""Reads a PEFT adapter. What would need more than a sum to merge is refused by name."""

import math
import os
import re
from typing import Any, NamedTuple

import msgspec

from tensorhaul._api.sources import lazy_tensors
from tensorhaul._catalog import model_folder
from tensorhaul._catalog.sources import Entries, open_catalog
from tensorhaul._common.errors import UnsupportedError
from tensorhaul._common.messages import printable, quote
from tensorhaul._formats.base import bad_file
from tensorhaul._read.lazy import LazyTensor
from tensorhaul._storage import opening
from tensorhaul._storage.folder import Folder, locate

CONFIG = "adapter_config.json"
_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_PARTS = {
    **dict.fromkeys(("lora_A.weight", "lora_embedding_A"), "down"),
    **dict.fromkeys(("lora_B.weight", "lora_embedding_B"), "up"),
    **dict.fromkeys(("lora_magnitude_vector", "lora_magnitude_vector.weight"), "magnitude"),
    "lora_B.bias": "bias",
}
_OTHER_METHODS = (
    *("trainable_token_indices", "target_parameters", "layer_replication", "use_qalora"),
    *("alora_invocation_tokens", "use_bdlora", "arrow_config"),
)
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_WITH_A_HEAD = ("CAUSAL_LM", "SEQ_2_SEQ_LM", "ForCausalLM", "LMHeadModel", "ConditionalGeneration")
_USE_PEFT = "merge it with PEFT's merge_and_unload"


class _Config(msgspec.Struct):
    peft_type: str = "LORA"
    task_type: str | None = None
    auto_mapping: dict[str, Any] | None = None  # names the model's class, without a task
    base_model_name_or_path: str | None = None
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    fan_in_fan_out: bool = False
    modules_to_save: list[str] | None = None
    ensure_weight_tying: bool = False
    init_lora_weights: bool | str = True


class Update(NamedTuple):
    """A layer's weight gains `scaling * up @ down`."""

    down: LazyTensor
    up: LazyTensor
    scaling: float
    is_embedding: bool
    magnitude: LazyTensor | None = None
    bias: LazyTensor | None = None


class Adapter:
    def __init__(self, name: str, config: _Config, tensors: dict[str, LazyTensor]) -> None:
        self.name, self._config = name, config
        self.fan_in_fan_out, self.keeps_ties = config.fan_in_fan_out, config.ensure_weight_tying
        kind = config.task_type or str((config.auto_mapping or {}).get("base_model_class"))
        self.has_head = kind.endswith(_WITH_A_HEAD)
        base = config.base_model_name_or_path
        self.base_hint = f", {quote(base)}" if base else ""
        self.saved: dict[str, LazyTensor] = {}  # whole tensors, which replace the base's
        layers: dict[str, dict[str, LazyTensor]] = {}
        embedded = set()
        for key, tensor in tensors.items():
            path = key.removeprefix("base_model.model.").replace(".base_layer.", ".")
            module, found, rest = path.partition(".lora_")
            if not found:
                self.saved[path] = tensor
            elif (part := _PARTS.get(f"lora_{rest}")) is None:
                cause = f"{quote(key)} is not a part of LoRA or DoRA; {_USE_PEFT}"
                raise UnsupportedError(f"{printable(name)}: {cause}")
            else:
                layers.setdefault(module, {})[part] = tensor
                embedded.update([module] if rest.startswith("embedding") else [])
        self.updates = {m: self._update(m, parts, m in embedded) for m, parts in layers.items()}
        if not self.updates:
            raise bad_file(name, "it has no tensor named like lora_A.weight. Save it with PEFT.")

    def is_own_copy(self, name: str) -> bool:
        """Whether it was trained apart from the tensors that it is tied to in the base."""
        modules = () if self.keeps_ties else self._config.modules_to_save or ()
        return any(f"{module}." in name for module in modules)

    def _update(self, module: str, parts: dict[str, LazyTensor], is_embedding: bool) -> Update:
        down, up = parts.get("down"), parts.get("up")
        is_pair = down is not None and up is not None and min(len(down.shape), len(up.shape)) > 1
        if down is None or up is None or not is_pair or not up.shape[1] == down.shape[0] > 0:
            cause = f"{quote(module)} lacks a lora_A and a lora_B of one rank. Save it again."
            raise bad_file(self.name, cause)
        rank, config = down.shape[0], self._config
        try:
            rules = (config.alpha_pattern or {}).items()
            alphas = [alpha for key, alpha in rules if re.fullmatch(rf"(.*\.)?({key})", module)]
        except re.error as error:
            raise bad_file(self.name, f"its alpha_pattern is not valid: {error}.") from None
        alpha = alphas[0] if alphas else config.lora_alpha
        scaling = alpha / (math.sqrt(rank) if config.use_rslora else rank)
        return Update(down, up, scaling, is_embedding, parts.get("magnitude"), parts.get("bias"))


def is_adapter(source: str) -> bool:
    folder = model_folder.folder_of(source)
    if folder is None:
        return os.path.basename(source).startswith("adapter_model")
    return folder.has(CONFIG) and not any(map(model_folder.is_main, folder.contents()[0]))


def open_adapter(source: str | os.PathLike[str]) -> Adapter:
    """Its files stay open for as long as its tensors are in use."""
    folder = model_folder.folder_of(source)
    config = _read_config(folder or locate(opening.as_path(source) or "")[1])
    own = [] if folder is None else [name for name in _FILES if folder.has(name)]
    catalog = open_catalog(Entries(folder, own[:1]) if folder and own else source, None)
    catalog.warn()
    return Adapter(catalog.name, config, lazy_tensors(catalog))


def _read_config(folder: Folder) -> _Config:
    settings, name = model_folder.read_config(folder, CONFIG), os.path.join(folder.name, CONFIG)
    try:
        config = msgspec.convert(settings, _Config)
    except msgspec.ValidationError as error:
        raise bad_file(name, f"{printable(str(error))}. Correct it.") from None
    if config.peft_type.upper() != "LORA":
        cause = f"it is of the kind {quote(config.peft_type)}, and not LoRA"
    elif others := [key for key in _OTHER_METHODS if settings.get(key)]:
        cause = f"it uses {others[0]}"
    elif str(config.init_lora_weights).lower().startswith(_CHANGES_THE_BASE):
        cause = f"its start, {quote(config.init_lora_weights)}, changed the base's weights"
    else:
        return config
    raise UnsupportedError(f"{printable(name)}: {cause}; {_USE_PEFT}")
