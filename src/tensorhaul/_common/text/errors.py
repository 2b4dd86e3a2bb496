"""What tensorhaul raises and warns. Failures of the system stay `OSError`."""

import enum


class Fault(enum.Enum):
    """Which rule a file breaks, for the callers that reword the error or sort it."""

    DAMAGE = enum.auto()
    NOT_DAMAGE = enum.auto()  # the file is sound, and cannot be read all the same
    HEADER_TOO_SMALL = enum.auto()
    HEADER_TOO_LARGE = enum.auto()
    HEADER_LENGTH = enum.auto()
    UTF8 = enum.auto()
    JSON = enum.auto()
    OFFSET = enum.auto()
    SHAPE = enum.auto()
    OVERFLOW = enum.auto()
    PARTIAL_BYTE = enum.auto()


class Error(Exception):
    """The base of tensorhaul's own errors."""


class FormatError(Error, ValueError):
    """A file's content is damaged, or is not what its name says."""

    _fault = Fault.DAMAGE
    _tensor = ""  # the one at fault, if that is known


class UnsupportedError(Error):
    """A framework, device or format cannot do what was asked."""


class UnstorableError(UnsupportedError, TypeError):
    """A state holds a value that has no stored form."""


class GroupError(Error):
    """A rank of the process group failed, left, or asked for something else than the others.

    Every rank that can still be reached raises it.
    """


class NoMatchError(Error, KeyError, ValueError):
    """A name or pattern finds no tensor: both a missing key and a bad argument."""

    def __str__(self) -> str:
        return str(self.args[0])


class NoMatchWarning(UserWarning):
    """A rule of `rename`, or a pattern of `dtype`, `device` or `split`, applies to no tensor."""


class CastOverflowWarning(RuntimeWarning):
    """A cast turned finite values into infinities."""


class MissingShardError(FileNotFoundError):
    """A checkpoint lacks one of its files."""
