"""Tasks run ahead, within bounds, and their results and errors come in order."""

import contextlib
import functools
import threading

import pytest

from tensorhaul._common.runtime import cancellation
from tensorhaul._common.runtime.pipeline import Pace, Pipeline, Task, results_of

MIB = 1 << 20


def test_results_come_in_order_and_by_group():
    paces = list(Pace)
    groups = [
        [Task(functools.partial(range, n), paces[n % 3], n * MIB) for n in range(size)]
        for size in (0, 30, 0, 1, 5)
    ]
    with contextlib.closing(Pipeline(groups)) as pipeline:
        for group in groups:
            assert list(pipeline.next_group()) == [n for task in group for n in task.run()]


def test_the_next_group_starts_before_this_one_ends():
    started = threading.Event()
    groups = [[Task.of(work, Pace.WAITS, MIB)] for work in (lambda: started.wait(30), started.set)]
    with contextlib.closing(Pipeline(groups)) as pipeline:
        assert list(pipeline.next_group()) == [True]


def test_it_holds_a_bounded_number_of_bytes():
    planned = []

    def tasks():
        for number in range(100):
            planned.append(number)
            yield Task.of(functools.partial(int, number), Pace.WAITS, 32 * MIB)

    assert max(len(planned) - number for number in results_of(tasks())) <= 4


def test_a_task_in_turn_runs_on_the_callers_thread():
    task = Task.of(threading.get_ident, Pace.IN_TURN, 9 * MIB)
    assert list(results_of([task.then(str)])) == [str(threading.get_ident())]


@pytest.mark.parametrize("error", [ValueError, BaseException])
def test_an_error_comes_in_its_turn_and_stops_the_tasks_that_wait(error):
    def fail():
        raise error("it failed")

    never, before = threading.Event(), threading.active_count()
    work = [int, fail, lambda: cancellation.wait(never)]
    results = results_of(Task.of(make, Pace.WAITS, MIB) for make in work)
    assert next(results) == 0
    with pytest.raises(error, match="it failed"):
        next(results)
    assert threading.active_count() <= before
