"""Tensors on their way into a file, as bounded pieces of row-major little-endian bytes."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence

import msgspec
import numpy as np
import xxhash

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.expression import Expression
from tensorhaul._common.runtime.pipeline import Pipeline, Task, results_of
from tensorhaul._common.runtime.recycling import scratch
from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import quote
from tensorhaul._common.values import packing
from tensorhaul._common.values.dtypes import DType, byte_size
from tensorhaul._common.values.tensors import Bytes, Shape, Tensor, flat_bytes
from tensorhaul._compute import arithmetic
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._frameworks.base import Framework, GpuMemory, Spread
from tensorhaul._gpu import pinned_pool
from tensorhaul._kernels.cast import cast
from tensorhaul._read.leaves import Stored, expression_of
from tensorhaul._read.pieces import expression_tasks, tensor_tasks
from tensorhaul._read.session import SMALL

PIECE = 4 << 20


class TensorSource(msgspec.Struct, gc=False):
    name: str
    dtype: DType
    shape: Shape
    nbytes: int
    pieces: Callable[[], Generator[Bytes, None, None]]
    # The same pieces as tasks, if they take work to make. They then stay valid for good.
    tasks: Callable[[], Iterator[Task[Bytes]]] | None = None
    any_thread: Callable[[], bool] = lambda: False  # whether a thread of ours may make them
    # Its very bytes, if a driver copy gets them.
    on_gpu: Callable[[], GpuMemory | None] = lambda: None
    # For a tensor that is spread over ranks, in the place of `pieces`: the origins and the values
    # of the parts that this rank holds.
    parts: "list[tuple[Shape, TensorSource]] | None" = None
    expression: Callable[[], Expression] | None = None  # for one that is not in memory
    is_snapshot: bool = False  # whether its pieces are our own copy, which lasts as the save does


def from_tensor(
    name: str, tensor: Tensor, framework: Framework, staged: bool = True
) -> TensorSource:
    """`staged` pieces from a GPU hold pinned memory, so only a few may be under way at once."""
    tensor = framework.hold(tensor)
    dtype, shape = framework.describe(tensor)
    _check_whole_bytes(dtype, shape)
    nbytes = byte_size(dtype, shape)
    on_gpu = functools.partial(pinned_pool.reachable_memory, framework, tensor)
    staging = on_gpu if staged else lambda: None
    pieces = functools.partial(_pieces, name, tensor, framework, dtype, nbytes, staging)
    any_thread = functools.partial(_is_free_threaded, tensor, framework)
    return TensorSource(name, dtype, shape, nbytes, pieces, None, any_thread, on_gpu)


def from_spread(name: str, spread: Spread, framework: Framework) -> TensorSource:
    def pieces() -> Generator[Bytes, None, None]:
        raise UnsupportedError(f"tensor {quote(name)} is spread over ranks")

    dtype = spread.dtype
    shape = spread.shape
    if dtype.bits < 8:
        raise UnsupportedError(f"{dtype} values are not gathered from ranks; view them as uint8")
    parts = [(origin, from_tensor(name, part, framework, False)) for origin, part in spread.parts]
    return TensorSource(name, dtype, shape, byte_size(dtype, shape), pieces, parts=parts)


def _is_free_threaded(tensor: Tensor, framework: Framework) -> bool:
    return framework.views_on_any_thread and framework.view(tensor) is not None


def from_catalog(
    name: str, catalog: Catalog, tensor: StoredTensor, io: str = "auto"
) -> TensorSource:
    """A stored tensor, read a piece at a time."""
    tensor.check()
    if tensor.expression is not None:
        return from_expression(name, expression_of(catalog, tensor), set())
    tasks = functools.partial(tensor_tasks, catalog, tensor, io)

    def any_thread() -> bool:
        stores = map(catalog.store_of, tensor.chunks)
        return all(store.any_thread and store.tuning().threads > 1 for store in stores)

    return TensorSource(
        name,
        tensor.dtype,
        tensor.shape,
        tensor.nbytes,
        _pieces_from(tasks, tensor.nbytes),
        tasks,
        any_thread,
        expression=functools.partial(expression_of, catalog, tensor, io),
    )


def from_expression(name: str, expression: Expression, overflowed: set[str]) -> TensorSource:
    """It has threads of its own, so files of such tensors are written one at a time."""
    if isinstance(expression, Stored):
        expression.catalog.check_open()
        return from_catalog(name, expression.catalog, expression.tensor, expression.io)
    dtype = expression.dtype
    shape = expression.shape
    _check_whole_bytes(dtype, shape)
    tasks = functools.partial(expression_tasks, name, expression, overflowed)
    nbytes = byte_size(dtype, shape)
    pieces = _pieces_from(tasks, nbytes)
    return TensorSource(name, dtype, shape, nbytes, pieces, tasks, expression=lambda: expression)


def _pieces_from(
    tasks: Callable[[], Iterator[Task[Bytes]]], nbytes: int
) -> Callable[[], Generator[Bytes, None, None]]:
    if nbytes > SMALL:
        return lambda: results_of(tasks())
    return lambda: (piece for task in tasks() for piece in task.run())


@contextlib.contextmanager
def made_ahead(
    tensors: Sequence[TensorSource], one_of: int = 1
) -> Iterator[Iterator[TensorSource]]:
    """The same tensors, to be read once and in order. Their pieces are made before they are due.

    `one_of` is as for `Pipeline`.
    """

    def is_worth_it(tensor: TensorSource) -> bool:
        return tensor.tasks is not None and tensor.nbytes > SMALL

    def from_the_pipeline(tensor: TensorSource) -> TensorSource:
        if not is_worth_it(tensor):
            return tensor
        return msgspec.structs.replace(tensor, pieces=pipeline.next_group)

    groups = (tensor.tasks() for tensor in filter(is_worth_it, tensors) if tensor.tasks)
    with contextlib.closing(Pipeline(groups, one_of=one_of)) as pipeline:
        yield map(from_the_pipeline, tensors)


def _check_whole_bytes(dtype: DType, shape: Shape) -> None:
    if dtype.bits < 8 and math.prod(shape) * dtype.bits % 8:
        raise UnsupportedError(f"{dtype} values of shape {shape} do not fill whole bytes; pad it")


def _pieces(
    name: str,
    tensor: Tensor,
    framework: Framework,
    dtype: DType,
    nbytes: int,
    staging: Callable[[], GpuMemory | None],
) -> Generator[Bytes, None, None]:
    try:
        if (on_gpu := staging()) is not None:
            yield from pinned_pool.download(on_gpu, nbytes)
        else:
            yield from _framework_pieces(tensor, framework, dtype)
    except UnsupportedError as error:
        raise UnsupportedError(f"tensor {quote(name)}: {error}") from None


def _framework_pieces(
    tensor: Tensor, framework: Framework, dtype: DType
) -> Generator[Bytes, None, None]:
    arrays = framework.arrays(tensor, PIECE * 8 // max(8, dtype.bits))
    if dtype.bits < 8 and (first := next(arrays, None)) is not None:
        arrays = itertools.chain([first], arrays)
        if first.dtype != np.uint8:  # they come one to a byte
            yield from packing.pack_all(map(flat_bytes, arrays), dtype.bits)
    for array in arrays:
        yield flat_bytes(
            array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())
        )


def converted(tensor: TensorSource, dtype: DType, overflowed: set[str]) -> TensorSource:
    """The tensor in another float dtype. Its name joins `overflowed` if a value does."""
    if dtype is tensor.dtype:
        return tensor
    source = None if tensor.expression is None else tensor.expression()
    expression = source and arithmetic.converted(source, dtype)
    if expression is not None and not isinstance(source, Stored):
        return from_expression(tensor.name, expression, overflowed)

    def cast_piece(piece: Bytes) -> Bytes:
        out = scratch((len(piece) * dtype.bits // tensor.dtype.bits,), np.dtype(np.uint8))
        if cast(piece, tensor.dtype, out, dtype):
            overflowed.add(tensor.name)
        return out

    def tasks() -> Iterator[Task[Bytes]]:
        # Pieces that are not tasks may be a framework's to make, on the caller's thread.
        uncast = [Task(tensor.pieces)] if tensor.tasks is None else tensor.tasks()
        return (task.then(cast_piece) for task in uncast)

    nbytes = byte_size(dtype, tensor.shape)
    parts = tensor.parts and [(at, converted(part, dtype, overflowed)) for at, part in tensor.parts]
    return TensorSource(
        tensor.name,
        dtype,
        tensor.shape,
        nbytes,
        _pieces_from(tasks, nbytes),
        tasks,
        tensor.any_thread,
        parts=parts,
        expression=None if expression is None else lambda: expression,
    )


def checksum(tensor: TensorSource) -> str:
    state = xxhash.xxh3_64()
    for piece in tensor.pieces():
        state.update(piece.data)
    return state.hexdigest()
