"""A `torch.distributed` process group."""

import atexit
import datetime
import secrets
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from tensorhaul._common.values.tensors import Tensor
from tensorhaul._frameworks.base import Device, Framework
from tensorhaul._frameworks.groups import Collective, Group

_TIMEOUT = datetime.timedelta(minutes=30)
# For each group, as long as it lives: our gloo backends of the same ranks, by their use.
_side_groups: "dict[weakref.ref[Any], dict[str, Any]]" = {}
atexit.register(_side_groups.clear)  # a gloo thread that outlives the interpreter can abort it


class TorchGroup(Group):
    def __init__(self, framework: Framework, group: Any) -> None:
        self.framework = framework
        self._group = group
        self.index = group.rank()
        self.size = group.size()
        pairs = (pair.split(":") for pair in str(dist.get_backend_config(group)).split(","))
        backends: dict[str, str] = dict(pairs)  # such as cpu:gloo,cuda:nccl
        # gloo and MPI send from the host, whatever they are given.
        self._accelerators = [
            kind
            for kind, backend in backends.items()
            if kind != "cpu" and backend not in ("gloo", "mpi")
        ]
        self._has_host = "cpu" in backends or not self._accelerators
        self._room: Any = None
        self.prefer(None)

    def beside(self, use: str, agree: Callable[[int], int]) -> Group:
        # Not `new_group`, which all ranks of the world must call, and which ends with the others.
        backends = _side_groups.setdefault(weakref.ref(self._group, _side_groups.pop), {})
        if use not in backends:
            store = dist.distributed_c10d._get_process_group_store(self._group)
            number = agree(secrets.randbits(60))
            prefixed = dist.PrefixStore(f"tensorhaul-{number}", store)
            backends[use] = dist.ProcessGroupGloo(prefixed, self.index, self.size, _TIMEOUT)
        return _GlooGroup(self.framework, backends[use])

    def _gather(self, rows: list[Tensor], mine: Tensor) -> None:
        dist.all_gather(rows, mine, group=self._group)

    def _exchange(self, out: Tensor, mine: Tensor, received: list[int], sent: list[int]) -> None:
        dist.all_to_all_single(out, mine, received, sent, group=self._group)

    def prefer(self, device: Device | None) -> None:
        fits = device is not None and getattr(device.native, "type", None) in self._accelerators
        bound = getattr(self._group, "bound_device_id", None)
        if self._has_host and not fits:
            self.device = None
        elif bound is not None or not fits:
            self.device = self.framework.device(bound or self._accelerators[0])
        else:
            self.device = device
        self.vote_device = None if self._has_host else self.device

    def all_gather(self, mine: Tensor) -> Collective:
        rows = list(self._room_for(mine, self.size * len(mine)).view(self.size, -1))

        def gather() -> Sequence[Tensor]:
            self._gather(rows, mine)
            return rows

        return gather

    def all_to_all(
        self, mine: Tensor, sent: Sequence[int], received: Sequence[int], widest: Sequence[int]
    ) -> Collective:
        out = self._room_for(mine, sum(received))

        def exchange() -> Sequence[Tensor]:
            self._exchange(out, mine[: sum(sent)], list(received), list(sent))
            return list(torch.split(out, list(received)))

        return exchange

    def _room_for(self, like: Tensor, nbytes: int) -> Tensor:
        """Kept from round to round, since fresh memory is slow to touch."""
        if nbytes < 1 << 20:
            return like.new_empty(nbytes)
        if self._room is None or len(self._room) < nbytes or self._room.device != like.device:
            self._room = like.new_empty(nbytes + nbytes // 8)
        return self._room[:nbytes]


class _GlooGroup(TorchGroup):
    """A bare backend, which `torch.distributed` does not know of."""

    patience = 60  # well within `_TIMEOUT`

    def __init__(self, framework: Framework, backend: Any) -> None:
        self.framework = framework
        self._group = backend
        self.index = backend.rank()
        self.size = backend.size()
        self.device = None
        self.vote_device = None
        self._room = None

    def _gather(self, rows: list[Tensor], mine: Tensor) -> None:
        self._group.allgather([rows], [mine]).wait()

    def _exchange(self, out: Tensor, mine: Tensor, received: list[int], sent: list[int]) -> None:
        self._group.alltoall_base(out, mine, received, sent, dist.AllToAllOptions()).wait()
