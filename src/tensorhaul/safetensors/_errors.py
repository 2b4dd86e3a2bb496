"""The original's exception and its phrases, which callers match."""

import functools
import os
import sys
from typing import Any

from tensorhaul._common.text.errors import Fault, FormatError
from tensorhaul._common.text.messages import printable

_PHRASES = {
    Fault.HEADER_TOO_SMALL: "header too small",
    Fault.HEADER_TOO_LARGE: "header too large",
    Fault.HEADER_LENGTH: "invalid header length",
    Fault.UTF8: "invalid UTF-8 in header",
    Fault.JSON: "invalid JSON in header",
    Fault.DAMAGE: "incomplete metadata, file not fully covered",
    Fault.SHAPE: "invalid shape, data type, or offset for tensor",
    Fault.OVERFLOW: "overflow computing buffer size from shape and/or element type",
    Fault.PARTIAL_BYTE: (
        "The slice is slicing for subbytes dtypes, and the slice does not end up at a byte "
        "boundary, this is invalid."
    ),
}


class SafetensorError(Exception):
    """Anything that is wrong with a safetensors file, or with a request for its tensors."""

    __module__ = "tensorhaul.safetensors"

    def __reduce__(self) -> Any:
        return failure, self.args, self.__dict__


def failure(*arguments: object) -> SafetensorError:
    """An error that the original's class catches too, if the program has imported that."""
    original = getattr(sys.modules.get("safetensors._safetensors_rust"), "SafetensorError", None)
    return (SafetensorError if original is None else _both(original))(*arguments)


@functools.cache
def _both(original: type) -> type[SafetensorError]:
    return type("SafetensorError", (SafetensorError, original), {"__module__": __package__})


def phrase(fault: Fault, tensor: str = "") -> str:
    if fault is Fault.OFFSET:
        return f"invalid offset for tensor `{printable(tensor)[:200]}`"
    return _PHRASES.get(fault, _PHRASES[Fault.DAMAGE])


def reworded(error: FormatError, doing: str) -> SafetensorError:
    """The original's text first, then the diagnosis."""
    return failure(f"Error while {doing}: {phrase(error._fault, error._tensor)}: {error}")


def require(value: object, kind: type, argument: str) -> None:
    if not isinstance(value, kind):
        found = "'None'" if value is None else f"'{type(value).__name__}' object"
        raise TypeError(f"argument '{argument}': {found} is not an instance of '{kind.__name__}'")


def path_of(filename: Any) -> str:
    try:
        return os.fsdecode(filename)
    except TypeError as error:
        raise TypeError(f"argument 'filename': {error}") from None
