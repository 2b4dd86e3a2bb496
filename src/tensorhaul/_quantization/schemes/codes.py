"""The kinds of code that several schemes store, and what each code stands for."""

import numpy as np

from tensorhaul._common.expression import Expression
from tensorhaul._common.values.dtypes import DType
from tensorhaul._common.values.tensors import Shape
from tensorhaul._compute.decoding import Given, Unpacked
from tensorhaul._compute.encoding import Packed
from tensorhaul._kernels.scaled import Packing
from tensorhaul._quantization.parts import Codes, MisfitError, values_of

WORDS = frozenset({DType.I32, DType.U32})
COUNTING = np.arange(256)


def one_to_a_byte(stored: Expression) -> Codes:
    """8-bit floats or integers."""
    packing = Packing.E4M3 if stored.dtype is DType.F8_E4M3 else Packing.BYTES
    return Codes(stored.shape, stored, packing, Given(values_of(stored.dtype)))


def e2m1_pairs(packed: Expression) -> Codes:
    """4-bit floats, two to a byte, the low half first."""
    shape: Shape = (*packed.shape[:-1], 2 * packed.shape[-1]) if packed.shape else ()
    return Codes(shape, packed, Packing.LOW_FIRST, Given(values_of(DType.F4)))


def packed_integers(words: Expression, bits: int, columns: int, bias: int = 0) -> Codes:
    """Fields that are packed along rows, from the lowest bit. Each has `bias` added."""
    _check_words(words, bits, columns)
    shape = (*words.shape[:-1], columns)
    if bits == 4:
        return Codes(shape, words, Packing.LOW_FIRST, Given(COUNTING[:16] - bias))
    stored = words if bits == 8 else Unpacked(words, bits, columns)
    return Codes(shape, stored, Packing.BYTES, Given(COUNTING - bias))


def unpacked(words: Expression, bits: int, columns: int, order: tuple[int, ...] = ()) -> Expression:
    """The fields that are packed along a matrix's rows, as bytes."""
    _check_words(words, bits, columns)
    return Unpacked(words, bits, columns, order)


def e2m1_packed(codes: Expression) -> Expression:
    """The bytes that `e2m1_pairs` reads."""
    return Packed(codes, 4, DType.U8)


def _check_words(words: Expression, bits: int, columns: int) -> None:
    if words.shape[-1] != -(-columns * bits // 32):
        raise MisfitError(f"{words.shape[-1]} words do not hold {columns} values of {bits} bits")
