"""bitsandbytes' NF4 and FP4. Each weight carries its own settings and its own table."""

import math
from typing import Annotated

import msgspec
import numpy as np

from tensorhaul._common.expression import Expression
from tensorhaul._common.text.messages import printable
from tensorhaul._common.values.dtypes import CASTABLE, DType
from tensorhaul._compute.arithmetic import Constant, Elementwise, converted
from tensorhaul._compute.reshape import reshape
from tensorhaul._kernels.scaled import Packing
from tensorhaul._quantization.parts import Codes, MisfitError, Parts
from tensorhaul._quantization.schemes.base import Decoded, Scheme, Size, names

_STATE = "weight.quant_state.bitsandbytes__"


class _QuantState(msgspec.Struct, forbid_unknown_fields=True):
    shape: Annotated[tuple[Size, ...], msgspec.Meta(min_length=1, max_length=8)]
    blocksize: Size
    nested_blocksize: Size = 256
    nested_offset: float = 0
    quant_type: str = ""
    dtype: str = ""
    nested_dtype: str = ""


class Bitsandbytes(Scheme, frozen=True):
    MAKER = "bitsandbytes, which quantises a model as it loads"
    HARMLESS = Scheme.HARMLESS | names(
        "load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit bnb_4bit_compute_dtype"
        " bnb_4bit_quant_storage bnb_4bit_quant_type bnb_4bit_use_double_quant llm_int8_threshold"
        " llm_int8_skip_modules llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight"
    )
    TRANSPOSES_CONV1D = True

    @staticmethod
    def kind_of(parts: Parts) -> str | None:
        """The kind of 4-bit code that a weight's parts name, if they are bitsandbytes'."""
        return next((kind for kind in ("nf4", "fp4") if _STATE + kind in parts), None)

    def decode(self, parts: Parts) -> Decoded:
        if "SCB" in parts:
            raise MisfitError(
                "it is in bitsandbytes' 8 bits, of which only the 4-bit kinds are read"
            )
        kind = self.kind_of(parts) or "nf4"
        state = _state(parts, kind)
        packed = parts.take("weight")
        scale = _scale(parts, state)
        count = math.prod(state.shape)
        items = math.prod(packed.shape)
        per_item = packed.dtype.bits // 4
        blocks = -(-count // state.blocksize)
        if per_item < 2 or items != -(-count // per_item) or scale.shape != (blocks,):
            raise parts.misfit()
        # It is stored flat, and blocks run on from row to row unless they divide one.
        has_rows = not state.shape[-1] % math.lcm(state.blocksize, per_item)
        shape = state.shape if has_rows else (count,)
        rows = shape[:-1]
        packed = reshape(packed, (*rows, items // math.prod(rows)))
        scale = reshape(scale, (*rows, blocks // math.prod(rows)))
        codes = Codes(shape, packed, Packing.HIGH_FIRST, _table(parts, "weight.quant_map", 16))
        values = parts.scaled(codes, [scale], (state.blocksize,))
        return Decoded(kind.upper(), reshape(values, state.shape))


def _state(parts: Parts, kind: str) -> _QuantState:
    text = parts.read(_STATE + kind, {DType.U8}).tobytes()
    try:
        return msgspec.json.decode(text, type=_QuantState)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise MisfitError(f"its quant_state is not valid: {printable(str(error))}") from None


def _scale(parts: Parts, state: _QuantState) -> Expression:
    """One for each block. They may be quantised in their turn."""
    if "weight.nested_absmax" not in parts:
        return converted(parts.take("weight.absmax", CASTABLE, rank=1), DType.F32)
    stored = parts.take("weight.absmax", {DType.U8}, rank=1)
    table = _table(parts, "weight.nested_quant_map", 256)
    codes = Codes(stored.shape, stored, Packing.BYTES, table)
    centred = parts.scaled(codes, [parts.factor("weight.nested_absmax")], (state.nested_blocksize,))
    return Elementwise(np.add, [centred, Constant(state.nested_offset, DType.F32)])


def _table(parts: Parts, part: str, size: int) -> Expression:
    table = parts.take(part, CASTABLE)
    if table.shape != (size,):
        raise parts.misfit()
    return converted(table, DType.F32)
