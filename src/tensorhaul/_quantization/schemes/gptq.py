"""GPTQ: integers that are packed down the columns, with a scale and a zero point for each group."""

import enum
import functools
import re
from typing import Any, Literal

import numpy as np

from tensorhaul._common.expression import Expression, Values
from tensorhaul._compute.decoding import LookedUp, Observed, WordsPlus
from tensorhaul._compute.moves import swapped
from tensorhaul._quantization.parts import MisfitError, Parts
from tensorhaul._quantization.schemes.base import (
    Decoded,
    GroupSize,
    Scheme,
    Understood,
    compiled,
    names,
)
from tensorhaul._quantization.schemes.codes import COUNTING, WORDS, packed_integers, unpacked

_Bits = Literal[2, 3, 4, 8]
_Format = Literal["gptq", "gptq_v2"]

# What AutoGPTQ, Optimum and GPTQModel record of their search.
_OF_THE_SEARCH = names(
    "damp_percent damp_auto_increment act_group_aware true_sequential mse"
    " dataset tokenizer batch_size pad_token_id model_seqlen cache_block_outputs lm_head"
    " block_name_to_quantize modules_in_block_to_quantize module_name_preceding_first_block"
    " model_name_or_path model_file_base_name gptaq foem hessian fallback v2 v2_alpha"
)
_OF_KERNELS = names(
    "backend use_cuda_fp16 use_exllama disable_exllama exllama_config max_input_length"
)
# What auto-round records of its own, whichever method it names.
OF_AUTO_ROUND = names(
    "provider autoround_version amp iters lr minmax_lr nsamples seqlen train_bs scale_dtype"
    " enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input enable_alg_ext"
    " use_quant_input gradient_accumulate_steps low_gpu_mem_usage quant_block_list"
    " to_quant_block_names static_kv_granularity static_attention_granularity"
)
OF_THE_FAMILY = Scheme.HARMLESS | _OF_THE_SEARCH | _OF_KERNELS | OF_AUTO_ROUND
OF_THE_FAMILY |= names("method desc_act static_groups")


class Zeros(enum.Enum):
    """How zero points are stored."""

    AS_THEY_ARE = enum.auto()
    EACH_LESS_ONE = enum.auto()
    # One is taken from every field of a word at once, so that a 0 borrows from its neighbour.
    WORD_LESS_ONES = enum.auto()


class _Override(Understood, frozen=True):
    """An entry of GPTQModel's `dynamic`."""

    HARMLESS = _OF_THE_SEARCH

    bits: _Bits | Literal[16] | None = None
    group_size: GroupSize | None = None
    sym: bool | None = None
    desc_act: bool | None = None
    static_groups: bool | None = None
    pack_dtype: Literal["int32"] | None = None
    data_type: Literal["int", "float", "fp"] | None = None
    act_bits: Literal[16, 32] | None = None


class Gptq(Scheme, frozen=True):
    MAKER = "GPTQModel, since GPTQ needs calibration data"
    HARMLESS = OF_THE_FAMILY - names("desc_act static_groups")
    TRANSPOSES_CONV1D = True

    bits: _Bits
    group_size: GroupSize = 128
    sym: bool | None = None
    desc_act: bool | None = None
    static_groups: bool | None = None
    checkpoint_format: _Format | None = None
    format: _Format | None = None
    pack_dtype: Literal["int32"] | None = None
    data_type: Literal["int"] | None = None
    dynamic: dict[str, _Override] | None = None
    meta: dict[str, Any] | None = None

    def decode(self, parts: Parts) -> Decoded:
        own = self._override(parts.layer)
        bits = own.bits or self.bits
        if bits == 16:
            raise MisfitError("the config's dynamic says that it is not quantised")
        is_by_activation = self.desc_act if own.desc_act is None else own.desc_act
        return decode(
            parts,
            bits=bits,
            group_size=own.group_size or self.group_size,
            zeros=self._zeros(bits),
            is_symmetric=bool(self.sym if own.sym is None else own.sym),
            is_permuted=bool(is_by_activation and not (self.static_groups or own.static_groups)),
        )

    def _override(self, layer: str) -> _Override:
        """As in GPTQModel, any exclusion wins, and then the first pattern that matches."""
        for pattern, override in self._patterns:
            if pattern.match(layer):
                return override
        return _Override()

    @functools.cached_property
    def _patterns(self) -> list[tuple[re.Pattern[str], _Override]]:
        excluded = []
        included = []
        for key, override in (self.dynamic or {}).items():
            if key.startswith("-:"):
                excluded.append((compiled(key.removeprefix("-:")), _Override(bits=16)))
            else:
                included.append((compiled(key.removeprefix("+:")), override))
        return excluded + included

    def _zeros(self, bits: int) -> Zeros:
        if "gptq_v2" in (self.checkpoint_format, self.format):
            return Zeros.AS_THEY_ARE
        writer = re.search(r"gptqmodel:(\d{1,4})", str((self.meta or {}).get("quantizer")))
        if writer is None:
            return Zeros.EACH_LESS_ONE
        if bits != 3:
            return Zeros.WORD_LESS_ONES
        if int(writer[1]) < 7:
            raise MisfitError(
                "before version 7, GPTQModel may have stored zero points of 3 bits in a way of "
                "its own"
            )
        return Zeros.EACH_LESS_ONE


def decode(
    parts: Parts,
    *,
    bits: int,
    group_size: int,
    zeros: Zeros,
    is_symmetric: bool,
    is_permuted: bool = False,
) -> Decoded:
    """A weight in GPTQ's packing, whichever library wrote it."""
    words = swapped(parts.take("qweight", WORDS, rank=2))
    rows = words.shape[0]
    columns = words.shape[1] * 32 // bits
    points = _zero_points(parts, bits, rows, zeros)

    def check(values: Values) -> None:
        if is_symmetric and (values != 1 << bits - 1).any():
            parts.warn(
                "the config says that it is symmetric, but its zero points are not all "
                f"{1 << bits - 1}. It may name the wrong version of GPTQ's format, and then every "
                "value is a step off; compare the result with the original model"
            )
        elif zeros is not Zeros.AS_THEY_ARE and not values.all():
            parts.warn(
                "some of its zero points are ambiguous. GPTQ's first format stores each less one, "
                "and libraries differ in what a 0 does to the one beside it, so their groups may "
                "be wrong; compare the result with the original model"
            )

    factors = [group_scales(parts), swapped(Observed(points, check))]
    tile = (group_size if group_size > 0 else columns,)
    values = parts.scaled(
        packed_integers(words, bits, columns), factors, tile, index="g_idx", is_permuted=is_permuted
    )
    return Decoded(f"GPTQ-{bits}", values)


def _zero_points(parts: Parts, bits: int, rows: int, zeros: Zeros) -> Expression:
    """As float32, with a row for each group."""
    words = parts.take("qzeros", WORDS, rank=2)
    if zeros is Zeros.WORD_LESS_ONES:
        words = WordsPlus(words, sum(1 << shift for shift in range(0, 32, bits)))
    added = int(zeros is Zeros.EACH_LESS_ONE)
    return LookedUp(unpacked(words, bits, rows), np.mod(COUNTING + added, 1 << bits))


def group_scales(parts: Parts) -> Expression:
    """`scales`, which is stored with a row for each group, with a column for each."""
    parts.take("scales", rank=2)
    return swapped(parts.factor("scales"))
