"""8-bit floats with a scale for each block, row or tensor."""

import functools
from typing import Any, Literal

from tensorhaul._common.values.dtypes import DType
from tensorhaul._quantization.parts import FLOAT8, Parts
from tensorhaul._quantization.schemes.base import KV_CACHE_SCALES, Decoded, Scheme, Size, names
from tensorhaul._quantization.schemes.codes import e2m1_pairs, one_to_a_byte

# Each is multiplied by, whatever its name says. The last two are Mistral's and DeepSeek's.
_SCALES = ("weight_scale", "weight_scale_inv", "qscale_weight", "scale")


class Fp8(Scheme, frozen=True):
    HARMLESS = Scheme.HARMLESS | names(
        "activation_scheme activation_scale_ub fmt scale_fmt expert_dtype weight_per_tensor"
        " act_per_tensor provider autoround_version is_checkpoint_fp8_serialized"
    )

    weight_block_size: tuple[Size, Size] | None = None
    kv_cache_scheme: str | dict[str, Any] | None = None

    def decode(self, parts: Parts) -> Decoded:
        weight = parts.take("weight", FLOAT8 | {DType.I8})
        part = next(filter(parts.__contains__, _SCALES), "weight_scale_inv")
        if weight.dtype is DType.I8:
            # DeepSeek-V4's experts. Only their scales tell them from 8-bit integers.
            parts.take(part, {DType.F8_E8M0, DType.U8}, rank=len(weight.shape))
            return Decoded("MXFP4", parts.scaled(e2m1_pairs(weight), [parts.factor(part)], (32,)))
        values = parts.scaled(one_to_a_byte(weight), [parts.factor(part)], self.weight_block_size)
        return Decoded("FP8", values)

    @functools.cached_property
    def activation_scales(self) -> frozenset[str]:
        of_inputs = names("input_scale input_scale_ub activation_scale act_scale qscale_act")
        # AutoFP8 keeps the cache's scales with the projections that fill it.
        return of_inputs | {"output_scale"} if self.kv_cache_scheme else of_inputs

    @functools.cached_property
    def runtime_scales(self) -> frozenset[str]:
        return KV_CACHE_SCALES if self.kv_cache_scheme else frozenset()


class Mistral(Scheme, frozen=True):
    """The `quantization` of Mistral's params.json."""

    HARMLESS = Scheme.HARMLESS | names(
        "qscheme_act qdynamic_act use_ue8m0_for_qscales quantize_kv_a"
    )

    qformat_weight: Literal["fp8_e4m3"]
    qscheme_weight: Literal["TENSOR", "BLOCK"] | None = None
    block_size_out: Size = 128
    block_size_in: Size = 128

    def decode(self, parts: Parts) -> Decoded:
        weight = parts.take("weight", {DType.F8_E4M3})
        has_blocks = self.qscheme_weight == "BLOCK"
        tile = (self.block_size_out, self.block_size_in) if has_blocks else None
        part = next(filter(parts.__contains__, _SCALES), "qscale_weight")
        return Decoded("FP8", parts.scaled(one_to_a_byte(weight), [parts.factor(part)], tile))

    @functools.cached_property
    def activation_scales(self) -> frozenset[str]:
        return names("qscale_act")

    @functools.cached_property
    def runtime_scales(self) -> frozenset[str]:
        return names("qscale_act")  # as in `k_fake_quantizer.qscale_act`
