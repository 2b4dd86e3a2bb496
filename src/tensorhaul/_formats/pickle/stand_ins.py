"""What torch's and Paddle's pickles share: stand-ins for NumPy's arrays and plain containers."""

import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorhaul._common.values.dtypes import BY_LABEL, NUMPY, DType
from tensorhaul._common.values.tensors import MAX_RANK, Shape, row_major, shape_overflows
from tensorhaul._formats.pickle.unpickler import Blob, Buildable, Global, Placeholder, fill
from tensorhaul._formats.stored_tensor import ByteSource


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
    """A tensor. `start` and `strides` count elements.

    `dtype` is a plain name if it is none of ours, and None if the values are not numbers.
    """

    dtype: DType | str | None = None
    shape: Shape = ()
    data: Data | None = None
    start: int = 0
    strides: Shape | None = None
    refusal: str = ""  # why it cannot be read, whatever its dtype
    attached: Any = None  # its attributes, or the objects that are its values
    is_numpys: bool = False

    def build(self, state: Any) -> None:
        self.attached, self.is_numpys = state, True
        if type(state) is not tuple or len(state) < 4:  # a subclass with a state of its own
            return
        shape, dtype, fortran, payload = state[1:5] if type(state[0]) is int else state[:4]
        self.shape = sizes(shape)
        self.dtype = dtype.resolve() if type(dtype) is _NumpyDType else None
        self.attached = (state[5:] or None) if self.dtype else state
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

    def resolve(self) -> DType | str | None:
        if re.fullmatch(r"b1|[iu][1248]|f[248]|c8", self.code):
            return BY_LABEL[np.dtype(self.code).name]
        if wide := re.fullmatch(r"([fc])(12|16|24|32)", self.code):
            return f"{'float' if wide[1] == 'f' else 'complex'}{8 * int(wide[2])}"
        package, _, label = self.code.rpartition(".")
        if package != "ml_dtypes":
            return None
        return BY_LABEL[label] if label in BY_LABEL and BY_LABEL[label].bits >= 8 else label


@dataclasses.dataclass(eq=False)
class Scalar:
    array: Array

    def item(self, reader: ByteSource) -> Any:
        dtype, data = self.array.dtype, self.array.data
        if not isinstance(dtype, DType) or data is None:
            return "<object>"
        return np.frombuffer(data.get(reader), NUMPY[dtype])[0].item()


@dataclasses.dataclass(eq=False)
class Bytestring:
    """Before protocol 3, bytes are pickled as text."""

    payload: str | Blob


def sizes(values: Any, is_shape: bool = True) -> Shape:
    if type(values) not in (tuple, list) or len(values) > MAX_RANK:
        raise ValueError(f"a shape is not up to {MAX_RANK} sizes")
    for size in values:
        if type(size) is not int or size >> 62:
            raise ValueError("a size, stride or offset is negative, huge or not an integer")
    if is_shape and shape_overflows(values):
        raise ValueError("a shape overflows")
    return tuple(values)


def mapped(
    data: Data, dtype: DType, change: Callable[[Any], Any], result: DType | None = None
) -> Data:
    def decode(reader: ByteSource) -> bytes:
        values = np.frombuffer(data.get(reader), NUMPY[dtype], data.nbytes * 8 // dtype.bits)
        return bytes(change(values).tobytes())

    return Data(data.nbytes * 8 // dtype.bits * (result or dtype).bits // 8, data.offset, decode)


def _data(payload: Any, nbytes: int) -> Data:
    payload = payload.payload if type(payload) is Bytestring else payload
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


def _dtype(code: Any, *_: Any) -> Any:
    code = code.name if type(code) is Global else code
    if not isinstance(code, str):
        return NotImplemented
    return _NumpyDType(code.lstrip("<>|=")[:40], code[:1])


def _array(shape: Any, dtype: Any, payload: Any, fortran: bool = False) -> Array:
    array = Array()
    array.build((1, shape, _dtype(dtype) if isinstance(dtype, str) else dtype, fortran, payload))
    return array


def _from_buffer(payload: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> Array:
    """Protocol 5. With `axes`, the array is that transposition of what is stored."""
    array = _array(shape, dtype, payload, order == "F")
    if axes is not None:
        if sorted(axes := sizes(axes)) != list(range(len(array.shape))):
            raise ValueError("an array's axes are not its own")
        stored, strides = array.shape, row_major(array.shape)
        array.shape = tuple(stored[axis] for axis in axes)
        array.strides = tuple(strides[axis] for axis in axes)
    return array


def _encode(text: Any = "", encoding: Any = "latin1", *rest: Any) -> Any:
    text = text.payload if type(text) is Bytestring else text
    is_bytes = encoding in ("latin1", "latin-1") and isinstance(text, str | Blob)
    return Bytestring(text) if is_bytes and not rest else NotImplemented


def as_sequence(items: Any = (), *rest: Any) -> Any:
    return items if type(items) in (list, tuple) and not rest else NotImplemented


def _tuple(items: Any = ()) -> Any:
    """Only Paddle's pairs are copied, or a file could have a long list copied over and over."""
    return tuple(items) if type(items) is list and len(items) == 2 else as_sequence(items)


def _ordered(pairs: Any = (), *rest: Any) -> Any:
    if rest or (type(pairs) is not list and pairs != ()):
        return NotImplemented
    table = fill({}, [part for key, value in pairs for part in (key, value)])
    if pairs:
        pairs.clear()  # as in `_tuple`
    return table


def _complex(*parts: Any) -> Any:
    is_usual = len(parts) == 2 and all(type(part) is float for part in parts)
    return complex(*parts) if is_usual else NotImplemented


def _instance(kind: Any, _base: Any, content: Any) -> Placeholder:
    """Protocol 1 makes objects so. `content` is that of a dict or list that it derives from."""
    return Placeholder(kind.name, () if content is None else (content,))


def allow(calls: dict[str, Callable[..., Any]]) -> dict[str, Global]:
    return {name: Global(name, call) for name, call in calls.items()}


def _each(modules: str, calls: dict[str, Callable[..., Any]]) -> dict[str, Global]:
    return allow({f"{m}.{name}": call for m in modules.split() for name, call in calls.items()})


COMMON = (
    allow({"collections.OrderedDict": _ordered, "_codecs.encode": _encode})
    | allow({"numpy.ndarray": _array, "numpy.dtype": _dtype})
    | _each("numpy.core.numeric numpy._core.numeric", {"_frombuffer": _from_buffer})
    | _each(
        "numpy.core.multiarray numpy._core.multiarray",
        {
            "_reconstruct": lambda *_: Array(),
            "scalar": lambda dtype, payload: Scalar(_array((), dtype, payload)),
        },
    )
    | _each("copyreg copy_reg", {"_reconstructor": _instance})
    | _each(
        "builtins __builtin__",
        {
            "tuple": _tuple,
            "set": as_sequence,
            "frozenset": as_sequence,
            "complex": _complex,
            "bytes": _encode,
            "bytearray": _encode,
            "object": lambda *_: NotImplemented,
        },
    )
)
