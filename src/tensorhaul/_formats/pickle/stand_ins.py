"""What torch's and Paddle's pickles share: stand-ins for NumPy's arrays and plain containers.

A stand-in gets whatever arguments the file gives. It may raise on wrong ones, which the unpickler
reports as damage, or return `NotImplemented`, which leaves a placeholder.
"""

import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorhaul._common.values.dtypes import BY_LABEL, NUMPY, DType
from tensorhaul._common.values.tensors import MAX_RANK, Shape, row_major, shape_overflows
from tensorhaul._formats.pickle.objects import Blob, Buildable, Global, Placeholder, set_items
from tensorhaul._formats.stored_tensor import ByteSource


@dataclasses.dataclass(eq=False)
class Data:
    """Bytes that lie in the file at `offset`, or that `decode` makes from what lies there."""

    nbytes: int
    offset: int = 0
    decode: Callable[[ByteSource], bytes] | None = None
    crc: int = 0  # 0 if none was recorded

    def get(self, reader: ByteSource) -> bytes:
        if self.decode is None:
            return reader.read(self.offset, self.nbytes)
        return self.decode(reader)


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
    is_from_numpy: bool = False
    # For a tensor that ranks share, in the place of data: each of its boxes' origin and values.
    pieces: "list[tuple[Shape, Array]] | None" = None

    def build(self, state: Any) -> None:
        """Take the state of a NumPy array, which may begin with a version."""
        self.attached = state
        self.is_from_numpy = True
        if type(state) is not tuple or len(state) < 4:  # a subclass with a state of its own
            return
        has_version = type(state[0]) is int
        shape, dtype, is_fortran, payload = state[1:5] if has_version else state[:4]
        self.shape = sizes(shape)
        self.dtype = dtype.resolve() if type(dtype) is _NumpyDType else None
        if self.dtype:
            self.attached = state[5:] or None
        if isinstance(self.dtype, DType):
            self.data = _data(payload, math.prod(self.shape) * self.dtype.bits // 8)
            if dtype.order == ">":
                self.data = mapped(self.data, self.dtype, np.ndarray.byteswap)
        self.strides = row_major(self.shape[::-1])[::-1] if is_fortran else None


@dataclasses.dataclass(eq=False)
class _NumpyDType(Buildable):
    code: str
    order: str = "<"

    def build(self, state: Any) -> None:
        self.order = state[1]

    def resolve(self) -> DType | str | None:
        """Our dtype, or the name of another kind of number, or None for anything else."""
        if re.fullmatch(r"b1|[iu][1248]|f[248]|c8", self.code):
            return BY_LABEL[np.dtype(self.code).name]
        if wide := re.fullmatch(r"([fc])(12|16|24|32)", self.code):
            kind = "float" if wide[1] == "f" else "complex"
            return f"{kind}{8 * int(wide[2])}"
        package, _, label = self.code.rpartition(".")
        if package != "ml_dtypes":
            return None
        if label in BY_LABEL and BY_LABEL[label].bits >= 8:
            return BY_LABEL[label]
        return label


@dataclasses.dataclass(eq=False)
class Scalar:
    """A NumPy scalar."""

    array: Array

    def item(self, reader: ByteSource) -> Any:
        dtype = self.array.dtype
        data = self.array.data
        if not isinstance(dtype, DType) or data is None:
            return "<object>"
        return np.frombuffer(data.get(reader), NUMPY[dtype])[0].item()


@dataclasses.dataclass(eq=False)
class Bytestring:
    """Bytes that were pickled as text, as they are before protocol 3."""

    payload: str | Blob


def sizes(values: Any, *, is_shape: bool = True) -> Shape:
    """Check a shape, strides or offsets from a file. Only a shape's product can overflow."""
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
    """The data with `change` applied to its values as they are read. `result` is the new dtype."""
    count = data.nbytes * 8 // dtype.bits

    def decode(reader: ByteSource) -> bytes:
        values = np.frombuffer(data.get(reader), NUMPY[dtype], count)
        return bytes(change(values).tobytes())

    return Data(count * (result or dtype).bits // 8, data.offset, decode)


def _data(payload: Any, nbytes: int) -> Data:
    """An array's data, from a short text that was read or a `Blob` that was skipped."""
    if type(payload) is Bytestring:
        payload = payload.payload
    if isinstance(payload, str):
        inline = payload.encode("latin-1")
        if len(inline) == nbytes:
            return Data(nbytes, decode=lambda _: inline)
    elif not payload.text and payload.length == nbytes:
        return Data(nbytes, payload.offset)
    elif payload.text and nbytes <= payload.length <= 2 * nbytes:  # UTF-8 takes one or two for each
        stored = Data(payload.length, payload.offset)

        def decode(reader: ByteSource) -> bytes:
            return stored.get(reader).decode().encode("latin-1")

        return Data(nbytes, stored.offset, decode)
    raise ValueError(f"an array needs {nbytes} bytes, and has another number")


def _dtype(code: Any, *_: Any) -> Any:
    """Stands for `numpy.dtype`."""
    if type(code) is Global:
        code = code.name
    if not isinstance(code, str):
        return NotImplemented
    return _NumpyDType(code=code.lstrip("<>|=")[:40], order=code[:1])


def _array(shape: Any, dtype: Any, payload: Any, fortran: bool = False) -> Array:
    """Stands for `numpy.ndarray`."""
    if isinstance(dtype, str):
        dtype = _dtype(dtype)
    array = Array()
    array.build((1, shape, dtype, fortran, payload))
    return array


def _from_buffer(payload: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> Array:
    """An array of protocol 5. With `axes`, it is that transposition of what is stored."""
    array = _array(shape, dtype, payload, fortran=order == "F")
    if axes is None:
        return array
    axes = sizes(axes)
    stored_shape = array.shape
    if sorted(axes) != list(range(len(stored_shape))):
        raise ValueError("an array's axes are not its own")
    stored_strides = row_major(stored_shape)
    array.shape = tuple(stored_shape[axis] for axis in axes)
    array.strides = tuple(stored_strides[axis] for axis in axes)
    return array


def _encode(text: Any = "", encoding: Any = "latin1", *rest: Any) -> Any:
    """Stands for the calls that make bytes of a text."""
    if type(text) is Bytestring:
        text = text.payload
    if encoding in ("latin1", "latin-1") and isinstance(text, str | Blob) and not rest:
        return Bytestring(text)
    return NotImplemented


def as_sequence(items: Any = (), *rest: Any) -> Any:
    """Stands for a container that is made from a list or a tuple, by that very one."""
    if type(items) in (list, tuple) and not rest:
        return items
    return NotImplemented


def _tuple(items: Any = ()) -> Any:
    """Stands for `tuple`."""
    # Only Paddle's pairs are copied, or a file could have a long list copied over and over.
    if type(items) is list and len(items) == 2:
        return tuple(items)
    return as_sequence(items)


def _ordered(pairs: Any = (), *rest: Any) -> Any:
    """Stands for `OrderedDict`."""
    if rest or (type(pairs) is not list and pairs != ()):
        return NotImplemented
    table = set_items({}, [part for key, value in pairs for part in (key, value)])
    if pairs:
        pairs.clear()  # or a file could have a long list copied over and over
    return table


def _complex(*parts: Any) -> Any:
    if len(parts) == 2 and all(type(part) is float for part in parts):
        return complex(*parts)
    return NotImplemented


def _instance(kind: Any, _base: Any, content: Any) -> Placeholder:
    """An object of protocol 1. `content` is that of a dict or list that it derives from."""
    arguments = () if content is None else (content,)
    return Placeholder(kind.name, arguments)


def allow(calls: dict[str, Callable[..., Any]]) -> dict[str, Global]:
    """An unpickler's table, from stand-ins by the names that they stand for."""
    return {name: Global(name, call) for name, call in calls.items()}


def _allow_in(modules: list[str], calls: dict[str, Callable[..., Any]]) -> dict[str, Global]:
    """As `allow`, for a module that has had several names."""
    return allow({f"{module}.{name}": call for module in modules for name, call in calls.items()})


COMMON = (
    allow({"collections.OrderedDict": _ordered, "_codecs.encode": _encode})
    | allow({"numpy.ndarray": _array, "numpy.dtype": _dtype})
    | _allow_in(["numpy.core.numeric", "numpy._core.numeric"], {"_frombuffer": _from_buffer})
    | _allow_in(
        ["numpy.core.multiarray", "numpy._core.multiarray"],
        {
            "_reconstruct": lambda *_: Array(),
            "scalar": lambda dtype, payload: Scalar(_array((), dtype, payload)),
        },
    )
    | _allow_in(["copyreg", "copy_reg"], {"_reconstructor": _instance})
    | _allow_in(
        ["builtins", "__builtin__"],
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
