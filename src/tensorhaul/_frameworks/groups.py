"""What we need of a framework's process group: one way to exchange raw bytes."""

import abc
from collections.abc import Callable, Sequence

from tensorhaul._common.tensors import Bytes
from tensorhaul._frameworks.base import Device, GpuMemory

Memory = Bytes | GpuMemory


class Group(abc.ABC):
    index: int  # within the group
    size: int

    def prefer(self, device: Device | None) -> None:  # noqa: B027
        """Name the GPU to communicate through, if one is needed; else it is the current one."""

    @abc.abstractmethod
    def all_gather(self, data: Bytes) -> Bytes:
        """Every rank's bytes, of one length, as the rows of a host array."""

    @abc.abstractmethod
    def all_to_all(
        self, data: Bytes, sent: Sequence[int], received: Sequence[int], widest: Sequence[int]
    ) -> Callable[[], list[tuple[Memory, int]]]:
        """Send `sent[r]` bytes of `data` to each rank in turn; say where each rank's arrived.

        This only makes the buffers, which may fail; the function returned communicates.
        `widest[r]` is the longest message that rank r sends to anyone. What arrives is ready to
        be read, and stays valid until the next call.
        """
