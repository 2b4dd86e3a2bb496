"""Where the local tensor of a pickled DTensor or ShardedTensor lies in the whole tensor."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tensorhaul._common.values.tensors import Shape, row_major
from tensorhaul._formats.pickle.graph import attributes
from tensorhaul._formats.pickle.objects import Placeholder
from tensorhaul._formats.pickle.stand_ins import Array, sizes

_MOST_RUNS = 1024
_MOST_CUTS = 8
Runs = list[range]  # positions along one axis, in the order of the local tensor


class _Cut(NamedTuple):
    """How one dimension of a mesh shares an axis out."""

    axis: int
    ranks: int
    position: int  # of this rank among them
    split_factor: int


def pieces_of_dtensor(shape: Shape, state: dict[str, Any]) -> list[tuple[Shape, Array]]:
    """Each box's origin and values. A ValueError says why they cannot be placed."""
    local = state["_local_tensor"]
    spec = attributes(state["_spec"])
    cuts = list(_cuts(spec, len(shape)))
    if type(local) is not Array or local.refusal:
        raise ValueError("is a DTensor of a class whose values only that class can work out")
    if len(cuts) > _MOST_CUTS or _has_own_order(spec, cuts):
        raise ValueError("is a DTensor with a shard_order of its own, or on too deep a mesh")
    if 0 in local.shape:
        return []
    for order in (_as_nested(cuts), cuts):
        runs = _runs(shape, order)
        if tuple(sum(map(len, along)) for along in runs) == local.shape:
            return list(_boxes(local, runs))
    raise ValueError(f"is a DTensor whose placements do not give its local shape {local.shape}")


def _has_own_order(spec: dict[str, Any], cuts: list[_Cut]) -> bool:
    """Whether an axis is not cut in the mesh's order, and no strided shard says so."""
    orders = [list(entry.arguments[-1]) for entry in spec.get("shard_order") or ()]
    is_strided = any(cut.split_factor > 1 for cut in cuts)
    return not is_strided and any(order != sorted(order) for order in orders)


def _cuts(spec: dict[str, Any], rank: int) -> Iterator[_Cut]:
    mesh = attributes(spec["mesh"])
    counts = _mesh_shape(mesh)
    coordinate = mesh["_coordinate_on_dim"]
    if coordinate is None:  # the rank is not in this mesh
        return
    for placement, count, index in zip(
        spec["placements"], counts, sizes(coordinate, is_shape=False), strict=True
    ):
        kind = placement.name.rpartition(".")[2]
        if kind == "Replicate":
            continue
        if kind not in ("Shard", "_StridedShard"):
            raise ValueError(
                f"is a DTensor with the placement {kind[:50]!r}, which is no plain share"
            )
        fields = attributes(placement)
        (factor,) = sizes([fields.get("split_factor", 1)])
        if not (index < count and 0 < factor <= _MOST_RUNS and -rank <= fields["dim"] < rank):
            raise ValueError("is a DTensor whose placements do not fit its mesh")
        yield _Cut(fields["dim"] % rank, count, index, factor)


def _mesh_shape(mesh: dict[str, Any]) -> Shape:
    if type(mesh.get("mesh")) is Array:  # until torch 2.9
        return sizes(mesh["mesh"].shape)
    layout = attributes(mesh["_layout"])
    axes = (
        [attributes(axis)["shape"] for axis in layout["axes"]]
        if "axes" in layout
        else layout["shape"]
    )
    return sizes([_product(axis) for axis in axes])


def _product(nested: Any, depth: int = 0) -> int:
    """A flattened dimension of a mesh has several sizes."""
    if type(nested) is int or depth > 4:
        return sizes([nested])[0]
    return math.prod(sizes([_product(item, depth + 1) for item in nested]))


def _as_nested(cuts: list[_Cut]) -> list[_Cut]:
    """FSDP shards what tensor parallelism left of an axis, and says so with a strided shard."""
    ordered: list[_Cut] = []
    for cut in reversed(cuts):
        later = [other for other in ordered if other.axis == cut.axis]
        if cut.split_factor > 1 and cut.split_factor == math.prod(other.ranks for other in later):
            ordered.append(cut._replace(split_factor=1))
        else:
            ordered.insert(0, cut)
    return ordered


def _runs(shape: Shape, cuts: Sequence[_Cut]) -> list[Runs]:
    runs = [[range(size)] for size in shape]
    for cut in cuts:
        if math.prod(map(len, runs)) * cut.split_factor > _MOST_RUNS:
            raise ValueError(f"is a DTensor in more than the limit of {_MOST_RUNS} pieces")
        parts = [_share(runs[cut.axis], cut.split_factor, n) for n in range(cut.split_factor)]
        runs[cut.axis] = [run for part in parts for run in _share(part, cut.ranks, cut.position)]
    return runs


def _share(runs: Runs, count: int, index: int) -> Runs:
    """As `torch.chunk` cuts: the last shares may be short, or empty."""
    size = -(-sum(map(len, runs)) // count)
    start = index * size
    share = []
    for run in runs:
        if part := run[max(0, start) : max(0, start + size)]:
            share.append(part)
        start -= len(run)
    return share


def _boxes(local: Array, runs: list[Runs]) -> Iterator[tuple[Shape, Array]]:
    strides = local.strides or row_major(local.shape)
    starts = [[0, *itertools.accumulate(map(len, along))] for along in runs]
    placed = [zip(along, own, strict=False) for along, own in zip(runs, starts, strict=True)]
    for box in itertools.product(*placed):
        start = sum(at * stride for (_, at), stride in zip(box, strides, strict=True))
        shape = tuple(len(run) for run, _ in box)
        values = Array(local.dtype, shape, local.data, local.start + start, strides)
        yield tuple(run.start for run, _ in box), values


def pieces_of_sharded_tensor(
    state: tuple[Any, ...],
) -> tuple[Shape, Any, list[tuple[Shape, Array]]]:
    """Its shape, its dtype as it was pickled, and each box's origin and values."""
    local_shards, metadata, *_ = state
    whole = attributes(metadata)
    pieces = []
    for shard in map(attributes, local_shards):
        if type(shard["tensor"]) is not Array or type(shard["metadata"]) is not Placeholder:
            raise TypeError("a shard has no tensor")
        origin = sizes(attributes(shard["metadata"])["shard_offsets"], is_shape=False)
        pieces.append((origin, shard["tensor"]))
    properties = whole["tensor_properties"].state
    dtype = properties["dtype"] if type(properties) is dict else properties[0]
    return sizes(whole["size"]), dtype, pieces
