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
from tensorhaul._common.values.dtypes import CARRIERS, DType
from tensorhaul._common.values.tensors import Box, Shape, flat_bytes
from tensorhaul._compute.encoding import Made
from tensorhaul._compute.evaluation import Evaluation
from tensorhaul._compute.reshape import reshape
from tensorhaul._kernels import cast
from tensorhaul._kernels.encoding import CodeKind, Factors, Floats, encode, find_ranges
from tensorhaul._kernels.gaps import Gaps, measure_gaps
from tensorhaul._kernels.scaled import Packing, ScaledRows, decode_scaled
from tensorhaul._quantization import rounding
from tensorhaul._quantization.bands import Band, Bands, Latest, Once
from tensorhaul._quantization.parts import MisfitError, values_of
from tensorhaul._quantization.rounding import Ranges, Rule, Scales

_CACHED_VALUES = 1 << 16  # that stay in a core's cache from one kernel to the next


class Kept:
    """What a conversion's encoders have made lately."""

    def __init__(self) -> None:
        self.codes = Latest(32 << 20)
        self.scales = Latest(64 << 20)


class Coded(NamedTuple):
    codes: Expression  # one to a byte, in the weight's shape
    scales: Expression  # in float32, with as many axes
    zeros: Expression


class Encoder:
    def __init__(self, name: str, values: Expression, tile: Shape, kept: Kept) -> None:
        """One scale covers a `tile`, which has a size for each axis of the values."""
        self._name = name
        self._values = values
        self._outline = tuple(
            -(-size // step) for size, step in zip(values.shape, tile, strict=True)
        )
        self._shape = _as_a_stack(values.shape)
        self._tile = _as_a_stack(tuple(map(min, tile, values.shape)))
        self._counts = _as_a_stack(self._outline)
        if self._tile[0] not in (1, self._shape[0]):
            raise MisfitError("its scales cover some of its stacked axes and not others")
        self._bands = Bands(self._shape, self._tile)
        self._evaluation = Evaluation(reshape(values, self._shape))
        self._kept = kept
        self._locks: dict[Band, threading.Lock] = collections.defaultdict(threading.Lock)
        self.gaps: dict[Band, list[float]] = {}  # its squared error, and its squared size
        self.largest = Once(self._find_largest)

    def coded(self, kind: CodeKind, rule: Rule, whole: Callable[[], np.float32]) -> Coded:
        """Call it once. `whole` gives the factor of the whole weight."""
        self._kind = kind
        self._rule = rule
        self._whole = whole
        self._all_scales = Once(self._choose_all)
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
        values = self._floats(band)
        tiles = np.array(band.rows) // self._tile[1]
        if self._bands.hold_whole_tiles:
            scales = self._choose(*self._ranges(values, band))
            tiles -= tiles[0]
        else:
            scales = self._all_scales().of_matrix(band.stack // self._tile[0])
        codes = scratch(values.shape, np.dtype(np.uint8))
        sums = [0.0, 0.0]
        height = max(1, _CACHED_VALUES // values.shape[1])
        for start in range(0, len(values), height):
            rows = slice(start, start + height)
            gaps = self._encode_rows(values[rows], scales, tiles[rows], codes[rows])
            sums[0] += gaps.squared_error
            sums[1] += gaps.squared_size
        self.gaps[band] = sums
        return codes, _side_by_side(scales)

    def _encode_rows(self, values: Floats, scales: Scales, tiles: Values, codes: Values) -> Gaps:
        """Fill `codes`, and measure what the decoder makes of them. `tiles` has each row's."""
        group = self._tile[2]
        steps = scales.steps[tiles]
        zeros = None if scales.zeros is None else scales.zeros[tiles]
        factors = steps if scales.multipliers is None else scales.multipliers[tiles]
        encode(values, Factors(factors, factors is not steps, zeros, group), self._kind, codes)

        source = ScaledRows(
            codes=flat_bytes(codes),
            packing=Packing.E4M3 if self._kind == rounding.E4M3 else Packing.BYTES,
            table=flat_bytes(_table(self._kind)),
            scales=flat_bytes(steps),
            zeros=flat_bytes(steps[:0] if zeros is None else zeros),
            rows=len(values),
            group=group,
            lead=0,
        )
        decoded = flat_bytes(np.empty(values.shape, np.float32))
        decode_scaled(source, decoded, DType.F32)
        return measure_gaps(decoded, DType.F32, flat_bytes(values), DType.F32)

    def _floats(self, band: Band) -> Floats:
        values: Floats = self._evaluation.values_once(self._bands.box(band))[0]
        if self._values.dtype is DType.F32:
            return values
        floats = scratch(values.shape, CARRIERS[DType.F32])
        cast.cast(flat_bytes(values), self._values.dtype, flat_bytes(floats), DType.F32)
        return floats

    def _ranges(self, values: Floats, band: Band) -> tuple[Floats, Floats]:
        """Of the band's share of each tile."""
        lows, highs = find_ranges(values, self._tile[2])
        if not (np.isfinite(lows).all() and np.isfinite(highs).all()):
            raise ValueError(
                f"{quote(self._name)} has a NaN or an infinity, which no code stands for. Nothing "
                "was written; `tensorhaul verify --finite` lists all such tensors."
            )
        if self._tile[1] == 1:
            return lows, highs
        starts = np.flatnonzero(np.diff(np.array(band.rows) // self._tile[1], prepend=-1))
        return np.minimum.reduceat(lows, starts), np.maximum.reduceat(highs, starts)

    def _each_bands_ranges(self, band: Band) -> tuple[Band, Floats, Floats]:
        return band, *self._ranges(self._floats(band), band)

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
            scales = self._rule(Ranges(lows, highs, self._whole()))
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


@functools.cache
def _table(kind: CodeKind) -> Values:
    """What each byte stands for."""
    if kind.fraction_bits:
        return np.resize(values_of(rounding.FLOAT_DTYPES[kind]), 256)
    return (np.arange(256) - kind.offset).astype(np.int8).astype(np.float32)
