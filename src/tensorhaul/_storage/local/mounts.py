"""What a file's kind of file system means for reading and writing it."""

import ctypes

from tensorhaul._common.runtime import host_memory

# statfs types on which a page fault is a round trip.
_NETWORKED = {
    0x6969: "nfs",
    0x517B: "smb",
    0xFE534D42: "smb2",
    0xFF534D42: "cifs",
    0x65735546: "fuse",
    0x01021997: "9p",
    0x00C36400: "ceph",
    0x0BD00BD0: "lustre",
    0x47504653: "gpfs",
    0x19830326: "beegfs",
    0x18031977: "weka",
    0x5346414F: "afs",
}
_EXT4 = 0xEF53
_XFS = 0x58465342
_TMPFS = 0x01021994
_OVERLAY = 0x794C7630  # a container's files, which pass through to one of the others


def is_networked(descriptor: int) -> bool:
    return _file_system(descriptor) in _NETWORKED


def keeps_reserved_blocks(descriptor: int) -> bool:
    """Whether a write into reserved room can never find the disk full, as it can with btrfs."""
    return _file_system(descriptor) in (_EXT4, _XFS, _TMPFS)


def gains_by_direct_io(descriptor: int) -> bool:
    """Others refuse it, have no disk, or compress, checksum or fetch ahead in their cache."""
    return _file_system(descriptor) in (_EXT4, _XFS, _OVERLAY)


def _file_system(descriptor: int) -> int:
    if host_memory.libc is None or not host_memory.LINUX:
        return 0
    status = (ctypes.c_uint32 * 64)()
    host_memory.libc.fstatfs(descriptor, status)
    return int(status[0])
