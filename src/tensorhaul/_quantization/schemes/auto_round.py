"""Intel's auto-round, which stores integers in GPTQ's or AWQ's packing."""

import functools
import re
from typing import Annotated, Literal

import msgspec

from tensorhaul._quantization.parts import MisfitError, Parts
from tensorhaul._quantization.schemes import awq, gptq
from tensorhaul._quantization.schemes.base import (
    Decoded,
    GroupSize,
    Scheme,
    Understood,
    compiled,
    names,
)

_Packing = Literal[
    "auto_round",
    "auto_round:gptqmodel",
    "auto_round:auto_gptq",
    "auto_round:gptq",
    "auto_round:auto_awq",
    "auto_round:awq",
]
_Bits = Annotated[int, msgspec.Meta(ge=2, le=32)]
# With fewer, it stores layers in other ways.
_ActivationBits = Literal[16, 32]
_OF_ACTIVATIONS = names("act_group_size act_sym act_data_type act_dynamic")
_LIKE_A_PATTERN = re.compile(r"[*+?^$|(\[\\]")


class _Override(Understood, frozen=True):
    """An entry of `extra_config`."""

    HARMLESS = _OF_ACTIVATIONS

    bits: _Bits | None = None
    group_size: GroupSize | None = None
    sym: bool | None = None
    data_type: str | None = None
    act_bits: _ActivationBits | None = None


class AutoRound(Scheme, frozen=True):
    HARMLESS = gptq.OF_THE_FAMILY | _OF_ACTIVATIONS
    TRANSPOSES_CONV1D = True

    packing_format: _Packing
    bits: _Bits
    group_size: GroupSize = 128
    sym: bool = True
    data_type: Literal["int", "int_sym", "int_asym"] = "int"
    act_bits: _ActivationBits | None = None
    extra_config: dict[str, _Override] | None = None

    def decode(self, parts: Parts) -> Decoded:
        own = self._override(parts.layer)
        bits = own.bits or self.bits
        group_size = own.group_size or self.group_size
        is_awq = self.packing_format.endswith("awq")
        is_integer = own.data_type in (None, "int", "int_sym", "int_asym")
        if bits > 8 or not is_integer or (is_awq and bits != 4):
            raise MisfitError(
                f"the config's {bits} bits and data_type for it are not read in the packing "
                f"{self.packing_format}"
            )
        if is_awq:
            return awq.decode(parts, group_size=group_size)
        is_first_format = self.packing_format.endswith("gptq")
        return gptq.decode(
            parts,
            bits=bits,
            group_size=group_size,
            zeros=gptq.Zeros.EACH_LESS_ONE if is_first_format else gptq.Zeros.AS_THEY_ARE,
            is_symmetric=self.sym if own.sym is None else own.sym,
        )

    def _override(self, layer: str) -> _Override:
        """A layer's own entry, or else that of the first pattern that is found in its name."""
        if own := (self.extra_config or {}).get(layer):
            return own
        for pattern, override in self._patterns:
            if override != _Override() and pattern.search(layer):
                return override
        return _Override()

    @functools.cached_property
    def _patterns(self) -> list[tuple[re.Pattern[str], _Override]]:
        entries = (self.extra_config or {}).items()
        return [(compiled(key), own) for key, own in entries if _LIKE_A_PATTERN.search(key)]
