"""Sizes up JSON before it is decoded, since a decoder builds all that it finds."""

import numpy as np

from tensorhaul._common.values.tensors import MAX_RANK

LARGE = 8 << 20  # anything shorter decodes in little memory, whatever it holds
_NO_MARK = bytes(set(range(256)) - set(b'"[]{},:'))


def outline(text: bytes) -> bytes:
    """The brackets, commas and colons that are not inside strings."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(text.translate(None, _NO_MARK), np.uint8)
    quotes = marks == ord('"')
    quotes |= np.logical_xor.accumulate(quotes)
    return bytes(marks[np.logical_not(quotes, out=quotes)].data)


def has_long_list(text: bytes) -> bool:
    """Whether a large text has a flat list that is too long to be a shape."""
    return len(text) > LARGE and b"," * MAX_RANK in outline(text)
