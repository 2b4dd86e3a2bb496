"""The part of a batch whose values are computed, and not copied."""

from collections.abc import Callable

from tensorhaul._common.expression import Expression
from tensorhaul._common.runtime.progress import Meter
from tensorhaul._common.values.tensors import Bytes
from tensorhaul._read.request import TensorRequest

Computed = tuple[TensorRequest, Expression, Bytes]  # the last is the memory to fill


def compute(
    wanted: list[Computed], meter: Meter, between: Callable[[], None], *, is_one_pass: bool
) -> None:
    from tensorhaul._compute.arithmetic import converted
    from tensorhaul._compute.evaluation import Evaluation, Job, run

    def noting(job: Job, evaluation: Evaluation, name: str) -> Job:
        def noted() -> None:
            job()
            if evaluation.overflowed:
                meter.overflowed.add(name)

        return noted

    def jobs_of(request: TensorRequest, expression: Expression, out: Bytes) -> list[Job]:
        is_cast = request.dtype is not expression.dtype
        bits = expression.dtype.bits
        if is_cast:
            expression = converted(expression, request.dtype)
        evaluation = Evaluation(expression, is_one_pass=is_one_pass)
        jobs = evaluation.jobs(out, lambda count: meter.add((count * bits + 7) // 8))
        return [noting(job, evaluation, request.tensor.name) for job in jobs]

    jobs = (job for entry in wanted for job in jobs_of(*entry))
    run(jobs, [expression for _, expression, _ in wanted], between)
