"""The disk's own limit: threads that move bytes with `O_DIRECT`, and do nothing else."""

import itertools
import os
import threading

import harness
from harness import PIECE

THREADS = 8


def _with_buffers(work, items):
    items = iter(items)

    def drain():
        buffer = harness.fresh(PIECE)
        for item in items:
            work(buffer, *item)

    threads = [threading.Thread(target=drain) for _ in range(THREADS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _pieces(paths):
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
        yield from ((descriptor, start) for start in range(0, os.path.getsize(path), PIECE))


def _create(path, nbytes):
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    os.posix_fallocate(descriptor, 0, nbytes)
    return descriptor


def read(paths):
    _with_buffers(lambda buffer, file, start: os.preadv(file, [buffer], start), [*_pieces(paths)])


def copy(paths, target, growth):
    """Read the files, write `growth` times as much of what was read, and sync."""
    pieces = list(_pieces(paths))
    out = _create(target, int(len(pieces) * growth) * PIECE)
    spans = itertools.pairwise(int(number * growth) for number in itertools.count())

    def move(buffer, piece, span):
        os.preadv(piece[0], [buffer], piece[1])
        for number in range(*span):
            os.pwrite(out, buffer, number * PIECE)

    _with_buffers(move, list(zip(pieces, spans, strict=False)))
    os.fsync(out)


def write(target, tensors):
    """Write as many bytes as the tensors have, from one buffer of their values, and sync."""
    nbytes = sum(tensor.nbytes for tensor in tensors.values())
    values = harness.fresh(PIECE)
    values[:] = harness.as_array(next(iter(tensors.values()))).ravel().view("u1")[:PIECE]
    out = _create(target, nbytes + PIECE)
    starts = [(start,) for start in range(0, nbytes, PIECE)]
    _with_buffers(lambda _, start: os.pwrite(out, values, start), starts)
    os.fsync(out)


def write_buffer(target, buffer):
    """Write memory that is already aligned, and sync."""
    out = _create(target, len(buffer))
    for start in range(0, len(buffer), 4 * PIECE):
        os.pwrite(out, buffer[start : start + 4 * PIECE], start)
    os.fsync(out)
    os.close(out)
