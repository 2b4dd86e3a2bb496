"""A store that shows what is read from it to someone else too."""

from collections.abc import Callable

from tensorhaul._common.values.tensors import Bytes
from tensorhaul._storage.base import ReadTuning, Store
from tensorhaul._storage.depth import DepthTuner

# Takes an offset, the bytes there, and whether it would be costly to read them again.
Observer = Callable[[int, Bytes, bool], None]


class ObservedStore(Store):
    """The observer sees each `read_into`, on the thread that made it. It sees no mapping."""

    def __init__(self, store: Store, observe: Observer, is_direct: bool = False) -> None:
        self.name = store.name
        self.size = store.size
        self.any_thread = store.any_thread
        self.block = store.block
        self._store = store
        self._observe = observe
        self._is_direct = is_direct

    def read_into(self, offset: int, out: Bytes) -> None:
        self._store.read_into(offset, out)
        self._observe(offset, out, self._is_direct or not self._store.is_local())

    def direct(self) -> Store:
        return ObservedStore(self._store.direct(), self._observe, is_direct=True)

    def tuning(self) -> ReadTuning:
        return self._store.tuning()

    def read(self, offset: int, length: int) -> bytes:
        return self._store.read(offset, length)

    def is_local(self) -> bool:
        return self._store.is_local()

    def is_cached(self, start: int, end: int) -> bool:
        return self._store.is_cached(start, end)

    def makes_wait(self, start: int, end: int) -> bool:
        return self._store.makes_wait(start, end)

    def depth_tuner(self, start: int, end: int) -> DepthTuner | None:
        return self._store.depth_tuner(start, end)

    def map(self, start: int, end: int) -> Bytes | None:
        return self._store.map(start, end)

    def gains_by_direct_reads(self) -> bool:
        return self._store.gains_by_direct_reads()

    def close(self) -> None:
        self._store.close()
