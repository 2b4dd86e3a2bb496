"""The `checkpoint-N` folders of transformers' and PaddleFormers' trainers."""

import re
from collections.abc import Collection

from tensorhaul._catalog import model_folder
from tensorhaul._common.text.errors import FormatError
from tensorhaul._common.text.messages import listing
from tensorhaul._storage.folder import Folder

SUBFOLDER = re.compile(r"checkpoint-(\d{1,30})", re.ASCII)
STATE = "trainer_state.json"  # transformers writes it last, and PaddleFormers before the optimizer
_SHARD_NUMBERS = re.compile(r"-\d+-of-\d+|\.index\.json$")
_OF_A_RANK = re.compile(r"\d+")
_TRAINING = ("optimizer", "scheduler", "rng_state", "master_weight", "global_step")
_WEIGHTS = ("model", "pytorch_model", "adapter_model", "peft_model", "lora_model", "global_step")
_RESUMED_FROM = (*_TRAINING, *_WEIGHTS, "adapter_config", "config.json")


def metrics_in(folder: Folder) -> dict[str, float]:
    """The numbers that were logged last, up to the step."""
    try:
        history = model_folder.read_config(folder, STATE).get("log_history")
    except (FormatError, FileNotFoundError):
        return {}
    entries = (
        [entry for entry in history if isinstance(entry, dict)] if isinstance(history, list) else []
    )
    latest = [entry for entry in entries if entry.get("step") == entries[-1].get("step")]
    return {
        name: float(value)
        for entry in latest
        for name, value in entry.items()
        if type(value) in (int, float) and name not in ("step", "global_step")
    }


def what_it_lacks(names: Collection[str], earlier: Collection[str]) -> str:
    """Of what a trainer resumes from. It may save only a model, so a whole `earlier` step tells."""
    if STATE not in names:
        return f"it lacks {STATE}, so its save did not finish"
    if _starting(names, _TRAINING) and not _starting(names, ("scheduler", "global_step")):
        return "it lacks its scheduler, so its save did not finish"
    if not _starting(names, _WEIGHTS):
        return "it lacks the model's weights"
    kinds = set(map(_kind_of, names))
    lacking = {name for name in _starting(earlier, _RESUMED_FROM) if _kind_of(name) not in kinds}
    has_as_many_ranks = _starting(names, ("rng_state",)) == _starting(earlier, ("rng_state",))
    optimizers = _starting(names, ("optimizer",))
    if has_as_many_ranks and optimizers < _starting(earlier, ("optimizer",)):
        lacking |= _starting(earlier, ("optimizer",)) - optimizers
    return f"it lacks {listing(sorted(lacking), 3)}, which an earlier step has" if lacking else ""


def _starting(names: Collection[str], starts: tuple[str, ...]) -> set[str]:
    return {name for name in names if name.startswith(starts)}


def _kind_of(name: str) -> str:
    """The same for any number of shards or ranks."""
    return _OF_A_RANK.sub("", _SHARD_NUMBERS.sub("", name)).replace("_.", ".")
