"""Reads a pickle's bytes through a window that moves over the file, and jumps over payloads."""

from tensorhaul._formats.base import bad_file
from tensorhaul._formats.stored_tensor import ByteSource

LONGEST_OPCODE = 260  # of those that the unpickler takes straight from `Window.data`
_PADDING = b"\xff" * 2 * LONGEST_OPCODE  # after the end; it is no opcode
_SMALLEST = 4096
_LARGEST = 1 << 20
_LONGEST_LINE = 4000


class Window:
    """A position in a file, and the bytes around it. Going past `end` raises `EOFError`."""

    def __init__(self, reader: ByteSource, start: int, end: int) -> None:
        self.position = start
        self.end = end
        self.data = b""
        self.data_start = start  # the offset of `data` in the file
        self._reader = reader

    def refill(self, length: int) -> None:
        """Read from the position on, at least `length` bytes if there are as many."""
        if self.position > self.end:
            raise EOFError
        size = max(length, _SMALLEST)
        # It grows while the pickle is dense, and starts small again after a payload.
        if self.position - self.data_start <= len(self.data):
            size = max(size, min(2 * len(self.data), _LARGEST))
        size = min(size, self.end - self.position)
        data = self._reader.read(self.position, size)
        if len(data) < size:
            cause = "the file was shortened while it was read. Load it again."
            raise bad_file(self._reader.name, cause)
        if self.position + size == self.end:
            data += _PADDING
        self.data = data
        self.data_start = self.position

    def skip(self, length: int) -> int:
        """Pass over bytes without reading them, and return where they start."""
        start = self.position
        self.position += length
        if self.position > self.end:
            raise EOFError
        return start

    def take(self, length: int) -> bytes:
        available = self.data_start + len(self.data) - self.position
        if available < length <= self.end - self.position:
            self.refill(length)
        at = self.skip(length) - self.data_start
        return self.data[at : at + length]

    def number(self, width: int, signed: bool = False) -> int:
        return int.from_bytes(self.take(width), "little", signed=signed)

    def line(self) -> str:
        line = b""
        while (byte := self.take(1)) != b"\n":
            line += byte
            if len(line) > _LONGEST_LINE:
                raise ValueError("a name or a number is too long")
        return line.decode()
