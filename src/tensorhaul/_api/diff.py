"""`diff`."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorhaul._calls.sources import open_source
from tensorhaul._api.types import Source
from tensorhaul._catalog.catalog import Catalog
from tensorhaul._common.text.patterns import Select, selected, settled
from tensorhaul._common.runtime.progress import Meter, ProgressOption, metering
from tensorhaul._common.values.tensors import flat_bytes
from tensorhaul._formats.registry import FormatName
from tensorhaul._read.pieces import tensor_values
from tensorhaul._storage.urls import StorageOptions, with_options


@dataclasses.dataclass(frozen=True)
class DiffReport:
    """What `diff` found. It is true if the tensors are `equal`.

    Attributes:
        compared: How many names both have.
        only_in_a: The names that `b` lacks.
        only_in_b: The names that `a` lacks.
        changed: How each differing tensor differs.
        metadata: The two values of each key that differs; None where it is unset.
    """

    __module__ = "tensorhaul"
    compared: int
    only_in_a: list[str]
    only_in_b: list[str]
    changed: dict[str, str]
    metadata: dict[str, tuple[str | None, str | None]]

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
    dequantize: bool | None = None,
    format: FormatName | None = None,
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
        dequantize: Whether a quantised weight comes as its values, under its plain name, or as
            it is stored. By default GGUF's come as values, and others as stored.
        format: The format of both, where their suffixes do not tell.
        progress: True for a bar, or a function of `(done_bytes, total_bytes)`.
        storage_options: For URLs: the endpoint, region, keys, profile and other settings.

    Returns:
        A report of the differences.

    Raises:
        FormatError: A file is damaged, or is not what its name says.
        NoMatchError: A pattern of `select` matches nothing in either.
        OSError: A file or URL cannot be read.
    """
    a, b = with_options(a, storage_options), with_options(b, storage_options)
    if not (atol >= 0 and rtol >= 0):
        raise ValueError("atol and rtol cannot be negative")
    select = settled(select)
    with contextlib.ExitStack() as cleanup:
        left, right = (
            cleanup.enter_context(contextlib.closing(open_source(x, format, dequantize=dequantize)))
            for x in (a, b)
        )
        left.warn()
        right.warn()
        names = selected(
            select, dict.fromkeys([*left.tensors, *right.tensors]), f"{left.name} or {right.name}"
        )
        both = [name for name in names if name in left.tensors and name in right.tensors]
        changed = {}
        with metering(
            progress, sum(left.tensors[name].nbytes for name in both), "Comparing"
        ) as meter:
            for name in both:
                one, other = left.tensors[name], right.tensors[name]
                one.check()
                other.check()
                faults = []
                dtype_counts = not (ignore_dtype or _is_decoded(name, left, right))
                if one.dtype != other.dtype and dtype_counts:
                    faults.append(f"dtype {one.dtype} against {other.dtype}")
                if one.shape != other.shape:
                    faults.append(f"shape {one.shape} against {other.shape}")
                    meter.add(one.nbytes)
                elif fault := _compare(name, left, right, atol, rtol, meter):
                    faults.append(fault)
                if faults:
                    changed[name] = "; ".join(faults)
    old, new = (c.state_values() | c.own_metadata() for c in (left, right))
    return DiffReport(
        len(both),
        [name for name in names if name not in right.tensors],
        [name for name in names if name not in left.tensors],
        changed,
        {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)},
    )


def _compare(
    name: str, left: Catalog, right: Catalog, atol: float, rtol: float, meter: Meter
) -> str | None:
    one, other = left.tensors[name], right.tensors[name]
    count = total = 0
    largest, squares, is_decoded = 0.0, np.zeros(2), _is_decoded(name, left, right)
    for x, y in _paired(tensor_values(left, one), tensor_values(right, other)):
        total += x.size
        if x.dtype != y.dtype or not np.array_equal(flat_bytes(x), flat_bytes(y)):
            gaps = _gaps(x, y, atol, rtol)
            count, largest = count + len(gaps), float(np.max(gaps, initial=largest))
        if is_decoded:
            squares += _squares(x, y)
        meter.add(x.size * one.dtype.bits // 8)
        meter.report()
    fault = f"{count} of {total} values differ, by up to {largest:.3g}"
    if is_decoded and squares[1]:
        fault += f"; relative RMS error {math.sqrt(squares[0] / squares[1]):.3g}"
    return fault if count else None


def _is_decoded(name: str, left: Catalog, right: Catalog) -> bool:
    return name in left.quantized or name in right.quantized


@np.errstate(all="ignore")
def _squares(x: NDArray[Any], y: NDArray[Any]) -> tuple[float, float]:
    """The sums of those of the errors, and of `y`'s values."""
    wide = y.real.astype(np.float64)
    return float(np.square(x.real.astype(np.float64) - wide).sum()), float(np.square(wide).sum())


def _paired(
    left: Iterator[NDArray[Any]], right: Iterator[NDArray[Any]]
) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """Two runs of as many values, which may be cut differently, in parts of one length."""
    y: NDArray[Any] = np.empty(0)
    for x in left:
        while len(x):
            y = y if len(y) else next(right)
            count = min(len(x), len(y))
            yield x[:count], y[:count]
            x, y = x[count:], y[count:]


def _gaps(x: NDArray[Any], y: NDArray[Any], atol: float, rtol: float) -> NDArray[np.float64]:
    """The distances of the values that count as different."""
    with np.errstate(all="ignore"):
        if x.dtype.kind in "iub" and y.dtype.kind in "iub":
            # float64 cannot tell large integers apart, so their halves are subtracted apart.
            x, y = (v.view(np.uint8) if v.dtype == bool else v for v in (x, y))
            x, y = (v if v.dtype == np.uint64 else v.astype(np.int64) for v in (x, y))
            high = (x >> 32).astype(np.int64) - (y >> 32).astype(np.int64)
            low = (x & 0xFFFFFFFF).astype(np.int64) - (y & 0xFFFFFFFF).astype(np.int64)
            gaps = np.abs(high * 2.0**32 + low)
            return gaps[gaps > atol + rtol * np.abs(y.astype(np.float64))]
        wide = complex if "c" in (x.dtype.kind, y.dtype.kind) else float
        u, v = x.astype(wide), y.astype(wide)
        if x.dtype == y.dtype and not (atol or rtol):
            bad = x.view(f"u{x.itemsize}") != y.view(f"u{y.itemsize}")
        else:
            bad = ~np.isclose(u, v, rtol, atol, equal_nan=True)
            for whole, other in ((x, v), (y, u)):
                if whole.dtype.kind in "iu" and not (atol or rtol):  # floats round large integers
                    bad |= other.real.astype(whole.dtype) != whole
        return np.abs(u[bad] - v[bad])  # type: ignore[no-any-return]
