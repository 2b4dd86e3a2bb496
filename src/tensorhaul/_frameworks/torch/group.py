"""A `torch.distributed` process group."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from tensorhaul._common.tensors import Bytes
from tensorhaul._frameworks.base import Device, GpuMemory
from tensorhaul._frameworks.groups import Group, Memory


class TorchGroup(Group):
    def __init__(self, group: Any) -> None:
        self._group = group
        self.index, self.size = group.rank(), group.size()
        self._on_gpu = "gloo" not in str(dist.get_backend(group)) and torch.cuda.is_available()
        self._device = getattr(group, "bound_device_id", None)
        self._room: Any = None

    def prefer(self, device: Device | None) -> None:
        if self._device is None and device is not None and device.kind == "cuda":
            self._device = device.native

    def _placed(self, data: Bytes) -> Any:
        tensor = torch.from_numpy(data)
        return tensor.to(self._device or "cuda") if self._on_gpu else tensor

    def all_gather(self, data: Bytes) -> Bytes:
        mine = self._placed(data)
        rows = mine.new_empty((self.size, len(data)))
        dist.all_gather(list(rows), mine, group=self._group)
        gathered: Bytes = rows.cpu().numpy()
        return gathered

    def all_to_all(
        self, data: Bytes, sent: Sequence[int], received: Sequence[int], widest: Sequence[int]
    ) -> Callable[[], list[tuple[Memory, int]]]:
        mine, total = self._placed(data), sum(received)
        if self._room is None or len(self._room) < total:
            self._room = mine.new_empty(total + total // 8)
        return functools.partial(self._exchange, self._room[:total], mine, sent, received)

    def _exchange(
        self, out: Any, mine: Any, sent: Sequence[int], received: Sequence[int]
    ) -> list[tuple[Memory, int]]:
        dist.all_to_all_single(out, mine, list(received), list(sent), group=self._group)
        if self._on_gpu:
            torch.cuda.current_stream(out.device).synchronize()
        memory = GpuMemory(out.device.index, out.data_ptr(), out) if self._on_gpu else out.numpy()
        return [(memory, start) for start in itertools.accumulate(received[:-1], initial=0)]
