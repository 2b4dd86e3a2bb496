"""Which part of a DTensor is this rank's."""

import itertools
import sys
from typing import Any

import numpy as np
import torch

from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.values.dtypes import DType
from tensorhaul._common.values.tensors import Shape, Tensor
from tensorhaul._frameworks.base import LocalShard, Sharding

# Where DTensor is defined since torch 2.5, and in 2.4. Importing either would take seconds.
_HOMES = ("torch.distributed.tensor", "torch.distributed._tensor")


def is_dtensor(tensor: Tensor) -> bool:
    homes = (sys.modules.get(name) for name in _HOMES)
    return any(isinstance(tensor, getattr(home, "DTensor", ())) for home in homes)


def _local_positions(tensor: Tensor) -> list[Tensor]:
    """Found by letting each placement cut a list of positions, so strided shards come out right."""
    mesh, place = tensor.device_mesh, tensor.device_mesh.get_coordinate()
    if place is None:
        raise UnsupportedError("this rank is not in its mesh; leave it out of the target")
    kept = [torch.arange(size, device="cpu") for size in tensor.shape]
    for axis, placement in enumerate(tensor.placements):
        if placement.is_partial():
            raise UnsupportedError("it holds partial sums; redistribute it first")
        if not placement.is_replicate():
            dim = placement.dim
            positions = kept[dim].reshape([-1 if d == dim else 1 for d in range(tensor.ndim)])
            parts, _ = placement._split_tensor(positions, mesh.size(axis), with_padding=False)
            kept[dim] = parts[place[axis]].reshape(-1)
    return kept


def local_parts(tensor: Tensor) -> list[tuple[Shape, Tensor]]:
    """The boxes that this rank holds: each one's origin, and a view of its values."""
    if tensor.device_mesh.get_coordinate() is None:
        return []
    local, positions, runs = tensor._local_tensor.detach(), _local_positions(tensor), []
    if tuple(map(len, positions)) != tuple(local.shape):
        raise UnsupportedError("its local part has not the shape that its placements give")
    for kept in (axis.numpy() for axis in positions):
        cuts = [0, *(np.flatnonzero(np.diff(kept) != 1) + 1).tolist(), len(kept)]
        runs.append([(int(kept[a]), slice(a, b)) for a, b in itertools.pairwise(cuts) if a < b])
    return [
        (tuple(start for start, _ in box), local[tuple(index for _, index in box)])
        for box in itertools.product(*runs)
    ]


def _local_index(tensor: Tensor) -> tuple[Any, ...]:
    kept = _local_positions(tensor)
    if all(bool((positions.diff() == 1).all()) for positions in kept):
        return tuple(slice(int(p[0]), int(p[-1]) + 1) if len(p) else slice(0) for p in kept)
    return np.ix_(*(positions.numpy() for positions in kept))


class DTensorSharding(Sharding):
    """That of an existing DTensor."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def local_shards(self, shape: Shape) -> list[LocalShard]:
        return [LocalShard(_local_index(self._tensor))]

    def assemble(self, shards: list[Tensor], dtype: DType, shape: Shape) -> Tensor:
        old = self._tensor
        # torch 2.4 checks by default, with a broadcast that the other ranks may not be expecting.
        return type(old).from_local(
            *shards,
            old.device_mesh,
            old.placements,
            run_check=False,
            shape=old.shape,
            stride=old.stride(),
        )
