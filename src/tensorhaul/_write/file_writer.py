"""The one writer of a file, for planned, incremental and group saves."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import xxhash

from tensorhaul._common.runtime.progress import Meter
from tensorhaul._common.text.errors import Error
from tensorhaul._formats.base import FormatWriter, Layout
from tensorhaul._storage.destination import Destination
from tensorhaul._storage.sinks import Sink, Workload
from tensorhaul._write.piece_writer import PieceWriter
from tensorhaul._write.plan import FilePlan
from tensorhaul._write.spool import Spool
from tensorhaul._write.tensor_source import TensorSource, checksum, made_ahead


class FileWriter:
    """Creates, fills, finishes and closes each file of one save.

    A file whose plan is known goes to `write`, which several threads may call at once. Otherwise
    its tensors go into a spool from `start_spool`, and that to `write_spooled`.
    Close the writer after the destination has published, and before the destination is closed.
    """

    def __init__(
        self,
        destination: Destination,
        meter: Meter,
        workload: Workload,
        *,
        long_step: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        """`long_step` goes around work that may take long and reads none of the given tensors."""
        self._destination = destination
        self._meter = meter
        self._workload = workload
        self._long_step = long_step
        self._spool: Spool | None = None
        self._spooled = 0  # bytes, in the files before that one
        self._open_until_published = contextlib.ExitStack()

    def write(
        self,
        plan: FilePlan,
        tensors: Sequence[TensorSource],
        *,
        number: int,
        name: str,
        is_only_file: bool,
        one_of: int = 1,
        has_spare_core: bool = False,
        is_one_pass: bool = False,
        digests: Mapping[str, str] | None = None,
    ) -> None:
        """Write a planned file, as `one_of` so many at once.

        With `is_one_pass`, its tensors can be read only once. If it has checksums, and the
        destination cannot rewrite a header, their `digests` then have to be known.
        """
        with self._lifetime(is_only_file) as cleanup:
            sink = self._create(name, number, cleanup)
            layout = plan.layout
            if plan.header_with is not None and not sink.can_rewrite:
                layout = [plan.header_with(digests or digests_of(tensors, one_of)), *layout[1:]]
            found = fill(
                sink,
                layout,
                tensors,
                self._meter,
                one_of=one_of,
                has_spare_core=has_spare_core,
                is_one_pass=is_one_pass,
                hashes=plan.header_with is not None,
            )
            if plan.header_with is not None:
                _settle_header(sink, written=layout[0], true=plan.header_with(found))
            with self._long_step():
                self._destination.finish(number, sink)

    def start_spool(self, format: FormatWriter, *, checksums: bool) -> Spool:
        """Begin a file whose header is not known yet. Write it before starting the next."""
        if self._spool is not None:
            self._spooled += self._spool.nbytes
        self._spool = Spool(
            self._destination, format, self._meter, self._workload_with, checksums=checksums
        )
        return self._spool

    def write_spooled(
        self, plan: FilePlan, spool: Spool, *, number: int, name: str | None, is_only_file: bool
    ) -> None:
        """Write the file whose tensors are in a spool. `name` is None if it is not known yet."""
        with self._lifetime(is_only_file) as cleanup, self._long_step():
            cleanup.callback(spool.close)
            layout: Layout
            begun = spool.as_start_of(plan.layout)
            if begun is None:
                sink = self._create(name, number, cleanup)
                layout = plan.layout
            else:
                sink = begun.file
                layout = begun.rest
            fill(sink, layout, spool.tensors, Meter())  # progress has counted these bytes already
            self._destination.finish(number, sink)

    def close(self) -> None:
        try:
            self._open_until_published.close()
        finally:
            if self._spool is not None:
                self._spool.close()

    def _create(self, name: str | None, number: int, cleanup: contextlib.ExitStack) -> Sink:
        sink = self._destination.create(name, number)
        cleanup.callback(sink.close)
        sink.expect(self._workload)
        return sink

    def _workload_with(self, nbytes: int) -> Workload:
        """Once the spool holds so much. A save of unknown size is as large as it has become."""
        return self._workload._replace(nbytes=max(self._workload.nbytes, self._spooled + nbytes))

    @contextlib.contextmanager
    def _lifetime(self, is_only_file: bool) -> Iterator[contextlib.ExitStack]:
        """Gives the stack that closes a file, and the spool that it is made from."""
        # A bucket completes a lone file only as it publishes, and may then need its data again.
        if is_only_file or not self._destination.takes_many:
            yield self._open_until_published
            return
        with contextlib.ExitStack() as cleanup:
            yield cleanup


def digests_of(tensors: Sequence[TensorSource], one_of: int = 1) -> dict[str, str]:
    with made_ahead(tensors, one_of) as upcoming:
        return {tensor.name: checksum(tensor) for tensor in upcoming}


def _settle_header(sink: Sink, *, written: object, true: bytes) -> None:
    if sink.can_rewrite:
        sink.rewrite_start(memoryview(true))
    elif written != true:
        raise Error("a tensor changed during the save, after its checksum was taken; save again")


def fill(
    sink: Sink,
    layout: Layout,
    tensors: Sequence[TensorSource],
    meter: Meter,
    *,
    one_of: int = 1,
    has_spare_core: bool = False,
    is_one_pass: bool = False,
    hashes: bool = False,
) -> dict[str, str]:
    """Write a layout to a sink: its literal bytes, and the data of the tensors that it names.

    With `hashes`, it returns each tensor's digest.
    """
    in_order = [tensors[part] for part in layout if isinstance(part, int)]
    nbytes = sum(tensor.nbytes for tensor in in_order)
    nbytes += sum(len(part) for part in layout if not isinstance(part, int))
    digests = {}

    def write(meter: Meter) -> None:
        sink.reserve(nbytes)
        with (
            made_ahead(in_order, one_of) as upcoming,
            PieceWriter(sink, meter, has_spare_core=has_spare_core) as writer,
        ):
            for part in layout:
                if not isinstance(part, int):
                    writer.write_bytes(memoryview(part))
                elif hashes:
                    state = xxhash.xxh3_64()
                    writer.write_tensor(next(upcoming), state.update)
                    digests[tensors[part].name] = state.hexdigest()
                else:
                    writer.write_tensor(next(upcoming))

    if not is_one_pass:
        sink.allow_restart(lambda: write(Meter()))  # progress has counted these bytes already
    write(meter)
    return digests
