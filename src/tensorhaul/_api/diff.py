"""`diff`."""

import contextlib
import dataclasses
from collections.abc import Iterable

from tensorhaul._api.types import Source
from tensorhaul._calls.name_rules import NameRules
from tensorhaul._calls.sources import SourceOptions, open_source
from tensorhaul._checks.comparison import Comparison, Tally
from tensorhaul._common.runtime.progress import ProgressOption, metering
from tensorhaul._common.text.patterns import Select
from tensorhaul._common.text.renaming import Rename
from tensorhaul._formats.registry import FormatName
from tensorhaul._storage.urls import StorageOptions, with_options


@dataclasses.dataclass(frozen=True)
class DiffReport:
    """What `diff` found. It is true if the tensors are `equal`.

    Attributes:
        compared: How many names both have.
        only_in_a: The names that `b` lacks.
        only_in_b: The names that `a` lacks.
        changed: How each differing tensor differs, the worst first.
        metadata: The two values of each key that differs; None where it is unset.
        numbers: For each tensor whose values differ: how many are "differing" of the "total", the
            "largest" difference, the "relative" norm of the difference to that of `b` where both
            are finite, and the counts "non_finite_a" and "non_finite_b".
    """

    __module__ = "tensorhaul"
    compared: int
    only_in_a: list[str]
    only_in_b: list[str]
    changed: dict[str, str]
    metadata: dict[str, tuple[str | None, str | None]]
    numbers: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"numbers": {}} | state)  # which an older release's pickle lacks

    @property
    def equal(self) -> bool:
        """Whether names and tensors agree. Metadata does not count."""
        return not (self.only_in_a or self.only_in_b or self.changed)

    def __bool__(self) -> bool:
        return self.equal


def diff(
    a: Source,
    b: Source,
    *,
    atol: float = 0.0,
    rtol: float = 0.0,
    ignore_dtype: bool = False,
    select: Select = None,
    exclude: Select = None,
    rename: Rename = None,
    dequantize: bool | None = None,
    variant: str | None = None,
    format: FormatName | None = None,
    names: Iterable[str] | None = None,
    progress: ProgressOption = False,
    storage_options: StorageOptions = None,
) -> DiffReport:
    """Compare two checkpoints of any formats and shardings, in bounded memory.

    Without a tolerance, values of one dtype must have the same bits. With one, they must meet
    `abs(a - b) <= atol + rtol * abs(b)`, and NaN equals NaN. For a dequantised tensor, the dtype
    does not count, and the report has its error relative to `b`.

    Args:
        a: A checkpoint, in any form that `load` takes.
        b: The other one.
        atol: The absolute tolerance.
        rtol: The tolerance relative to `b`'s value.
        ignore_dtype: Whether to compare only shapes and values.
        select: A glob, a list of names or globs, or a function of the name.
        exclude: The same, for names to leave out.
        rename: The new names of `a`'s tensors, as for `load`. With the rules that `convert` was
            given, this compares a source with its result.
        dequantize: Whether a quantised weight comes as its values, under its plain name, or as
            it is stored. By default GGUF's come as values, and others as stored.
        variant: Such as "fp16". That variant of a folder's checkpoint is read, if it has one.
        format: The format of both, where their suffixes do not tell.
        names: For Paddle tensor streams, which store none: one name for each record.
        progress: True for a bar, or a function of `(done_bytes, total_bytes)`.
        storage_options: For URLs: the endpoint, region, keys, profile and other settings.

    Returns:
        A report of the differences.

    Raises:
        FormatError: A file is damaged, or is not what its name says.
        NoMatchError: A pattern of `select` or `exclude` matches nothing in either.
        OSError: A file or URL cannot be read.
    """
    if not (atol >= 0 and rtol >= 0):
        raise ValueError("atol and rtol cannot be negative")
    rules = NameRules(select, exclude, rename)
    opening = SourceOptions(format=format, names=names, variant=variant, dequantize=dequantize)
    with contextlib.ExitStack() as cleanup:
        sides = []
        for source in (a, b):
            catalog = open_source(with_options(source, storage_options), opening)
            cleanup.callback(catalog.close)
            catalog.warn()
            sides.append(catalog)
        left, right = rules.applied_to_pair(*sides)
        comparison = Comparison(
            left=left, right=right, atol=atol, rtol=rtol, ignore_dtype=ignore_dtype
        )
        both = [name for name in left.tensors if name in right.tensors]
        nbytes = sum(left.tensors[name].nbytes for name in both)
        with metering(progress, nbytes, "Comparing") as meter:
            differences = comparison.differences(both, meter)
    changed = {name: found for name, found in differences.items() if found.words}
    worst_first = sorted(changed.items(), key=lambda item: item[1].badness(), reverse=True)
    return DiffReport(
        compared=len(both),
        only_in_a=[name for name in left.tensors if name not in right.tensors],
        only_in_b=[name for name in right.tensors if name not in left.tensors],
        changed={name: found.words for name, found in worst_first},
        metadata=comparison.metadata_differences(),
        numbers={name: _numbers(found.tally) for name, found in worst_first if found.tally},
    )


def _numbers(tally: Tally) -> dict[str, float]:
    return {
        "differing": tally.differing,
        "total": tally.total,
        "largest": tally.largest,
        "relative": tally.relative,
        "non_finite_a": tally.non_finite_left,
        "non_finite_b": tally.non_finite_right,
    }
