"""The `checkpoint-N` folders of transformers' and PaddleFormers' trainers."""

import re
from collections.abc import Collection

from tensorhaul._catalog import model_folder
from tensorhaul._common.text.errors import FormatError
from tensorhaul._common.text.messages import listing
from tensorhaul._storage.folder import Folder

SUBFOLDER = re.compile(r"checkpoint-(\d{1,30})", re.ASCII)
STATE = "trainer_state.json"  # which both write after the weights and the optimizer
_SHARD_NUMBERS = re.compile(r"-\d+-of-\d+|\.index\.json$")
_OF_A_RANK = re.compile(r"\d+")
_RESUMED_FROM = ("optimizer", "scheduler", "rng_state", "master_weight", "global_step")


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


def what_it_lacks(names: Collection[str], names_before: Collection[str]) -> str:
    """Of what a trainer resumes from. It may save only a model, so the step before has to tell."""
    if STATE not in names:
        return f"it lacks {STATE}, so its save did not finish"
    kinds = set(map(_kind_of, names))
    lacking = [n for n in names_before if n.startswith(_RESUMED_FROM) and _kind_of(n) not in kinds]
    return f"it lacks {listing(sorted(lacking), 3)}, which the step before has" if lacking else ""


def _kind_of(name: str) -> str:
    """The same for any number of shards or ranks."""
    return _OF_A_RANK.sub("", _SHARD_NUMBERS.sub("", name)).replace("_.", ".")
