"""What a caller asks of one stored tensor."""

import msgspec

from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.text.errors import UnsupportedError
from tensorhaul._common.text.messages import printable, quote
from tensorhaul._common.values.dtypes import DType
from tensorhaul._common.values.tensors import Bytes, Shape
from tensorhaul._formats.stored_tensor import StoredTensor
from tensorhaul._frameworks.base import Device, Framework, GpuMemory
from tensorhaul._read.planner import RangeRequest
from tensorhaul._read.selection import Selection
from tensorhaul._storage.base import Store

Ranges = dict[Store, list[RangeRequest]]


class TensorRequest(msgspec.Struct, frozen=True, gc=False):
    """One tensor, or the selected part of it, in the dtype and on the device to deliver."""

    tensor: StoredTensor
    dtype: DType
    device: Device | None = None
    selection: Selection | None = None  # None for the whole of a plain range
    is_part: bool = False
    dim: int | None = None  # along which it is one rank's part
    into: Bytes | GpuMemory | None = None  # the caller's memory to fill; no tensor is made then

    @property
    def shape(self) -> Shape:
        return self.tensor.shape if self.selection is None else self.selection.shape

    @property
    def stored(self) -> int:
        """Bytes to read."""
        return self.tensor.nbytes if self.selection is None else self.selection.nbytes

    @property
    def produced(self) -> int:
        return self.stored if self.dtype is self.tensor.dtype else self.after_cast(self.stored)

    def after_cast(self, nbytes: int) -> int:
        return nbytes * self.dtype.bits // self.tensor.dtype.bits

    @property
    def plain_offset(self) -> int | None:
        """The test for every fast path: where the very bytes of the result lie in the file."""
        selection = self.selection
        if self.dtype is not self.tensor.dtype:
            return None
        if selection is None:
            return self.tensor.offset
        if not self.tensor.is_plain or selection.finish is not None or not selection.ranges:
            return None
        ((_, only),) = selection.ranges
        return None if only.repeats else only.offset

    def can_land_in(self, on_gpu: bool) -> bool:
        """Whether reads can go straight to the result. Those to a GPU cannot be scattered."""
        selection = self.selection
        if selection is None:
            return True
        scatters = selection.expression is not None or any(p.scatter for _, p in selection.ranges)
        return selection.finish is None and not (on_gpu and scatters)

    @property
    def footprint(self) -> int:
        """Bytes that must be allocated for it."""
        free = self.into is not None or (self.device is not None and self.device.kind == "meta")
        return 0 if free else self.produced

    def is_moved(self, framework: Framework) -> bool:
        """Whether it is made on the host, and then moved by the framework's own transfer."""
        device = self.device
        if device is None or device.kind == "meta":
            return False
        from tensorhaul._gpu import pinned_pool

        is_staged = device.kind == "cuda" and self.can_land_in(on_gpu=True)
        return not is_staged or pinned_pool.checked_pool(framework, device.index or 0) is None

    def add_ranges(self, ranges: Ranges, catalog: Catalog, target: int, position: int) -> None:
        """Ask for its bytes at `position` of destination number `target`."""
        tensor = self.tensor
        cast = None if self.dtype is tensor.dtype else (tensor.dtype, self.dtype)
        if self.selection is None:
            whole = RangeRequest(tensor.name, tensor.offset, tensor.nbytes, target, position, cast)
            ranges.setdefault(catalog.stores[tensor.file], []).append(whole)
            return
        for chunk, part in self.selection.ranges:
            place = position + self.after_cast(part.position)
            placed = msgspec.structs.replace(part, target=target, position=place, cast=cast)
            ranges.setdefault(catalog.store_of(chunk), []).append(placed)

    def check(self, framework: Framework) -> None:
        try:
            framework.check(self.dtype, self.shape)
        except UnsupportedError as error:
            raise about(self.tensor, error) from None


def about(tensor: StoredTensor, error: UnsupportedError) -> UnsupportedError:
    return UnsupportedError(f"{printable(tensor.file)}: tensor {quote(tensor.name)}: {error}")
