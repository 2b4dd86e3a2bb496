"""What `torch.save` writes: a zip archive, or before 1.6 a run of pickles."""

import dataclasses
import functools
import io
import struct
import zipfile
import zlib
from typing import Any

import numpy as np

from tensorhaul._common.dtypes import LABELS, DType
from tensorhaul._common.errors import Error, Fault, UnsupportedError
from tensorhaul._common.messages import option, printable, quote
from tensorhaul._common.tensors import row_major
from tensorhaul._formats.base import Table, bad_file
from tensorhaul._formats.pickle.state import (
    COMMON,
    Array,
    Data,
    Flattener,
    allow,
    as_sequence,
    mapped,
    sizes,
)
from tensorhaul._formats.pickle.unpickler import Global, Unpickler
from tensorhaul._formats.stored_tensor import ByteSource

_MAGIC = 0x1950A86A20F9469CFC6C
_MAGIC_BYTES = _MAGIC.to_bytes(10, "little")
_ZIP_START, _ZIP_END = b"PK\3\4", b"PK\5\6"
_END_SIZE, _LONGEST_END = 22, 22 + (1 << 16)  # of a zip's last record, which may have a comment
_WRAPPERS = ("state_dict", "model")
_MAX_PICKLE = 200_000_000  # when it has to be inflated
_MAX_DIRECTORY = 50_000_000  # lists more storages than the longest pickle can use
_COMPLEX128 = "complex128"  # which safetensors lacks
_STORAGES: dict[str, DType | str] = {
    "Double": DType.F64,
    "Float": DType.F32,
    "Half": DType.F16,
    "BFloat16": DType.BF16,
    "Long": DType.I64,
    "Int": DType.I32,
    "Short": DType.I16,
    "Char": DType.I8,
    "Byte": DType.U8,
    "Bool": DType.BOOL,
    "ComplexFloat": DType.C64,
    "ComplexDouble": _COMPLEX128,
}


@dataclasses.dataclass(eq=False)
class _Storage:
    dtype: DType | str
    data: Data


def _tensor(storage: Any, start: Any, shape: Any, strides: Any, dtype: Any, flags: Any) -> Array:
    if type(storage) is not _Storage or not isinstance(dtype, str):
        raise TypeError("a tensor has no storage, or no dtype")
    array = Array(dtype, sizes(shape), storage.data, sizes([start])[0], sizes(strides, False))
    if dtype is DType.F4:  # torch counts these in pairs
        if array.strides != row_major(array.shape) or not array.shape:
            raise ValueError("packed values are not contiguous")
        array.shape = (*array.shape[:-1], 2 * array.shape[-1])
        array.start, array.strides = 2 * array.start, None
    for flag, change in (("conj", np.conj), ("neg", np.negative)):
        if flags and flags.get(flag) and isinstance(dtype, DType) and array.data is not None:
            if dtype.bits < 16:
                raise ValueError(f"{dtype} values have no lazy {flag}")
            array.data = mapped(array.data, dtype, change)
    return array


def _rebuild_v2(storage: Any, start: Any, shape: Any, strides: Any, *rest: Any) -> Array:
    return _tensor(storage, start, shape, strides, storage.dtype, rest[2] if rest[2:] else None)


def _rebuild_v3(storage: Any, start: Any, shape: Any, strides: Any, *rest: Any) -> Array:
    return _tensor(storage, start, shape, strides, rest[2].value, rest[3] if rest[3:] else None)


def _from_type(function: Any, _kind: Any, arguments: Any, _state: Any) -> Any:
    if function.call not in (_rebuild_v2, _rebuild_v3):
        raise TypeError("a tensor is rebuilt by something else")
    return function.call(*arguments)


def _named(values: dict[str, Any]) -> dict[str, Global]:
    return {name: Global(name, None, value) for name, value in values.items()}


_ALLOWED = (
    COMMON
    | allow(
        {
            "torch._utils._rebuild_tensor": _rebuild_v2,
            "torch._utils._rebuild_tensor_v2": _rebuild_v2,
            "torch._utils._rebuild_tensor_v3": _rebuild_v3,
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
            "torch._tensor._rebuild_from_type_v2": _from_type,
            "torch.Size": as_sequence,
            "torch.device": lambda *parts: parts,
        }
    )
    | _named({f"torch.{name}Storage": (kind,) for name, kind in _STORAGES.items()})
    | _named({f"torch.{label}": dtype for dtype, label in LABELS.items() if dtype.bits >= 8})
    | _named({"torch.float4_e2m1fn_x2": DType.F4, "torch.complex128": _COMPLEX128})
    | _named({"torch.storage.UntypedStorage": (DType.U8,), "torch.Tensor": None})
)


class _Storages(dict[str, tuple[Data, int]]):
    """Each storage's data and item size, by its key."""

    def persistent(self, record: Any) -> _Storage:
        kind, storage_type, key, _device, count, *view = record
        if kind != "storage" or not isinstance(key, str) or any(part is not None for part in view):
            raise ValueError("it refers to something that is not a plain storage")
        if type(storage_type.value) is not tuple:
            raise ValueError("a storage's type is not one")
        (dtype,) = storage_type.value
        width = 16 if dtype is _COMPLEX128 else dtype.bits // 8
        data, _ = self.setdefault(key, (Data(sizes([count])[0] * width), width))
        return _Storage(dtype, data)


def parse(reader: ByteSource) -> Table:
    start = reader.read(0, 16)
    if start[8:9] == b"{":
        cause = "it looks like safetensors. Name it so, or pass " + option("format", "safetensors")
        raise bad_file(reader.name, cause + ".")
    root = _read_zip(reader) if start.startswith(b"PK") else _read_legacy(reader)
    roots = [root]
    if type(root) is dict:
        for wrapper in _WRAPPERS:
            if type(root.get(wrapper)) is dict:
                roots = [root[wrapper], {key: root[key] for key in root if key != wrapper}]
                break
    as_tensor = lambda value: value if type(value) is Array else None  # noqa: E731
    return Flattener(reader, as_tensor).table(*roots)


def _read_legacy(reader: ByteSource) -> Any:
    storages = _Storages()
    pickles = Unpickler(reader, _ALLOWED, persistent=storages.persistent)
    if pickles.load() != _MAGIC:
        cause = "torch.save did not write this pickle. If Paddle did, pass "
        raise bad_file(reader.name, cause + option("format", "pdparams") + ".")
    _version, system, root, keys = (pickles.load() for _ in range(4))
    if type(system) is not dict or system.get("little_endian") is not True:
        raise _big_endian(reader)
    listed = type(keys) is list and all(isinstance(key, str) for key in keys)
    if not listed or sorted(keys) != sorted(storages):
        raise bad_file(reader.name, "its list of storages is damaged. Download it again.")
    position = pickles.position
    for key in keys:
        data, width = storages[key]
        data.offset, position = position + 8, position + 8 + data.nbytes
        if position > (reader.size or 0):
            cause = (
                f"the file is cut off: it needs {position} bytes or more, but has {reader.size}."
            )
            raise bad_file(reader.name, f"{cause} Download it again.")
        if int.from_bytes(reader.read(data.offset - 8, 8), "little") * width != data.nbytes:
            raise bad_file(
                reader.name, f"storage {quote(key)} has the wrong size. Download it again."
            )
    following = reader.read(position, 32)
    if following.startswith(_ZIP_START) or _MAGIC_BYTES in following:
        raise _several_archives(reader)
    return root


def _several_archives(reader: ByteSource) -> Exception:
    cause = (
        "it is several archives end to end, not one checkpoint. If it is a part of a distributed "
        "checkpoint, convert the folder with `python -m torch.distributed.checkpoint.format_utils "
        "dcp_to_torch FOLDER FILE`; otherwise save each archive as a file of its own."
    )
    return bad_file(reader.name, cause, Fault.NOT_DAMAGE)


def _is_one_archive(reader: ByteSource, members: list[zipfile.ZipInfo]) -> bool:
    """`zipfile` takes the last directory that it finds, whatever lies before or after it."""
    pickles = sum(member.filename.partition("/")[2] == "data.pkl" for member in members)
    if pickles > 1 or min((member.header_offset for member in members), default=0) > 0:
        return False
    size = reader.size or 0
    if reader.read(size - _END_SIZE, _END_SIZE).startswith(_ZIP_END):
        return True
    tail = reader.read(max(0, size - _LONGEST_END), _LONGEST_END)
    return _MAGIC_BYTES not in tail.rpartition(_ZIP_END)[2]


def _big_endian(reader: ByteSource) -> Exception:
    cure = "load it with torch and save it again"
    return UnsupportedError(f"{printable(reader.name)}: its data is big-endian; {cure}")


class _Window(io.RawIOBase):
    """A reader as a file, for `zipfile`."""

    def __init__(self, reader: ByteSource) -> None:
        self._reader, self._position = reader, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._reader.size or 0)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(0, (self._reader.size or 0) - self._position)
        size = left if size < 0 else min(size, left)
        if size > _MAX_DIRECTORY:  # which is all that is read through here
            raise ValueError(f"its directory is over the limit of {_MAX_DIRECTORY} bytes")
        data = self._reader.read(self._position, size) if size else b""
        self._position += len(data)
        return data


@dataclasses.dataclass
class _Inflated:
    name: str
    data: bytes

    @property
    def size(self) -> int:
        return len(self.data)

    def read(self, offset: int, length: int) -> bytes:
        return self.data[offset : offset + length]


def _inflate(offset: int, entry: zipfile.ZipInfo, reader: ByteSource) -> bytes:
    try:
        packed = reader.read(offset, entry.compress_size)
        data = zlib.decompressobj(-15).decompress(packed, entry.file_size or 1)
    except zlib.error as error:
        raise ValueError(str(error)) from None
    if entry.CRC and zlib.crc32(data) != entry.CRC:
        raise ValueError("it does not match the archive's checksum")
    return data


def _locate(reader: ByteSource, entry: zipfile.ZipInfo) -> Data:
    if not 0 <= entry.header_offset < (reader.size or 0):
        raise ValueError(f"{quote(entry.filename)} lies outside the archive")
    magic, name, extra = struct.unpack("<4s22xHH", reader.read(entry.header_offset, 30))
    offset = entry.header_offset + 30 + name + extra
    if (
        magic != _ZIP_START
        or offset + entry.compress_size > (reader.size or 0)
        or entry.flag_bits & 1
    ):
        raise ValueError(f"{quote(entry.filename)} is misplaced or encrypted")
    if entry.compress_type == zipfile.ZIP_STORED and entry.compress_size == entry.file_size:
        return Data(entry.file_size, offset, crc=entry.CRC)
    if entry.compress_type != zipfile.ZIP_DEFLATED or entry.file_size > 1100 * entry.compress_size:
        raise ValueError(f"{quote(entry.filename)} is compressed in a way that is not read")
    return Data(entry.file_size, offset, functools.partial(_inflate, offset, entry))


def _read_zip(reader: ByteSource) -> Any:
    storages = _Storages()
    try:
        with zipfile.ZipFile(_Window(reader)) as archive:
            members = archive.infolist()
        if not _is_one_archive(reader, members):
            raise _several_archives(reader)
        entries = {entry.filename.partition("/")[2]: entry for entry in members}
        order = entries.get("byteorder")
        if order and order.file_size < 10 and _locate(reader, order).get(reader) != b"little":
            raise _big_endian(reader)
        source, pickle = reader, _locate(reader, entries["data.pkl"])
        if pickle.decode is not None:
            if pickle.nbytes > _MAX_PICKLE:
                raise ValueError(f"its pickle is over the limit of {_MAX_PICKLE} bytes")
            source, pickle = _Inflated(reader.name, pickle.get(reader)), Data(pickle.nbytes, 0)
        end = pickle.offset + pickle.nbytes
        root = Unpickler(
            source, _ALLOWED, pickle.offset, end, storages.persistent, source is not reader
        ).load()
        for key, (data, _) in storages.items():
            found = _locate(reader, entries[f"data/{key}"])
            if found.nbytes != data.nbytes:
                raise ValueError(f"storage {quote(key)} has {found.nbytes} of {data.nbytes} bytes")
            data.offset, data.decode, data.crc = found.offset, found.decode, found.crc
    except Error:
        raise
    except KeyError as error:
        cause = (
            f"the archive has no {printable(str(error))}, so it is not a whole torch checkpoint."
        )
        raise bad_file(reader.name, cause) from None
    except (zipfile.BadZipFile, ValueError, NotImplementedError, struct.error) as error:
        cause = f"the archive is damaged or cut off: {printable(str(error)[:200])}."
        raise bad_file(reader.name, f"{cause} Download it again.") from None
    return root
