"""Which part of a DTensor is this rank's."""

import itertools
import sys
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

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
    """For each axis, the positions in the whole that this rank holds.

    Each placement cuts the list of positions itself, so strided shards come out right.
    """
    mesh = tensor.device_mesh
    place = mesh.get_coordinate()
    if place is None:
        raise UnsupportedError("this rank is not in its mesh; leave it out of the target")
    kept = [torch.arange(size, device="cpu") for size in tensor.shape]
    for axis, placement in enumerate(tensor.placements):
        if placement.is_partial():
            raise UnsupportedError("it holds partial sums; redistribute it first")
        if not placement.is_replicate():
            dim = placement.dim
            along_dim = [1] * tensor.ndim
            along_dim[dim] = -1
            positions = kept[dim].reshape(along_dim)
            parts, _ = placement._split_tensor(positions, mesh.size(axis), with_padding=False)
            kept[dim] = parts[place[axis]].reshape(-1)
    return kept


def local_parts(tensor: Tensor) -> list[tuple[Shape, Tensor]]:
    """The boxes that this rank holds: each one's origin, and a view of its values."""
    if tensor.device_mesh.get_coordinate() is None:
        return []
    local = tensor._local_tensor.detach()
    positions = _local_positions(tensor)
    if tuple(map(len, positions)) != tuple(local.shape):
        raise UnsupportedError("its local part has not the shape that its placements give")
    runs_by_axis = [_runs(axis.numpy()) for axis in positions]
    parts = []
    for runs in itertools.product(*runs_by_axis):
        origin = tuple(start for start, _ in runs)
        index = tuple(local_slice for _, local_slice in runs)
        parts.append((origin, local[index]))
    return parts


def _runs(positions: NDArray[Any]) -> list[tuple[int, slice]]:
    """Each run of consecutive positions: where it starts in the whole, and its local slice."""
    jumps = np.flatnonzero(np.diff(positions) != 1) + 1
    cuts = [0, *jumps.tolist(), len(positions)]
    return [
        (int(positions[start]), slice(start, end))
        for start, end in itertools.pairwise(cuts)
        if start < end
    ]


def _local_index(tensor: Tensor) -> tuple[Any, ...]:
    """The index of this rank's part in the whole: slices, if it is one box."""
    kept = _local_positions(tensor)
    is_one_box = all(bool((positions.diff() == 1).all()) for positions in kept)
    if is_one_box:
        return tuple(map(_as_slice, kept))
    return np.ix_(*(positions.numpy() for positions in kept))


def _as_slice(consecutive: Tensor) -> slice:
    if not len(consecutive):
        return slice(0)
    return slice(int(consecutive[0]), int(consecutive[-1]) + 1)


class DTensorSharding(Sharding):
    """The sharding of an existing DTensor."""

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
