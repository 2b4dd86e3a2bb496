"""A `paddle.distributed` group. Its gloo has no all-to-all, so each rank scatters in turn."""

import itertools
import secrets
import socket
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from tensorhaul._common.values.dtypes import DType
from tensorhaul._common.values.tensors import Bytes, Tensor
from tensorhaul._frameworks.base import Device, GpuFramework
from tensorhaul._frameworks.groups import Collective, Group

_side_groups: dict[tuple[str, tuple[int, ...]], Any] = {}  # by their use, and the ranks in them


class PaddleGroup(Group):
    framework: GpuFramework
    pads = True

    def __init__(self, framework: GpuFramework, group: Any) -> None:
        if not group.is_member():
            raise ValueError("this process is not in the group; call only from its members")
        self.framework = framework
        self._group = group
        self.index = group.rank
        self.size = group.nranks
        # Any other backend works on the kind of device that is in use.
        place = None if "gloo" in str(group.backend).lower() else paddle.device.get_device()
        self.device = self.vote_device = framework.device(place)
        self.patience = 5 if place is None else None  # its gloo gives up after 30 seconds
        self._rooms: dict[int, Bytes] = {}

    def beside(self, use: str, agree: Callable[[int], int]) -> Group:
        # Not `new_group`, which all ranks of the world must call.
        ranks = tuple(self._group.ranks)
        if (use, ranks) not in _side_groups:
            core = paddle.base.core
            number = agree((1 << 30) + secrets.randbits(29))
            store = self._new_store(f"tensorhaul/{number}")
            backend = core.ProcessGroupGloo.create(store, self.index, self.size, number)
            _side_groups[use, ranks] = type(self._group)(
                self.index, number, list(ranks), backend, "tensorhaul"
            )
        return PaddleGroup(self.framework, _side_groups[use, ranks])

    def _new_store(self, key: str) -> Any:
        """Collective. The first rank serves it, and tells the others where under the `key`.

        Paddle's gloo groups all leave their addresses under the same keys. In a store that another
        has used, a quick rank would take a slow one's old address.
        """
        core = paddle.base.core
        worlds_store = core.create_or_get_global_tcp_store()
        if self.index:
            host, _, port = worlds_store.get(key).decode().rpartition(":")
            return core.TCPStore(host, int(port), is_master=False, world_size=0)
        host = dist.ParallelEnv().current_endpoint.rpartition(":")[0]
        with socket.create_server((host, 0)) as probe:
            port = probe.getsockname()[1]
        # With no size, it does not wait for the others, who have yet to learn of it.
        store = core.TCPStore(host, port, is_master=True, world_size=0)
        worlds_store.set(key, f"{host}:{port}")
        return store

    def prefer(self, device: Device | None) -> None:
        if self.device is not None and device is not None and device.kind == self.device.kind:
            self.device = self.vote_device = device

    def all_gather(self, mine: Tensor) -> Collective:
        # Given an empty list, Paddle 3.0 makes the rows on the current device, even for gloo.
        rows = [self._new_room(mine.shape[0]) for _ in range(self.size)]

        def gather() -> Sequence[Tensor]:
            dist.all_gather(rows, mine, group=self._group)
            return rows

        return gather

    def all_to_all(
        self, mine: Tensor, sent: Sequence[int], received: Sequence[int], widest: Sequence[int]
    ) -> Collective:
        # All of a scatter's messages have one length, so the short ones run on.
        starts = itertools.accumulate(sent[:-1], initial=0)
        width = widest[self.index]
        messages = [self._part(mine, start, width) for start in starts if width]
        rooms = [self._room(source, size) for source, size in enumerate(widest)]

        def scatter_in_turn() -> Sequence[Tensor]:
            for source, out in enumerate(rooms):
                if widest[source]:  # an empty collective raises
                    outgoing = messages if source == self.index else None
                    dist.scatter(out, outgoing, src=self._group.ranks[source], group=self._group)
            return rooms

        return scatter_in_turn

    def _part(self, tensor: Tensor, start: int, width: int) -> Tensor:
        if self.device is None:
            return self.placed(self.on_host(tensor)[start : start + width], None)
        return tensor[start : start + width]

    def _new_room(self, width: int) -> Tensor:
        if self.device is None:
            return self.placed(np.empty(width, np.uint8), None)
        return self.framework.empty(DType.U8, (width,), self.device)

    def _room(self, source: int, width: int) -> Tensor:
        if self.device is not None:
            return self._new_room(width)
        if len(self._rooms.get(source, ())) <= width:
            self._rooms[source] = np.empty(width + width // 8 + 1, np.uint8)
        return self.placed(self._rooms[source][:width], None)
