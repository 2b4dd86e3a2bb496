"""From wanted tensors to framework tensors: map what can be mapped, and request the rest."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from tensorhaul import _memory
from tensorhaul._dtypes import ALIGNMENT, DType
from tensorhaul._engine import gds, staging
from tensorhaul._engine.catalog import Catalog
from tensorhaul._engine.indexing import Selection
from tensorhaul._engine.plan import Request
from tensorhaul._engine.progress import Meter
from tensorhaul._engine.transfer import Transfer
from tensorhaul._engine.upload import Upload
from tensorhaul._frameworks.base import Device, Framework, GpuMemory
from tensorhaul._memory import BLOCK
from tensorhaul._tensors import Bytes, Shape, Tensor, TensorInfo
from tensorhaul._text import printable, quote
from tensorhaul.errors import UnsupportedError

IO_MODES = ("auto", "map", "read", "direct", "gds")
_LARGE = 64 << 10  # from here on, a tensor's pages are worth freeing on their own
_NOTHING: Bytes = np.empty(0, np.uint8)


class Want(msgspec.Struct, gc=False):
    """One tensor, or the selected part of it, in the dtype and on the device to deliver."""

    info: TensorInfo
    dtype: DType
    device: Device | None = None
    selection: Selection | None = None
    # Memory of the caller's to fill; no tensor is made then.
    into: Bytes | GpuMemory | None = None
    indexed: bool = False  # whether the selection is of a part, and not only undoes strides
    dim: int | None = None  # along which it is one rank's part
    arrives: bool = False  # whether other ranks deliver its bytes
    # Where its bytes are on the host, once that is settled.
    memory: Bytes = _NOTHING
    position: int = 0

    @property
    def shape(self) -> Shape:
        return self.info.shape if self.selection is None else self.selection.shape

    @property
    def stored(self) -> int:
        """Bytes to read."""
        return self.info.nbytes if self.selection is None else self.selection.nbytes

    @property
    def produced(self) -> int:
        if self.dtype is self.info.dtype:
            return self.stored
        return self.stored * self.dtype.bits // self.info.dtype.bits

    @property
    def lands_whole(self) -> bool:
        """Whether the bytes that are read are the result, with no last step in memory."""
        return self.selection is None or self.selection.finish is None

    @property
    def footprint(self) -> int:
        """Bytes that must be allocated for it."""
        free = self.into is not None or (self.device is not None and self.device.kind == "meta")
        return 0 if free else self.produced


class Reading:
    """One batch of wants. `run` may be called on another thread; it touches no framework."""

    def __init__(
        self,
        catalog: Catalog,
        wants: Sequence[Want],
        framework: Framework,
        io: str,
        misaligned: bool = False,
        session: gds.Session | None = None,
    ) -> None:
        self._catalog, self._wants, self._framework = catalog, wants, framework
        self._io = io
        # By GPU, or None for the host, and then by file.
        self._requests: dict[int | None, dict[str, list[Request]]] = {}
        self._targets: list[Any] = []
        self._ready: dict[int, Tensor] = {}  # by the id of their want
        # For the wants that arrive, by their id: where to put their bytes.
        self.destinations: dict[int, tuple[Any, int]] = {}
        self.assemble: Callable[[list[Tensor]], list[Tensor]] | None = None
        self._unmoved = 0  # bytes that need no transfer

        by_file: dict[str, list[Want]] = defaultdict(list)
        elsewhere = []
        dtypes, max_rank = framework.dtypes, framework.max_rank
        for want in wants:
            if want.dtype not in dtypes or len((want.selection or want.info).shape) > max_rank:
                check(want, framework)
            if want.into is None and (want.device is None or is_moved(want, framework)):
                by_file[want.info.file].append(want)
            else:
                elsewhere.append(want)
        self._aim(elsewhere)
        owned = []
        for file, group in by_file.items():
            owned += self._share(file, group, 0 if misaligned else framework.alignment)
        if owned:
            self._allocate(owned)

        self._transfers = []
        for gpu, requests in self._requests.items():
            reads = io == "auto" and not all(map(catalog.is_mappable, requests))
            plan = (catalog.stores, requests, self._targets, "read" if reads else io)
            if gpu is None:
                self._transfers.append(Transfer(*plan))
            elif (ring := staging.ring()) is not None:
                self._transfers.append(Upload(*plan, ring, gpu, session))
        if session is not None and list(self._requests) == [None]:
            session.give_up("it needs a CUDA device of torch or Paddle")

    @property
    def any_thread(self) -> bool:
        files = (file for requests in self._requests.values() for file in requests)
        return all(self._catalog.stores[file].any_thread for file in files)

    @property
    def overflowed(self) -> set[str]:
        return {name for transfer in self._transfers for name in transfer.overflowed}

    def run(self, meter: Meter, between: Callable[[], None] | None = None) -> None:
        meter.add(self._unmoved)
        for transfer in self._transfers:
            transfer.run(meter, between or meter.report)

    def tensors(self) -> list[Tensor]:
        """One for each want; None for those that were read `into` something."""
        wrap = self._framework.wrap
        tensors = []
        self._targets.clear()
        self.destinations.clear()
        try:
            with _memory.paused_collector(len(self._wants) > 5000):
                for want in self._wants:
                    if want.device is None and want.selection is None and want.into is None:
                        tensor = wrap(want.memory, want.position, want.dtype, want.info.shape)
                    else:
                        tensor = self._deliver(want)
                    tensors.append(tensor)
                    want.memory = _NOTHING
        except UnsupportedError as error:
            raise about(want.info, error) from None
        return tensors if self.assemble is None else self.assemble(tensors)

    def _deliver(self, want: Want) -> Tensor:
        if want.into is not None or id(want) in self._ready:
            return self._ready.pop(id(want), None)
        memory, position = want.memory, want.position
        if want.selection is not None and want.selection.finish is not None:
            read = memory[position : position + want.produced]
            memory, position = want.selection.finish(read, ALIGNMENT[want.dtype]), 0
        if want.device is None:
            return self._framework.wrap(memory, position, want.dtype, want.shape)
        return self._framework.move(memory, position, want.dtype, want.shape, want.device)

    def _aim(self, wants: list[Want]) -> None:
        """Request the wants whose memory is the caller's or the framework's."""
        framework, gpus = self._framework, set()
        for want in wants:
            target = want.into
            if target is None and want.device is not None:
                tensor = self._ready[id(want)] = framework.empty(
                    want.dtype, want.shape, want.device
                )
                target = framework.gpu_memory(tensor)
                gpus.add(None if target is None else target.index)
            if target is None:
                self._unmoved += want.stored
                continue
            self._targets.append(target)
            self._request(want, 0, target.index if isinstance(target, GpuMemory) else None)
        for gpu in gpus:
            if gpu is not None:
                # The allocator hands out memory that queued kernels may still be using.
                framework.synchronize(gpu)

    def _share(self, file: str, wants: list[Want], alignment: int) -> list[Want]:
        """Point wants at a mapping, or at the caller's buffer; return those that need a copy."""
        store, io = self._catalog.stores[file], self._io
        views = self._framework.views_buffers and store.peek(0, 0) is not None
        suits = io == "auto" and (views or (self._catalog.is_mappable(file) and store.is_local()))
        if not (suits or io == "map"):
            return wants
        shared, rest = [], []
        start, end, total = 1 << 64, 0, 0
        for want in wants:
            info, selection = want.info, want.selection
            offset, nbytes = info.offset, info.nbytes
            if selection is not None:
                first = selection.start
                offset, nbytes = (0, 0) if first is None else (first, selection.nbytes)
            if (
                not nbytes
                or want.arrives
                or want.dtype is not info.dtype
                or (alignment and (offset % alignment or offset % ALIGNMENT[info.dtype]))
            ):
                rest.append(want)
                continue
            want.position = offset
            shared.append(want)
            total += nbytes
            if offset < start:
                start = offset
            if offset + nbytes > end:
                end = offset + nbytes
        if not shared:
            return wants
        table = self._catalog.tables.get(file)
        if self._catalog.ties or (table is not None and table.overlaps):
            # Separate results must not share memory, so bytes are mapped for one want only.
            candidates, shared, reach = sorted(shared, key=lambda want: want.position), [], 0
            for want in candidates:
                if want.position < reach:
                    rest.append(want)
                    total -= want.stored
                else:
                    shared.append(want)
                    reach = want.position + want.stored
        memory = store.peek(start, end) if views else store.map(start, end)
        if memory is None:
            return wants
        for want in shared:
            want.memory = memory
            want.position -= start
        self._unmoved += total
        return rest

    def _allocate(self, wants: list[Want]) -> None:
        """Lay wants out in one block that mirrors the file, so that neighbours share a read."""
        alignment = max(1, self._framework.alignment)
        wants.sort(key=lambda want: (want.info.file, want.info.offset))
        cursor, follows = 0, -1
        for want in wants:
            info, size = want.info, want.produced
            needed = max(alignment, ALIGNMENT[want.dtype])
            mirrors = want.selection is None and want.dtype is info.dtype
            if not (mirrors and info.offset == follows and cursor % needed == 0):
                cursor += -cursor % 64
                if mirrors and self._io == "direct" and size >= _LARGE and not info.offset % needed:
                    cursor += (info.offset - cursor) % BLOCK  # lets the disk write in place
            want.position = cursor
            cursor += size
            follows = info.offset + size if mirrors else -1
        block = _memory.allocate(cursor, BLOCK if self._io == "direct" else 64)
        leases = len(wants) > 1 and cursor >= _memory.HUGE_PAGE
        self._targets.append(block)
        for want in wants:
            self._request(want, want.position, None)
            want.memory = block
            if leases and want.produced >= _LARGE:
                want.memory, want.position = _memory.lease(block, want.position, want.produced), 0

    def _request(self, want: Want, position: int, gpu: int | None) -> None:
        """Ask for a want's bytes at `position` of the newest target."""
        info, selection, target = want.info, want.selection, len(self._targets) - 1
        if want.arrives:
            self.destinations[id(want)] = self._targets[target], position
            return
        cast = None if want.dtype is info.dtype else (info.dtype, want.dtype)
        requests = self._requests.setdefault(gpu, {}).setdefault(info.file, [])
        if selection is None:
            requests.append(Request(info.name, info.offset, info.nbytes, target, position, cast))
        else:
            offset, run, repeats = selection.offset, selection.run, selection.repeats
            requests.append(Request(info.name, offset, run, target, position, cast, repeats))


def is_moved(want: Want, framework: Framework) -> bool:
    """Whether it is made on the host, and then moved by the framework's own transfer."""
    device = want.device
    if device is None or device.kind == "meta":
        return False
    staged = device.kind == "cuda" and want.lands_whole
    return not staged or staging.checked_ring(framework, device.index or 0) is None


def check(want: Want, framework: Framework) -> None:
    try:
        framework.check(want.dtype, want.shape)
    except UnsupportedError as error:
        raise about(want.info, error) from None


def about(info: TensorInfo, error: UnsupportedError) -> UnsupportedError:
    return UnsupportedError(f"{printable(info.file)}: tensor {quote(info.name)}: {error}")
