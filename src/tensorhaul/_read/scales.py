"""Which stored tensors are the scales of quantised weights, as far as names and dtypes tell.

"Scale" stands for any part that says what a weight's codes mean: zero points and tables too.
"""

import functools
import re
from collections.abc import Callable

from tensorhaul._common.values.dtypes import CASTABLE, DType

DTypeOf = Callable[[str], DType | None]  # None for a name that is not there

NOT_QUANTISED = CASTABLE | {DType.BOOL, DType.C64, DType.I64}

# These patterns are for the last part of a name.
# Learnt parameters have such names too, so one of these is a scale only beside codes.
_MAYBE_A_SCALE = re.compile(
    r"(?i)scale|zero|absmax|amax|quant_map|codebook|(?:^|_)(?:biases|shift|offset|scb)(?:_|$)"
)
# Only quantisers give these names.
_SURELY_A_SCALE = re.compile(
    r".*_scale_inv|qscale_(weight|act)|qzeros|(nested_)?(absmax|quant_map)"
    r"|(.*_)?weight_(global_scale|scale_2|zero_point)"
)
# These may be a layer's own, but only if it has a weight of floats.
_LIKELY_A_SCALE = re.compile(r"(_|.*proj_|w\d+_)?weight_scale.*|scale_weight")
_OF_THE_CACHE = re.compile(r"(q|k|v|kv)_(scale|zero_point)")
# What follows the name of a weight that is no layer's `weight`, as in `up_proj_input_scale`.
_SUFFIX = re.compile(
    r"(?s)(.+?)_(?:(?:weight|input|output|activation)_)?(?:global_)?q?(?:scale|zero).*"
)
# What a layer's codes are called by FP8, GPTQ, AWQ, compressed-tensors, Paddle, HQQ and others.
CODES_OF_A_LAYER = (
    *("weight", "qweight", "weight_packed", "quant_weight", "q_weight", "W_q", "codes"),
    *("_data", "_weight_qdata", "kernel", "blocks"),
)


def is_scale(name: str, dtype_of: DTypeOf) -> bool:
    """Whether the values of a quantised tensor depend on this one."""
    module, dot, part = name.rpartition(".")
    if not _looks_like_scale(part):
        return False
    if _SURELY_A_SCALE.fullmatch(part):
        return True

    def has(sibling: str) -> bool:
        return dtype_of(module + dot + sibling) is not None

    weights = set(map(dtype_of, possible_weights(name))) - {None}
    if weights - NOT_QUANTISED:
        return True
    if _OF_THE_CACHE.fullmatch(part):
        # Attention may learn a scale for its queries and keys, but not for its values as well.
        return (has("k_scale") and has("v_scale")) or module.endswith(("k_proj", "v_proj"))
    if _LIKELY_A_SCALE.fullmatch(part):
        # Its weight lies in a file that is not at hand, or is rounded as the model runs.
        return not weights or has("weight_zero_point") or has("input_scale")
    return False


def possible_weights(name: str) -> list[str]:
    """The names that its weight may have, if this is a scale's. The likeliest come first."""
    module, dot, part = name.rpartition(".")
    if not _looks_like_scale(part):
        return []
    found = []
    if match := _SUFFIX.fullmatch(part):
        base = module + dot + match[1]
        found += [base, f"{base}_blocks", f"{base}_weight"]
    found.append(module)
    found += [module + dot + codes for codes in CODES_OF_A_LAYER]
    if _OF_THE_CACHE.fullmatch(part):
        found.append(f"{module}{dot}k_proj.weight")
    return found


def is_of_the_cache(name: str) -> bool:
    """Whether it is named like a scale of attention's keys, values or queries."""
    return _OF_THE_CACHE.fullmatch(name.rpartition(".")[2]) is not None


def is_named_by_a_quantiser(name: str) -> bool:
    """Whether it has a name that quantisers give scales, and that models seldom have."""
    part = name.rpartition(".")[2]
    return bool(_SURELY_A_SCALE.fullmatch(part) or _LIKELY_A_SCALE.fullmatch(part))


@functools.lru_cache(maxsize=1024)
def _looks_like_scale(part: str) -> bool:
    return _MAYBE_A_SCALE.search(part) is not None
