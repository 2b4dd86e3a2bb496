"""Sorts a checkpoint's tensors into quantised weights, each with all of its parts.

A tensor is a part only if its name, and the dtypes of the tensors beside it, both say so. What is
sorted here is either decoded or refused; everything else is passed on as it is.
"""

import re
from collections.abc import Mapping
from typing import Protocol

from tensorhaul._common.values.dtypes import CASTABLE, DType
from tensorhaul._common.values.tensors import Shape
from tensorhaul._quantization import fused_scales
from tensorhaul._read import scales

# A weight's stored tensors by their parts' names, among which its own name counts as `weight`.
Layer = dict[str, str]

# Parts that are not named like scales.
_OTHER_PART = re.compile(r"(?s)(.*\.|)(g_idx|weight_\w+|weight\..+)")
_QUANT_STATE = re.compile(r"(?s)(.+)\.quant_state\.\w+")
_IN_THE_PLACE_OF_A_WEIGHT = re.compile(r"(?s)(.*\.|)(qweight|weight_packed)")
_BLOCKS = re.compile(r"(?s)(.+)[._]blocks")
_LIKE_A_PART = re.compile(r"weight|proj|packed|blocks|scale|zero|^w\d+$")


class Described(Protocol):
    @property
    def dtype(self) -> DType: ...

    @property
    def shape(self) -> Shape: ...


def find(tensors: Mapping[str, Described], *, has_config: bool) -> dict[str, Layer]:
    """The quantised weights, by their plain names. `has_config` says that some are expected."""
    owners = _owners_of_parts(tensors, has_config)
    with_parts = set(owners.values())

    layers: dict[str, Layer] = {}
    for name, tensor in tensors.items():
        if name in owners or name in with_parts or _are_codes(name, tensor, has_config):
            plain = plain_name(owners.get(name, name))
            layer = layers.setdefault(plain, {})
            part = _part_name(name, plain)
            if part in layer:  # two that would have one name must both be kept
                part = name
            layer[part] = name
    # Floats under the name of a weight that is also stored as codes must not be lost.
    for plain, layer in layers.items():
        if plain in tensors and plain not in layer.values():
            layer["weight"] = plain
    return layers


def _owners_of_parts(tensors: Mapping[str, Described], has_config: bool) -> dict[str, str]:
    """For each tensor that is a part of a weight, the tensor that it belongs to."""

    def dtype_of(name: str) -> DType | None:
        return tensors[name].dtype if name in tensors else None

    may_be_codes = {name for name in tensors if _may_be_codes(name, tensors)}
    owners: dict[str, str] = {}
    for name in tensors:
        possible = _possible_owners(name)
        owner = next(filter(may_be_codes.__contains__, possible), None)
        if owner is None and _is_stray_scale(name, dtype_of, has_config):
            owner = next(filter(tensors.__contains__, possible), name)
        if owner is not None:
            owners[name] = owner
    return owners


def plain_name(codes: str) -> str:
    """What the unquantised model calls the weight whose codes have this name."""
    if match := _IN_THE_PLACE_OF_A_WEIGHT.fullmatch(codes):
        return match[1] + "weight"
    if match := _BLOCKS.fullmatch(codes):
        return match[1]
    return codes


def possible_plain_names(name: str) -> set[str]:
    """The names under which a stored tensor may be shown, as itself or as part of a weight."""
    owners = [name, *_possible_owners(name)]
    return {name, *map(plain_name, owners), *fused_scales.possible_weights(name)}


def _possible_owners(name: str) -> list[str]:
    """The names of the codes that this may be a part of."""
    if scales.is_of_the_cache(name) or _IN_THE_PLACE_OF_A_WEIGHT.fullmatch(name):
        return []
    if match := _QUANT_STATE.fullmatch(name):
        return [match[1]]
    possible = scales.possible_weights(name)
    if match := _OTHER_PART.fullmatch(name):
        possible += [match[1] + codes for codes in ("weight", "qweight", "weight_packed")]
    return [owner for owner in possible if owner]


def _may_be_codes(name: str, tensors: Mapping[str, Described]) -> bool:
    tensor = tensors[name]
    if f"{name}.absmax" in tensors:  # bitsandbytes may keep its codes in a float dtype
        return True
    if tensor.dtype in scales.NOT_QUANTISED:
        return False
    is_named_so = name.rpartition(".")[2] in scales.CODES_OF_A_LAYER
    return is_named_so or len(tensor.shape) > 1 or _is_narrow_float(tensor.dtype)


def _are_codes(name: str, tensor: Described, has_config: bool) -> bool:
    """Whether it holds codes, though it has no scale. Masks and tables are integers too."""
    if _is_narrow_float(tensor.dtype):
        return True
    if tensor.dtype in scales.NOT_QUANTISED or len(tensor.shape) < 2:
        return False
    part = name.rpartition(".")[2]
    if has_config:
        return _LIKE_A_PART.search(part) is not None
    return part in ("weight", "qweight", "weight_packed", "quant_weight")


def _is_stray_scale(name: str, dtype_of: scales.DTypeOf, has_config: bool) -> bool:
    """Whether it is a quantiser's scale, though no codes are there for it."""
    if has_config and name.endswith(".act.scales"):  # AWQ's
        return True
    return scales.is_named_by_a_quantiser(name) and (has_config or scales.is_scale(name, dtype_of))


def _is_narrow_float(dtype: DType) -> bool:
    return dtype.startswith("F") and dtype not in CASTABLE


def _part_name(name: str, plain: str) -> str:
    """What a layer would call this part: `up_proj_scale` is the `weight_scale` of `up_proj`."""
    if not name.startswith(plain):
        return name.removeprefix(plain.removesuffix("weight"))
    suffix = name.removeprefix(plain)
    if suffix.startswith(("_weight_", "_input_", "_output_", "_activation_")):
        return suffix.removeprefix("_")
    return "weight" + suffix
