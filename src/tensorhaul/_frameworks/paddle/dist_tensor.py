"""Which part of one of Paddle's distributed tensors is this rank's."""

from typing import Any

import paddle

from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.values.dtypes import DType
from tensorhaul._common.values.tensors import Box, Shape, Tensor
from tensorhaul._frameworks.base import LocalShard, Sharding


def local_box(tensor: Tensor) -> Box | None:
    """The part of a tensor that this rank holds; None if the rank is not in its mesh."""
    mesh = tensor.process_mesh
    rank = paddle.distributed.get_rank()
    if rank not in mesh.process_ids:
        return None
    box = [range(size) for size in tensor.shape]
    position = mesh.process_ids.index(rank)
    inner = len(mesh.process_ids)
    for count, placement in zip(mesh.shape, tensor.placements, strict=False):
        inner //= count
        if placement.is_partial():
            raise UnsupportedError("it holds partial sums; reshard it first")
        if not placement.is_shard():
            continue
        if _is_interleaved(placement):
            raise UnsupportedError("its shards are interleaved; reshard it first")
        held = box[placement.get_dim()]
        length = -(-len(held) // count)
        coordinate = position // inner % count  # this rank's, along this axis of the mesh
        box[placement.get_dim()] = held[coordinate * length : (coordinate + 1) * length]
    if tuple(map(len, box)) != tuple(tensor._local_value().shape):
        raise UnsupportedError("its local part has not the shape that its placements give")
    return tuple(box)


def _is_interleaved(placement: Any) -> bool:
    if hasattr(placement, "get_split_factor") and placement.get_split_factor() != 1:
        return True
    return hasattr(placement, "get_co_shard_order") and bool(placement.get_co_shard_order())


class DistSharding(Sharding):
    """The sharding of an existing tensor, which is only ever filled in place."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def local_shards(self, shape: Shape) -> list[LocalShard]:
        box = local_box(self._tensor)
        if box is None:
            raise UnsupportedError("this rank is not in its mesh; leave it out of the target")
        return [LocalShard(tuple(slice(axis.start, axis.stop) for axis in box))]

    def assemble(self, shards: list[Tensor], dtype: DType, shape: Shape) -> Tensor:
        raise UnsupportedError("a distributed tensor is filled in place; initialise it first")
