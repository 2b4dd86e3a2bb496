"""Runs contestants against each other: shuffled, each sample in a fresh process, checked."""

import ctypes
import dataclasses
import functools
import gc
import mmap
import operator
import os
import pickle
import random
import statistics
import threading
import time
import traceback
import typing
from collections.abc import Callable
from pathlib import Path

import numpy as np
import xxhash

PIECE = 8 << 20
CORES = len(os.sched_getaffinity(0))


@dataclasses.dataclass
class Case:
    """`ours`, `peers` and `limits` map labels to functions of what `setup` returns."""

    title: str
    ours: Callable
    peers: dict[str, Callable]
    limits: dict[str, Callable] = dataclasses.field(default_factory=dict)
    setup: Callable = lambda: None  # in the sample's process, before the clock starts
    our_setup: Callable = lambda: None  # the same, for our contestant alone
    check: Callable = lambda result: digest(result)  # must agree between contestants
    once: Callable = lambda: None  # before the first sample
    memory: int = 0  # about how many bytes a sample allocates
    loops: int = 1  # for work too short to time once: the median of this many
    most_repeats: int = 1000
    is_long_lived: bool = False  # whether all samples share one process, and its allocator
    peers_once: bool = False  # for rivals that take too long to repeat
    checks: int = 1000  # how many of each contestant's samples are checked


class Sample(typing.NamedTuple):
    seconds: float
    peak: int
    busy: float  # how many cores, on average
    answer: object


def in_child(function):
    """Call in a forked process, so that no sample inherits memory that another freed."""
    read, write = os.pipe()
    if (child := os.fork()) == 0:
        try:
            with open(write, "wb") as pipe:
                pickle.dump(function(), pipe)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(write)
    with open(read, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(child, 0)
    if not answer:
        raise RuntimeError("a sample failed")
    return pickle.loads(answer)


def resident(field="VmRSS"):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def _sample(case, contestant, checked):
    state = case.setup()
    if contestant is case.ours:
        case.our_setup()
    if case.memory:
        # Memory that has lain idle is several times slower to touch on a virtual machine.
        fresh(case.memory)[::4096] = 1
    gc.collect()
    gc.freeze()
    Path("/proc/self/clear_refs").write_text("5")
    before, times, processor = resident(), [], time.process_time()
    for _ in range(case.loops):
        result = None
        start = time.perf_counter()
        result = contestant(state)
        times.append(time.perf_counter() - start)
    peak = resident("VmHWM") - before
    busy = (time.process_time() - processor) / sum(times)
    return Sample(statistics.median(times), peak, busy, case.check(result) if checked else None)


def _keep_freed_memory():
    """As malloc may in a process that has run for a while. The peers are then at their best."""
    trim_threshold, most_mappings = -1, -4  # glibc's numbers for these settings
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, -1)
    libc.mallopt(most_mappings, 0)


def _samples(case, repeats):
    contestants = {"tensorhaul": case.ours, **case.peers, **case.limits}
    samples = {label: [] for label in contestants}
    run = in_child
    if case.is_long_lived:
        run = operator.call
        _keep_freed_memory()
    for repeat in range(min(repeats, case.most_repeats)):
        for label in random.sample(list(contestants), len(contestants)):
            if repeat and case.peers_once and label in case.peers:
                continue
            checked = label not in case.limits and repeat < case.checks
            samples[label].append(
                run(functools.partial(_sample, case, contestants[label], checked))
            )
    return samples


def measure(case, repeats):
    """One row of results: median seconds and peak memory for each contestant."""
    in_child(case.once)
    run = in_child if case.is_long_lived else operator.call
    samples = run(lambda: _samples(case, repeats))
    answers = {
        label: {sample.answer for sample in samples[label][: case.checks]}
        for label in ("tensorhaul", *case.peers)
    }
    if len(set().union(*answers.values())) != 1:
        raise RuntimeError(f"{case.title}: the contestants disagree: {answers}")
    seconds = {label: statistics.median(s.seconds for s in got) for label, got in samples.items()}
    return {
        "title": case.title,
        "ours": seconds["tensorhaul"],
        "peak": max(s.peak for s in samples["tensorhaul"]),
        "busy": statistics.median(s.busy for s in samples["tensorhaul"]),
        "samples": {label: [s.seconds for s in got] for label, got in samples.items()},
        "peers": {label: seconds[label] for label in case.peers},
        "limits": {label: seconds[label] for label in case.limits},
    }


def duration(seconds):
    for unit, scale in (("s", 1), ("ms", 1e3), ("µs", 1e6)):
        if seconds * scale >= 1 or unit == "µs":
            return f"{seconds * scale:.{0 if seconds * scale >= 100 else 1}f} {unit}"


HEADER = (
    "| Work | tensorhaul | Best safetensors route | Ratio | Others | Limit | Peak MiB | Cores |\n"
    "|---|---|---|---|---|---|---|---|"
)


def table_row(row):
    def cell(times):
        return "; ".join(f"{label} {duration(seconds)}" for label, seconds in times.items())

    # The rival is safetensors where it competes, else the fastest of the others.
    rivals = {k: v for k, v in row["peers"].items() if k.startswith("safetensors")} or row["peers"]
    best, ratio = {}, ""
    if rivals:
        label = min(rivals, key=rivals.get)
        best = {label: rivals[label]}
        ratio = f"**{rivals[label] / row['ours']:.2f}**"
    others = {label: seconds for label, seconds in row["peers"].items() if label not in best}
    cells = [row["title"], duration(row["ours"]), cell(best), ratio, cell(others)]
    cells += [cell(row["limits"]), str(row["peak"] >> 20), f"{row.get('busy', 0):.2f}"]
    return f"| {' | '.join(cells)} |"


def as_array(tensor):
    """Any framework's host tensor as a NumPy array, without a copy."""
    package = type(tensor).__module__.partition(".")[0]
    if package == "torch":
        import torch

        carriers = {1: torch.uint8, 2: torch.int16}
        return tensor.view(carriers.get(tensor.element_size(), tensor.dtype)).numpy()
    if package == "paddle":
        return np.from_dlpack(tensor)
    if package == "jaxlib":
        tensor.block_until_ready()
    return np.asarray(tensor.data if package == "tensorhaul" else tensor)


def touch(tensors):
    """Read one value of every page, so that lazy results pay what they owe."""
    for tensor in tensors.values():
        array = as_array(tensor)
        if array.size:
            rows = array.reshape(-1) if array.flags.c_contiguous else array
            rows[..., :: 4096 // array.itemsize].copy()
    return tensors


def digest(tensors):
    state = xxhash.xxh3_64()
    for name in sorted(tensors):
        array = as_array(tensors[name])
        state.update(f"{name}{array.shape}".encode())
        state.update(array.ravel().view(np.uint8))
    return state.hexdigest()


def evict(*paths):
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def warm(*paths):
    """Fill the page cache with plain reads, which favour no contestant."""
    evict(*paths)
    room = bytearray(1 << 20)
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while file.readinto(room):
                pass


def fresh(nbytes):
    pages = mmap.mmap(-1, nbytes + -nbytes % PIECE, flags=mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def in_parallel(work, nbytes, threads=CORES, piece=PIECE):
    starts = iter(range(0, nbytes, piece))

    def drain():
        for start in starts:
            work(start)

    helpers = [threading.Thread(target=drain) for _ in range(threads)]
    for helper in helpers:
        helper.start()
    for helper in helpers:
        helper.join()


def raw_read(path, direct=False, threads=None, piece=PIECE):
    """The limit of a load into owned memory: the bytes into huge pages, and nothing else."""
    size = os.path.getsize(path)
    out, descriptor = fresh(size), os.open(path, os.O_DIRECT if direct else os.O_RDONLY)
    threads = threads or (8 if direct else CORES)
    in_parallel(lambda at: os.preadv(descriptor, [out[at : at + piece]], at), size, threads, piece)
    return out


def raw_map(path):
    with open(path, "rb") as file:
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    pages.madvise(mmap.MADV_HUGEPAGE)
    return touch({"": np.frombuffer(pages, np.uint8)})


def raw_write(path, tensors, sync=False):
    arrays = [as_array(tensor).ravel().view(np.uint8) for tensor in tensors.values()]
    with open(path, "wb", buffering=0) as file:
        os.posix_fallocate(file.fileno(), 0, sum(map(len, arrays)))
        for array in arrays:
            file.write(array)
        if sync:
            os.fsync(file.fileno())
