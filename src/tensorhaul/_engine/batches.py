"""Reads in bounded batches, each one while the caller uses the one before."""

from collections.abc import Callable, Generator, Iterator, Sequence
from operator import attrgetter
from typing import Protocol

from tensorhaul import _cancel
from tensorhaul._engine.progress import Meter
from tensorhaul._engine.read import Reading, Want
from tensorhaul._engine.threads import Background
from tensorhaul._tensors import Tensor

_MOST_BYTES = 256 << 20
_MOST_TENSORS = 4096


class Prepares(Protocol):
    def prepare(self, wants: Sequence[Want]) -> Reading: ...


def split(
    wants: Sequence[Want], limit: int, weigh: Callable[[Want], int] = attrgetter("footprint")
) -> Iterator[tuple[list[Want], int]]:
    """Runs of wants with their size, which is at most `limit` unless one alone is larger."""
    batch: list[Want] = []
    size = 0
    for want in wants:
        if batch and (size + weigh(want) > limit or len(batch) >= _MOST_TENSORS):
            yield batch, size
            batch, size = [], 0
        batch.append(want)
        size += weigh(want)
    if batch:
        yield batch, size


def read_ahead(
    reader: Prepares, wants: Sequence[Want], budget: int, meter: Meter, overflowed: set[str]
) -> Generator[Tensor, None, None]:
    """The wants' tensors in order. What is read and not yet yielded stays within `budget`."""
    batches = list(split(wants, min(budget // 2, _MOST_BYTES)))
    behind = Background[Reading](lambda reading: reading.run(meter, _cancel.check), depth=1)

    def begin(batch: list[Want]) -> Reading:
        reading = reader.prepare(batch)
        if reading.any_thread:
            behind.submit(reading)
        else:
            reading.run(meter)
        return reading

    ahead = None
    try:
        for number, (batch, size) in enumerate(batches):
            reading, ahead = ahead or begin(batch), None
            behind.wait()
            overflowed |= reading.overflowed
            meter.report()
            if number + 1 < len(batches) and size + batches[number + 1][1] <= budget:
                ahead = begin(batches[number + 1][0])
            tensors = reading.tensors()
            del reading
            tensors.reverse()
            while tensors:
                yield tensors.pop()
    finally:
        behind.abandon()
