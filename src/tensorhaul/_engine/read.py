"""From wanted tensors to framework tensors: map what can be mapped, and request the rest."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from tensorhaul import _memory
from tensorhaul._dtypes import ALIGNMENT, DType
from tensorhaul._engine.catalog import Catalog
from tensorhaul._engine.indexing import Selection
from tensorhaul._engine.plan import Request
from tensorhaul._engine.progress import Meter
from tensorhaul._engine.transfer import Transfer
from tensorhaul._frameworks.base import Device, Framework
from tensorhaul._tensors import Bytes, Shape, Tensor, TensorInfo
from tensorhaul._text import printable, quote
from tensorhaul.errors import UnsupportedError

IO_MODES = ("auto", "map", "read", "direct")
_LARGE = 64 << 10  # from here on, a tensor's pages are worth freeing on their own
_NOTHING: Bytes = np.empty(0, np.uint8)


class Want(msgspec.Struct, gc=False):
    """One tensor, or the selected part of it, in the dtype and on the device to deliver."""

    info: TensorInfo
    dtype: DType
    device: Device | None = None
    selection: Selection | None = None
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
        return self.stored * self.dtype.bits // self.info.dtype.bits


class Reading:
    """One batch of wants. `run` may be called on another thread; it touches no framework."""

    def __init__(
        self,
        catalog: Catalog,
        wants: Sequence[Want],
        framework: Framework,
        io: str,
        misaligned: bool = False,
    ) -> None:
        self._catalog, self._wants, self._framework, self._io = catalog, wants, framework, io
        self._requests: dict[str, list[Request]] = defaultdict(list)
        self._targets: list[Bytes] = []
        self._unmoved = 0  # bytes that need no transfer

        by_file: dict[str, list[Want]] = defaultdict(list)
        dtypes, max_rank = framework.dtypes, framework.max_rank
        for want in wants:
            if want.dtype not in dtypes or len((want.selection or want.info).shape) > max_rank:
                check(want, framework)
            if want.device is not None and want.device.kind == "meta":
                self._unmoved += want.stored
            else:
                by_file[want.info.file].append(want)
        owned = []
        for file, group in by_file.items():
            owned += self._share(file, group, 0 if misaligned else framework.alignment)
        if owned:
            self._allocate(owned)
        self._transfer = Transfer(catalog.stores, self._requests, self._targets, io)
        self.overflowed = self._transfer.overflowed

    def run(self, meter: Meter, between: Callable[[], None] | None = None) -> None:
        meter.add(self._unmoved)
        self._transfer.run(meter, between or meter.report)

    def tensors(self) -> list[Tensor]:
        framework, wrap = self._framework, self._framework.wrap
        tensors = []
        try:
            with _memory.paused_collector(len(self._wants) > 5000):
                for want in self._wants:
                    if want.device is None and want.selection is None:
                        tensor = wrap(want.memory, want.position, want.dtype, want.info.shape)
                    else:
                        tensor = _deliver(want, framework)
                    tensors.append(tensor)
                    want.memory = _NOTHING
        except UnsupportedError as error:
            raise about(want.info, error) from None
        return tensors

    def _share(self, file: str, wants: list[Want], alignment: int) -> list[Want]:
        """Point wants at a mapping, or at the caller's buffer; return those that need a copy."""
        store, io = self._catalog.stores[file], self._io
        views = self._framework.views_buffers and store.peek(0, 0) is not None
        if io not in ("auto", "map") or not (views or io == "map" or store.is_local()):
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
                    cursor += (info.offset - cursor) % 4096  # lets the disk write in place
            want.position = cursor
            cursor += size
            follows = info.offset + size if mirrors else -1
        block = _memory.allocate(cursor, 4096 if self._io == "direct" else 64)
        leases = len(wants) > 1 and cursor >= _memory.HUGE_PAGE
        self._targets.append(block)
        for want in wants:
            self._request(want, len(self._targets) - 1, want.position)
            want.memory = block
            if leases and want.produced >= _LARGE:
                want.memory, want.position = _memory.lease(block, want.position, want.produced), 0

    def _request(self, want: Want, target: int, position: int) -> None:
        info, selection = want.info, want.selection
        cast = None if want.dtype is info.dtype else (info.dtype, want.dtype)
        requests = self._requests[info.file]
        if selection is None:
            requests.append(Request(info.name, info.offset, info.nbytes, target, position, cast))
            return
        for offset in selection.offsets:
            run, repeats = selection.run, selection.repeats
            requests.append(Request(info.name, offset, run, target, position, cast, repeats))
            position += want.produced // len(selection.offsets)


def _deliver(want: Want, framework: Framework) -> Tensor:
    device, memory, position = want.device, want.memory, want.position
    if device is not None and device.kind == "meta":
        return framework.empty(want.dtype, want.shape, device)
    if want.selection is not None and want.selection.finish is not None:
        read = memory[position : position + want.produced]
        memory, position = want.selection.finish(read, ALIGNMENT[want.dtype]), 0
    if device is None:
        return framework.wrap(memory, position, want.dtype, want.shape)
    return framework.move(memory, position, want.dtype, want.shape, device)


def check(want: Want, framework: Framework) -> None:
    try:
        framework.check(want.dtype, want.shape)
    except UnsupportedError as error:
        raise about(want.info, error) from None


def about(info: TensorInfo, error: UnsupportedError) -> UnsupportedError:
    return UnsupportedError(f"{printable(info.file)}: tensor {quote(info.name)}: {error}")
