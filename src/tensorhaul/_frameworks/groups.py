"""What we need of a framework's process group: two ways to exchange raw bytes."""

import abc
from collections.abc import Callable, Sequence

from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.values.dtypes import DType
from tensorhaul._common.values.tensors import Bytes, Tensor
from tensorhaul._frameworks.base import Device, Framework

# Makes a collective call, and gives what came from each rank. That stays valid until the next.
Collective = Callable[[], Sequence[Tensor]]


class Group(abc.ABC):
    """Its tensors are flat bytes of `framework`. Its methods only make buffers, which may fail."""

    framework: Framework
    index: int  # within the group
    size: int
    device: Device | None  # where tensors' data travels; None for the host
    vote_device: Device | None  # where small messages do
    patience: float | None = None  # seconds that a collective safely waits, if they are few
    pads = False  # whether `all_to_all` takes room for the longest message from every rank
    sends_data_beside = True  # whether the group from `beside` has an `all_to_all`

    def beside(self, use: str, agree: Callable[[int], int]) -> "Group":
        """The same ranks on the host, apart from the caller's collectives and any other `use`.

        It is collective. `agree` gives every rank the first rank's number.
        """
        raise UnsupportedError("this group cannot save in the background; leave that option out")

    @abc.abstractmethod
    def prefer(self, device: Device | None) -> None:
        """Name the device that the data is bound for."""

    @abc.abstractmethod
    def all_gather(self, mine: Tensor) -> Collective:
        """Every rank's tensor has the same length."""

    @abc.abstractmethod
    def all_to_all(
        self, mine: Tensor, sent: Sequence[int], received: Sequence[int], widest: Sequence[int]
    ) -> Collective:
        """Send `sent[r]` bytes of `mine` to each rank in turn.

        `widest[r]` is the longest message that rank r sends to anyone, and `mine` has room for
        the last one to be that long. What arrives may be longer than `received` says.
        """

    def placed(self, data: Bytes, device: Device | None) -> Tensor:
        if device is None:
            return self.framework.wrap(data, 0, DType.U8, data.shape)
        return self.framework.move(data, 0, DType.U8, data.shape, device)

    def on_host(self, tensor: Tensor) -> Bytes:
        view = self.framework.view(tensor)
        return self.framework.fetch(tensor, ()) if view is None else view
