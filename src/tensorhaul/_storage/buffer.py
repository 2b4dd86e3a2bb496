"""A file that is already in memory."""

import numpy as np

from tensorhaul._common.runtime.threads import cores
from tensorhaul._common.values.tensors import Bytes, byte_view
from tensorhaul._storage.base import ReadTuning, Store


class BufferStore(Store):
    def __init__(self, data: object, name: str) -> None:
        self.name = name
        self._data: Bytes | None = np.frombuffer(byte_view(data).toreadonly(), np.uint8)
        self.size = len(self._data)

    def tuning(self) -> ReadTuning:
        return ReadTuning(min(cores(), 8), batch=8 << 20)

    def read(self, offset: int, length: int) -> bytes:
        return self.peek(offset, offset + length).tobytes()

    def read_into(self, offset: int, out: Bytes) -> None:
        data = self.peek(offset, offset + len(out))
        if len(data) < len(out):
            raise self._cut_short(offset + len(data))
        np.copyto(out, data)

    def peek(self, start: int, end: int) -> Bytes:
        data = self._data
        if data is None:
            raise self._closed()
        return data[start:end]

    def close(self) -> None:
        self._data = None
