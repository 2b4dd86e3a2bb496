"""Whole tensors from the pieces that ranks saved."""

import contextlib
import itertools
import math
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


def reach(chunks: Sequence[Chunk]) -> Shape:
    """The shape that the pieces span, for a format that records no other."""
    held = [chunk for chunk in chunks if 0 not in chunk.shape] or chunks
    ends = [[low + size for low, size in zip(c.origin, c.shape, strict=False)] for c in held]
    return tuple(map(max, zip(*ends, strict=False)))


def mixed_up(name: str, dtype: DType | str, shape: Shape, source: str, fault: str) -> StoredTensor:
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
    """Of replicas, the first is read. Unless the rest cover it exactly once, it is refused."""
    if not isinstance(dtype, DType):
        return unsupported_tensor(name, dtype, shape, source)
    boxes: dict[tuple[Shape, Shape], Chunk] = {}
    for piece in pieces:
        if 0 not in piece.shape:
            boxes.setdefault((piece.origin, piece.shape), piece)
    if fault := cover_fault(shape, list(boxes)):
        return mixed_up(name, dtype, shape, source, fault)
    if not boxes:
        return StoredTensor(name, dtype, shape, 0, source, 0)
    if dtype.bits < 8 and (len(boxes) > 1 or locate is not None):
        return unsupported_tensor(name, dtype, shape, source, "is in pieces of packed values")
    return StoredTensor.of_chunks(name, dtype, shape, list(boxes.values()), locate)


def cover_fault(shape: Shape, boxes: list[tuple[Shape, Shape]]) -> str | None:
    """A box is the sum of the orthants at its corners, with alternating signs. So boxes cover a
    tensor once exactly if their corners cancel its own, and the first left over shows where not.
    """
    if shape_overflows(shape) or any(not len(o) == len(s) == len(shape) for o, s in boxes):
        return "has pieces whose shapes do not fit"
    if not boxes:
        return None if 0 in shape else "has no piece at all"
    origins, sizes = (list(zip(*side, strict=True)) for side in zip(*boxes, strict=True))
    ends = [list(map(int.__add__, *axis)) for axis in zip(origins, sizes, strict=True)]
    if any(max(axis) > size for axis, size in zip(ends, shape, strict=True)):
        return f"has a piece outside its shape {shape}"
    cut = [axis for axis, size in enumerate(shape) if min(sizes[axis]) < size]
    if len(cut) > _MOST_CUT_AXES:
        return f"is cut along more than the limit of {_MOST_CUT_AXES} axes"
    corners: Counter[Shape] = Counter()
    for far in itertools.product((False, True), repeat=len(cut)):
        sides = list(zip(cut, far, strict=True))
        points = zip(*((ends if end else origins)[axis] for axis, end in sides), strict=True)
        own = tuple(shape[axis] * end for axis, end in sides)
        counted = Counter(points if cut else [()])
        counted[own] -= 1
        (corners.subtract if sum(far) % 2 else corners.update)(counted)
    first = min((corner for corner, count in corners.items() if count), default=None)
    if first is None:
        return None
    place = [dict(zip(cut, first, strict=True)).get(axis, 0) for axis in range(len(shape))]
    if corners[first] < 0:
        return f"has a hole at {place}: a rank's piece is missing"
    return f"has pieces that overlap at {place}"


def flat_boxes(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape, int]]:
    """A range of a raveled box as boxes: each one's origin, shape and place in the range."""
    position = start
    while position < stop:
        axis = 0
        while position % (inner := math.prod(shape[axis + 1 :])) or position + inner > stop:
            axis += 1
        origin = tuple(position // math.prod(shape[a + 1 :]) % n for a, n in enumerate(shape))
        count = min(shape[axis] - origin[axis], (stop - position) // inner)
        yield origin, (1,) * axis + (count, *shape[axis + 1 :]), position - start
        position += count * inner


def on_demand(find: Callable[[Chunk], Chunk], threads: int) -> Locate:
    """For one tensor's pieces: each is looked for once, when it is first needed."""
    found: dict[Shape, Chunk] = {}

    def visit(chunk: Chunk) -> None:
        found[chunk.origin] = find(chunk)

    def locate(chunks: Sequence[Chunk]) -> list[Chunk]:
        if due := [chunk for chunk in chunks if chunk.origin not in found]:
            for_each(due, lambda: visit, threads)
        return [found[chunk.origin] for chunk in chunks]

    return locate


@contextlib.contextmanager
def reading_metadata(source: ByteSource, framework: str) -> Iterator[None]:
    """Around code that takes the unpickled metadata on trust."""
    try:
        with paused_collector((source.size or 0) > 1 << 18):
            yield
    except Error:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"it is not the metadata of {framework}'s distributed checkpoints"
        cure = "Check what wrote it, or copy it again."
        raise bad_file(source.name, f"{cause}: {quote(str(error))}. {cure}") from None
