"""Whole tensors from the pieces that ranks saved."""

import contextlib
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from tensorhaul._common.runtime.host_memory import paused_collector
from tensorhaul._common.runtime.threads import for_each
from tensorhaul._common.text.errors import Error
from tensorhaul._common.text.messages import quote
from tensorhaul._common.values.dtypes import DType
from tensorhaul._common.values.tensors import Shape, shape_overflows
from tensorhaul._formats.base import bad_file, damaged_tensor, unsupported_tensor
from tensorhaul._formats.stored_tensor import ByteSource, Chunk, Locate, StoredTensor

MAX_OPCODES = 50_000_000  # of the metadata; a piece takes about 70
_MOST_CUT_AXES = 8
STALE = (
    "The metadata is stale, or a save was cut short; take all of the folder's files from one save."
)


def spanned_shape(chunks: Sequence[Chunk]) -> Shape:
    """The shape that the pieces span, for a format that records no other."""
    with_values = [chunk for chunk in chunks if 0 not in chunk.shape]
    far_corners = []
    for chunk in with_values or chunks:
        axes = zip(chunk.origin, chunk.shape, strict=False)
        far_corners.append([low + size for low, size in axes])
    return tuple(map(max, zip(*far_corners, strict=False)))


def inconsistent_tensor(
    name: str, dtype: DType | str, shape: Shape, source: str, fault: str
) -> StoredTensor:
    """A tensor that is listed, but cannot be read since its pieces do not belong together."""
    cure = "Take all of the folder's files from one save."
    error = bad_file(source, f"tensor {quote(name)} {fault}. {cure}")
    return damaged_tensor(name, dtype, shape, source, error, f"it {fault}")


def assemble(
    name: str,
    dtype: DType | str,
    shape: Shape,
    pieces: Sequence[Chunk],
    source: str,
    locate: Locate | None = None,
) -> StoredTensor:
    """One tensor from its pieces, refused unless they cover it exactly once.

    Of pieces that are replicas of each other, only the first counts.
    """
    if not isinstance(dtype, DType):
        return unsupported_tensor(name, dtype, shape, source)
    boxes: dict[tuple[Shape, Shape], Chunk] = {}
    for piece in pieces:
        if 0 not in piece.shape:
            boxes.setdefault((piece.origin, piece.shape), piece)
    if fault := cover_fault(shape, list(boxes)):
        return inconsistent_tensor(name, dtype, shape, source, fault)
    if not boxes:
        return StoredTensor(name, dtype, shape, 0, source, 0)
    if dtype.bits < 8 and (len(boxes) > 1 or locate is not None):
        return unsupported_tensor(name, dtype, shape, source, "is in pieces of packed values")
    return StoredTensor.of_chunks(name, dtype, shape, list(boxes.values()), locate)


def cover_fault(shape: Shape, boxes: list[tuple[Shape, Shape]]) -> str | None:
    """Why boxes, as origins and shapes, do not cover a tensor exactly once. None if they do."""
    rank = len(shape)
    ranks_differ = any(len(origin) != rank or len(size) != rank for origin, size in boxes)
    if shape_overflows(shape) or ranks_differ:
        return "has pieces whose shapes do not fit"
    if not boxes:
        return None if 0 in shape else "has no piece at all"

    # Each of these has, for each axis, one number for each box.
    box_origins, box_shapes = zip(*boxes, strict=True)
    starts = list(zip(*box_origins, strict=True))
    sizes = list(zip(*box_shapes, strict=True))
    ends = [list(map(operator.add, starts[axis], sizes[axis])) for axis in range(rank)]
    if any(max(ends[axis]) > shape[axis] for axis in range(rank)):
        return f"has a piece outside its shape {shape}"
    cut_axes = [axis for axis in range(rank) if min(sizes[axis]) < shape[axis]]
    if len(cut_axes) > _MOST_CUT_AXES:
        return f"is cut along more than the limit of {_MOST_CUT_AXES} axes"
    if not cut_axes:  # the boxes are replicas of the whole tensor
        return None
    return _hole_or_overlap(shape, cut_axes, starts, ends)


def _hole_or_overlap(
    shape: Shape,
    cut_axes: list[int],
    starts: Sequence[Sequence[int]],
    ends: Sequence[Sequence[int]],
) -> str | None:
    """Describe the first place that the boxes do not cover exactly once, if there is one.

    A box is the sum of the orthants at its corners, with alternating signs. So boxes cover a
    tensor exactly once if their corners cancel its own, and the first left over shows where not.
    """
    balance: Counter[Shape] = Counter()
    for far_sides in itertools.product((False, True), repeat=len(cut_axes)):
        coordinates = []  # of this corner of every box
        tensor_corner = []
        for axis, is_far in zip(cut_axes, far_sides, strict=True):
            coordinates.append(ends[axis] if is_far else starts[axis])
            tensor_corner.append(shape[axis] if is_far else 0)
        corners = Counter(zip(*coordinates, strict=True))
        corners[tuple(tensor_corner)] -= 1
        if sum(far_sides) % 2:
            balance.subtract(corners)
        else:
            balance.update(corners)

    first = min((corner for corner, count in balance.items() if count), default=None)
    if first is None:
        return None
    place = [0] * len(shape)
    for axis, index in zip(cut_axes, first, strict=True):
        place[axis] = index
    if balance[first] < 0:
        return f"has a hole at {place}: a rank's piece is missing"
    return f"has pieces that overlap at {place}"


def flat_boxes(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape, int]]:
    """A range of a raveled box as boxes: each one's origin, shape and place in the range."""
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    position = start
    while position < stop:
        # The outermost axis along which a whole step can be taken from here.
        axis = 0
        while position % steps[axis] or position + steps[axis] > stop:
            axis += 1
        origin = tuple(position // step % size for step, size in zip(steps, shape, strict=True))
        count = min(shape[axis] - origin[axis], (stop - position) // steps[axis])
        box_shape = (1,) * axis + (count, *shape[axis + 1 :])
        yield origin, box_shape, position - start
        position += count * steps[axis]


def on_demand(find: Callable[[Chunk], Chunk], threads: int) -> Locate:
    """A `Locate` for one tensor, which calls `find` for each piece when it is first needed."""
    found: dict[Shape, Chunk] = {}

    def visit(chunk: Chunk) -> None:
        found[chunk.origin] = find(chunk)

    def locate(chunks: Sequence[Chunk]) -> list[Chunk]:
        if missing := [chunk for chunk in chunks if chunk.origin not in found]:
            for_each(missing, lambda: visit, threads)
        return [found[chunk.origin] for chunk in chunks]

    return locate


@contextlib.contextmanager
def reading_metadata(source: ByteSource, framework: str) -> Iterator[None]:
    """Report as a `FormatError` what code raises that takes unpickled metadata on trust."""
    try:
        with paused_collector((source.size or 0) > 1 << 18):
            yield
    except Error:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"it is not the metadata of {framework}'s distributed checkpoints"
        cure = "Check what wrote it, or copy it again."
        raise bad_file(source.name, f"{cause}: {quote(str(error))}. {cure}") from None
