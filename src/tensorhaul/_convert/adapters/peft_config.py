"""The settings of a PEFT adapter. Only those that are listed here as understood are merged."""

import os
from typing import Any

import msgspec

from tensorhaul._catalog import model_folder
from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import listing, printable, quote
from tensorhaul._formats.base import bad_file
from tensorhaul._storage.folder import Folder

CONFIG = "adapter_config.json"
USE_PEFT = "merge it with PEFT's merge_and_unload"


class AdapterConfig(msgspec.Struct):
    """The settings that a merge looks at."""

    peft_type: str = "LORA"
    task_type: str | None = None
    auto_mapping: dict[str, Any] | None = None  # names the model's class, without a task
    base_model_name_or_path: str | None = None
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    use_dora: bool | None = False
    lora_bias: bool | None = False
    bias: str | None = "none"
    fan_in_fan_out: bool = False
    modules_to_save: list[str] | None = None
    target_parameters: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    peft_version: str | None = None
    init_lora_weights: bool | str | None = True


# Whatever their values, these do not change what the adapter's tensors mean.
_WITHOUT_EFFECT = {
    # Where it came from.
    "revision",
    # Which layers it has, and their ranks. Its tensors show both.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("r", "rank_pattern"),
    # Which layers were trained as one. Their tensors are then equal.
    *("ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),
    # How it was trained or run. `merge_weights` is from before PEFT 0.3.
    *("lora_dropout", "inference_mode", "runtime_config", "merge_weights"),
    *("velora_config", "monteclora_config"),
    # Details of a start. `init_lora_weights` says whether the base is still changed by it.
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
    # Details of `megatron_config` and `use_qalora`, which PEFT writes even when those are off.
    *("megatron_core", "qalora_group_size"),
}
# These choose the adapter's first values, and leave the base's weights alone.
_STARTS = ("gaussian", "eva", "orthogonal", "mica", "nora")
_BIASES = ("none", "all", "lora_only")
# A task only helps to find the model's class, so another, such as "CASUAL_LM", counts as none.
TASKS = (
    *("CAUSAL_LM", "SEQ_2_SEQ_LM", "SEQ_CLS"),
    *("TOKEN_CLS", "QUESTION_ANS", "FEATURE_EXTRACTION"),
)


def read_adapter_config(folder: Folder) -> AdapterConfig:
    settings = model_folder.read_config(folder, CONFIG)
    file = os.path.join(folder.name, CONFIG)
    # First, since another kind's settings may share a name with LoRA's, and mean something else.
    kind = settings.get("peft_type", "LORA")
    if str(kind).upper() != "LORA":
        raise _unsupported(file, f"it is of the kind {quote(kind)}, and not LoRA; {USE_PEFT}")
    try:
        config = msgspec.convert(settings, AdapterConfig)
    except msgspec.ValidationError as error:
        raise bad_file(file, f"{printable(str(error))}. Correct it.") from None
    _check_values(file, config)
    _check_other_settings(file, settings)
    return config


def _check_values(file: str, config: AdapterConfig) -> None:
    start = config.init_lora_weights
    if isinstance(start, str) and start.lower() not in _STARTS:
        cause = f"its start, init_lora_weights={quote(start)}, may have changed the base's weights"
        raise _unsupported(file, f"{cause}; {USE_PEFT}")
    if config.bias and config.bias not in _BIASES:
        cause = f"its bias, {quote(config.bias)}, is none of {listing(_BIASES)}"
        raise _unsupported(file, f"{cause}; correct it, or {USE_PEFT}")


def _check_other_settings(file: str, settings: dict[str, Any]) -> None:
    understood = _WITHOUT_EFFECT.union(AdapterConfig.__struct_fields__)
    others = [name for name in settings if name not in understood and _is_on(name, settings[name])]
    if others:
        raise _unsupported(
            file,
            f"it uses {listing(others)}, which tensorhaul cannot merge; {USE_PEFT}. If that is a "
            "trainer's own note, with no bearing on the weights, remove it from the file.",
        )


def _is_on(name: str, value: object) -> bool:
    if name.endswith("_config") and value == {}:
        return True  # PEFT takes it for that method with its defaults
    return bool(value)


def _unsupported(file: str, cause: str) -> UnsupportedError:
    return UnsupportedError(f"{printable(file)}: {cause}")
