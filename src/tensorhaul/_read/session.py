"""The one load sequence: make requests, agree on them, run them, and report."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator

import msgspec

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.runtime import host_memory
from tensorhaul._common.runtime.progress import Meter, ProgressOption, metering
from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.values.dtypes import DType
from tensorhaul._common.values.tensors import Tensor
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._kernels.cast import warn_overflow
from tensorhaul._read.cast_rule import CastRule, must_stay_exact
from tensorhaul._read.executor import Ranks, Requests, handed_over
from tensorhaul._read.options import ReadOptions
from tensorhaul._read.request import TensorRequest, about
from tensorhaul._read.selection import select

SMALL = 128 << 10  # up to here, a copy is cheaper than a mapping or a plan
ALONE = Ranks()


class LoadSession:
    """Reads tensors of one catalog, which stays the caller's, with one set of options.

    With a process group, `read` and `stream` are collective.
    """

    def __init__(self, catalog: Catalog, options: ReadOptions, ranks: Ranks = ALONE) -> None:
        self.catalog = catalog
        self.options = options
        self.casts = CastRule(options.dtype)
        self._gds = None
        if options.io == "gds":
            from tensorhaul._gpu.gds import GdsSession

            self._gds = GdsSession()
        self._executor = ranks.executor(catalog, options, self._gds)
        self._has_small_reads = options.io in ("auto", "read") and not (
            options.dtype.is_set or options.framework.views_buffers
        )

    def request(self, tensor: StoredTensor, index: object = ...) -> TensorRequest:
        """A request for `tensor[index]`. Without an index, for all of it, or this rank's part."""
        options = self.options
        dim = None
        alias = options.framework.aliases.get(tensor.dtype)
        if alias:
            tensor = msgspec.structs.replace(tensor, dtype=alias)
        if index is ... and options.partitioner is not None:
            dim = options.partitioner.dimension(tensor)
            if dim is not None:
                index = options.partitioner.index(tensor, dim)
        is_part = index is not ...
        selection = None
        if is_part or not tensor.is_plain:
            selection = select(tensor, index)
        dtype = self._dtype_of(tensor)
        device = options.device(tensor.name)
        return TensorRequest(tensor, dtype, device, selection, is_part, dim)

    def _dtype_of(self, tensor: StoredTensor) -> DType:
        if not self.options.dtype.is_set:
            return tensor.dtype
        dtype_of = self.catalog.dtype_of
        stored_name = self.catalog.stored_names.get(tensor.name)
        was_scale = stored_name is not None and must_stay_exact(stored_name, dtype_of)
        return self.casts.result(tensor.name, tensor.dtype, dtype_of, was_scale)

    def requests(self, tensors: Iterable[StoredTensor]) -> list[TensorRequest]:
        """A request for each tensor. The usual one is made inline, as there may be very many."""
        options = self.options
        device = options.device.default
        if options.dtype.is_set or options.device.exact or options.partitioner is not None:
            return list(map(self.request, tensors))
        return [
            TensorRequest(t, t.dtype, device) if t.is_plain else self.request(t) for t in tensors
        ]

    def read(self, requests: Requests, progress: ProgressOption = False) -> list[Tensor]:
        self._executor.agree(requests, None)
        with self._running(requests, progress, batched=False) as meter:
            return self._executor.read(requests, meter)

    def stream(
        self, requests: Requests, budget: int | None, progress: ProgressOption | Meter = False
    ) -> Generator[tuple[str, Tensor], None, None]:
        """Names and tensors in order. What is read and not yet yielded stays within `budget`.

        Without one, all are read when the first is asked for. A `Meter` as `progress` is that of
        a larger call, which does the reporting.
        """
        self._executor.agree(requests, budget)

        def named_tensors() -> Generator[tuple[str, Tensor], None, None]:
            with self._running(requests, progress, batched=budget is not None) as meter:
                if budget is None:
                    tensors = handed_over(self._executor.read(requests, meter))
                else:
                    tensors = self._executor.stream(requests, budget, meter)
                with contextlib.closing(tensors):
                    for request in requests:  # `zip` would keep the last tensor alive
                        yield request.tensor.name, next(tensors)

        return named_tensors()

    def one(self, tensor: StoredTensor, index: object = ...) -> Tensor:
        """One tensor or slice. A small plain range is its own plan."""
        request = self.request(tensor, index)
        framework = self.options.framework
        offset = request.plain_offset
        nbytes = request.stored
        shape = request.shape
        if (
            not self._has_small_reads
            or offset is None
            or nbytes > SMALL
            or request.device is not None
            or request.dtype not in framework.dtypes
            or len(shape) > framework.max_rank
        ):
            return self.read([request])[0]
        memory = host_memory.allocate(nbytes, framework.alignment)
        self.catalog.stores[tensor.file].read_into(offset, memory)
        try:
            return framework.wrap(memory, 0, request.dtype, shape)
        except UnsupportedError as error:
            raise about(tensor, error) from None

    @contextlib.contextmanager
    def _running(
        self, requests: Requests, progress: ProgressOption | Meter, batched: bool
    ) -> Iterator[Meter]:
        catalog = self.catalog
        if catalog.streams and not _is_one_pass(requests, batched):
            catalog.spool_streams()
        self.casts.report(catalog.name)
        if isinstance(progress, Meter):
            yield progress
        else:
            with loading_meter(progress, requests, catalog.name) as meter:
                yield meter
        if self._gds is not None:
            self._gds.report(catalog.name)
        catalog.finish_streams()


class Handle:
    """What the inside needs of an open `Checkpoint`."""

    _session: LoadSession
    _catalog: Catalog


@contextlib.contextmanager
def loading_meter(progress: ProgressOption, requests: Requests, source: str) -> Iterator[Meter]:
    total = sum(request.stored for request in requests) if progress else 0
    with metering(progress, total, "Loading") as meter:
        try:
            yield meter
        finally:  # a stream may be left early
            warn_overflow(meter.overflowed, source)


def _is_one_pass(requests: Requests, batched: bool) -> bool:
    """Whether each file is read forwards and once. One batch is read in the file's order."""
    offsets = defaultdict(list)
    for request in requests:
        if request.device is not None or request.selection is not None:
            return False
        if request.stored:
            offsets[request.tensor.file].append(request.tensor.offset)
    runs = offsets.values() if batched else map(sorted, offsets.values())
    return all(a < b for run in runs for a, b in itertools.pairwise(run))
