"""Chooses histogram axes, and fills histograms in chunks with boost-histogram."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

import boost_histogram as bh
import numpy as np
import pyarrow as pa

from hitmill.arrays import Array
from hitmill.plots.columns import ColumnRange, iterate_chunks

MIN_WIDTH = 1e-300
MIN_BIN_COUNT = 8


@dataclass(frozen=True)
class Axis:
    """``bin_count`` bins of equal ``width``, starting at the edge ``low``."""

    low: float
    width: float
    bin_count: int

    @classmethod
    def from_bounds(cls, low: float, high: float, max_bins: int, step: float | None = None) -> "Axis":
        """Return an axis that covers ``low`` to ``high`` with bins of a round width.

        Args:
            max_bins: The limit on the bin count. Aligning the edges can exceed it by 2.
            step: The resolution of discrete values. The width is a multiple of it, which prevents aliasing.
        """
        extent = high - low or (0 if step else abs(high) or 1)
        if step:
            width = step * float(round_up(max(extent / step / max_bins, 1)))
        else:
            width = float(round_up(max(extent / max_bins, abs(high) * 1e-12)))
        start = math.floor(low / width) * width - (step or 0) / 2
        return cls(start, width, int((high - start) / width) + 1)

    @classmethod
    def from_range(cls, values: ColumnRange, max_bins: int) -> "Axis":
        """Return an axis of about ``max_bins`` bins or fewer that covers all ``values``."""
        return cls.from_bounds(values.minimum, values.maximum, max_bins, 1 if values.is_integer else None)

    @classmethod
    def from_zero(cls, values: ColumnRange, max_bins: int) -> "Axis":
        """Like ``from_range``, but start at 0 and omit a tail that would compress the rest into few bins."""
        has_short_tail = values.maximum <= max(1.5 * values.tail_start, 40 * values.is_integer)
        high = max(values.maximum if has_short_tail else values.tail_start, MIN_BIN_COUNT * values.is_integer)
        return cls.from_bounds(0, high, max_bins, 1 if values.is_integer else None)

    @property
    def high(self) -> float:
        """The upper edge of the last bin."""
        return self.low + self.bin_count * self.width


@dataclass(frozen=True)
class Histogram:
    """Counts on one or more axes."""

    axes: Sequence[Axis]
    counts: Array
    outside_count: int = 0
    """The number of entries that were NaN or outside an axis."""

    def coarsen(self, max_cells: int) -> "Histogram":
        """Return the histogram with adjacent bins merged until it has at most ``max_cells`` cells."""
        axes, counts = coarsen_axes(self.axes, max_cells), self.counts
        for dimension, (old, new) in enumerate(zip(self.axes, axes, strict=True)):
            starts = np.arange(0, old.bin_count, round(new.width / old.width))
            counts = np.add.reduceat(counts, starts, dimension)
        return Histogram(axes, counts, self.outside_count)

    def truncate(self, bin_count: int) -> "Histogram":
        """Return the first ``bin_count`` bins of a 1-D histogram. The other entries count as outside."""
        (axis,), counts = self.axes, self.counts[:bin_count]
        outside_count = self.outside_count + int(self.counts[bin_count:].sum())
        return Histogram([Axis(axis.low, axis.width, len(counts))], counts, outside_count)


class HistogramBuilder:
    """Accumulates entries on ``axes``."""

    def __init__(self, *axes: Axis) -> None:
        self._axes = axes
        self._histogram = bh.Histogram(*map(_to_boost_axis, axes), storage=bh.storage.Int64())

    def fill(self, *values: Array, weights: Array | None = None) -> None:
        """Add entries, given as one array of ``values`` for each axis and optional integer ``weights``."""
        self._histogram.fill(*values, weight=weights)

    def build(self) -> Histogram:
        """Return the counts so far."""
        cells = np.asarray(self._histogram.view(flow=True))
        counts = cells[tuple(slice(1, axis.bin_count + 1) for axis in self._axes)].astype(np.int64)
        return Histogram(self._axes, counts, int(cells.sum()) - int(counts.sum()))


def compute_histogram(table: pa.Table, **axes: Axis) -> Histogram:
    """Return the histogram of ``table``. Each keyword names a column and gives its axis."""
    builder = HistogramBuilder(*axes.values())
    for chunk in iterate_chunks(table, *axes):
        builder.fill(*chunk.values())
    return builder.build()


def coarsen_axes(axes: Sequence[Axis], max_cells: int) -> Sequence[Axis]:
    """Return ``axes`` with their widths doubled until they have at most ``max_cells`` cells.

    An axis with at most a quarter of the longest one's bins keeps its width.
    """
    while math.prod(axis.bin_count for axis in axes) > max_cells:
        longest = max(axis.bin_count for axis in axes)
        axes = [
            Axis(axis.low, 2 * axis.width, (axis.bin_count + 1) // 2)
            if 4 * axis.bin_count > longest
            else axis
            for axis in axes
        ]
    return axes


def round_up(value: float) -> Decimal:
    """Return the smallest of 1, 2 and 5 times a power of ten that is not below ``value``."""
    exact = Decimal(f"{max(value, MIN_WIDTH):.9e}")
    candidates = (Decimal(digit).scaleb(exact.adjusted()) for digit in (1, 2, 5, 10))
    return next(candidate for candidate in candidates if candidate >= exact)


def _to_boost_axis(axis: Axis) -> bh.axis.Regular:
    # Boost divides by the axis length and multiplies by the bin count. With a power of two that is exact, so
    # a value on an edge, such as the centroid 0.5, always falls in the upper bin.
    bin_count = 1 << (axis.bin_count - 1).bit_length()
    high = max(axis.low + bin_count * axis.width, math.nextafter(axis.low, math.inf))
    return bh.axis.Regular(bin_count, axis.low, high)
