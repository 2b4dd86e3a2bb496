"""Which stored tensors are the scales of quantised weights, as far as names and dtypes tell."""

import functools
import re
from collections.abc import Callable

from tensorhaul._common.dtypes import CASTABLE, DType

DTypeOf = Callable[[str], DType | None]  # None for a name that is not there

# The last part of a name, in the layouts of FP8, GPTQ, AWQ, bitsandbytes, MLX, HQQ and quanto.
_MAYBE_A_SCALE = re.compile(
    r"(?i)(?:^|_)(?:scales?|absmax|quant_map|zeros?|zero_point|biases|shift|scb)(?:_|$)"
)
_SURELY_A_SCALE = re.compile(r"_?weight_(global_)?scale.*|.*_scale_inv|scale_weight")
_OF_BITSANDBYTES = re.compile(r"(nested_)?(absmax|quant_map)")
_WEIGHTS = (
    *("weight", "qweight", "weight_packed", "q_weight", "W_q", "_data", "_weight_qdata"),
    *("kernel", "k_proj.weight"),
)
NOT_QUANTISED = CASTABLE | {DType.BOOL, DType.C64, DType.I64}


def is_scale(name: str, dtype_of: DTypeOf) -> bool:
    part = name.rpartition(".")[2]
    if not _looks_like_scale(part):
        return False
    weights = set(map(dtype_of, possible_weights(name))) - {None}
    if weights - NOT_QUANTISED or _OF_BITSANDBYTES.fullmatch(part):
        return True
    # Its weight may lie in a file that is not at hand.
    return not weights and _SURELY_A_SCALE.fullmatch(part) is not None


def possible_weights(name: str) -> list[str]:
    """The names that its weight may have, if this is a scale's."""
    module, dot, part = name.rpartition(".")
    if not _looks_like_scale(part):
        return []
    # `up_proj` for `up_proj_scale_inv`, and `w2` for `w2_input_scale`.
    base = module + dot + _MAYBE_A_SCALE.split(part)[0].removesuffix("_input")
    siblings = (module + dot + weight for weight in _WEIGHTS)
    return [module, base, f"{base}_blocks", f"{base}_weight", *siblings]


@functools.lru_cache(maxsize=1024)
def _looks_like_scale(part: str) -> bool:
    return _MAYBE_A_SCALE.search(part) is not None
