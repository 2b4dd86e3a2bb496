"""What tensorhaul raises and warns. Failures of the system stay `OSError`."""

__all__ = ["CastOverflowWarning", "Error", "FormatError", "UnsupportedError"]


class Error(Exception):
    """The base of tensorhaul's own errors."""


class FormatError(Error, ValueError):
    """A file's content is damaged, or is not what its name says."""


class UnsupportedError(Error):
    """A framework, device or format cannot do what was asked."""


class CastOverflowWarning(RuntimeWarning):
    """A cast turned finite values into infinities."""
