"""What every store offers."""

import abc

import msgspec

from tensorhaul._common.text.errors import FormatError
from tensorhaul._common.text.messages import printable
from tensorhaul._common.values.tensors import Bytes
from tensorhaul._storage.depth import DepthTuner


class ReadTuning(msgspec.Struct, frozen=True):
    """How a store likes to be read."""

    threads: int  # 1 means one read at a time, in the order of the file
    piece: int = 8 << 20  # the most bytes in one read
    longest_piece: int = 0  # if more, that for a load which still has several for each thread
    batch: int = 4 << 20  # the most in a read that is copied again; this much stays in cache
    gap: int = 16 << 10  # unwanted bytes that cost less to read than a second read
    turn: int = 16 << 20  # about how much a thread takes on at once, in neighbouring reads


class Store(abc.ABC):
    """The bytes of one file. Its attributes and `tuning` declare how it may be read."""

    name: str
    size: int | None
    seekable = True  # if not, reads must go forwards, and come once
    any_thread = True  # whether a thread other than the caller's may read it
    block = 1  # reads land in place where address and offset agree modulo this

    def tuning(self) -> ReadTuning:
        return ReadTuning(threads=1)

    @abc.abstractmethod
    def read(self, offset: int, length: int) -> bytes:
        """Up to `length` bytes; fewer only at the end."""

    @abc.abstractmethod
    def read_into(self, offset: int, out: Bytes) -> None:
        """Fill `out`, or raise."""

    def is_local(self) -> bool:
        """Whether mapping suits this store better than reading."""
        return False

    def is_cached(self, start: int, end: int) -> bool:
        """Whether the range can be read without waiting for a disk or a server."""
        return True

    def makes_wait(self, start: int, end: int) -> bool:
        """Whether a reader of the range would wait, so that several reads at once are a gain."""
        return not self.is_cached(start, end)

    def depth_tuner(self, start: int, end: int) -> DepthTuner | None:
        """In place of `tuning`, for a range whose best way of reading has to be found out."""
        return None

    def map(self, start: int, end: int) -> Bytes | None:
        """The range as private, writable memory that outlives the store, if it can be had."""
        return None

    def peek(self, start: int, end: int) -> Bytes | None:
        """The range without a copy, to be read and not written, if it can be had."""
        return None

    def direct(self) -> "Store":
        """The same bytes, read past the page cache where there is one."""
        return self

    def gains_by_direct_reads(self) -> bool:
        """Whether `direct` is known to be the quicker way to what is not cached."""
        return False

    def is_current(self) -> bool:
        """Whether the name still means these very bytes, as far as can be told."""
        return True

    def share_descriptors(self, files: int) -> None:  # noqa: B027
        """Say that this is one of so many files that are open together."""

    def sized(self, size: int) -> "Store":
        """The store to go on with, once the header has said how long the file is."""
        return self

    def spooled(self) -> "Store":
        """A seekable store of the same bytes, in this one's place."""
        return self

    def ends_in_time(self) -> bool:
        """After the last read: whether there is nothing past `size`."""
        return True

    @abc.abstractmethod
    def close(self) -> None:
        """Let go of the source. Reads under way finish; later ones raise."""

    def _cut_short(self, position: int) -> FormatError:
        return FormatError(
            f"{printable(self.name)}: the file is cut off: it should have {self.size} bytes, but "
            f"has none at {position}. It was shortened during the read, or never finished; "
            "load it again once it is whole."
        )

    def _closed(self) -> ValueError:
        return ValueError(f"{printable(self.name)} is closed; open it again")


def with_filename(error: OSError, name: str) -> OSError:
    """The same failure, naming the file that the user knows."""
    if not error.errno:
        return error
    return OSError(error.errno, error.strerror, name)
