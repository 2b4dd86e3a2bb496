"""NVIDIA's Model Optimizer. Its fused experts are stored as (experts, in, out), as in the model."""

import functools
from typing import Any, Literal

import numpy as np

from tensorhaul._common.expression import Expression
from tensorhaul._common.values.dtypes import DType
from tensorhaul._compute.arithmetic import Elementwise
from tensorhaul._compute.reshape import reshape
from tensorhaul._quantization.parts import FLOAT8, MisfitError, Parts
from tensorhaul._quantization.schemes.base import KV_CACHE_SCALES, Decoded, Scheme, Size, names
from tensorhaul._quantization.schemes.codes import e2m1_pairs, one_to_a_byte, swapped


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
    # Fused experts are packed down their columns, so that each column has scales of its own.
    if len(weight.shape) == len(scale.shape) == 3 and weight.shape[1] != scale.shape[1]:
        return swapped(parts.scaled(e2m1_pairs(swapped(weight)), [swapped(scale)], (group_size,)))
    return parts.scaled(e2m1_pairs(weight), [scale], (group_size,))
