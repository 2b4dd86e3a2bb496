"""What torch's and Paddle's pickles share: NumPy's stand-ins, and nested state made flat."""

import dataclasses
import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tensorhaul._common.dtypes import BY_LABEL, NUMPY, DType
from tensorhaul._common.errors import UnsupportedError
from tensorhaul._common.host_memory import extent
from tensorhaul._common.messages import printable, quote
from tensorhaul._common.tensors import MAX_RANK, Shape, row_major, shape_overflows
from tensorhaul._formats.base import Table, bad_file
from tensorhaul._formats.pickle.unpickler import Blob, Buildable, Global, fill
from tensorhaul._formats.stored_tensor import ByteSource, Chunk, Codec, Crc, StoredTensor

MAX_DEPTH = 64
MAX_VALUES = 2_000_000
MAX_TEXT = 100_000_000
# Views that repeat their data may add this much in all, or this many times the file's size.
MAX_REPEATED, MAX_REPEATS = 256 << 20, 64


@dataclasses.dataclass(eq=False)
class Data:
    """Bytes that lie in the file at `offset`, or that `decode` makes from what lies there."""

    nbytes: int
    offset: int = 0
    decode: Callable[[ByteSource], bytes] | None = None
    crc: int = 0  # 0 if none was recorded

    def get(self, reader: ByteSource) -> bytes:
        return reader.read(self.offset, self.nbytes) if self.decode is None else self.decode(reader)


@dataclasses.dataclass(eq=False)
class Array(Buildable):
    """A tensor. `dtype` is a plain name if it is none of ours; the rest counts elements."""

    dtype: DType | str = "unset"
    shape: Shape = ()
    data: Data | None = None
    start: int = 0
    strides: Shape | None = None

    def build(self, state: Any) -> None:
        *_, shape, dtype, fortran, payload = state
        self.shape, self.dtype = sizes(shape), dtype.resolve()
        if isinstance(self.dtype, DType):
            self.data = _data(payload, math.prod(self.shape) * self.dtype.bits // 8)
            if dtype.order == ">":
                self.data = mapped(self.data, self.dtype, np.ndarray.byteswap)
        self.strides = row_major(self.shape[::-1])[::-1] if fortran else None


@dataclasses.dataclass(eq=False)
class _NumpyDType(Buildable):
    code: str
    order: str = "<"

    def build(self, state: Any) -> None:
        self.order = state[1]

    def resolve(self) -> DType | str:
        if not re.fullmatch(r"[biufc](1|2|4|8|16)", self.code):
            return self.code
        return BY_LABEL.get(name := np.dtype(self.code).name, name)


@dataclasses.dataclass(eq=False)
class _Scalar:
    array: Array


def sizes(values: Any, is_shape: bool = True) -> Shape:
    if type(values) not in (tuple, list) or len(values) > MAX_RANK:
        raise ValueError(f"a shape is not up to {MAX_RANK} sizes")
    if not all(type(size) is int and 0 <= size < 1 << 62 for size in values):
        raise ValueError("a size, stride or offset is negative, huge or not an integer")
    if is_shape and shape_overflows(values):
        raise ValueError("a shape overflows")
    return tuple(values)


def mapped(data: Data, dtype: DType, change: Callable[[Any], Any]) -> Data:
    def decode(reader: ByteSource) -> bytes:
        values = np.frombuffer(data.get(reader), NUMPY[dtype], data.nbytes * 8 // dtype.bits)
        return bytes(change(values).tobytes())

    return Data(data.nbytes - data.nbytes % (dtype.bits // 8), data.offset, decode)


def _data(payload: Any, nbytes: int) -> Data:
    if isinstance(payload, str):
        inline = payload.encode("latin-1")
        if len(inline) == nbytes:
            return Data(nbytes, decode=lambda _: inline)
    elif not payload.text and payload.length == nbytes:
        return Data(nbytes, payload.offset)
    elif payload.text and nbytes <= payload.length <= 2 * nbytes:
        stored = Data(payload.length, payload.offset)
        return Data(
            nbytes, stored.offset, lambda reader: stored.get(reader).decode().encode("latin-1")
        )
    raise ValueError(f"an array needs {nbytes} bytes, and has another number")


def _dtype(code: Any, *_: Any) -> _NumpyDType:
    if not isinstance(code, str):
        raise TypeError("a dtype's code is not text")
    return _NumpyDType(code.lstrip("<>|=")[:20], code[:1])


def _array(shape: Any, dtype: Any, payload: Any, fortran: bool = False) -> Array:
    array = Array()
    array.build((shape, _dtype(dtype) if isinstance(dtype, str) else dtype, fortran, payload))
    return array


def _encode(text: Any, encoding: Any) -> Any:
    if encoding not in ("latin1", "latin-1") or not isinstance(text, str | Blob):
        raise ValueError("only latin-1 is decoded")
    return text


def as_sequence(items: Any = ()) -> Any:
    if type(items) not in (list, tuple):
        raise TypeError("a sequence is made of something that is not one")
    return items


def _ordered(pairs: Any = ()) -> dict[Any, Any]:
    table = fill({}, as_sequence(pairs))
    if pairs and type(pairs) is not list:
        raise TypeError("a dict is made of something that is not a list")
    if pairs:
        pairs.clear()  # or a file could have one long list copied over and over
    return table


def allow(calls: dict[str, Callable[..., Any]]) -> dict[str, Global]:
    return {name: Global(name, call) for name, call in calls.items()}


def _each(modules: str, calls: dict[str, Callable[..., Any]]) -> dict[str, Global]:
    return allow({f"{m}.{name}": call for m in modules.split() for name, call in calls.items()})


COMMON = (
    allow({"collections.OrderedDict": _ordered, "_codecs.encode": _encode})
    | allow({"numpy.ndarray": _array, "numpy.dtype": _dtype})
    | _each(
        "numpy.core.multiarray numpy._core.multiarray",
        {
            "_reconstruct": lambda *_: Array(),
            "scalar": lambda dtype, payload: _Scalar(_array((), dtype, payload)),
        },
    )
    | _each(
        "builtins __builtin__",
        {
            "tuple": lambda items=(): tuple(items) if len(as_sequence(items)) == 2 else items,
            "set": as_sequence,
            "frozenset": as_sequence,
            "complex": lambda real, imaginary: [real, imaginary],
            "bytes": lambda: "",
            "bytearray": lambda text="", *_: _encode(text, "latin1"),
        },
    )
)


class Flattener:
    """Joins nested keys with dots. Tensors go in the table; plain values in its metadata."""

    def __init__(self, reader: ByteSource, as_tensor: Callable[[Any], Array | None]) -> None:
        self._reader, self._as_tensor = reader, as_tensor
        self._tensors: dict[str, StoredTensor] = {}
        self._values: dict[str, str] = {}
        self._ties: dict[str, str] = {}
        self._firsts: dict[object, str] = {}
        self._codecs: dict[Data, Codec] = {}
        self._visits = self._text = self._repeated = 0

    def table(self, *roots: Any) -> Table:
        for root in roots:
            self._walk("" if self._as_tensor(root) is None else "tensor", root, 0)
        values, size = self._values, self._reader.size or 0
        return Table(self._tensors, values or None, size, self._ties, list(values))

    def _bad(self, cause: str) -> Exception:
        return bad_file(self._reader.name, f"{cause}. The file is damaged, or was made to harm.")

    def _count(self, depth: int, text: int = 0) -> None:
        self._visits, self._text = self._visits + 1, self._text + text
        if depth > MAX_DEPTH:
            raise self._bad(f"its state is nested over the limit of {MAX_DEPTH} levels")
        if self._visits > MAX_VALUES or self._text > MAX_TEXT:
            raise self._bad(
                f"its state expands past {MAX_VALUES} values or {MAX_TEXT} bytes of text"
            )

    def _walk(self, name: str, value: Any, depth: int) -> None:
        self._count(depth, len(name))
        array = self._as_tensor(value)
        if array is None and (type(value) is dict or self._holds_tensor(value, depth)):
            for key, item in _children(value):
                self._walk(f"{name}.{key}" if name else str(key), item, depth + 1)
            return
        if name in (self._values if array is None else self._tensors):
            raise bad_file(self._reader.name, f"two of its nested keys both make {quote(name)}.")
        if array is not None:
            self._add(name, array)
        elif (plain := self._plain(value, depth)) != [] or name:
            self._values[name or "value"] = plain if isinstance(plain, str) else json.dumps(plain)

    def _holds_tensor(self, value: Any, depth: int) -> bool:
        self._count(depth)
        return self._as_tensor(value) is not None or any(
            self._holds_tensor(item, depth + 1) for _, item in _children(value)
        )

    def _plain(self, value: Any, depth: int) -> Any:
        self._count(depth, len(value) if isinstance(value, str) else 20)
        if type(value) is dict:
            self._count(depth, sum(len(str(key)) for key in value))
            return {str(key): self._plain(item, depth + 1) for key, item in value.items()}
        if type(value) in (list, tuple):
            return [self._plain(item, depth + 1) for item in value]
        if isinstance(value, _Scalar) and isinstance(dtype := value.array.dtype, DType):
            assert value.array.data is not None
            item = np.frombuffer(value.array.data.get(self._reader), NUMPY[dtype])[0].item()
            return str(item) if isinstance(item, complex) else item
        if isinstance(value, Blob) and value.text and value.length < 1 << 20:
            self._count(depth, value.length)
            return self._reader.read(value.offset, value.length).decode(errors="replace")
        if isinstance(value, Blob):
            return f"<{value.length} bytes>"
        if isinstance(value, Global):
            return value.name
        return value if value is None or isinstance(value, str | int | float) else "<object>"

    def _add(self, name: str, array: Array) -> None:
        dtype, shape, data, file = array.dtype, array.shape, array.data, self._reader.name
        if not isinstance(dtype, DType):
            raise UnsupportedError(
                f"{printable(file)}: tensor {quote(name)} has the dtype {quote(dtype)}, which "
                "safetensors cannot hold; convert it in its own framework"
            )
        count, dense = math.prod(shape), row_major(shape)
        strides = array.strides or dense
        if data is None or len(strides) != len(shape):
            raise self._bad(f"tensor {quote(name)} has no data, or strides that do not fit")
        nbytes, start = count * dtype.bits // 8, array.start * dtype.bits // 8 if count else 0
        if start + extent(shape, strides) * dtype.bits // 8 > data.nbytes:
            raise self._bad(f"tensor {quote(name)} reaches past its {data.nbytes} bytes of data")
        self._repeated += max(0, nbytes - data.nbytes)
        if self._repeated > max(MAX_REPEATED, MAX_REPEATS * (self._reader.size or 0)):
            raise self._bad(f"tensor {quote(name)} expands {data.nbytes} bytes to {nbytes}")
        codec = crc = None
        if data.decode is None:
            start += data.offset
            crc = Crc(data.offset, data.nbytes, data.crc) if data.crc else None
        else:
            codec = self._codecs.setdefault(data, Codec(data.offset, data.nbytes, data.decode))
        axes = zip(shape, strides, dense, strict=True)
        is_strided = count > 0 and any(size > 1 and own != usual for size, own, usual in axes)
        origin = (0,) * len(shape)
        chunk = Chunk(origin, shape, file, start, strides if is_strided else None, codec, crc)
        self._tensors[name] = StoredTensor.of_chunks(name, dtype, shape, [chunk])
        first = self._firsts.setdefault((codec, start, dtype, shape, strides), name)
        if first != name and count:
            self._ties[name] = first


def _children(value: Any) -> Iterator[tuple[Any, Any]]:
    if type(value) is dict:
        return iter(value.items())
    return enumerate(value if type(value) in (list, tuple) else ())
