"""8-bit floats with a scale for each block, row or tensor."""

import functools
from typing import Any, Literal

import numpy as np

from tensorhaul._common.expression import Expression
from tensorhaul._common.values.dtypes import DType
from tensorhaul._compute.moves import swapped
from tensorhaul._kernels.encoding import CodeKind
from tensorhaul._quantization import rounding
from tensorhaul._quantization.parts import FLOAT8, Parts
from tensorhaul._quantization.requantized import Requantized
from tensorhaul._quantization.rounding import E2M1, Ranges, Rule, Scales
from tensorhaul._quantization.schemes.base import KV_CACHE_SCALES, Decoded, Scheme, Size, names
from tensorhaul._quantization.schemes.codes import e2m1_packed, e2m1_pairs, one_to_a_byte

# Each is multiplied by, whatever its name says. The last two are Mistral's and DeepSeek's.
_SCALES = ("weight_scale", "weight_scale_inv", "qscale_weight", "scale")


class Fp8(Scheme, frozen=True):
    HARMLESS = Scheme.HARMLESS | names(
        "activation_scheme activation_scale_ub fmt expert_dtype weight_per_tensor"
        " act_per_tensor provider autoround_version is_checkpoint_fp8_serialized"
    )

    weight_block_size: tuple[Size, Size] | None = None
    kv_cache_scheme: str | dict[str, Any] | None = None
    scale_fmt: Any = None  # "ue8m0" if the scales are powers of two, whatever their dtype

    def decode(self, parts: Parts) -> Decoded:
        weight = parts.take("weight", FLOAT8 | {DType.I8})
        part = next(filter(parts.__contains__, _SCALES), "weight_scale_inv")
        if weight.dtype is DType.I8:
            # DeepSeek-V4's experts. Only their scales tell them from 8-bit integers.
            parts.take(part, {DType.F8_E8M0, DType.U8}, rank=len(weight.shape))
            return Decoded("MXFP4", parts.scaled(e2m1_pairs(weight), [parts.factor(part)], (32,)))
        scales = self._along_its_axes(parts.factor(part), parts.layer)
        return Decoded("FP8", parts.scaled(one_to_a_byte(weight), [scales], self.weight_block_size))

    def _along_its_axes(self, scales: Expression, layer: str) -> Expression:
        return scales

    def encode(self, weight: Requantized) -> dict[str, Expression]:
        return _encoded(weight, has_powers=self.scale_fmt == "ue8m0")

    @functools.cached_property
    def activation_scales(self) -> frozenset[str]:
        of_inputs = names("input_scale input_scale_ub activation_scale act_scale qscale_act")
        # AutoFP8 keeps the cache's scales with the projections that fill it.
        return of_inputs | {"output_scale"} if self.kv_cache_scheme else of_inputs

    @functools.cached_property
    def runtime_scales(self) -> frozenset[str]:
        return KV_CACHE_SCALES if self.kv_cache_scheme else frozenset()


class Fbgemm(Fp8, frozen=True):
    def _along_its_axes(self, scales: Expression, layer: str) -> Expression:
        """Llama 4's stack of down projections is (in, out), and its scales are (out, 1)."""
        is_stack = layer.endswith("experts.down_proj") and len(scales.shape) == 3
        return swapped(scales) if is_stack and scales.shape[2] == 1 else scales


class Mistral(Scheme, frozen=True):
    """The `quantization` of Mistral's params.json."""

    HARMLESS = Scheme.HARMLESS | names("qscheme_act qdynamic_act quantize_kv_a")

    qformat_weight: Literal["fp8_e4m3"]
    qscheme_weight: Literal["TENSOR", "BLOCK"] | None = None
    block_size_out: Size = 128
    block_size_in: Size = 128
    use_ue8m0_for_qscales: Any = None

    def decode(self, parts: Parts) -> Decoded:
        weight = parts.take("weight", {DType.F8_E4M3})
        has_blocks = self.qscheme_weight == "BLOCK"
        tile = (self.block_size_out, self.block_size_in) if has_blocks else None
        part = next(filter(parts.__contains__, _SCALES), "qscale_weight")
        return Decoded("FP8", parts.scaled(one_to_a_byte(weight), [parts.factor(part)], tile))

    def encode(self, weight: Requantized) -> dict[str, Expression]:
        return _encoded(weight, has_powers=bool(self.use_ue8m0_for_qscales))

    @functools.cached_property
    def activation_scales(self) -> frozenset[str]:
        return names("qscale_act")

    @functools.cached_property
    def runtime_scales(self) -> frozenset[str]:
        return names("qscale_act")  # as in `k_fake_quantizer.qscale_act`


def _encoded(weight: Requantized, has_powers: bool) -> dict[str, Expression]:
    parts = weight.parts
    part = next(filter(parts.__contains__, _SCALES))
    dtype = parts.take(part).dtype
    is_packed = parts.take("weight").dtype is DType.I8
    kind = E2M1 if is_packed else rounding.float_kind(parts.take("weight").dtype)
    if has_powers or dtype in rounding.POWERS_OF_TWO:
        rule = rounding.by_next_power(kind, if_zero=1)
    elif part == "weight_scale_inv" and dtype is DType.F32:
        rule = _as_transformers(kind)
    else:
        rule = rounding.by_largest(kind, dtype)
    coded = weight.coded(kind, rule)
    codes = e2m1_packed(coded.codes) if is_packed else coded.codes
    return {"weight": weight.as_part("weight", codes), part: weight.as_part(part, coded.scales)}


def _as_transformers(kind: CodeKind) -> Rule:
    """It multiplies the values, and stores the inverse."""

    def rule(ranges: Ranges) -> Scales:
        largest = ranges.largest
        multipliers = np.where(largest == 0, np.float32(1), rounding.over(kind.highest, largest))
        scales = np.float32(1) / multipliers
        return Scales(stored=scales, steps=scales, multipliers=multipliers)

    return rule
