"""gpt-oss's experts: 4-bit floats, with a power of two for each 32."""

from tensorhaul._common.expression import Expression
from tensorhaul._common.values.dtypes import DType
from tensorhaul._compute.moves import swapped
from tensorhaul._compute.reshape import reshape
from tensorhaul._quantization import rounding
from tensorhaul._quantization.parts import Parts
from tensorhaul._quantization.requantized import Requantized
from tensorhaul._quantization.rounding import E2M1
from tensorhaul._quantization.schemes.base import Decoded, Scheme
from tensorhaul._quantization.schemes.codes import e2m1_packed, e2m1_pairs


class Mxfp4(Scheme, frozen=True):
    def decode(self, parts: Parts) -> Decoded:
        if "weight.blocks" in parts:  # OpenAI's own files
            return Decoded("MXFP4", _values(parts, "weight.blocks", "weight.scales"))
        # transformers holds the experts with their last two axes exchanged.
        return Decoded("MXFP4", swapped(_values(parts, "weight_blocks", "weight_scales")))

    def encode(self, weight: Requantized) -> dict[str, Expression]:
        is_original = "weight.blocks" in weight.parts
        blocks, scales = (
            ("weight.blocks", "weight.scales")
            if is_original
            else ("weight_blocks", "weight_scales")
        )
        rule = rounding.by_next_power(E2M1, if_zero=2.0**-127)
        coded = weight.coded(E2M1, rule, is_swapped=not is_original)
        return {
            blocks: weight.as_part(blocks, e2m1_packed(coded.codes)),
            scales: weight.as_part(scales, coded.scales),
        }


def _values(parts: Parts, blocks_part: str, scales_part: str) -> Expression:
    blocks = parts.take(blocks_part, {DType.U8}, rank=4)
    parts.take(scales_part, {DType.U8, DType.F8_E8M0}, rank=3)
    experts, rows, count, nbytes = blocks.shape
    if nbytes != 16:
        raise parts.misfit()
    packed = reshape(blocks, (experts, rows, count * nbytes))
    return parts.scaled(e2m1_pairs(packed), [parts.factor(scales_part)], (32,))
