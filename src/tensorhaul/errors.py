"""What tensorhaul raises and warns. Failures of the system stay `OSError`."""

from tensorhaul._common.text.errors import (
    CastOverflowWarning,
    Error,
    FormatError,
    GroupError,
    NoMatchError,
    UnsupportedError,
)

__all__ = [
    "CastOverflowWarning",
    "Error",
    "FormatError",
    "GroupError",
    "NoMatchError",
    "UnsupportedError",
]
