"""Which tensors a `dtype=` applies to."""

import functools
import re
from collections.abc import Callable

from tensorhaul._common.dtypes import CASTABLE, DType
from tensorhaul._common.messages import listing, printable, warn
from tensorhaul._common.patterns import Rule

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

_SCALES_KEPT = (
    "the cast leaves {} unchanged, since quantised weights depend on the exact values of their "
    "scales; to cast one all the same, give its exact name as a key of dtype"
)
_CANNOT_CAST = (
    "dtype names {}, but only float64, float32, float16 and bfloat16 tensors are cast, so these "
    "stay as they are; convert them in their framework"
)


class CastRule:
    """Rounding a scale would change every value of its weight, so scales are left as they are."""

    def __init__(self, wanted: Rule[DType | None]) -> None:
        self.wanted = wanted
        # By the warning: the names that it is due for, or None once it has been given.
        self._due: dict[str, dict[str, None] | None] = {}

    def result(self, name: str, stored: DType, dtype_of: DTypeOf) -> DType:
        wanted = self.wanted(name) if self.wanted.is_set else None
        if wanted is None or wanted is stored:
            return stored
        if name in self.wanted.exact:
            return wanted if stored in CASTABLE else self._keep(name, stored, _CANNOT_CAST)
        if stored not in CASTABLE:
            return stored
        # bitsandbytes may keep a weight's packed bits in a float dtype.
        if is_scale(name, dtype_of) or dtype_of(f"{name}.absmax") is not None:
            return self._keep(name, stored, _SCALES_KEPT)
        return wanted

    def _keep(self, name: str, stored: DType, warning: str) -> DType:
        if (names := self._due.setdefault(warning, {})) is not None:
            names[name] = None
        return stored

    def report(self, source: str) -> None:
        """Give each warning once."""
        for warning, names in list(self._due.items()):
            if names is not None:
                self._due[warning] = None
                warn(f"{printable(source)}: {warning.format(listing(list(names)))}")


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
