"""A `paddle.distributed` group. Its gloo has no all-to-all, so each rank scatters in turn."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from tensorhaul._common.dtypes import DType
from tensorhaul._common.tensors import Bytes, Tensor
from tensorhaul._frameworks.base import Device, GpuFramework
from tensorhaul._frameworks.groups import Group, Memory


class PaddleGroup(Group):
    def __init__(self, framework: GpuFramework, group: Any) -> None:
        if not group.is_member():
            raise ValueError("this process is not in the group; call only from its members")
        self._framework, self._group = framework, group
        self.index, self.size = group.rank, group.nranks
        on_gpu = "gloo" not in str(group.backend).lower() and paddle.is_compiled_with_cuda()
        self._device = framework.device("gpu") if on_gpu else None
        self._rooms: dict[int, Bytes] = {}

    def prefer(self, device: Device | None) -> None:
        if self._device is not None and device is not None and device.kind == "cuda":
            self._device = device

    def _placed(self, data: Bytes) -> Tensor:
        if self._device is None:
            return self._framework.wrap(data, 0, DType.U8, data.shape)
        return self._framework.move(data, 0, DType.U8, data.shape, self._device)

    def all_gather(self, data: Bytes) -> Bytes:
        rows: list[Tensor] = []
        dist.all_gather(rows, self._placed(data), group=self._group)
        return np.stack([row.numpy() for row in rows])

    def all_to_all(
        self, data: Bytes, sent: Sequence[int], received: Sequence[int], widest: Sequence[int]
    ) -> Callable[[], list[tuple[Memory, int]]]:
        # All of a scatter's messages have one length, so the short ones run on.
        starts, width = list(itertools.accumulate(sent[:-1], initial=0)), widest[self.index]
        padded = np.pad(data, (0, width)) if starts[-1] + width > len(data) else data
        messages = [self._placed(padded[start : start + width]) for start in starts if width]
        # An empty collective raises, so a rank with nothing to send is passed over.
        rooms = [self._room(source, size) if size else None for source, size in enumerate(widest)]
        return functools.partial(self._exchange, messages, rooms)

    def _exchange(self, messages: list[Tensor], rooms: list[Tensor]) -> list[tuple[Memory, int]]:
        arrived: list[tuple[Memory, int]] = []
        for source, out in enumerate(rooms):
            memory: Memory | None = np.empty(0, np.uint8)
            if out is not None:
                mine = messages if source == self.index else None
                dist.scatter(out, mine, src=self._group.ranks[source], group=self._group)
                memory = self._framework.gpu_memory(out) or self._framework.view(out)
            assert memory is not None
            arrived.append((memory, 0))
        if self._device is not None:
            self._framework.synchronize(self._device.index or 0)
        return arrived

    def _room(self, source: int, width: int) -> Tensor:
        if self._device is not None:
            return self._framework.empty(DType.U8, (width,), self._device)
        if len(self._rooms.get(source, ())) < width:
            self._rooms[source] = np.empty(width + width // 8, np.uint8)
        return self._placed(self._rooms[source][:width])
