"""The planner, checked byte by byte against what the requests mean."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from tensorhaul import DType
from tensorhaul._read.planner import RangeRequest, plan
from tensorhaul._storage.base import ReadTuning

CASTS = [None, (DType.F32, DType.F16), (DType.F16, DType.F64)]


def moves(request):
    """(place in the file, place in the destination) for each four bytes."""
    steps = [range(0, count * stride, stride) for count, stride in request.repeats]
    sources = (
        request.offset + sum(at) for at in itertools.product(*steps, range(0, request.run, 4))
    )
    return [
        (source, request.target, request.position + request.after_cast(4 * i))
        for i, source in enumerate(sources)
    ]


@st.composite
def requests(draw):
    made, offset, position = [], 0, 0
    for _ in range(draw(st.integers(0, 6))):
        offset += draw(st.sampled_from([0, 0, 4, 400]))
        run = span = 4 * draw(st.integers(0, 40))
        repeats = ()
        for _ in range(draw(st.integers(0, 2)) if run else 0):
            count, stride = draw(st.integers(2, 5)), span + 4 * draw(st.integers(1, 30))
            repeats, span = ((count, stride), *repeats), span + (count - 1) * stride
        request = RangeRequest("t", offset, run, 0, position, draw(st.sampled_from(CASTS)), repeats)
        made.append(request)
        offset, position = offset + span, position + request.produced
    return draw(st.permutations(made))


@given(requests(), st.sampled_from([32, 128, 1024]), st.sampled_from([0, 16, 512]))
def test_a_plan_moves_every_byte_once_in_bounded_reads(wanted, batch, gap):
    tuning = ReadTuning(1, piece=2 * batch, batch=batch, gap=gap)
    jobs = plan("file", wanted, tuning)
    got = [move for job in jobs for part in job.parts for move in moves(part)]
    assert sorted(got) == sorted(move for request in wanted for move in moves(request))
    assert all(a.end <= b.start for a, b in itertools.pairwise(jobs))
    for job in jobs:
        straight = len(job.parts) == 1 and job.parts[0].is_plain
        limit = tuning.piece if straight else tuning.batch
        assert max(job.end - job.start, sum(part.produced for part in job.parts)) <= limit
        needed = sorted(move[0] for part in job.parts for move in moves(part))
        assert (needed[0], needed[-1] + 4) == (job.start, job.end)
        assert all(b - a - 4 <= gap for a, b in itertools.pairwise(needed))


def test_neighbours_become_one_read():
    wanted = [RangeRequest("t", 64 + 8 * i, 8, 0, 8 * i) for i in range(10_000)]
    (job,) = plan("file", wanted, ReadTuning(1))
    assert [(part.offset, part.run) for part in job.parts] == [(64, 80_000)]
