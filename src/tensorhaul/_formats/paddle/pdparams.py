"""What `paddle.save` writes: one pickle of NumPy arrays."""

import dataclasses
import functools
import math
import pickle
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import option, quote
from tensorhaul._common.values.dtypes import CARRIERS, CASTABLE, DType
from tensorhaul._common.values.tensors import shape_overflows
from tensorhaul._formats.base import (
    REPAIR,
    Context,
    FormatWriter,
    Layout,
    Table,
    TensorOutline,
    bad_file,
    trailing_fault,
)
from tensorhaul._formats.paddle.optimizer_notes import with_optimizer_notes
from tensorhaul._formats.paddle.paddle_program import PADDLE_RANK
from tensorhaul._formats.pickle.flatten import MAX_TEXT, Dialect, Unpickled, flatten
from tensorhaul._formats.pickle.objects import Placeholder
from tensorhaul._formats.pickle.stand_ins import COMMON, Array, Data, allow, sizes
from tensorhaul._formats.pickle.unpickler import LONG_TEXT, MAX_OPCODES, Unpickler
from tensorhaul._formats.stored_tensor import ByteSource

_NAMES = "StructuredToParameterName@@"
_PIECES = "UnpackBigParamInfor@@"
# Paddle reads any other dtype back as something else, or not at all.
_WRITTEN = CASTABLE | {DType.I64, DType.I32, DType.I16, DType.I8, DType.U8, DType.BOOL, DType.C64}


def _dense(source: Any = None, scope: Any = None, *_: Any) -> Any:
    """Paddle pickles a bare DenseTensor as `eval("data", {"data": array})`."""
    if source != "data" or type(scope) is not dict or type(scope.get("data")) is not Array:
        return NotImplemented
    return scope["data"]


_ALLOWED = COMMON | allow({"builtins.eval": _dense, "__builtin__.eval": _dense})


def _as_tensor(is_from_paddle: bool, value: Any) -> Array | None:
    # Outside a flat state dict, a tensor is the pair of its internal name and its values.
    if type(value) is tuple and len(value) == 2 and isinstance(value[0], str):
        value = value[1]
        is_from_paddle = True
    if type(value) is Placeholder and value.name.startswith("torch._utils._rebuild"):
        return Array("unknown", refusal='is torch\'s, and needs format="torch"')
    if type(value) is not Array or value.dtype is None:
        return None
    if value.dtype is not DType.U16:
        return value
    if is_from_paddle:
        return dataclasses.replace(value, dtype=DType.BF16)
    cause = 'is uint16, which Paddle uses for bfloat16; if Paddle wrote it, pass format="pdparams"'
    return dataclasses.replace(value, refusal=cause)


def parse(reader: ByteSource, context: Context) -> Table:
    unpickler = Unpickler(reader, _ALLOWED)
    root = unpickler.load()
    end = unpickler.position
    if end != reader.size and not (context.drops_trailing and type(root) is not int):
        cause = f"there are trailing bytes after its pickle. {REPAIR} If torch wrote it, pass "
        raise bad_file(reader.name, cause + option("format", "torch") + ".")
    is_from_paddle = not context.is_guessed
    if type(root) is dict:
        is_from_paddle |= root.pop(_NAMES, None) is not None
        try:
            root = _join_pieces(root, root.pop(_PIECES, {}), end)
        except (AttributeError, LookupError, TypeError, ValueError):
            cause = "the pieces of a large parameter do not fit together. Save it again."
            raise bad_file(reader.name, cause) from None
    state = Unpickled(root, unknown=list(unpickler.unknown), nameless=unpickler.dict_attributes)
    framework = "paddle" if is_from_paddle else "numpy"
    dialect = Dialect(
        framework=lambda array: framework, as_tensor=functools.partial(_as_tensor, is_from_paddle)
    )
    table = flatten(reader, state, dialect)
    faults = [] if end == reader.size else [trailing_fault(reader, end)]
    assert table.nesting is not None
    nesting = functools.partial(with_optimizer_notes, root, table.nesting)
    return msgspec.structs.replace(table, faults=faults, nesting=nesting)


def _join_pieces(state: dict[Any, Any], records: Any, file_size: int) -> dict[Any, Any]:
    """Join the flat pieces in which an array over 1 GiB is stored before protocol 4."""
    used: set[Data] = set()
    for name, record in records.items():
        if not all(isinstance(key, str) for key in record["slices"]):
            raise TypeError
        parts = [state.pop(key) for key in record["slices"]]
        dtype = parts[0].dtype
        shape = sizes(record["OriginShape"])
        datas = [part.data for part in parts]
        nbytes = sum(data.nbytes for data in datas)
        if len(set(datas) - used) < len(datas) or nbytes > file_size:
            raise ValueError
        alike = all(part.dtype == dtype and len(part.shape) == 1 for part in parts)
        if not alike or nbytes * 8 != math.prod(shape) * dtype.bits:
            raise ValueError

        def decode(reader: ByteSource, datas: list[Data] = datas) -> bytes:
            return b"".join(data.get(reader) for data in datas)

        whole = Data(nbytes, datas[0].offset, decode)
        used.update(datas, [whole])
        state[name] = Array(dtype, shape, whole)
    return state


def _string(text: str) -> bytes:
    return pickle.BINUNICODE + struct.pack("<I", len(text.encode())) + text.encode()


class PdparamsWriter(FormatWriter):
    has_shards = True

    def check(self, tensor: TensorOutline) -> None:
        if tensor.name in (_NAMES, _PIECES):
            raise ValueError(f"{quote(tensor.name)} is reserved by Paddle; rename that tensor")
        if len(tensor.name.encode()) >= LONG_TEXT or shape_overflows(tensor.shape):
            raise UnsupportedError(
                "its name or shape is too large for pdparams; save it as safetensors"
            )
        if tensor.dtype not in _WRITTEN or len(tensor.shape) > PADDLE_RANK:
            raise UnsupportedError(
                f"paddle.load would not give back {tensor.dtype} of rank {len(tensor.shape)}; "
                "save it as safetensors"
            )

    def layout(
        self, tensors: Sequence[TensorOutline], metadata: Mapping[str, str] | None
    ) -> Layout:
        """`{name: numpy.ndarray(shape, dtype, bytes)}` in protocol 4, with the data aligned."""
        opcodes = 3 + sum(11 + len(tensor.shape) for tensor in tensors)
        if opcodes > MAX_OPCODES or sum(len(tensor.name) for tensor in tensors) > MAX_TEXT:
            raise ValueError(
                "there are too many tensors or names for pdparams; save as safetensors"
            )
        parts: list[bytes | int] = []
        text = pickle.PROTO + b"\4" + pickle.EMPTY_DICT
        position = 0
        for number, tensor in enumerate(tensors):
            code = CARRIERS[tensor.dtype].str
            shape = b"".join(pickle.LONG1 + struct.pack("<Bq", 8, size) for size in tensor.shape)
            text += _string(tensor.name) + pickle.GLOBAL + b"numpy\nndarray\n"
            text += pickle.MARK + shape + pickle.TUPLE + _string(code)
            opening = pickle.POP + pickle.BINBYTES8 + struct.pack("<Q", tensor.nbytes)
            padding = -(position + len(text) + 2 + len(opening)) % 64
            text += pickle.SHORT_BINBYTES + bytes([padding]) + bytes(padding) + opening
            parts += [text, number]
            position += len(text) + tensor.nbytes
            text = pickle.TUPLE3 + pickle.REDUCE + pickle.SETITEM
        return [*parts, text + pickle.STOP]
