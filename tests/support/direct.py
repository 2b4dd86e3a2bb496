"""Sends small files down the routes of large ones."""

import os

from tensorhaul._storage.local import direct_writer, mounts


def force(set_attribute=setattr, block=4096):
    """Blocks of 512 bytes are refused by some disks, and so also try the way back."""
    set_attribute(direct_writer, "suits", lambda workload, is_durable: True)
    set_attribute(mounts, "gains_by_direct_io", lambda descriptor: True)
    set_attribute(direct_writer, "_BLOCK", block)
    set_attribute(direct_writer, "_PIECE", 4 * block)
    set_attribute(direct_writer, "_WORTH_NO_COPY", 2 * block)


def evict(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
