"""The schemes of quantised safetensors, by the config's `quant_method`."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from tensorhaul._common.dtypes import CASTABLE, DType
from tensorhaul._common.expression import Expression
from tensorhaul._common.messages import printable, quote
from tensorhaul._compute.arithmetic import Constant, Elementwise, converted
from tensorhaul._compute.decoding import Given, LookedUp, Unpacked
from tensorhaul._compute.moves import Transposed
from tensorhaul._compute.reshape import reshape
from tensorhaul._kernels.scaled import Packing
from tensorhaul._quantization.parts import FLOAT8, MisfitError, Parts, as_codes, as_e2m1, doubled

Decoded = tuple[str, Expression]  # what to call the scheme, and the values in float32
Size = Annotated[int, msgspec.Meta(gt=0, lt=1 << 40)]
_WORDS = frozenset({DType.I32, DType.U32})
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
_COUNTING = np.arange(256)


class Scheme(msgspec.Struct):
    """Its fields are the settings that matter, with the values that are understood."""

    def decode(self, parts: Parts) -> Decoded:
        raise NotImplementedError


class _Fp8(Scheme):
    weight_block_size: tuple[Size, Size] | None = None

    def decode(self, parts: Parts) -> Decoded:
        weight = parts.take("weight", FLOAT8)
        # Either is multiplied by, whatever its name says.
        scale = parts.factor("weight_scale" if "weight_scale" in parts else "weight_scale_inv")
        return "FP8", parts.scaled(weight.shape, as_codes(weight), [scale], self.weight_block_size)


class _Mxfp4(Scheme):
    def decode(self, parts: Parts) -> Decoded:
        """gpt-oss's experts, which transformers holds with their last two axes swapped."""
        blocks = parts.take("weight_blocks", {DType.U8}, 4)
        if blocks.shape[3] != 16:
            raise parts.misfit()
        rows = reshape(blocks, (*blocks.shape[:2], blocks.shape[2] * 16))
        values = parts.scaled(
            doubled(rows.shape), as_e2m1(rows), [parts.factor("weight_scales")], (32,)
        )
        return "MXFP4", Transposed(values, (0, 2, 1))


class _ModelOpt(Scheme):
    quant_algo: Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4"]
    group_size: Size | None = None

    def decode(self, parts: Parts) -> Decoded:
        if "FP8" in self.quant_algo:
            return _Fp8().decode(parts)
        weight = parts.take("weight", {DType.U8})
        scale = with_global(parts, np.multiply, "weight_scale_2")
        tile = (self.group_size or 16,)
        return "NVFP4", parts.scaled(doubled(weight.shape), as_e2m1(weight), [scale], tile)


def with_global(parts: Parts, function: Callable[..., Any], part: str) -> Expression:
    """The weight's scales, combined with the whole tensor's."""
    if (whole := parts.factor(part)).shape not in ((), (1,)):
        raise parts.misfit()
    return Elementwise(function, [parts.factor("weight_scale"), reshape(whole, ())])


def integer_codes(
    words: Expression, bits: int, columns: int, bias: int = 0
) -> tuple[Expression, Packing, Expression]:
    """Of fields that are packed along rows, from the lowest bit."""
    if words.shape[-1] != -(-columns * bits // 32):
        raise MisfitError(f"{words.shape[-1]} words do not hold {columns} values of {bits} bits")
    if bits == 4:
        return words, Packing.LOW_FIRST, Given(_COUNTING[:16] - bias)
    codes = words if bits == 8 else Unpacked(words, bits, columns)
    return codes, Packing.BYTES, Given(_COUNTING - bias)


def unpacked(words: Expression, bits: int, count: int, order: tuple[int, ...] = ()) -> Expression:
    """The same fields of a matrix as bytes, transposed."""
    integer_codes(words, bits, count)
    return Transposed(Unpacked(words, bits, count, order), (1, 0))


class _Gptq(Scheme):
    bits: Literal[2, 3, 4, 8]
    group_size: Annotated[int, msgspec.Meta(ge=-1, lt=1 << 40)] = 128
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None
    format: Literal["gptq", "gptq_v2"] | None = None
    is_marlin_format: bool | None = None
    rotation: None = None

    def __post_init__(self) -> None:
        if self.is_marlin_format:
            raise ValueError("is_marlin_format is true")

    def decode(self, parts: Parts) -> Decoded:
        words, bits = Transposed(parts.take("qweight", _WORDS, 2), (1, 0)), self.bits
        shape = words.shape[0], words.shape[1] * 32 // bits
        # The first version stores each zero less one, in as many bits.
        added = "gptq_v2" not in (self.checkpoint_format, self.format)
        zeros = unpacked(parts.take("qzeros", _WORDS, 2), bits, shape[0])
        factors = [_scales(parts), LookedUp(zeros, (_COUNTING + added) % (1 << bits))]
        tile = (self.group_size if self.group_size > 0 else shape[1],)
        codes = integer_codes(words, bits, shape[1])
        return f"GPTQ-{bits}", parts.scaled(shape, codes, factors, tile, "g_idx")


class _Awq(Scheme):
    bits: Literal[4] = 4
    w_bit: Literal[4] = 4
    group_size: Annotated[int, msgspec.Meta(ge=-1, lt=1 << 40)] = 128
    q_group_size: Size | None = None
    version: Literal["gemm", "GEMM"] = "gemm"
    format: Literal["gemm", "GEMM"] = "gemm"
    zero_point: bool = True

    def __post_init__(self) -> None:
        if not self.zero_point:
            raise ValueError("zero_point is false")

    def decode(self, parts: Parts) -> Decoded:
        if parts.layer.endswith(".act"):
            raise MisfitError("it scales an activation as the model runs, which no weight can hold")
        words = parts.take("qweight", _WORDS, 2)
        codes = unpacked(words, 4, rows := words.shape[1] * 8, _AWQ_ORDER)
        zeros = unpacked(parts.take("qzeros", _WORDS, 2), 4, rows, _AWQ_ORDER)
        size = self.q_group_size or self.group_size
        factors = [_scales(parts), LookedUp(zeros, _COUNTING)]
        tile = (size if size > 0 else words.shape[0],)
        return "AWQ-4", parts.scaled(codes.shape, as_codes(codes), factors, tile)


def _scales(parts: Parts) -> Expression:
    parts.take("scales", rank=2)
    return Transposed(parts.factor("scales"), (1, 0))


class _QuantState(msgspec.Struct):
    shape: Annotated[tuple[Size, ...], msgspec.Meta(min_length=1, max_length=8)]
    blocksize: Size
    nested_blocksize: Size = 256
    nested_offset: float = 0


class _Bitsandbytes(Scheme):
    def decode(self, parts: Parts) -> Decoded:
        kind = "fp4" if "weight.quant_state.bitsandbytes__fp4" in parts else "nf4"
        text = parts.read(f"weight.quant_state.bitsandbytes__{kind}", {DType.U8}).tobytes()
        try:
            state = msgspec.json.decode(text, type=_QuantState)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise MisfitError(f"its quant_state is not valid: {printable(str(error))}") from None
        packed, count = parts.take("weight"), math.prod(state.shape)
        items, per_item = math.prod(packed.shape), packed.dtype.bits // 4
        blocks = -(-count // state.blocksize)
        if per_item < 2 or items != -(-count // per_item):
            raise parts.misfit()
        if "weight.nested_absmax" in parts:
            codes = parts.take("weight.absmax", {DType.U8}, 1)
            nested = codes, Packing.BYTES, _table(parts, "weight.nested_quant_map", 256)
            factors = [parts.factor("weight.nested_absmax")]
            scale = parts.scaled(codes.shape, nested, factors, (state.nested_blocksize,))
            scale = Elementwise(np.add, [scale, Constant(state.nested_offset, DType.F32)])
        else:
            scale = converted(parts.take("weight.absmax", CASTABLE, 1), DType.F32)
        if scale.shape != (blocks,):
            raise parts.misfit()
        # It is stored flat, and blocks run on from row to row unless they divide one.
        has_rows = not state.shape[-1] % math.lcm(state.blocksize, per_item)
        *rows, columns = state.shape if has_rows else (count,)
        packed = reshape(packed, (*rows, items // math.prod(rows)))
        factors = [reshape(scale, (*rows, blocks // math.prod(rows)))]
        codes_ = packed, Packing.HIGH_FIRST, _table(parts, "weight.quant_map", 16)
        values = parts.scaled((*rows, columns), codes_, factors, (state.blocksize,))
        return kind.upper(), reshape(values, state.shape)


def _table(parts: Parts, part: str, size: int) -> Expression:
    if (table := parts.take(part, CASTABLE)).shape != (size,):
        raise parts.misfit()
    return converted(table, DType.F32)


def decoder_for(settings: dict[str, Any]) -> Callable[[Parts], Decoded]:
    from tensorhaul._quantization.compressed_tensors import CompressedTensors

    known: dict[str, type[Scheme]] = {
        **dict.fromkeys(("fp8", "fbgemm_fp8"), _Fp8),
        **dict.fromkeys(("modelopt", "modelopt_fp4"), _ModelOpt),
        "mxfp4": _Mxfp4,
        "gptq": _Gptq,
        "awq": _Awq,
        "bitsandbytes": _Bitsandbytes,
        "compressed-tensors": CompressedTensors,
    }
    method = str(settings.get("quant_method")).lower()
    if method not in known:
        found = f"its quant_method is {quote(settings.get('quant_method'))}"
        raise MisfitError(f"{found}, and those that are read are {', '.join(known)}")
    inner = settings.get("quantization")  # in ModelOpt's own file
    try:
        return msgspec.convert(
            settings | (inner if isinstance(inner, dict) else {}), known[method]
        ).decode
    except (msgspec.ValidationError, UnicodeError) as error:
        cause = printable(str(error)[:300])
        raise MisfitError(
            f"its {method} settings are not among those that are read: {cause}"
        ) from None
