"""What every scheme is, and how its settings are checked."""

import functools
import re
from collections.abc import Mapping
from typing import (
    Annotated,
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    TypeVar,
    get_args,
    get_origin,
    get_type_hints,
)

import msgspec

from tensorhaul._common.expression import Expression
from tensorhaul._common.text.messages import listing, printable, quote
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._quantization.parts import MisfitError, Parts
from tensorhaul._quantization.requantized import Requantized

Size = Annotated[int, msgspec.Meta(gt=0, lt=1 << 40)]
GroupSize = Annotated[int, msgspec.Meta(ge=-1, lt=1 << 40)]  # -1 stands for a whole row


def names(text: str) -> frozenset[str]:
    """The words of a text."""
    return frozenset(text.split())


class Understood(msgspec.Struct, frozen=True, dict=True):
    """Settings, whose fields are those that matter, with the values that are understood.

    Any other setting that is switched on is refused, unless `HARMLESS` lists it.
    """

    # Settings that say how the codes were chosen, or how to run them, but not what they stand for.
    HARMLESS: ClassVar[frozenset[str]] = frozenset()


class Decoded(NamedTuple):
    label: str  # what to call the scheme
    values: Expression  # in float32


class Scheme(Understood, frozen=True):
    """A way to store weights as codes."""

    # The tensors' dtypes show which layers are quantised, so no list of them matters.
    HARMLESS = names(
        "quant_method modules_to_not_convert modules_to_convert ignored_layers ignore dequantize"
    )
    # Whether its quantisers store GPT-2's Conv1D as they would a Linear, which is its transpose.
    TRANSPOSES_CONV1D: ClassVar[bool] = False
    MAKER: ClassVar[str] = "its own library"  # what to quantise with, if it has no `encode`

    def decode(self, parts: Parts) -> Decoded:
        """One weight's values. Raises `MisfitError` if its parts are not this scheme's."""
        raise NotImplementedError

    def encode(self, weight: Requantized) -> dict[str, Expression]:
        """New values for the parts that `decode` took. Raises `MisfitError` if it cannot."""
        raise MisfitError(f"its scheme is read, not written; use {self.MAKER}")

    def is_left_over(self, name: str, tensors: Mapping[str, StoredTensor]) -> bool:
        """Whether its maker kept this part beside a weight that it had decoded already."""
        return False

    @functools.cached_property
    def activation_scales(self) -> frozenset[str]:
        """The parts with which a layer of codes quantises its inputs or outputs as it runs."""
        return frozenset()

    @functools.cached_property
    def runtime_scales(self) -> frozenset[str]:
        """The last parts of the names of scales that belong to no weight, as the KV cache's."""
        return frozenset()

    @functools.cached_property
    def cache_offsets(self) -> tuple[str, ...]:
        """How the names end of what is taken from the KV cache's values, and added back."""
        return ()


KV_CACHE_SCALES = names("k_scale v_scale kv_scale k_zero_point v_zero_point")

_Kind = TypeVar("_Kind", bound=Understood)


def parse(settings: dict[str, Any], kind: type[_Kind]) -> _Kind:
    """Raises `MisfitError` for an unknown setting, or an unknown value of a known one."""
    try:
        parsed = msgspec.convert(settings, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise MisfitError(_in_plain_words(str(error), kind)) from None
    if unknown := _unknown_keys(settings, parsed):
        raise MisfitError(f"it is not known what {listing(unknown)} would change")
    return parsed


def _in_plain_words(complaint: str, kind: type[Understood]) -> str:
    """What msgspec says of a setting, for someone who knows only the config."""
    fault, _, place = complaint.partition(" - at `$.")
    setting = place.removesuffix("`")
    value = fault.removeprefix("Invalid enum value ")
    if value != fault:
        text = f"its {setting} is {value[:100]}"
        if known := _values_of(setting, kind):
            text += f", and those that are read are {', '.join(known)}"
    else:
        detail = fault.replace("`", "").replace("Object missing required field", "it has no")
        text = detail[:1].lower() + detail[1:]
        if setting:
            text = f"its {setting} is not understood ({text})"
    return printable(text[:300])


def _values_of(setting: str, kind: type[Understood]) -> list[str]:
    """The values that a setting's annotation lists."""
    annotation = get_type_hints(kind).get(setting)
    choices = [annotation, *get_args(annotation)]
    literals = [choice for choice in choices if get_origin(choice) is Literal]
    return [str(value) for literal in literals for value in get_args(literal)]


def _unknown_keys(given: Any, parsed: object) -> list[str]:
    """The settings that are switched on and not listed, at any depth."""
    unknown = []
    if isinstance(parsed, Understood):
        for key, value in given.items():
            if key in parsed.__struct_fields__:
                unknown += _unknown_keys(value, getattr(parsed, key))
            elif value and key not in parsed.HARMLESS:
                unknown.append(key)
    elif isinstance(parsed, dict):
        for key, value in parsed.items():
            if isinstance(value, Understood):
                unknown += _unknown_keys(given[key], value)
    return unknown


def compiled(pattern: str) -> re.Pattern[str]:
    """A config's regular expression for the names of layers."""
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError):
        raise MisfitError(f"the config's {quote(pattern)} is not a valid pattern") from None
