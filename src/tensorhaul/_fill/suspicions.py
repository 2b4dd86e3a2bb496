"""Reasons why a checkpoint may give a model wrong values, even where names and shapes fit."""

from collections.abc import Mapping
from typing import get_args

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.text.messages import listing
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._frameworks.conventions import Convention
from tensorhaul._frameworks.fill_target import FillTarget
from tensorhaul._read.scales import is_scale


def of_layout(theirs: str | None, holder: FillTarget, stored: Mapping[str, StoredTensor]) -> str:
    """A sentence if the checkpoint is the other framework's, and that matters to the target."""
    own = holder.convention
    if theirs is None or theirs == own or not {own, theirs} <= set(get_args(Convention)):
        return ""
    cure = f'pass convention="{theirs}", or convention="{own}" if it was converted already'
    if not holder.is_model:
        # Without layers to ask, only the weights that would fit either way are in question.
        square = [name for name in holder.tensors if _is_square_weight(name, stored.get(name))]
        if not square:
            return ""
        return (
            f"It is {theirs}'s, in which {listing(square, 3)} would be transposed if it is a "
            f"Linear layer's; fill the model itself, and {cure}."
        )
    from tensorhaul._fill import porting

    differing: list[str] = []
    for counterpart in porting.counterparts_of(holder.target, holder.tensors, theirs, stored):
        if counterpart.transposed or counterpart.kernel or counterpart.own != counterpart.other:
            differing += counterpart.own.names
    if not differing:
        return ""
    return (
        f"It is {theirs}'s, which lays out {listing(differing, 3)} differently from {own}; {cure}."
    )


def _is_square_weight(name: str, tensor: StoredTensor | None) -> bool:
    if tensor is None or name.rpartition(".")[2] not in ("weight", "kernel"):
        return False
    return len(tensor.shape) == 2 and tensor.shape[0] == tensor.shape[1] > 1


def of_quantisation(
    catalog: Catalog, holder: FillTarget, stored: Mapping[str, StoredTensor]
) -> str:
    """A sentence if the checkpoint has scales for which the target has no place."""
    unplaced = (tensor for name, tensor in stored.items() if name not in holder.tensors)
    if any(is_scale(tensor.name, catalog.dtype_of) for tensor in unplaced):
        return "It is quantised; for its values, pass dequantize=True."
    return ""
