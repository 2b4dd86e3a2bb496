"""Parameters as chunks of the flat buffers that DeepSpeed's ZeRO shares out among ranks."""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tensorhaul._common.values.tensors import Shape
from tensorhaul._formats.assembly import flat_boxes
from tensorhaul._formats.stored_tensor import Chunk, StoredTensor

_MOST_ALIGNMENT = 4096  # values at the end of a group, for each rank


class MisfitError(ValueError):
    """The buffers do not have the sizes that the parameters' shapes need."""


class Flat:
    """Buffers that count as one, end to end."""

    def __init__(self, buffers: Sequence[StoredTensor]) -> None:
        if not buffers or any(buffer.dtype is not buffers[0].dtype for buffer in buffers):
            raise MisfitError("its flat buffers are missing, or of several dtypes")
        self.dtype = buffers[0].dtype
        self.file = buffers[0].file
        self._chunks = [_only_chunk(buffer) for buffer in buffers]
        counts = (math.prod(buffer.shape) for buffer in buffers)
        self._starts = [0, *itertools.accumulate(counts)]
        self.size = self._starts[-1]

    def chunks(self, shape: Shape, first: int, start: int, count: int) -> Iterator[Chunk]:
        """For `count` values of a tensor from its value `first` on, which lie here from `start`."""
        if start + count > self.size and count > 0:
            raise MisfitError(f"its flat buffers end after {self.size} values, which is too soon")
        width = self.dtype.bits // 8
        while count > 0:
            number = bisect.bisect_right(self._starts, start) - 1
            buffer = self._chunks[number]
            offset = buffer.offset + (start - self._starts[number]) * width
            taken = min(count, self._starts[number + 1] - start)
            boxes = flat_boxes(shape, first, first + taken) if shape else [((), (), 0)]
            for origin, box, position in boxes:
                at = offset + position * width
                yield Chunk(origin, box, buffer.file, at, codec=buffer.codec, crc=buffer.crc)
            first += taken
            start += taken
            count -= taken


def _only_chunk(buffer: StoredTensor) -> Chunk:
    buffer.check()
    if not buffer.is_row_major or buffer.dtype.bits < 8:
        raise MisfitError("a flat buffer is not contiguous")
    return buffer.chunks[0]


def cut_once(
    shapes: Mapping[str, Shape], paddings: Sequence[int] | None, pieces: Sequence[StoredTensor]
) -> dict[str, StoredTensor]:
    """Stages 1 and 2 lay a group end to end, and give each rank one piece of that."""
    flat = Flat(pieces)
    tensors = {}
    start = 0
    for (name, shape), padding in zip(shapes.items(), paddings or [0] * len(shapes), strict=True):
        count = math.prod(shape)
        tensors[name] = _tensor(name, shape, flat, flat.chunks(shape, 0, start, count))
        start += count + padding
    if flat.size - start > _MOST_ALIGNMENT * len(pieces):
        raise MisfitError(f"a group has {flat.size} values, and its parameters only {start}")
    return tensors


def each_cut(shapes: Mapping[str, Shape], ranks: Sequence[Flat]) -> dict[str, StoredTensor]:
    """Stage 3 pads each parameter and cuts it evenly. A rank has its shares end to end."""
    tensors = {}
    start = 0
    for name, shape in shapes.items():
        count = math.prod(shape)
        share = -(-count // len(ranks))
        chunks: list[Chunk] = []
        for rank, flat in enumerate(ranks):
            first = rank * share
            chunks += flat.chunks(shape, first, start, min(share, count - first))
        tensors[name] = _tensor(name, shape, ranks[0], chunks)
        start += share
    for flat in ranks:
        if flat.size != start or flat.dtype is not ranks[0].dtype:
            raise MisfitError(f"a rank has {flat.size} values, where its shares make {start}")
    return tensors


def _tensor(name: str, shape: Shape, flat: Flat, chunks: Iterable[Chunk]) -> StoredTensor:
    if found := list(chunks):
        return StoredTensor.of_chunks(name, flat.dtype, shape, found)
    return StoredTensor(name, flat.dtype, shape, 0, flat.file, 0)
