"""AWQ's GEMM layout: 4-bit integers that are packed along the outputs, in an order of its own."""

from typing import Literal

from tensorhaul._compute.decoding import LookedUp
from tensorhaul._compute.moves import swapped
from tensorhaul._quantization.parts import Parts
from tensorhaul._quantization.schemes.base import Decoded, GroupSize, Scheme, names
from tensorhaul._quantization.schemes.codes import COUNTING, WORDS, one_to_a_byte, unpacked
from tensorhaul._quantization.schemes.gptq import OF_THE_FAMILY, group_scales

_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
_Gemm = Literal["gemm", "GEMM"]


class Awq(Scheme, frozen=True):
    MAKER = "llm-compressor or AutoAWQ, since AWQ needs calibration data"
    # A symmetric model stores its zero points too.
    HARMLESS = OF_THE_FAMILY | names("zero_point sym meta do_fuse fuse_max_seq_len modules_to_fuse")
    TRANSPOSES_CONV1D = True

    bits: Literal[4] = 4
    w_bit: Literal[4] = 4
    group_size: GroupSize = 128
    q_group_size: GroupSize | None = None
    version: _Gemm = "gemm"
    format: _Gemm = "gemm"
    checkpoint_format: _Gemm = "gemm"
    backend: str | None = None
    pack_dtype: Literal["int32"] | None = None
    data_type: Literal["int"] | None = None

    def __post_init__(self) -> None:
        if self.backend == "llm-awq":
            raise ValueError("the backend 'llm-awq' has a layout of its own")

    def decode(self, parts: Parts) -> Decoded:
        return decode(parts, group_size=self.q_group_size or self.group_size)


def decode(parts: Parts, *, group_size: int) -> Decoded:
    """A weight in AWQ's packing, whichever library wrote it."""
    words = parts.take("qweight", WORDS, rank=2)
    columns = words.shape[0]
    rows = words.shape[1] * 8
    codes = swapped(unpacked(words, 4, rows, _ORDER))
    zeros = swapped(unpacked(parts.take("qzeros", WORDS, rank=2), 4, rows, _ORDER))
    factors = [group_scales(parts), LookedUp(zeros, COUNTING)]
    tile = (group_size if group_size > 0 else columns,)
    return Decoded("AWQ-4", parts.scaled(one_to_a_byte(codes), factors, tile))
