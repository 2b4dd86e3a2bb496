"""Which tensors a `dtype=` applies to."""

from tensorhaul._common.text.messages import listing, printable, warn
from tensorhaul._common.text.patterns import Rule
from tensorhaul._common.values.dtypes import CASTABLE, DType
from tensorhaul._read.scales import DTypeOf, is_scale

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

    def result(self, name: str, stored: DType, dtype_of: DTypeOf, was_scale: bool = False) -> DType:
        """The dtype to give a tensor. `was_scale` is for one whose present name does not tell."""
        wanted = self.wanted(name) if self.wanted.is_set else None
        if wanted is None or wanted is stored:
            return stored
        if name in self.wanted.exact:
            return wanted if stored in CASTABLE else self._keep(name, stored, _CANNOT_CAST)
        if stored not in CASTABLE:
            return stored
        if was_scale or must_stay_exact(name, dtype_of):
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


def must_stay_exact(name: str, dtype_of: DTypeOf) -> bool:
    """Whether it is a scale, or a weight's packed bits, which bitsandbytes may keep as floats."""
    return is_scale(name, dtype_of) or dtype_of(f"{name}.absmax") is not None
