"""Experts whose codes are stored one by one, and whose scales are stored as one tensor.

transformers holds a layer's experts stacked along a first axis, with each one's gate above its up
projection. By default it takes the codes apart again when it saves, but not their scales.
"""

import re
from collections.abc import Container, Mapping

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.expression import Expression
from tensorhaul._common.text.messages import quote
from tensorhaul._compute.moves import Joined, Taken
from tensorhaul._compute.reshape import reshape
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._read.leaves import expression_of

# For each fused projection, the ways in which files name what it stacks, from the top down.
_PROJECTIONS: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3")],
    "down_proj": [("down_proj",), ("w2",)],
    "up_proj": [("up_proj",)],
}
_FUSED_SCALE = re.compile(rf"(?s)((?:.*\.)?experts\.)({'|'.join(_PROJECTIONS)})_scale_inv")
_EXPERTS_WEIGHT = re.compile(r"(?s)((?:.*\.)?experts\.)([0-9]{1,9})\.(\w+)\.weight")
_MOST_EXPERTS = 1024


def possible_weights(name: str) -> list[str]:
    """The names of the weights that this may scale, if it is named like a fused scale."""
    match = _FUSED_SCALE.fullmatch(name)
    if match is None:
        return []
    return [
        f"{match[1]}{expert}.{projection}.weight"
        for projections in _PROJECTIONS[match[2]]
        for projection in projections
        for expert in range(_MOST_EXPERTS)
    ]


def scale_of(weight: str, names: Container[str]) -> str | None:
    """The fused scale among `names` that one expert's weight has a share in."""
    match = _EXPERTS_WEIGHT.fullmatch(weight)
    if match is None or f"{weight}_scale_inv" in names:
        return None
    for fused, namings in _PROJECTIONS.items():
        scale = f"{match[1]}{fused}_scale_inv"
        if scale in names and any(match[3] in projections for projections in namings):
            return scale
    return None


def cause_of_refusal(name: str, names: Container[str]) -> str | None:
    """What to say of a weight or a fused scale that `taken_apart` has left as it was."""
    scale = name if _FUSED_SCALE.fullmatch(name) else scale_of(name, names)
    if scale is None:
        return None
    return (
        f"{quote(scale)} holds the scales of fused experts, whose codes are not stored fused, and "
        "it is not clear which scales are whose; if transformers saved it, save the model again "
        "with save_original_format=False"
    )


def taken_apart(
    catalog: Catalog, tensors: Mapping[str, StoredTensor], block_rows: int | None, io: str
) -> dict[str, StoredTensor]:
    """The tensors, with each expert's share in the place of a fused scale where that is clear."""
    sharers: dict[str, list[StoredTensor]] = {}
    for name, tensor in tensors.items():
        if scale := scale_of(name, tensors):
            sharers.setdefault(scale, []).append(tensor)
    result = dict(tensors)
    for scale, weights in sharers.items():
        has_fused_codes = scale.removesuffix("_scale_inv") in tensors
        projections = _stacked_in(tensors[scale], weights, block_rows)
        if has_fused_codes or projections is None:
            continue
        fused = result.pop(scale)
        result.update(_shares(catalog, fused, projections, io))
        of_inputs = tensors.get(scale.removesuffix("scale_inv") + "activation_scale")
        if of_inputs is not None and of_inputs.shape == fused.shape[:1]:
            del result[of_inputs.name]
    return result


def _stacked_in(
    scale: StoredTensor, weights: list[StoredTensor], block_rows: int | None
) -> tuple[str, ...] | None:
    """The projections that share the scale's rows equally, or None if shapes do not tell."""
    if scale.refusal is not None or len(scale.shape) != 3 or 0 in scale.shape:
        return None
    experts, rows, _ = scale.shape
    if any(len(weight.shape) != 2 for weight in weights):
        return None
    numbers = {int(weight.name.split(".")[-3]) for weight in weights}
    if not max(numbers) < experts <= _MOST_EXPERTS:
        return None
    seen = {weight.name.split(".")[-2] for weight in weights}
    fused = scale.name.rpartition(".")[2].removesuffix("_scale_inv")
    projections = next((names for names in _PROJECTIONS[fused] if seen <= set(names)), None)
    if projections is None or len(projections) == 1:
        return projections
    # A block may lie across both halves, or each half may end in a partial one.
    has_whole_blocks = all(weight.shape[0] % (block_rows or 1) == 0 for weight in weights)
    if has_whole_blocks and rows % len(projections) == 0:
        return projections
    return None


def _shares(
    catalog: Catalog, scale: StoredTensor, projections: tuple[str, ...], io: str
) -> dict[str, StoredTensor]:
    experts, rows, columns = scale.shape
    height = rows // len(projections)
    module = scale.name.rpartition(".")[0]
    stored = expression_of(catalog, scale, io)
    shares = {}
    for expert in range(experts):
        for position, projection in enumerate(projections):
            own_rows = range(position * height, (position + 1) * height)
            taken = Taken(stored, (range(expert, expert + 1), own_rows, range(columns)))
            share = reshape(taken, (height, columns))
            name = f"{module}.{expert}.{projection}.weight_scale_inv"
            shares[name] = StoredTensor.computed(name, share, scale.file, scale.offset)
    return shares


def put_together(
    stored: Mapping[str, StoredTensor], tensors: dict[str, Expression], where: str
) -> dict[str, Expression]:
    """The reverse of `taken_apart`: new `tensors`, with the fused scales that `stored` has."""
    shares: dict[str, list[str]] = {}
    for name in tensors:
        scale = None if name in stored else scale_of(name.removesuffix("_scale_inv"), stored)
        if scale is not None:
            shares.setdefault(scale, []).append(name)
    result = dict(tensors)
    for scale, names in shares.items():
        module, _, fused = scale.removesuffix("_scale_inv").rpartition(".")
        seen = {name.split(".")[-2] for name in names}
        projections = next(each for each in _PROJECTIONS[fused] if seen <= set(each))
        in_order = [
            f"{module}.{expert}.{projection}.weight_scale_inv"
            for expert in range(stored[scale].shape[0])
            for projection in projections
        ]
        if len(in_order) != len(names):
            raise ValueError(
                f"{where}: its experts share {quote(scale)}; select all of them or none"
            )
        result[scale] = reshape(
            Joined([result.pop(name) for name in in_order], 0), stored[scale].shape
        )
    return result
