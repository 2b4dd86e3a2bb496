"""Intel's auto-round, which stores integers in GPTQ's or AWQ's packing, and FP8 in blocks."""

import functools
import re
from typing import Annotated, Literal

import msgspec

from tensorhaul._common.text.messages import quote
from tensorhaul._quantization.parts import MisfitError, Parts
from tensorhaul._quantization.schemes import awq, gptq
from tensorhaul._quantization.schemes.base import (
    Decoded,
    GroupSize,
    Scheme,
    Size,
    Understood,
    compiled,
    names,
)
from tensorhaul._quantization.schemes.fp8 import Fp8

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
    MAKER = "auto-round, which needs calibration data"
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


class _Fp8Override(Understood, frozen=True):
    """An entry of `extra_config`. With more than 8 bits, the layer is not quantised."""

    HARMLESS = _OF_ACTIVATIONS | {"act_bits"}

    bits: Literal[8, 16, 32] | None = None
    # msgspec 0.23 crashes on a union of a tuple with a bounded int, so these have no bounds.
    group_size: tuple[int, ...] | int | None = None
    sym: bool | None = None
    data_type: str | None = None


class AutoRoundFp8(Fp8, frozen=True):
    """Its own settings say again what `weight_block_size` says, and must agree with it."""

    HARMLESS = Fp8.HARMLESS | gptq.OF_THE_FAMILY | _Fp8Override.HARMLESS

    packing_format: Literal["auto_round:fp8"] | None = None
    bits: Literal[8] = 8
    group_size: tuple[Size, Size] | None = None
    sym: bool = True
    data_type: Literal["fp"] = "fp"
    extra_config: dict[str, _Fp8Override] | None = None

    def __post_init__(self) -> None:
        if not self.sym or self.group_size not in (None, self.weight_block_size):
            raise MisfitError("its sym and group_size do not describe its weight_block_size")
        for layer, own in (self.extra_config or {}).items():
            is_like_the_others = (
                own.group_size in (None, self.weight_block_size)
                and own.data_type in (None, self.data_type)
                and own.sym is not False
            )
            if own.bits in (None, 8) and not is_like_the_others:
                raise MisfitError(f"its extra_config gives {quote(layer)} a scheme of its own")
