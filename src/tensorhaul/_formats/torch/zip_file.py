"""Where the members of a zip archive lie. The archive may be a part of a longer file."""

import functools
import io
import struct
import zipfile
import zlib

from tensorhaul._common.text.errors import Fault
from tensorhaul._common.text.messages import quote
from tensorhaul._formats.base import bad_file
from tensorhaul._formats.pickle.stand_ins import Data
from tensorhaul._formats.stored_tensor import ByteSource

START = b"PK\3\4"
END = b"PK\5\6"
_MAX_DIRECTORY = 50_000_000  # lists more storages than the longest pickle can use


class ZipFile:
    """An archive's directory. Damage raises `zipfile.BadZipFile`, or another error of parsing."""

    def __init__(self, reader: ByteSource, start: int, end: int) -> None:
        self._reader = reader
        self._start = start
        self._end = end
        with zipfile.ZipFile(_Window(reader, start, end)) as archive:
            self.members = archive.infolist()
        # All members are in one folder, whose name is arbitrary.
        self.entries = {entry.filename.partition("/")[2]: entry for entry in self.members}

    def locate(self, name: str) -> Data:
        """Where a member's bytes lie, and how to inflate them if they are compressed."""
        entry = self.entries[name]
        reader = self._reader
        header = self._start + entry.header_offset
        if not self._start <= header < self._end:
            raise ValueError(f"{quote(entry.filename)} lies outside the archive")
        magic, length, extra = struct.unpack("<4s22xHH", reader.read(header, 30))
        offset = header + 30 + length + extra
        if magic != START or offset + entry.compress_size > self._end:
            raise ValueError(f"{quote(entry.filename)} is misplaced")
        if entry.flag_bits & 1 or entry.compress_type in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
            cause = f"{quote(entry.filename)} is encrypted, or compressed other than by deflate."
            cure = "Unpack the archive, and pack it again with `zip -0 -r`."
            raise bad_file(reader.name, f"{cause} {cure}", Fault.NOT_DAMAGE)
        if entry.compress_type == zipfile.ZIP_STORED and entry.compress_size == entry.file_size:
            return Data(entry.file_size, offset, crc=entry.CRC)
        if (
            entry.compress_type != zipfile.ZIP_DEFLATED
            or entry.file_size > 1100 * entry.compress_size
        ):
            raise ValueError(f"{quote(entry.filename)} has an impossible compression")
        return Data(entry.file_size, offset, functools.partial(_inflate, offset, entry))

    def read(self, name: str, limit: int) -> bytes:
        data = self.locate(name)
        if data.nbytes > limit:
            cause = f"its {quote(name)} is over the limit of {limit} bytes."
            raise bad_file(self._reader.name, cause)
        return data.get(self._reader)


def _inflate(offset: int, entry: zipfile.ZipInfo, reader: ByteSource) -> bytes:
    try:
        packed = reader.read(offset, entry.compress_size)
        data = zlib.decompressobj(-15).decompress(packed, entry.file_size or 1)
    except zlib.error as error:
        raise ValueError(str(error)) from None
    if entry.CRC and zlib.crc32(data) != entry.CRC:
        raise ValueError("it does not match the archive's checksum")
    return data


class _Window(io.RawIOBase):
    """A part of a reader as a file."""

    def __init__(self, reader: ByteSource, start: int, end: int) -> None:
        self._reader = reader
        self._start = start
        self._size = end - start
        self._position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._size - self._position)
        size = left if size < 0 else min(size, left)
        if size > _MAX_DIRECTORY:  # which is all that is read through here
            cause = f"its directory is over the limit of {_MAX_DIRECTORY} bytes."
            raise bad_file(self._reader.name, cause)
        data = self._reader.read(self._start + self._position, size) if size else b""
        self._position += len(data)
        return data
