"""What a conversion's edits mean for a training run."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from tensorhaul._common.text.messages import listing, printable, warn
from tensorhaul._common.values.tensors import Shape
from tensorhaul._convert.weights import Weights
from tensorhaul._formats import restructuring, structure
from tensorhaul._formats.structure import Converted

_EXTRA_STATE = "_extra_state"  # how the keys end of what a torch module keeps beside its tensors
# Adafactor's, as torch, transformers and optax name them.
_FACTORED_MOMENT = re.compile(
    r"\.(?:(?:row|col)_var$|exp_avg_sq_(?:row|col)$|v_(?:row|col)(?:\.|$))"
)


def as_a_model_if_taken_out(before: Weights, after: Weights) -> Weights:
    """One state dict that was taken out of a run is an ordinary model, without the run's values."""
    if before.facts.state is None or after.facts.state is None:
        return after
    if not _was_taken_out(before.facts.state.root, after.facts.state.root):
        return after
    if any(after.facts.is_counter(name, tensor.shape) for name, tensor in after.tensors.items()):
        return after
    root = after.facts.state.root
    items = root.value if isinstance(root, Converted) else root
    if not isinstance(items, Mapping):
        return after
    own = {key: item for key, item in items.items() if _is_the_models(key, item)}
    if values := [str(key) for key in items if key not in own]:
        warn(
            f"{printable(after.name)}: the result is only a model, so the run's {listing(values)} "
            "cannot be resumed from it"
        )
    state = None
    if any(_EXTRA_STATE in path for path, _ in structure.plain_values(own)):
        state = msgspec.structs.replace(after.facts.state, root=own)  # only a state can hold it
    return msgspec.structs.replace(after, facts=msgspec.structs.replace(after.facts, state=state))


def _is_the_models(key: Any, item: Any) -> bool:
    return bool(structure.tensor_names(item)) or str(key).endswith(_EXTRA_STATE)


def _was_taken_out(old_root: Any, new_root: Any) -> bool:
    """Whether the tensors are now one state dict, and were more, or lay elsewhere."""
    depths = _depths(new_root)
    is_at_the_root = depths == {1}
    is_in_a_wrapper = depths == {2}  # such as a torch file's `model`, which names leave out
    return (is_at_the_root or is_in_a_wrapper) and depths != _depths(old_root)


def _depths(root: Any) -> set[int | None]:
    """How deep each tensor lies whose key is its whole name. None stands for any other."""
    return {
        len(path) if path and path[-1] == tensor.name else None
        for path, tensor in restructuring.leaves(root)
    }


def warn_of_stale_moments(weights: Weights, transposed: list[str]) -> None:
    """A square moment would still fit its transposed weight, and each value would be another's."""
    if not transposed or weights.facts.state is None:
        return
    done = set(transposed)
    of_optimizers = weights.facts.optimizers_tensors()
    source = printable(weights.name)

    def shape_before(name: str) -> Shape:
        shape = weights.tensors[name].shape
        return shape[::-1] if name in done else shape

    moments = [name for name in of_optimizers if name in weights.tensors]
    others = [name for name in weights.tensors if name not in of_optimizers]
    turned = {shape_before(name) for name in done}
    if stale := [n for n in moments if n not in done and shape_before(n) in turned]:
        warn(
            f"{source}: {listing(stale)} may belong to weights that are transposed, and are not; "
            "to resume the run, transpose those that do"
        )
    turned_moments = {shape_before(name) for name in moments if name in done}
    if stale := [n for n in others if n not in done and shape_before(n) in turned_moments]:
        warn(
            f"{source}: moments that are transposed may belong to {listing(stale)}, which are not; "
            "to resume the run, transpose each weight together with its moments"
        )
    if factored := [name for name in moments if _FACTORED_MOMENT.search(name)]:
        warn(
            f"{source}: {listing(factored, 3)} are kept by row and by column, so a run cannot "
            "resume with transposed weights; leave the optimizer out"
        )
