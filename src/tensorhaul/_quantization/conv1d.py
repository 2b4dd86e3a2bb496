"""Tells which quantised layers were transformers' Conv1D, which holds its weight as (in, out).

Quantisers store such a layer as they would a Linear, bias and all, so only the config tells.
"""

from collections.abc import Callable

from tensorhaul._quantization.config import Tower

# Other models give these names to a Linear.
CONV1D_LAYERS = frozenset({"c_attn", "c_fc", "c_proj", "q_attn"})
CONV1D_MODELS = frozenset(
    {"gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp", "clvp_decoder"}
)
_LINEAR_MODELS_WITH_OWN_CODE = frozenset({"qwen", "exaone"})
_OF_LANGUAGE = ("text", "language", "llm")


def is_conv1d(layer: str, model: Tower, warn: Callable[[str], None]) -> bool:
    """Whether the layer of this name is a Conv1D. `warn` is told if that is a guess."""
    *modules, last = layer.split(".")
    if last not in CONV1D_LAYERS:
        return False
    tower = _tower_of(modules, model)
    if tower.model_type in CONV1D_MODELS:
        return True
    types = _types_within(tower)
    if types & CONV1D_MODELS:
        warn(
            "it is named like GPT-2's Conv1D, which only a part of this model has, and its name "
            "does not say which part it is in. It comes as a Conv1D's weight, (in, out); transpose "
            "such weights for a Linear"
        )
        return True
    has_own_code = model.has_own_code or tower.has_own_code
    if not types or (has_own_code and not types & _LINEAR_MODELS_WITH_OWN_CODE):
        warn(
            "it is named like GPT-2's Conv1D, and no config.json says whether it is one. It "
            "comes as a Linear's weight, (out, in); transpose such weights for a Conv1D"
        )
    return False


def _tower_of(modules: list[str], model: Tower) -> Tower:
    """The innermost tower that a layer's name points to."""
    tower = model
    for module in modules:
        named = [inner for key, inner in tower.towers.items() if module in _module_names(key)]
        if len(named) == 1:
            tower = named[0]
    return tower


def _module_names(key: str) -> set[str]:
    """What models call the module that the config describes under this key."""
    stem = key.removesuffix("_config")
    stems = _OF_LANGUAGE if stem in _OF_LANGUAGE else (stem,)
    return {start + end for start in stems for end in ("", "_model", "_tower")}


def _types_within(tower: Tower) -> set[str]:
    types = set() if tower.model_type is None else {tower.model_type}
    return types.union(*map(_types_within, tower.towers.values()))
