"""The one writer: fills a declared layout, piece by piece."""

import contextlib
import operator
from collections.abc import Callable, Sequence

from tensorhaul._common.runtime import cancellation
from tensorhaul._common.runtime.progress import Meter
from tensorhaul._common.runtime.threads import Background
from tensorhaul._common.text.errors import Error
from tensorhaul._common.text.messages import quote
from tensorhaul._formats.base import Layout
from tensorhaul._storage.sinks import Sink
from tensorhaul._write.tensor_source import TensorSource

_SMALL = 128 << 10
_BATCH = _WORTH_SHARING = 1 << 20


class PieceWriter:
    """Gathers small pieces into large writes, and writes one piece while the next is computed."""

    def __init__(self, sink: Sink, meter: Meter, has_spare_core: bool = False) -> None:
        self._sink, self._meter = sink, meter
        # A caller's progress function could change a tensor that is still being written.
        self._shares_writes = has_spare_core and not meter.is_watched
        self._aside = Background[Callable[[], None]](operator.call, depth=2)
        self._small = bytearray()
        self._behind = Background(sink.write, depth=2)

    def __enter__(self) -> "PieceWriter":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        with contextlib.ExitStack() as threads:
            threads.callback(self._aside.abandon)
            threads.callback(self._behind.abandon)
            if kind is None:
                self._flush()
                self._behind.finish()
                self._aside.finish()

    def tensor(
        self, tensor: TensorSource, observe: Callable[[memoryview], object] | None = None
    ) -> None:
        written = 0
        is_large = tensor.nbytes >= _WORTH_SHARING
        shared = self._shares_writes and is_large and not tensor.computed and tensor.any_thread()
        with contextlib.closing(tensor.pieces()) as pieces:
            for piece in pieces:
                written += len(piece)
                if written > tensor.nbytes:
                    break
                if not (shared and self._put_aside(piece.data)):
                    self.put(piece.data, tensor.computed)
                if observe is not None:
                    observe(piece.data)
                self._meter.add(len(piece))
                self._meter.report()
                cancellation.check()
        if written != tensor.nbytes:
            raise Error(f"tensor {quote(tensor.name)} changed size during the save; save it again")

    def put(self, data: memoryview, lasting: bool = False) -> None:
        if len(data) < _SMALL:
            self._small += data
            if len(self._small) >= _BATCH:
                self._flush()
            return
        self._flush()
        if lasting and self._sink.any_thread:
            self._behind.submit(data)
        else:
            self._behind.wait()
            self._sink.write(data)

    def _put_aside(self, data: memoryview) -> bool:
        """Give a piece to a second writer, unless that has enough to do."""
        if len(data) < _WORTH_SHARING or self._aside.unfinished() > 1:
            return False
        self._flush()
        self._behind.wait()
        if (write := self._sink.defer(data)) is not None:
            self._aside.submit(write)
        return write is not None

    def _flush(self) -> None:
        if self._small:
            small, self._small = self._small, bytearray()
            self._behind.wait()
            self._sink.write(memoryview(small))


def fill(
    layout: Layout,
    tensors: Sequence[TensorSource],
    sink: Sink,
    meter: Meter,
    has_spare_core: bool = False,
    is_one_pass: bool = False,
) -> None:
    """Write a file's layout to a sink. With `is_one_pass`, the tensors can be read only once."""

    def write(meter: Meter) -> None:
        sink.reserve(sum(tensors[p].nbytes if isinstance(p, int) else len(p) for p in layout))
        with PieceWriter(sink, meter, has_spare_core) as writer:
            for part in layout:
                if isinstance(part, int):
                    writer.tensor(tensors[part])
                else:
                    writer.put(memoryview(part))

    if not is_one_pass:
        sink.allow_restart(lambda: write(Meter()))  # progress has counted these bytes already
    write(meter)
