"""A stored tensor's row-major bytes in bounded pieces, however it lies.

This is how jobs that pass through once read. With `io="auto"`, what is not in the page cache
is read past it: nobody will ask for it again, and it would only push other data out.
"""

import functools
from collections.abc import Callable, Generator, Iterator

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.expression import Expression
from tensorhaul._common.runtime import recycling
from tensorhaul._common.runtime.pipeline import Pace, Task, results_of
from tensorhaul._common.runtime.progress import Meter
from tensorhaul._common.values.tensors import Bytes
from tensorhaul._compute.evaluation import Evaluation
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._read.leaves import expression_of
from tensorhaul._read.planner import RangeRequest
from tensorhaul._read.session import SMALL
from tensorhaul._read.transfer import COLD, Transfer, route
from tensorhaul._storage.base import Store

PIECE = 6 << 20  # whole values of every width


def range_tasks(store: Store, offset: int, nbytes: int, io: str = "auto") -> Iterator[Task[Bytes]]:
    end = offset + nbytes
    pace = Pace.IN_TURN
    if nbytes > SMALL and store.any_thread and store.tuning().threads > 1:
        pace = Pace.WAITS if store.makes_wait(offset, end) or io == "direct" else Pace.COMPUTES
    if io == "auto":
        io = COLD if pace is Pace.WAITS else "read"
    read_into: Callable[[int, Bytes], None]
    if nbytes <= SMALL and io == "read":
        read_into = store.read_into
    elif nbytes > SMALL and store.is_local():
        read_into = route(store, io, nbytes).read_into  # which may hold a descriptor
    else:
        read_into = functools.partial(_transfer, store, io)
    for start in range(offset, end, PIECE):
        length = min(PIECE, end - start)
        yield Task.of(functools.partial(_read, read_into, start, length), pace, length)


def _read(read_into: Callable[[int, Bytes], None], start: int, length: int) -> Bytes:
    out = recycling.lined_up(start, length)
    read_into(start, out)
    return out


def _transfer(store: Store, io: str, start: int, out: Bytes) -> None:
    """A mount or a server is best read in several parts at once."""
    Transfer({store: [RangeRequest("", start, len(out), 0, 0)]}, [out], io).run(Meter())


def tensor_tasks(catalog: Catalog, tensor: StoredTensor, io: str = "auto") -> Iterator[Task[Bytes]]:
    tensor.check()
    if tensor.is_row_major:
        (chunk,) = tensor.chunks
        yield from range_tasks(catalog.store_of(chunk), chunk.offset, tensor.nbytes, io)
    else:
        yield from expression_tasks(tensor.name, expression_of(catalog, tensor, io), set())


def expression_tasks(
    name: str, expression: Expression, overflowed: set[str]
) -> Iterator[Task[Bytes]]:
    """`name` joins `overflowed` if a cast makes a value infinite."""
    evaluation = Evaluation(expression)

    def noted(piece: Bytes) -> Bytes:
        if evaluation.overflowed:
            overflowed.add(name)
        return piece

    for task in evaluation.tasks():
        yield task.then(noted)


def range_pieces(store: Store, offset: int, nbytes: int) -> Generator[Bytes, None, None]:
    return results_of(range_tasks(store, offset, nbytes))
