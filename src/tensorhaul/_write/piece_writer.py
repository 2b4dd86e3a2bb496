"""Writes tensors and literal bytes to a sink, piece by piece."""

import contextlib
import operator
from collections.abc import Callable

from tensorhaul._common.runtime import cancellation
from tensorhaul._common.runtime.progress import Meter
from tensorhaul._common.runtime.threads import Background
from tensorhaul._common.text.errors import Error
from tensorhaul._common.text.messages import quote
from tensorhaul._storage.sinks import Sink
from tensorhaul._write.tensor_source import TensorSource

_SMALL = 128 << 10  # pieces under this size are gathered
_BATCH = 1 << 20  # into writes of this size
_WORTH_A_SECOND_WRITER = 1 << 20


class PieceWriter:
    """Gathers small pieces into large writes, and writes one piece while the next is computed."""

    def __init__(self, sink: Sink, meter: Meter, *, has_spare_core: bool = False) -> None:
        self._sink = sink
        self._meter = meter
        # A caller's progress function could change a tensor that is still being written.
        self._has_second_writer = has_spare_core and not meter.is_watched
        self._second_writer = Background[Callable[[], None]](operator.call, depth=2)
        self._write_behind = Background(sink.lend, depth=0)
        self._small_pieces = bytearray()

    def __enter__(self) -> "PieceWriter":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with contextlib.ExitStack() as threads:
            threads.callback(self._second_writer.abandon)
            threads.callback(self._write_behind.abandon)
            if error_type is None:
                self._flush()
                self._write_behind.finish()
                self._second_writer.finish()

    def write_tensor(
        self, tensor: TensorSource, observe: Callable[[memoryview], object] | None = None
    ) -> None:
        """Write a tensor's data. `observe` sees each piece, in order."""
        is_computed = tensor.tasks is not None
        write = self._sink.lend if tensor.is_snapshot else self._sink.write
        may_share = (
            self._has_second_writer
            and tensor.nbytes >= _WORTH_A_SECOND_WRITER
            and not is_computed
            and tensor.any_thread()
        )
        written = 0
        with contextlib.closing(tensor.pieces()) as pieces:
            for piece in pieces:
                written += len(piece)
                if written > tensor.nbytes:
                    break
                is_taken = may_share and self._offer_to_second_writer(piece.data)
                if not is_taken:
                    self._write(piece.data, write, may_wait=is_computed)
                if observe is not None:
                    observe(piece.data)
                self._meter.add(len(piece))
                self._meter.report()
                cancellation.check()
        if written != tensor.nbytes:
            raise Error(f"tensor {quote(tensor.name)} changed size during the save; save it again")

    def write_bytes(self, data: memoryview) -> None:
        self._write(data, self._sink.write, may_wait=False)

    def _write(
        self, data: memoryview, write: Callable[[memoryview], None], *, may_wait: bool
    ) -> None:
        """Write the next bytes. Those that `may_wait` are written while the caller goes on."""
        if len(data) < _SMALL:
            self._small_pieces += data
            if len(self._small_pieces) >= _BATCH:
                self._flush()
            return
        self._flush()
        if may_wait and self._sink.any_thread:
            self._write_behind.submit(data)
        else:
            self._write_behind.wait()
            write(data)

    def _offer_to_second_writer(self, data: memoryview) -> bool:
        """Give a piece to the second writer unless that has enough to do; say if it took it."""
        if len(data) < _WORTH_A_SECOND_WRITER or self._second_writer.unfinished() > 1:
            return False
        self._flush()
        self._write_behind.wait()
        write = self._sink.defer(data)
        if write is None:
            return False
        self._second_writer.submit(write)
        return True

    def _flush(self) -> None:
        if self._small_pieces:
            gathered = self._small_pieces
            self._small_pieces = bytearray()
            self._write_behind.wait()
            self._sink.write(memoryview(gathered))
