"""A stored tensor's row-major bytes in bounded pieces, however it lies."""

from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.expression import Expression
from tensorhaul._common.runtime.progress import Meter
from tensorhaul._common.values.tensors import (
    Bytes,
)
from tensorhaul._compute.evaluation import Evaluation
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._frameworks.base import as_numpy
from tensorhaul._read.leaves import expression_of
from tensorhaul._read.planner import RangeRequest
from tensorhaul._read.session import SMALL
from tensorhaul._read.transfer import Transfer
from tensorhaul._storage.base import Store

_PIECE = 6 << 20  # whole values of every width
_VALUES = 1 << 20


def range_pieces(
    store: Store, offset: int, nbytes: int, io: str = "read"
) -> Generator[Bytes, None, None]:
    for start in range(offset, offset + nbytes, _PIECE):
        out = np.empty(min(_PIECE, offset + nbytes - start), np.uint8)
        if len(out) <= SMALL and io == "read":
            store.read_into(start, out)
        else:
            Transfer({store: [RangeRequest("", start, len(out), 0, 0)]}, [out], io).run(Meter())
        yield out


def tensor_pieces(
    catalog: Catalog, tensor: StoredTensor, io: str = "read", overflowed: set[str] | None = None
) -> Generator[Bytes, None, None]:
    tensor.check()
    if tensor.is_row_major:
        (chunk,) = tensor.chunks
        yield from range_pieces(catalog.store_of(chunk), chunk.offset, tensor.nbytes, io)
    else:
        yield from expression_pieces(tensor.name, expression_of(catalog, tensor, io), overflowed)


def expression_pieces(
    name: str, expression: Expression, overflowed: set[str] | None
) -> Generator[Bytes, None, None]:
    evaluation = Evaluation(expression)
    for piece in evaluation.pieces():
        if evaluation.overflowed and overflowed is not None:
            overflowed.add(name)
        yield piece


def tensor_values(catalog: Catalog, tensor: StoredTensor) -> Iterator[NDArray[Any]]:
    """As `tensor_pieces`, in flat arrays of a bounded number of values."""
    for piece in tensor_pieces(catalog, tensor):
        flat = as_numpy(piece, 0, tensor.dtype, (len(piece) * 8 // tensor.dtype.bits,))
        yield from (flat[start : start + _VALUES] for start in range(0, len(flat), _VALUES))
