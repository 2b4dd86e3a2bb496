"""Quantises one weight, a band of rows at a time, when its stored tensors are asked for.

A band's codes, scales and error come from one reading of it. They are written as separate tensors,
so the latest are kept; what is no longer there is made again.
"""

import collections
import functools
import math
import threading
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from tensorhaul._common.expression import Expression, Values, index_of
from tensorhaul._common.runtime.recycling import scratch
from tensorhaul._common.text.messages import quote
from tensorhaul._common.values.dtypes import DType
from tensorhaul._common.values.tensors import Box, Shape
from tensorhaul._compute.arithmetic import converted
from tensorhaul._compute.encoding import Made
from tensorhaul._compute.evaluation import Evaluation
from tensorhaul._compute.reshape import reshape
from tensorhaul._kernels.encoding import (
    CodeKind,
    Floats,
    Rows,
    Scaling,
    Squares,
    encode,
    find_ranges,
)
from tensorhaul._quantization.bands import Band, Bands, Latest, Once
from tensorhaul._quantization.parts import MisfitError
from tensorhaul._quantization.rounding import Ranges, Rule, Scales


class Kept:
    """What a conversion's encoders have made lately."""

    def __init__(self) -> None:
        self.codes = Latest(32 << 20)
        self.scales = Latest(64 << 20)


class Coded(NamedTuple):
    codes: Expression  # one to a byte, in the weight's shape
    scales: Expression  # in float32, with as many axes
    zeros: Expression


class Method(NamedTuple):
    kind: CodeKind
    rule: Rule
    whole: Callable[[], np.float32]  # gives the factor of the whole weight


class Encoder:
    def __init__(
        self, name: str, values: Expression, tile: Shape, method: Method, kept: Kept
    ) -> None:
        """One scale covers a `tile`, which has a size for each axis of the values."""
        self._name = name
        self._values = converted(values, DType.F32) if values.dtype is DType.F64 else values
        self._outline = tuple(
            -(-size // step) for size, step in zip(values.shape, tile, strict=True)
        )
        self._shape = _as_a_stack(values.shape)
        self._tile = _as_a_stack(tuple(map(min, tile, values.shape)))
        self._counts = _as_a_stack(self._outline)
        if self._tile[0] not in (1, self._shape[0]):
            raise MisfitError("its scales cover some of its stacked axes and not others")
        self._bands = Bands(self._shape, self._tile)
        self._evaluation = Evaluation(reshape(self._values, self._shape))
        self._kept = kept
        self._locks: dict[Band, threading.Lock] = collections.defaultdict(threading.Lock)
        self.squares: dict[Band, Squares] = {}
        self.largest = Once(self._find_largest)
        self._method = method
        self._all_scales = Once(self._choose_all)

    def coded(self) -> Coded:
        sources = [self._values]
        codes = Made(DType.U8, self._shape, self._codes_in, sources)
        scales, zeros = (
            Made(DType.F32, self._counts, functools.partial(self._scales_in, field), sources)
            for field in (0, 1)
        )
        return Coded(
            codes=reshape(codes, self._values.shape),
            scales=reshape(scales, self._outline),
            zeros=reshape(zeros, self._outline),
        )

    def _codes_in(self, box: Box) -> Values:
        stacks, rows, columns = box
        bands = list(self._bands.of(stacks, rows))
        pieces = []
        for band in bands:
            codes = self._result(band, self._kept.codes)
            own_rows = slice(max(0, rows.start - band.rows.start), rows.stop - band.rows.start)
            pieces.append(codes[own_rows, columns.start : columns.stop])
        joined = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        return joined.reshape(tuple(map(len, box)))

    def _scales_in(self, field: int, box: Box) -> Values:
        """`field` is 0 for the scales, and 1 for the zeros."""
        stacks, tiles, groups = box
        if not self._bands.hold_whole_tiles:
            return np.asarray(_side_by_side(self._all_scales())[field][index_of(box)])
        height = self._tile[1]
        rows = range(tiles.start * height, min(tiles.stop * height, self._shape[1]))
        pieces = []
        for band in self._bands.of(stacks, rows):
            first = band.rows.start // height
            both = self._result(band, self._kept.scales)
            own_tiles = slice(max(0, tiles.start - first), tiles.stop - first)
            pieces.append(both[field, own_tiles, groups.start : groups.stop])
        return np.concatenate(pieces).reshape(tuple(map(len, box)))

    def _result(self, band: Band, kept: Latest) -> Values:
        key: Hashable = id(self), band
        with self._locks[band]:
            found = kept.get(key)
            if found is not None:
                return found
            codes, scales = self._encode(band)
            self._kept.codes.put(key, codes)
            self._kept.scales.put(key, scales)
            return codes if kept is self._kept.codes else scales

    def _encode(self, band: Band) -> tuple[Values, Values]:
        rows = self._rows(band)
        tiles = np.arange(band.rows.start, band.rows.stop) // self._tile[1]
        if self._bands.hold_whole_tiles:
            scales = self._choose(*self._ranges(rows, band))
            tiles -= tiles[0]
        else:
            scales = self._all_scales().of_matrix(band.stack // self._tile[0])
        steps = scales.steps[tiles]
        by = Scaling(
            factors=steps if scales.multipliers is None else scales.multipliers[tiles],
            zeros=None if scales.zeros is None else scales.zeros[tiles],
            steps=steps,
            multiplies=scales.multipliers is not None,
        )
        codes = scratch(rows.values.shape, np.dtype(np.uint8))
        self.squares[band] = encode(rows, by, self._method.kind, codes)
        return codes, _side_by_side(scales)

    def _rows(self, band: Band) -> Rows:
        values = self._evaluation.values_once(self._bands.box(band))[0]
        return Rows(values, self._values.dtype, group=self._tile[2])

    def _ranges(self, rows: Rows, band: Band) -> tuple[Floats, Floats]:
        """Of the band's share of each tile."""
        lows, highs = find_ranges(rows)
        if not (np.isfinite(lows).all() and np.isfinite(highs).all()):
            raise ValueError(
                f"{quote(self._name)} has a NaN or an infinity, which no code stands for. Nothing "
                "was written; `tensorhaul verify --finite` lists all such tensors."
            )
        if self._tile[1] == 1:
            return lows, highs
        starts = np.arange(-(band.rows.start % self._tile[1]), len(band.rows), self._tile[1]).clip(
            0
        )
        return np.minimum.reduceat(lows, starts), np.maximum.reduceat(highs, starts)

    def _each_bands_ranges(self, band: Band) -> tuple[Band, Floats, Floats]:
        return band, *self._ranges(self._rows(band), band)

    def _choose_all(self) -> Scales:
        lows, highs = np.zeros((2, *self._counts), np.float32)
        for band, its_lows, its_highs in self._bands.each(self._each_bands_ranges, self._values):
            first = band.rows.start // self._tile[1]
            place = band.stack // self._tile[0], slice(first, first + len(its_lows))
            lows[place] = np.minimum(lows[place], its_lows)
            highs[place] = np.maximum(highs[place], its_highs)
        return self._choose(lows, highs)

    def _find_largest(self) -> np.float32:
        found = self._bands.each(self._each_bands_ranges, self._values)
        return np.float32(max(max(-lows.min(), highs.max()) for _, lows, highs in found))

    def _choose(self, lows: Floats, highs: Floats) -> Scales:
        with np.errstate(all="ignore"):
            scales = self._method.rule(Ranges(lows, highs, self._method.whole()))
        if not (np.isfinite(scales.steps).all() and scales.steps.all()):
            raise ValueError(
                f"{quote(self._name)} has values too large or too small for the reference's "
                "scales. Nothing was written; `tensorhaul inspect --stats` shows their range."
            )
        return scales


def _as_a_stack(shape: Shape) -> Shape:
    *stacks, rows, columns = (1, *shape)
    return math.prod(stacks), rows, columns


def _side_by_side(scales: Scales) -> Values:
    return scales.stored[None] if scales.zeros is None else np.stack([scales.stored, scales.zeros])
