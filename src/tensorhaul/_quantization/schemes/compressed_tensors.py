"""compressed-tensors, in which each group of layers has settings of its own."""

import functools
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np

from tensorhaul._common.expression import Expression
from tensorhaul._common.text.messages import quote
from tensorhaul._common.values.dtypes import CASTABLE, DType
from tensorhaul._common.values.tensors import Shape
from tensorhaul._compute.arithmetic import Elementwise, converted
from tensorhaul._compute.decoding import LookedUp
from tensorhaul._compute.encoding import Mapped, Packed
from tensorhaul._compute.moves import swapped
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._kernels.encoding import CodeKind
from tensorhaul._quantization import rounding
from tensorhaul._quantization.parts import FLOAT8, Codes, MisfitError, Parts
from tensorhaul._quantization.requantized import Requantized
from tensorhaul._quantization.rounding import E2M1, E4M3, Ranges, Rule, Scales
from tensorhaul._quantization.schemes.base import (
    KV_CACHE_SCALES,
    Decoded,
    Scheme,
    Size,
    Understood,
    compiled,
    names,
)
from tensorhaul._quantization.schemes.codes import (
    COUNTING,
    e2m1_pairs,
    one_to_a_byte,
    packed_integers,
    unpacked,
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
# The scale of a tile that is all zeros.
_EPSILONS = {DType.F32: 2.0**-23, DType.F16: 2.0**-10, DType.BF16: 2.0**-7, DType.F8_E4M3: 2.0**-3}
_OF_WEIGHTS = names("weight_scale weight_global_scale weight_zero_point weight_shape weight_g_idx")
_OF_INPUTS = names("input_scale input_zero_point input_global_scale")
_OF_OUTPUTS = names("output_scale output_zero_point output_global_scale")
_OF_ATTENTION = KV_CACHE_SCALES | names("q_scale q_zero_point")


class _Weights(Understood, frozen=True):
    # The tensors show their own dtypes.
    HARMLESS = names("observer observer_kwargs scale_dtype zp_dtype")

    num_bits: Annotated[int, msgspec.Meta(ge=1, le=8)] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    actorder: Literal["group", "dynamic", "weight", "static"] | bool | None = None
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"] | None = None
    group_size: Size | Literal[-1] | None = None
    block_structure: tuple[Size, Size] | None = None

    def is_microscaled(self) -> bool:
        return self.type == "float" and self.strategy == "group" and self.group_size == 32

    def tile(self) -> Shape | None:
        """What one scale covers, unless that is a row or the whole tensor."""
        if self.strategy == "block":
            return self.block_structure
        if self.group_size is not None and self.group_size > 0:
            return (self.group_size,)
        return None


class _Group(Understood, frozen=True):
    targets: list[str]
    weights: _Weights | None = None
    input_activations: dict[str, Any] | None = None
    output_activations: dict[str, Any] | None = None
    format: _Format | None = None


class _Sparsity(Understood, frozen=True):
    HARMLESS = names("global_sparsity targets ignore registry_requires_subclass")

    format: Literal["dense"] = "dense"
    sparsity_structure: str | None = None


class _Targets(NamedTuple):
    """The weights' settings, by the kind of target that they have."""

    names: dict[str, set[_Weights]]
    patterns: list[tuple[re.Pattern[str], _Weights]]
    classes: set[_Weights]


class CompressedTensors(Scheme, frozen=True):
    HARMLESS = Scheme.HARMLESS | names(
        "version global_compression_ratio run_compressed use_optimized_inference provider"
    )

    config_groups: dict[str, _Group] | None = None
    format: _Format = "dense"
    kv_cache_scheme: dict[str, Any] | None = None
    sparsity_config: _Sparsity | None = None
    quantization_status: Any = None

    def decode(self, parts: Parts) -> Decoded:
        return self._fitting(parts)[1]

    def encode(self, weight: Requantized) -> dict[str, Expression]:
        structure = self.sparsity_config and self.sparsity_config.sparsity_structure
        if structure not in (None, "unstructured", "0:0"):
            raise MisfitError(
                f"servers rely on its {quote(structure)} sparsity; use llm-compressor"
            )
        weights, _ = self._fitting(weight.parts)
        _decode(weight.parts, weights)  # the parts remember the tile of the last that was tried
        return _encode(weight, weights)

    def is_left_over(self, name: str, tensors: Mapping[str, StoredTensor]) -> bool:
        """transformers decodes a model to train it, and saves the floats with their old scales."""
        if self.quantization_status != "decompressed":
            return False
        layer, _, part = name.rpartition(".")
        weight = tensors.get(f"{layer}.weight")
        is_plain = weight is not None and weight.dtype in CASTABLE
        return is_plain and (part in _OF_WEIGHTS or part in self.activation_scales)

    def _fitting(self, parts: Parts) -> tuple[_Weights, Decoded]:
        """A target may be a class, which no file tells; then the tensors have to decide."""
        fitting = []
        misfit = MisfitError("no group of the config's has it as a target")
        for weights in self._candidates(parts.layer):
            try:
                fitting.append((weights, _decode(parts, weights)))
            except MisfitError as error:
                misfit = error
        if len(fitting) > 1:
            raise MisfitError(f"its {parts.found()} fit several of the config's groups")
        if not fitting:
            raise misfit
        return fitting[0]

    @functools.cached_property
    def activation_scales(self) -> frozenset[str]:
        found = frozenset[str]()
        if any(group.input_activations for group in self._groups):
            found |= _OF_INPUTS
        # Early versions kept the cache's scales with the projections that fill it.
        if self.kv_cache_scheme or any(group.output_activations for group in self._groups):
            found |= _OF_OUTPUTS
        return found

    @functools.cached_property
    def runtime_scales(self) -> frozenset[str]:
        found = KV_CACHE_SCALES if self.kv_cache_scheme else frozenset()
        if any(group.weights is None for group in self._groups):
            found |= _OF_ATTENTION | self.activation_scales
        return found

    @property
    def _groups(self) -> list[_Group]:
        return list((self.config_groups or {}).values())

    def _candidates(self, layer: str) -> set[_Weights]:
        """A name wins over a pattern, and that over a class.

        Patterns are for the names in memory, so a stored name may match none of them.
        """
        targets = self._targets
        if layer in targets.names:
            return targets.names[layer]
        matching = {weights for pattern, weights in targets.patterns if pattern.match(layer)}
        return matching or targets.classes or {weights for _, weights in targets.patterns}

    @functools.cached_property
    def _targets(self) -> _Targets:
        found = _Targets(names={}, patterns=[], classes=set())
        for group in self._groups:
            if group.weights is None:
                continue
            for target in group.targets:
                found.names.setdefault(target, set()).add(group.weights)
                if target.startswith("re:"):
                    found.patterns.append((compiled(target.removeprefix("re:")), group.weights))
                elif target.isidentifier():
                    found.classes.add(group.weights)
        return found


def _decode(parts: Parts, weights: _Weights) -> Decoded:
    bits = weights.num_bits
    is_float = weights.type == "float"
    label = f"FP{bits}" if is_float else f"INT{bits}"
    # Only the MX formats store exponents. Elsewhere a scale of bytes would be a rounded number.
    if not weights.is_microscaled():
        parts.take("weight_scale", CASTABLE | FLOAT8)
    scale = parts.factor("weight_scale")
    if "weight_packed" not in parts:
        codes = one_to_a_byte(parts.take("weight", FLOAT8 if is_float else {DType.I8}))
    elif not is_float:
        codes = _integers(parts, bits)
    elif bits == 4:
        codes = e2m1_pairs(parts.take("weight_packed", {DType.U8}))
        label = "MXFP4"
        if weights.strategy == "tensor_group":
            label = "NVFP4"
            scale = Elementwise(np.divide, [scale, parts.single_factor("weight_global_scale")])
    else:
        raise parts.misfit()
    factors = [scale]
    if not weights.symmetric or "weight_zero_point" in parts:
        factors.append(_zeros(parts, bits, scale))
    is_permuted = weights.actorder in ("group", "dynamic", True)
    values = parts.scaled(codes, factors, weights.tile(), "weight_g_idx", is_permuted)
    return Decoded(label, values)


def _integers(parts: Parts, bits: int) -> Codes:
    words = parts.take("weight_packed", {DType.I32})
    shape = tuple(parts.read("weight_shape", {DType.I32, DType.I64}).tolist())
    if not words.shape or shape[:-1] != words.shape[:-1]:
        raise parts.misfit()
    return packed_integers(words, bits, shape[-1], bias=1 << bits - 1)


def _zeros(parts: Parts, bits: int, scales: Expression) -> Expression:
    zeros = parts.take("weight_zero_point", FLOAT8 | {DType.I8, DType.I32})
    if zeros.dtype is not DType.I32:
        return converted(zeros, DType.F32)
    if not len(zeros.shape) == len(scales.shape) == 2:
        raise parts.misfit()
    codes = swapped(unpacked(swapped(zeros), bits, scales.shape[0]))  # packed down its columns
    return LookedUp(codes, COUNTING - (1 << bits - 1))


def _encode(weight: Requantized, weights: _Weights) -> dict[str, Expression]:
    parts = weight.parts
    bits = weights.num_bits
    is_packed = "weight_packed" in parts
    part = "weight_packed" if is_packed else "weight"
    if weights.type == "int":
        kind = rounding.integer_kind(bits, is_packed)
    elif weights.symmetric:
        kind = E2M1 if is_packed else rounding.float_kind(parts.take(part).dtype)
    else:
        raise MisfitError("floats with zero points are read, not written; use llm-compressor")

    whole = {}
    if is_packed and kind is E2M1 and weights.strategy == "tensor_group":
        both = E2M1.highest * E4M3.highest
        whole["weight_global_scale"] = weight.whole_factor(
            "weight_global_scale",
            lambda largest: np.float32(rounding.over(both, np.array(largest))),
        )
    dtype = parts.take("weight_scale").dtype
    if dtype in rounding.POWERS_OF_TWO:
        rule = _microscaling(kind)
    else:
        rule = _affine(kind, dtype, weights.symmetric, "weight_zero_point" in parts)
    coded = weight.coded(kind, rule)
    codes = Packed(coded.codes, bits, parts.take(part).dtype) if is_packed else coded.codes
    new = {part: weight.as_part(part, codes)}
    new["weight_scale"] = weight.as_part("weight_scale", coded.scales)
    if "weight_zero_point" in parts:
        zeros = coded.zeros
        if parts.take("weight_zero_point").dtype is DType.I32:
            fields = Mapped(zeros, DType.U8, lambda z: (z + (1 << bits - 1)).astype(np.uint8))
            zeros = swapped(Packed(swapped(fields), bits, DType.I32))
        new["weight_zero_point"] = weight.as_part("weight_zero_point", zeros)
    return new | whole


def _affine(kind: CodeKind, dtype: DType, is_symmetric: bool, has_zeros: bool) -> Rule:
    """The codes' whole range covers the values', so the highest integer is half a step short."""
    lowest = np.float32(-kind.highest if kind.fraction_bits else -kind.highest - 1)
    span = np.float32(kind.highest) - lowest
    if_zero = _EPSILONS.get(dtype, 1)

    def rule(ranges: Ranges) -> Scales:
        reach = 2 * ranges.largest if is_symmetric else ranges.highs - ranges.lows
        exact = reach / span
        scales = rounding.as_stored(ranges.whole * exact, dtype, if_zero)
        zeros = np.zeros_like(scales) if has_zeros else None
        if not is_symmetric:
            nearest = np.rint(np.clip(lowest - ranges.lows / scales, lowest, kind.highest))
            zeros = np.where(exact == 0, np.float32(0), nearest)
        return Scales(stored=scales, steps=scales / ranges.whole, zeros=zeros)

    return rule


def _microscaling(kind: CodeKind) -> Rule:
    """The largest value's power of two, or the next if it is within an eighth of that."""
    highest_exponent = int(np.log2(kind.highest))

    def rule(ranges: Ranges) -> Scales:
        exponents = (ranges.largest.view(np.int32) + (1 << 21) >> 23) - 127
        scales = np.ldexp(np.float32(1), np.maximum(exponents - highest_exponent, -127))
        return Scales(stored=scales, steps=scales, zeros=np.zeros_like(scales))

    return rule
