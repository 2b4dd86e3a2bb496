"""A file object is overwritten in place, under any tensors that are mapped from its file."""

import contextlib
import io
import os
import stat

from tensorhaul._common.runtime import host_memory


def _status(file: object) -> os.stat_result | None:
    with contextlib.suppress(OSError, ValueError):
        if isinstance(file, io.BufferedIOBase | io.FileIO):
            status = os.fstat(file.fileno())
            return status if stat.S_ISREG(status.st_mode) else None
    return None


def lost(file: object) -> list[range]:
    """The addresses whose values are gone, since opening the file emptied it."""
    status = _status(file)
    return [
        range(start := host_memory.address_of(pages), start + len(pages))
        for offset, pages in (host_memory.mappings_of(status) if status else ())
        if status and offset + len(pages) > status.st_size
    ]


def prepare(file: io.IOBase) -> bool:
    """Give mapped tensors their own pages, and say whether any old bytes are in the way."""
    status = _status(file)
    if status is None or not file.seekable() or file.tell() >= status.st_size:
        return False
    for offset, pages in host_memory.mappings_of(status):
        pages[: max(0, status.st_size - offset) : host_memory.PAGE] |= 0  # a write copies the page
    return True
