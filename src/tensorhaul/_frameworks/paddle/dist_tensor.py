"""Which part of one of Paddle's distributed tensors is this rank's."""

import paddle

from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.values.dtypes import DType
from tensorhaul._common.values.tensors import Box, Shape, Tensor
from tensorhaul._frameworks.base import LocalShard, Sharding


def local_box(tensor: Tensor) -> Box | None:
    """None if this rank is not in its mesh."""
    mesh, rank = tensor.process_mesh, paddle.distributed.get_rank()
    if rank not in mesh.process_ids:
        return None
    box, position = [range(size) for size in tensor.shape], mesh.process_ids.index(rank)
    inner = len(mesh.process_ids)
    for count, placement in zip(mesh.shape, tensor.placements, strict=False):
        inner //= count
        if placement.is_partial():
            raise UnsupportedError("it holds partial sums; reshard it first")
        if not placement.is_shard():
            continue
        if getattr(placement, "get_split_factor", lambda: 1)() != 1 or (
            getattr(placement, "get_co_shard_order", lambda: 0)()
        ):
            raise UnsupportedError("its shards are interleaved; reshard it first")
        held = box[placement.get_dim()]
        length = -(-len(held) // count)
        box[placement.get_dim()] = held[position // inner % count * length :][:length]
    if tuple(map(len, box)) != tuple(tensor._local_value().shape):
        raise UnsupportedError("its local part has not the shape that its placements give")
    return tuple(box)


class DistSharding(Sharding):
    """That of an existing tensor, which is only ever filled in place."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def local_shards(self, shape: Shape) -> list[LocalShard]:
        if (box := local_box(self._tensor)) is None:
            raise UnsupportedError("this rank is not in its mesh; leave it out of the target")
        return [LocalShard(tuple(slice(axis.start, axis.stop) for axis in box))]

    def assemble(self, shards: list[Tensor], dtype: DType, shape: Shape) -> Tensor:
        raise UnsupportedError("a distributed tensor is filled in place; initialise it first")
