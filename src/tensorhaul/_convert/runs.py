"""What a conversion's edits mean for a training run."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from tensorhaul._common.text.messages import listing, printable, warn
from tensorhaul._convert.weights import Weights
from tensorhaul._formats import restructuring, structure
from tensorhaul._formats.structure import Converted


def as_a_model_if_taken_out(before: Weights, after: Weights) -> Weights:
    """One state dict that was taken out of a run is an ordinary model, without the run's values."""
    if before.facts.state is None or after.facts.state is None:
        return after
    old_depths = _depths(before.facts.state.root)
    new_depths = _depths(after.facts.state.root)
    is_one_state_dict = new_depths in ({1}, {2})  # at the root, or in a wrapper such as `model`
    if not is_one_state_dict or new_depths == old_depths:
        return after
    if any(after.facts.is_counter(name, tensor.shape) for name, tensor in after.tensors.items()):
        return after
    root = after.facts.state.root
    items = root.value if isinstance(root, Converted) else root
    if not isinstance(items, Mapping):
        return after
    if values := [str(key) for key, item in items.items() if not structure.tensor_names(item)]:
        warn(
            f"{printable(after.name)}: the result is only a model, so the run's {listing(values)} "
            "cannot be resumed from it"
        )
    return msgspec.structs.replace(after, facts=msgspec.structs.replace(after.facts, state=None))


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
    shapes = {weights.tensors[name].shape[::-1] for name in done}
    others = (name for name in _objects_tensors(weights.facts.state.root) if name not in done)
    if stale := [name for name in others if weights.tensors[name].shape in shapes]:
        warn(
            f"{printable(weights.name)}: {listing(stale)} may belong to weights that are "
            "transposed, and are not; to resume the run, transpose them too"
        )


def _objects_tensors(node: Any) -> Iterator[str]:
    """The names of the tensors that optimizers and their like keep."""
    if restructuring.is_object(node):
        yield from structure.tensor_names(node)
        return
    for item in (structure.parts(structure.without_notes(node)[0]) or {}).values():
        yield from _objects_tensors(item)
