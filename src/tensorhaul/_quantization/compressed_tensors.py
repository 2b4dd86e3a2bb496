"""compressed-tensors, in which each group of layers has settings of its own."""

import re
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from tensorhaul._common.dtypes import DType
from tensorhaul._common.expression import Expression
from tensorhaul._common.messages import quote
from tensorhaul._compute.arithmetic import converted
from tensorhaul._compute.decoding import LookedUp
from tensorhaul._compute.moves import Transposed
from tensorhaul._quantization.parts import FLOAT8, MisfitError, Parts, as_codes, as_e2m1, doubled
from tensorhaul._quantization.schemes import (
    Decoded,
    Scheme,
    Size,
    integer_codes,
    unpacked,
    with_global,
)

_Format = Literal[
    "dense",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "mixed-precision",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
]


class _Weights(msgspec.Struct, frozen=True):
    num_bits: Annotated[int, msgspec.Meta(ge=1, le=8)] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"] | None = None
    group_size: Size | Literal[-1] | None = None
    block_structure: tuple[Size, Size] | None = None
    sub_block_structure: None = None


class _Group(msgspec.Struct):
    targets: list[str]
    weights: _Weights | None = None
    format: _Format | None = None


class _Sparsity(msgspec.Struct):
    format: Literal["dense"] = "dense"


class CompressedTensors(Scheme):
    config_groups: dict[str, _Group] = {}  # noqa: RUF012
    format: _Format = "dense"
    sparsity_config: _Sparsity | None = None
    # Rotations that the model applies as it runs.
    transform_config: Annotated[dict[str, Any], msgspec.Meta(max_length=0)] | None = None

    def decode(self, parts: Parts) -> Decoded:
        """A target may be a class, which no file tells; then the tensors have to decide."""
        fitting, misfit = [], MisfitError("no group of the config's has it as a target")
        for weights in self._candidates(parts.layer):
            try:
                fitting.append(_decode(parts, weights))
            except MisfitError as error:
                misfit = error
        if len(fitting) > 1:
            raise MisfitError(f"its {parts.found()} fit several of the config's groups")
        if not fitting:
            raise misfit
        return fitting[0]

    def _candidates(self, layer: str) -> set[_Weights]:
        groups = [group for group in self.config_groups.values() if group.weights]
        for is_target in (layer.__eq__, lambda t: _matches(t, layer), str.isidentifier):
            if found := {g.weights for g in groups if g.weights and any(map(is_target, g.targets))}:
                return found
        return set()


def _matches(target: str, layer: str) -> bool:
    try:
        return target.startswith("re:") and re.match(target[3:], layer) is not None
    except re.error:
        raise MisfitError(f"the config's target {quote(target)} is not a valid pattern") from None


def _decode(parts: Parts, weights: _Weights) -> Decoded:
    bits, is_float = weights.num_bits, weights.type == "float"
    size = weights.group_size or 0
    tile = weights.block_structure if weights.strategy == "block" else (size,) if size > 0 else None
    scheme, factors = f"{'FP' if is_float else 'INT'}{bits}", [parts.factor("weight_scale")]
    if "weight_packed" not in parts:
        weight = parts.take("weight", FLOAT8 if is_float else {DType.I8})
        shape, codes = weight.shape, as_codes(weight)
    elif is_float and bits == 4:
        packed = parts.take("weight_packed", {DType.U8})
        scheme, shape, codes = "MXFP4", doubled(packed.shape), as_e2m1(packed)
        if weights.strategy == "tensor_group":
            scheme, factors = "NVFP4", [with_global(parts, np.divide, "weight_global_scale")]
    else:
        words = parts.take("weight_packed", {DType.I32})
        shape = tuple(parts.read("weight_shape", {DType.I32, DType.I64}).tolist())
        if is_float or not words.shape or shape[:-1] != words.shape[:-1] or not shape:
            raise parts.misfit()
        codes = integer_codes(words, bits, shape[-1], 1 << bits - 1)
    if not weights.symmetric or "weight_zero_point" in parts:
        factors.append(_zeros(parts, bits, factors[0]))
    return scheme, parts.scaled(shape, codes, factors, tile, "weight_g_idx")


def _zeros(parts: Parts, bits: int, scales: Expression) -> Expression:
    zeros = parts.take("weight_zero_point", FLOAT8 | {DType.I8, DType.I32})
    if zeros.dtype is not DType.I32:
        return converted(zeros, DType.F32)
    if not len(zeros.shape) == len(scales.shape) == 2:
        raise parts.misfit()
    codes = unpacked(Transposed(zeros, (1, 0)), bits, scales.shape[0])  # packed down its columns
    return LookedUp(codes, np.arange(256) - (1 << bits - 1))
