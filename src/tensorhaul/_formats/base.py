"""What every format module takes and gives."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import msgspec

from tensorhaul._dtypes import DType
from tensorhaul._tensors import Shape, TensorInfo
from tensorhaul._text import printable
from tensorhaul.errors import FormatError


class Reader(Protocol):
    """The bytes of one file. `size` is None for a stream whose end is not known yet."""

    name: str

    @property
    def size(self) -> int | None: ...

    def read(self, offset: int, length: int) -> bytes:
        """Up to `length` bytes; fewer only at the end."""


class Table(msgspec.Struct):
    """What one file holds."""

    info: Mapping[str, TensorInfo]
    metadata: dict[str, str] | None
    size: int  # the file's size, by its own account
    # In elements, for the tensors that are not stored row-major.
    strides: dict[str, Shape] = {}
    ties: dict[str, str] = {}  # names in `info` that are the very same data as an earlier one
    # An archive's own checksums: offset, length and CRC-32, and the tensors in those bytes.
    crcs: dict[tuple[int, int, int], list[str]] = {}
    overlaps: bool = False  # whether tensors may have bytes in common
    # For a `TensorInfo.file` that is not the file itself: its size, and how to make its bytes.
    decoded: dict[str, tuple[int, Callable[[Reader], bytes]]] = {}
    plain_values: list[str] = []  # the metadata keys that stand for values that are not tensors
    # Whether the format's usual writers replace a file. Under those that overwrite it in place,
    # a mapped tensor would change or kill the process.
    mappable: bool = False


class Context(msgspec.Struct, frozen=True):
    """What a format may need beyond its own bytes."""

    names: Sequence[str] | None = None
    # The file with this suffix in place of the reader's own, if there is one.
    beside: Callable[[str], Reader | None] = lambda suffix: None
    is_named: bool = False  # whether the reader's name is a file's


class Declared(Protocol):
    """A tensor about to be written."""

    name: str
    dtype: DType
    shape: Shape
    nbytes: int


# A file from start to end: literal bytes, or the index of the tensor whose data comes there.
Layout = Sequence[bytes | int]


def bad_file(file: str, cause: str, fault: str = "") -> FormatError:
    """The error for bad content. `fault` names the broken rule for callers that reword it."""
    error = FormatError(f"{printable(file)}: " + cause)
    error.__dict__["_fault"] = fault
    return error


def wrong_size(file: str, expected: int, actual: int | None) -> FormatError:
    """`actual` is None for a stream that goes on past `expected`."""
    if actual is not None and actual < expected:
        cause = (
            f"the file is cut off: it should have {expected} bytes but has {actual}. "
            "Download or copy it again."
        )
    else:
        found = "more" if actual is None else actual
        cause = (
            f"there are trailing bytes after the last tensor: the file should have {expected} "
            f"bytes but has {found}. Something was appended to it; download or copy it again."
        )
    return bad_file(file, cause, "size")
