"""Reads a PEFT adapter. What would need more than a sum to merge is refused by name."""

import math
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from tensorhaul._catalog import model_folder
from tensorhaul._catalog.sources import Entries, open_catalog
from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import printable, quote
from tensorhaul._common.text.regexes import RegexIndex
from tensorhaul._convert.adapters.peft_config import (
    CONFIG,
    USE_PEFT,
    AdapterConfig,
    read_adapter_config,
)
from tensorhaul._formats.base import bad_file
from tensorhaul._lazy.tensor import LazyTensor, lazy_tensors
from tensorhaul._storage import opening
from tensorhaul._storage.folder import locate

_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_PARTS = {
    **dict.fromkeys(("lora_A.weight", "lora_embedding_A"), "down"),
    **dict.fromkeys(("lora_B.weight", "lora_embedding_B"), "up"),
    **dict.fromkeys(("lora_magnitude_vector", "lora_magnitude_vector.weight"), "magnitude"),
    "lora_B.bias": "bias",
}
# VeLoRA's and MonteCLoRA's own state. A trained model does not use it.
_FOR_TRAINING = ("velora_embed", "monteclora_sampler")
_WITH_A_HEAD = ("CAUSAL_LM", "SEQ_2_SEQ_LM", "ForCausalLM", "LMHeadModel", "ConditionalGeneration")
_DOTTED_NAME = re.compile(r"\^?([\w.-]+)")


class Update(NamedTuple):
    """A layer's weight gains `scaling * up @ down`."""

    down: LazyTensor
    up: LazyTensor
    scaling: float
    is_embedding: bool
    magnitude: LazyTensor | None = None
    bias: LazyTensor | None = None


class Adapter:
    def __init__(self, name: str, config: AdapterConfig, tensors: dict[str, LazyTensor]) -> None:
        self.name = name
        self.fan_in_fan_out = config.fan_in_fan_out
        self.keeps_ties = config.ensure_weight_tying
        kind = config.task_type or str((config.auto_mapping or {}).get("base_model_class"))
        self.has_head = kind.endswith(_WITH_A_HEAD)
        base = config.base_model_name_or_path
        self.base_hint = f", {quote(base)}" if base else ""
        self._config = config
        self._copied_modules = set(config.modules_to_save or ())
        self._copied_lengths = set(map(len, self._copied_modules))
        try:
            self._alphas = _AlphaPatterns(config.alpha_pattern or {}, config.lora_alpha)
        except re.error as error:
            cause = f"its alpha_pattern is not valid: {printable(str(error))}. Correct it."
            raise bad_file(name, cause) from None
        self.saved: dict[str, LazyTensor] = {}  # whole tensors, which replace the base's
        self.updates: dict[str, Update] = {}
        self._add(tensors)

    def is_own_copy(self, name: str) -> bool:
        """Whether it was trained apart from the tensors that it is tied to in the base."""
        if self.keeps_ties:
            return False
        # PEFT copies each module whose path ends with one of `modules_to_save`.
        parents = [name[:end] for end, character in enumerate(name) if character == "."]
        endings = (parent[-length:] for parent in parents for length in self._copied_lengths)
        return not self._copied_modules.isdisjoint(endings)

    def _add(self, tensors: dict[str, LazyTensor]) -> None:
        layers: dict[str, dict[str, LazyTensor]] = {}
        embeddings = set()
        for key, tensor in tensors.items():
            path = key.removeprefix("base_model.model.").replace(".base_layer.", ".")
            module, found, rest = path.partition(".lora_")
            if not found:
                self.saved[path] = tensor
                continue
            if rest.partition(".")[0] in _FOR_TRAINING:
                continue
            part = _PARTS.get(f"lora_{rest}")
            if part is None:
                cause = f"{quote(key)} is not a part of LoRA or DoRA; {USE_PEFT}"
                raise UnsupportedError(f"{printable(self.name)}: {cause}")
            layers.setdefault(module, {})[part] = tensor
            if rest.startswith("embedding"):
                embeddings.add(module)
        if not layers:
            cause = "it has no tensor named like lora_A.weight. Save it with PEFT."
            raise bad_file(self.name, cause)
        for module, parts in layers.items():
            self._check(module, parts)
            self.updates[module] = self._update(module, parts, is_embedding=module in embeddings)

    def _check(self, module: str, parts: dict[str, LazyTensor]) -> None:
        down, up = (parts[part].shape if part in parts else () for part in ("down", "up"))
        if len(down) < 2 or len(up) < 2 or down[0] != up[1] or down[0] == 0:
            cause = f"{quote(module)} lacks a lora_A and a lora_B of one rank. Save it again."
            raise bad_file(self.name, cause)
        for setting, part in (("use_dora", "magnitude"), ("lora_bias", "bias")):
            if getattr(self._config, setting) and part not in parts:
                cause = f"{setting} is on, but {quote(module)} has no {part}"
            elif part in parts and not getattr(self._config, setting):
                cause = f"{setting} is off, but {quote(module)} has a {part}"
            else:
                continue
            raise bad_file(self.name, f"{cause}. Use the {CONFIG} that was saved with it.")

    def _update(self, module: str, parts: dict[str, LazyTensor], *, is_embedding: bool) -> Update:
        rank = parts["down"].shape[0]
        divisor = math.sqrt(rank) if self._config.use_rslora else rank
        return Update(
            down=parts["down"],
            up=parts["up"],
            scaling=self._alphas.of(module) / divisor,
            is_embedding=is_embedding,
            magnitude=parts.get("magnitude"),
            bias=parts.get("bias"),
        )


class _AlphaPatterns:
    """A module takes the alpha of the first regular expression that matches the end of its path.

    There may be one for each module, so they are looked up and not tried in turn. Most are dotted
    names, in which a dot matches any character. Those are filed by their length and their dots.
    """

    def __init__(self, alphas: Mapping[str, float], default: float) -> None:
        self._alphas = alphas
        self._default = default
        self._positions = {key: position for position, key in enumerate(alphas)}
        self._names: set[str] = set()
        self._dots: dict[int, set[tuple[int, ...]]] = {}
        self._regexes: list[tuple[str, re.Pattern[str]]] = []
        for key in alphas:
            if dotted := _DOTTED_NAME.fullmatch(key):
                name = dotted[1]
                dots = tuple(place for place, character in enumerate(name) if character == ".")
                self._dots.setdefault(len(name), set()).add(dots)
                self._names.add(key)
            else:
                self._regexes.append((key, re.compile(rf"(.*\.)?({key})$")))
        self._index = RegexIndex([key for key, _ in self._regexes])

    def of(self, module: str) -> float:
        keys = self._matching_names(module)
        for number in self._index.candidates(module):
            key, regex = self._regexes[number]
            if regex.match(module):
                keys.append(key)
                break
        # With no match, PEFT still looks the path itself up.
        first = min(keys, key=self._positions.__getitem__, default=module)
        return self._alphas.get(first, self._default)

    def _matching_names(self, module: str) -> list[str]:
        keys = []
        parts = module.split(".")
        for start in range(len(parts)):
            ending = ".".join(parts[start:])
            for dots in self._dots.get(len(ending), ()):
                characters = list(ending)
                for place in dots:
                    characters[place] = "."
                key = "".join(characters)
                keys += [key, f"^{key}"] if start == 0 else [key]
        return [key for key in keys if key in self._names]


def is_adapter(source: object) -> bool:
    path = opening.as_path(source)
    if path is None:
        return False
    folder = model_folder.folder_of(source)
    if folder is None:
        return os.path.basename(path).startswith("adapter_model")
    return folder.has(CONFIG) and not any(map(model_folder.is_main, folder.contents()[0]))


def open_adapter(source: str | os.PathLike[str]) -> Adapter:
    """Its files stay open for as long as its tensors are in use."""
    folder = model_folder.folder_of(source)
    config = read_adapter_config(folder or locate(opening.as_path(source) or "")[1])
    own = [] if folder is None else [name for name in _FILES if folder.has(name)]
    catalog = open_catalog(Entries(folder, own[:1]) if folder and own else source, None)
    catalog.warn()
    return Adapter(catalog.name, config, lazy_tensors(catalog))
