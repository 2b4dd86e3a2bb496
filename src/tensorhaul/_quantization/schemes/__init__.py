"""The schemes of quantised safetensors, by the config's `quant_method`."""

from tensorhaul._common.text.messages import quote
from tensorhaul._quantization.config import Settings
from tensorhaul._quantization.parts import MisfitError, Parts
from tensorhaul._quantization.schemes.auto_round import AutoRound, AutoRoundFp8
from tensorhaul._quantization.schemes.awq import Awq
from tensorhaul._quantization.schemes.base import Scheme, parse
from tensorhaul._quantization.schemes.bitsandbytes import Bitsandbytes
from tensorhaul._quantization.schemes.compressed_tensors import CompressedTensors
from tensorhaul._quantization.schemes.fp8 import Fbgemm, Fp8, Mistral
from tensorhaul._quantization.schemes.gptq import Gptq
from tensorhaul._quantization.schemes.modelopt import ModelOpt
from tensorhaul._quantization.schemes.mxfp4 import Mxfp4

METHODS: dict[str, type[Scheme]] = {
    "fp8": Fp8,
    "fbgemm_fp8": Fbgemm,
    "mxfp8": Fp8,
    "mistral": Mistral,
    "modelopt": ModelOpt,
    "modelopt_fp4": ModelOpt,
    "mxfp4": Mxfp4,
    "gptq": Gptq,
    "awq": Awq,
    "auto-round": AutoRound,
    "bitsandbytes": Bitsandbytes,
    "compressed-tensors": CompressedTensors,
}


def from_settings(settings: Settings) -> Scheme:
    """The scheme that a config describes. Raises `MisfitError` unless all of it is understood."""
    method = str(settings.get("quant_method")).lower()
    if method not in METHODS:
        found = f"its quant_method is {quote(settings.get('quant_method'))}"
        raise MisfitError(f"{found}, and those that are read are {', '.join(METHODS)}")
    if METHODS[method] is ModelOpt and isinstance(settings.get("quantization"), dict):
        settings = dict(settings)
        settings.update(settings.pop("quantization"))  # as its own file nests them
    try:
        return parse(settings, _kind_of(method, settings))
    except MisfitError as error:
        raise MisfitError(
            f"its {method} settings are not among those that are read: {error}"
        ) from None


def _kind_of(method: str, settings: Settings) -> type[Scheme]:
    """auto-round writes the same FP8 under either method's name."""
    if method == "fp8" and "autoround_version" in settings and "bits" in settings:
        return AutoRoundFp8
    if method == "auto-round" and settings.get("packing_format") == "auto_round:fp8":
        return AutoRoundFp8
    return METHODS[method]


def from_parts(parts: Parts) -> Scheme | None:
    """The scheme of a weight that needs no config, since its parts' names say all."""
    if Bitsandbytes.kind_of(parts) is not None:
        return Bitsandbytes()
    if "weight.blocks" in parts:
        return Mxfp4()
    return None
