"""The settings of a PaddleNLP or PaddleFormers LoRA. Only those that are listed here are merged."""

import os

import msgspec

from tensorhaul._catalog import model_folder
from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import listing, printable
from tensorhaul._formats.base import bad_file
from tensorhaul._storage.folder import Folder

CONFIG = "lora_config.json"
USE_PADDLE = "merge it with its library's LoRAModel.merge"


class LoraConfig(msgspec.Struct):
    """The settings that a merge looks at."""

    r: int = 8
    lora_alpha: float = 8
    rslora: bool = False
    loraga: bool = False  # its file also holds the start, negated, as more ranks
    lora_use_mixer: bool = False
    base_model_name_or_path: str | None = None


# Whatever their values, these do not change what the adapter's tensors mean.
_WITHOUT_EFFECT = {
    # Which tensors it has.
    *("target_modules", "trainable_modules", "trainable_bias"),
    # How it was trained or run. The libraries work `scaling` out again, and so do we.
    *("lora_dropout", "lora_plus_scale", "use_quick_lora", "merge_weights", "dtype", "scaling"),
    # How many ranks trained it. Pieces of a tensor would not fit the base.
    *("tensor_parallel_degree", "tensor_model_parallel_size", "head_dim"),
    *("pipeline_parallel_degree", "pipeline_model_parallel_size", "use_intermediate_api"),
}


def read_lora_config(folder: Folder) -> LoraConfig:
    settings = model_folder.read_config(folder, CONFIG)
    file = os.path.join(folder.name, CONFIG)
    try:
        config = msgspec.convert(settings, LoraConfig)
    except msgspec.ValidationError as error:
        raise bad_file(file, f"{printable(str(error))}. Correct it.") from None
    understood = _WITHOUT_EFFECT.union(LoraConfig.__struct_fields__)
    if others := [name for name, value in settings.items() if value and name not in understood]:
        cause = f"it uses {listing(others)}, which tensorhaul cannot merge; {USE_PADDLE}"
        raise UnsupportedError(f"{printable(file)}: {cause}")
    return config
