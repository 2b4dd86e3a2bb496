"""NVIDIA's Model Optimizer. Its fused experts are stored as (experts, in, out), as in the model."""

import functools
from typing import Any, Literal

import numpy as np

from tensorhaul._common.expression import Expression
from tensorhaul._common.values.dtypes import DType
from tensorhaul._compute.arithmetic import Elementwise
from tensorhaul._compute.moves import swapped
from tensorhaul._compute.reshape import reshape
from tensorhaul._quantization import rounding
from tensorhaul._quantization.parts import FLOAT8, MisfitError, Parts
from tensorhaul._quantization.requantized import Requantized
from tensorhaul._quantization.rounding import E2M1, E4M3, Ranges, Scales
from tensorhaul._quantization.schemes.base import KV_CACHE_SCALES, Decoded, Scheme, Size, names
from tensorhaul._quantization.schemes.codes import e2m1_packed, e2m1_pairs, one_to_a_byte

_LEAST_E4M3 = np.float32(2.0**-9)


class ModelOpt(Scheme, frozen=True):
    # Its `config_groups` say again what `quant_algo` says.
    HARMLESS = Scheme.HARMLESS | names(
        "producer exclude_modules config_groups kv_cache_quantized_layers kv_cache_schema_version"
        " kv_cache_deployment_supported quant_library"
    )
    TRANSPOSES_CONV1D = True

    # None where only the KV cache is quantised.
    quant_algo: Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4"] | None = None
    group_size: Size | None = None
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: Any = None

    def decode(self, parts: Parts) -> Decoded:
        if self.quant_algo is None:
            raise MisfitError("the config has no quant_algo for weights")
        if self.quant_algo.startswith("FP8"):
            return Decoded("FP8", _fp8(parts))
        return Decoded("NVFP4", _nvfp4(parts, self.group_size or 16))

    def encode(self, weight: Requantized) -> dict[str, Expression]:
        if str(self.quant_algo).startswith("FP8"):
            return _as_fp8(weight)
        return _as_nvfp4(weight)

    @functools.cached_property
    def activation_scales(self) -> frozenset[str]:
        return names("input_scale")

    @functools.cached_property
    def runtime_scales(self) -> frozenset[str]:
        has_cache = self.kv_cache_quant_algo or self.kv_cache_scheme
        return KV_CACHE_SCALES if has_cache else frozenset()

    @functools.cached_property
    def cache_offsets(self) -> tuple[str, ...]:
        return ("k_proj.k_bias", "v_proj.v_bias") if self.runtime_scales else ()


def _fp8(parts: Parts) -> Expression:
    weight = parts.take("weight", FLOAT8)
    scale = parts.factor("weight_scale")
    if len(weight.shape) == 3 and len(scale.shape) == 2:  # one for each expert's each channel
        experts, rows, columns = weight.shape
        if rows == columns == scale.shape[1]:
            raise MisfitError("its experts are square, so its scales fit their rows and columns")
        if scale.shape == (experts, columns):
            scale = reshape(scale, (experts, 1, columns))
    return parts.scaled(one_to_a_byte(weight), [scale], None)


def _nvfp4(parts: Parts, group_size: int) -> Expression:
    weight = parts.take("weight", {DType.U8})
    factors = [parts.factor("weight_scale"), parts.single_factor("weight_scale_2")]
    scale = Elementwise(np.multiply, factors)
    if _is_packed_down_columns(weight, scale):
        return swapped(parts.scaled(e2m1_pairs(swapped(weight)), [swapped(scale)], (group_size,)))
    return parts.scaled(e2m1_pairs(weight), [scale], (group_size,))


def _is_packed_down_columns(codes: Expression, scale: Expression) -> bool:
    """Fused experts are, so that each column has scales of its own."""
    return len(codes.shape) == len(scale.shape) == 3 and codes.shape[1] != scale.shape[1]


def _as_fp8(weight: Requantized) -> dict[str, Expression]:
    kind = rounding.float_kind(weight.parts.take("weight").dtype)
    coded = weight.coded(kind, rounding.by_largest(kind, weight.parts.take("weight_scale").dtype))
    return {
        "weight": weight.as_part("weight", coded.codes),
        "weight_scale": weight.as_part("weight_scale", coded.scales),
    }


def _as_nvfp4(weight: Requantized) -> dict[str, Expression]:
    old_scales = weight.parts.take("weight_scale", {DType.F8_E4M3})
    both = np.float32(E2M1.highest * E4M3.highest)
    whole = weight.whole_factor("weight_scale_2", lambda largest: largest / both)

    def rule(ranges: Ranges) -> Scales:
        exact = ranges.largest / (np.float32(E2M1.highest) * ranges.whole)
        exact = np.where(exact == 0, np.float32(1), np.maximum(exact, _LEAST_E4M3))
        scales = rounding.as_stored(exact, DType.F8_E4M3)
        return Scales(stored=scales, steps=scales * ranges.whole)

    is_swapped = _is_packed_down_columns(weight.parts.take("weight"), old_scales)
    coded = weight.coded(E2M1, rule, is_swapped)
    codes = e2m1_packed(coded.codes)
    return {
        "weight": weight.as_part("weight", swapped(codes) if is_swapped else codes),
        "weight_scale": weight.as_part(
            "weight_scale", swapped(coded.scales) if is_swapped else coded.scales
        ),
        "weight_scale_2": whole,
    }
