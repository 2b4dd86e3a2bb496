"""A catalog and the choices of one call: which framework, dtypes, devices and kind of I/O."""

from collections.abc import Generator, Iterable, Sequence

import msgspec
import numpy as np

from tensorhaul import _frameworks, _memory
from tensorhaul._engine import batches, gds, indexing, pieces
from tensorhaul._engine.cast import warn_overflow
from tensorhaul._engine.cast_rule import CastRule
from tensorhaul._engine.catalog import Catalog
from tensorhaul._engine.progress import Meter
from tensorhaul._engine.read import IO_MODES, Reading, Want, about, is_moved
from tensorhaul._rules import Rule
from tensorhaul._tensors import Tensor, TensorInfo
from tensorhaul._text import quote
from tensorhaul.errors import UnsupportedError

_IN_TRANSIT = 256 << 20  # host memory for tensors that the framework moves itself
SMALL = 128 << 10  # up to here, a copy is cheaper than a mapping


class Reader:
    """The options are checked on creation, before there is a `catalog` to read."""

    catalog: Catalog
    overflowed: set[str] | None = None  # collects, for a caller that reads often and warns once

    def __init__(
        self, framework: object, device: object, dtype: object, io: str, misaligned: bool = False
    ) -> None:
        if io not in IO_MODES:
            raise ValueError(f"unknown io {quote(io)}; use one of {', '.join(IO_MODES)}")
        self.framework = _frameworks.get(framework)
        self.io, self.misaligned = "direct" if io == "gds" else io, misaligned
        self._session = gds.Session() if io == "gds" else None
        self.casts = CastRule(dtype)
        self.device = Rule("device", device, self.framework.device)
        self.on_devices = self.device.default is not None or any(self.device.exact.values())

    def want(self, info: TensorInfo, index: object = ...) -> Want:
        if alias := self.framework.aliases.get(info.dtype):
            info = msgspec.structs.replace(info, dtype=alias)
        dtype = self.casts.result(info.name, info.dtype, self.catalog.dtype_of)
        want = Want(info, dtype, self.device(info.name))
        strides = self.catalog.strides.get(info.name)
        if index is not ... or strides is not None:
            want.selection = indexing.select(info, strides, index)
            want.indexed = index is not ...
        return want

    def wants(self, infos: Iterable[TensorInfo]) -> list[Want]:
        if self.casts.is_asked or self.device.exact or self.catalog.strides:
            return [self.want(info) for info in infos]
        device = self.device.default
        return [Want(info, info.dtype, device) for info in infos]

    def agree(self, wants: Sequence[Want], *choices: object) -> None:
        """Make sure that the other ranks, if there are any, are about to do the same."""

    def prepare(self, wants: Sequence[Want]) -> Reading:
        assemble = None
        if self.on_devices and any(
            w.device is not None and w.device.kind == "spread" for w in wants
        ):
            wants, assemble = pieces.expand(self.catalog, wants, self.framework)
        reading = Reading(
            self.catalog, wants, self.framework, self.io, self.misaligned, self._session
        )
        reading.assemble = assemble
        return reading

    def read(self, wants: Sequence[Want], meter: Meter | None = None) -> list[Tensor]:
        if self.on_devices and len(wants) > 1 and any(is_moved(w, self.framework) for w in wants):
            return list(self.stream(wants, _IN_TRANSIT, meter or Meter(0)))
        reading = self.prepare(wants)
        reading.run(meter or Meter(0))
        self.report(reading.overflowed)
        return reading.tensors()

    def stream(
        self, wants: Sequence[Want], budget: int, meter: Meter
    ) -> Generator[Tensor, None, None]:
        overflowed: set[str] = set()
        try:
            yield from batches.read_ahead(self, wants, budget, meter, overflowed)
        finally:
            self.report(overflowed)

    def report(self, overflowed: set[str]) -> None:
        self.casts.report(self.catalog.name)
        if self.overflowed is None:
            warn_overflow(overflowed, self.catalog.name)
        else:
            self.overflowed |= overflowed
        if self._session is not None:
            self._session.report(self.catalog.name)

    def one(self, info: TensorInfo, index: object = ...) -> Tensor:
        """One tensor or slice. A small run of bytes is its own plan."""
        want, framework = self.want(info, index), self.framework
        offset: int | None
        selection, offset, nbytes, shape = want.selection, info.offset, info.nbytes, info.shape
        if selection is not None:
            offset, nbytes, shape = selection.start, selection.nbytes, selection.shape
        if (
            nbytes > SMALL
            or offset is None
            or self.io not in ("auto", "read")
            or want.device is not None
            or self.casts.is_asked
            or want.dtype not in framework.dtypes
            or len(shape) > framework.max_rank
            or framework.views_buffers
        ):
            return self.read([want])[0]
        if framework.alignment > 8:
            memory = _memory.allocate(nbytes, framework.alignment)
        else:
            memory = np.empty(nbytes, np.uint8)
        self.catalog.stores[info.file].read_into(offset, memory)
        try:
            return framework.wrap(memory, 0, info.dtype, shape)
        except UnsupportedError as error:
            raise about(info, error) from None
