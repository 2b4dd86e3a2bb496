"""Fills one framework's tensors in place."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from tensorhaul._common.runtime.progress import Meter
from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import listing, printable, quote, warn
from tensorhaul._common.values.dtypes import CASTABLE
from tensorhaul._common.values.tensors import Bytes, Shape, flat_bytes
from tensorhaul._fill import overlap, suspicions
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._frameworks.base import GpuMemory
from tensorhaul._frameworks.fill_target import FillTarget
from tensorhaul._gpu import pinned_pool
from tensorhaul._lazy.tensor import LazyTensor, as_lazy
from tensorhaul._read.executor import Ranks
from tensorhaul._read.leaves import expression_of
from tensorhaul._read.request import TensorRequest
from tensorhaul._read.session import LoadSession
from tensorhaul._write import tensor_source

_IN_TRANSIT = 128 << 20
_TRANSPOSED = (
    "it would fit transposed. Between frameworks, pass convention=; otherwise load from "
    "`Checkpoint.lazy()`, with `.T` on such tensors."
)


class Fill:
    """One framework's share of the work. Creation checks it, and changes nothing.

    Every way of filling a model goes through this class and `prepare_all`, and so has their guards.
    """

    def __init__(
        self,
        holder: FillTarget,
        session: LoadSession,
        stored: Mapping[str, StoredTensor],
        *,
        convention: str | None,
    ) -> None:
        """`stored` is by the target's names. `convention` is its layout, if that is known."""
        self.holder = holder
        self._session = session
        self._stored = stored
        self._layout_warning = suspicions.of_layout(convention, holder, stored)
        holder.adapt(stored, lambda name: session.request(stored[name]).shape)
        tied: dict[object, list[str]] = defaultdict(list)
        for name in holder.tensors:
            try:
                dtype, shape = holder.describe(name)
            except UnsupportedError as error:
                if name in stored:
                    raise UnsupportedError(f"the target's {quote(name)}: {error}") from None
                tied[name].append(name)
            else:
                tied[holder.key(name), dtype, shape].append(name)
        self.missing: list[str] = []
        self.requests: list[TensorRequest] = []
        self._names: list[list[str]] = []  # that each request fills
        for names in tied.values():
            if requests := [self._request(name, stored[name]) for name in names if name in stored]:
                self.check_tie(requests)
                self.requests.append(requests[0])
                self._names.append(names)
            else:
                self.missing += [name for name in names if name not in holder.optional]

    def likely_cause(self) -> str:
        """A sentence on why names, shapes or dtypes may not fit; or nothing."""
        catalog = self._session.catalog
        return self._layout_warning or suspicions.of_quantisation(
            catalog, self.holder, self._stored
        )

    def _request(self, name: str, tensor: StoredTensor) -> TensorRequest:
        """The request that fills the target's `name`. Raises if the stored tensor does not fit."""
        dtype, shape = self.holder.describe(name)
        request = self._local_part(name, tensor)
        self._check_shape(name, tensor, request.shape, shape)
        # The request's dtype is what the stored one means to the framework: U16 is Paddle's BF16.
        if dtype is not request.dtype and not {dtype, request.dtype} <= CASTABLE:
            cause = f"is {tensor.dtype}, but the target's is {dtype}, and only wide floats are cast"
            raise self._misfit(name, tensor, cause, "give the target that dtype.")
        if self.holder.is_placeholder(name):
            device = self.holder.device_of(name) or request.device
            return msgspec.structs.replace(request, dtype=dtype, device=device)
        memory = self._memory(name, request)
        return msgspec.structs.replace(request, dtype=dtype, device=None, into=memory)

    def _local_part(self, name: str, tensor: StoredTensor) -> TensorRequest:
        """A request for as much of the stored tensor as this process holds of the target."""
        index: object = ...
        if (spread := self.holder.sharding(name)) is not None:
            whole_shape, sharding = spread
            try:
                index = sharding.local_shards(whole_shape)[0].index
            except UnsupportedError as error:
                raise UnsupportedError(f"the target's {quote(name)}: {error}") from None
            self._check_shape(name, tensor, tensor.shape, whole_shape)
        return self._session.request(tensor, index)

    def _check_shape(self, name: str, tensor: StoredTensor, found: Shape, wanted: Shape) -> None:
        if found == wanted:
            return
        cure = "check that the model's configuration fits the checkpoint."
        if len(found) > 1 and found[::-1] == wanted:
            cure = _TRANSPOSED
        raise self._misfit(name, tensor, f"has shape {found}, but the target's has {wanted}", cure)

    def _misfit(self, name: str, tensor: StoredTensor, cause: str, cure: str) -> ValueError:
        message = f"{printable(tensor.file)}: tensor {quote(name)} {cause}."
        return ValueError(f"{message} Nothing was changed; {cure} {self.likely_cause()}".rstrip())

    def _memory(self, name: str, request: TensorRequest) -> Bytes | GpuMemory | None:
        """The tensor's own bytes, if the file's can go straight there."""
        framework = self.holder.framework
        tensor = self.holder.tensors[name]
        view = framework.view(tensor)
        source = request.tensor.expression  # which may be made from this very tensor
        if not request.can_land_in(on_gpu=view is None) or (source and source.is_live):
            return None
        if view is None:
            return pinned_pool.reachable_memory(framework, tensor)
        unpacked = request.dtype.bits < 8 and view.dtype != np.uint8
        straight = view.flags.c_contiguous and view.dtype.isnative and not unpacked
        return flat_bytes(view) if straight else None

    def check_tie(self, requests: list[TensorRequest]) -> None:
        """Raise unless these requests, which fill the same memory, have the same values."""
        catalog = self._session.catalog
        names = [request.tensor.name for request in requests]
        distinct = {catalog.ties.get(r.tensor.name, r.tensor.name): r.tensor for r in requests}
        if len(distinct) > 1:
            items = [
                tensor_source.from_catalog("", catalog, tensor) for tensor in distinct.values()
            ]
            held = (tensor_source.converted(item, requests[0].dtype, set()) for item in items)
            if len(set(map(tensor_source.checksum, held))) > 1:
                raise ValueError(
                    f"{printable(catalog.name)}: {listing(names)} differ, but are tied in the "
                    "target. Nothing was changed; untie them there."
                )

    def warn(self) -> None:
        if self._layout_warning and self.requests:
            warn(f"{printable(self._session.catalog.name)}: {self._layout_warning}", UserWarning)

    def reads_callers_memory(self) -> bool:
        catalog = self._session.catalog
        return any(overlap.may_be_overwritten(catalog, r.tensor) for r in self.requests)

    def spans(self) -> list[overlap.Span | None]:
        """The memory that each request overwrites."""
        holder = self.holder
        spans = []
        for name, *_ in self._names:
            is_replaced = holder.is_placeholder(name)
            tensor = holder.tensors[name]
            spans.append(None if is_replaced else overlap.span_of(holder.framework, tensor))
        return spans

    def copy_sources_in(self, targets: overlap.Targets) -> None:
        """Set aside the values that a write to one of `targets` would change."""
        catalog = self._session.catalog
        for number, own in enumerate(self.spans()):
            name = next(name for name in self._names[number] if name in self._stored)
            tensor = self._stored[name]
            if not overlap.may_be_overwritten(catalog, tensor):
                continue
            if overlap.is_overwritten(catalog, tensor, own, targets):
                copy = as_lazy(LazyTensor(expression_of(catalog, tensor)).read())
                aside = StoredTensor.computed(tensor.name, copy._expression, tensor.file)
                self.requests[number] = self._request(name, aside)

    def run(self, ranks: Ranks, meter: Meter) -> None:
        holder = self.holder
        session = self._session
        pairs = list(zip(self.requests, self._names, strict=True))
        # Values that have to be copied into their tensors come in bounded batches, on every rank.
        copies = any(r.into is None and not holder.is_placeholder(names[0]) for r, names in pairs)
        budget = _IN_TRANSIT if any(ranks.share(copies)) else None
        with contextlib.closing(session.stream(self.requests, budget, meter)) as loaded:
            with ranks.together():
                holder.begin(session.options.device.default)
            try:
                for (request, names), (_, values) in zip(pairs, loaded, strict=True):
                    if holder.is_placeholder(names[0]):
                        holder.replace(names, values)
                    elif request.into is None:
                        holder.assign(names[0], values)
            finally:
                holder.end([name for names in self._names for name in names])


def _check_ties_between(fills: Sequence[Fill]) -> None:
    """A model shares its memory with its own `state_dict()`, and perhaps with other models."""
    by_memory: dict[object, list[TensorRequest]] = defaultdict(list)
    for fill in fills:
        for request, span in zip(fill.requests, fill.spans(), strict=True):
            if span is not None and span != overlap.ANYWHERE:
                by_memory[span, request.dtype, request.shape].append(request)
    for requests in by_memory.values():
        if len(requests) > 1:
            fills[0].check_tie(requests)


def prepare_all(fills: Sequence[Fill]) -> None:
    """The last step before any of them runs: give their warnings, and make their order harmless."""
    if len(fills) > 1:
        _check_ties_between(fills)
    for fill in fills:
        fill.warn()
    if any(fill.reads_callers_memory() for fill in fills):
        targets = overlap.Targets(span for fill in fills for span in fill.spans())
        for fill in fills:
            fill.copy_sources_in(targets)
