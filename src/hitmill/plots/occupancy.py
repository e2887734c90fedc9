"""Counts each pixel's hits in one pass, on a grid that grows to cover them."""

import math
from typing import NamedTuple

import boost_histogram as bh
import numpy as np
import pyarrow as pa

from hitmill.arrays import Array, to_arrow
from hitmill.hot_pixels import select_hot_pixels
from hitmill.plots.bins import Axis, Histogram
from hitmill.plots.columns import Columns

MAX_CELLS = 2**23
HOT_FACTOR = HOT_SIGMAS = 5


class IntegerAxis(NamedTuple):
    """The integers from ``minimum`` to ``maximum``, with ``2**shift`` of them in each bin."""

    minimum: int
    maximum: int
    shift: int = 0

    @property
    def first_bin(self) -> int:
        """The first bin's index on an unbounded axis whose bin 0 starts at 0."""
        return self.minimum >> self.shift

    @property
    def bin_count(self) -> int:
        """The number of bins."""
        return (self.maximum >> self.shift) - self.first_bin + 1

    def extend_to(self, values: Array) -> "IntegerAxis":
        """Return the smallest axis that covers this one and ``values``."""
        minimum, maximum = min(self.minimum, int(values.min())), max(self.maximum, int(values.max()))
        return IntegerAxis(minimum, maximum, self.shift)

    def compute_bin_indices(self, values: Array) -> Array:
        """Return the bin index of each of ``values``, which the axis must cover."""
        # A uint64 that wraps in the cast wraps back in the subtraction.
        indices = (values >> self.shift if self.shift else values).astype(np.int64)
        indices -= (self.first_bin + 2**63) % 2**64 - 2**63
        return indices


class Occupancy:
    """The hit count of each module and pixel.

    Beyond ``MAX_CELLS`` cells the modules are summed, and then adjacent pixels are merged.

    Args:
        corners: The ``x`` and ``y`` of pixels that the grid covers even if they have no hit.
    """

    def __init__(self, corners: Columns | None = None) -> None:
        self._axes: dict[str, IntegerAxis] = {}
        self._histogram = bh.Histogram(storage=bh.storage.Int64())
        self.modules_summed = False
        if corners:
            self._grow_grid(corners)

    @property
    def has_hits(self) -> bool:
        """Whether any hit was added."""
        return bool(self._counts.any())

    @property
    def pixels_merged(self) -> bool:
        """Whether a cell holds more than one pixel."""
        return any(axis.shift for axis in self._axes.values())

    @property
    def has_several_modules(self) -> bool:
        """Whether the hits come from more than one module."""
        return self.modules_summed or ("module" in self._axes and self._axes["module"].bin_count > 1)

    def add_hits(self, hits: Columns) -> None:
        """Count ``hits``, a non-empty chunk with ``x``, ``y`` and optionally ``module``."""
        self._grow_grid(hits)
        self._histogram.fill(*(axis.compute_bin_indices(hits[name]) for name, axis in self._axes.items()))

    def build_histogram(self) -> Histogram:
        """Return the counts by x and y, summed over modules."""
        axes = [
            Axis((axis.first_bin << axis.shift) - 0.5, 2.0**axis.shift, axis.bin_count)
            for axis in (self._axes["x"], self._axes["y"])
        ]
        return Histogram(axes, self._counts.sum(0) if "module" in self._axes else self._counts)

    def find_hot_pixels(self) -> list[dict[str, int]]:
        """Return the rows that ``hitmill hot-pixels`` would write, by descending hit count."""
        cells = np.nonzero(self._counts)
        columns = [to_arrow(np.ascontiguousarray(column)) for column in (*cells, self._counts[cells])]
        hot_pixels = select_hot_pixels(
            pa.Table.from_arrays(columns, [*self._axes, "hits"]), HOT_FACTOR, HOT_SIGMAS
        )
        return [
            row | {name: row[name] + axis.minimum for name, axis in self._axes.items()}
            for row in hot_pixels.sort_by([("hits", "descending")]).to_pylist()
        ]

    @property
    def _counts(self) -> Array:
        return np.asarray(self._histogram.view()).view(np.int64)

    def _grow_grid(self, hits: Columns) -> None:
        names = ["module"] * ("module" in hits and not self.modules_summed) + ["x", "y"]
        old, new = self._axes, {}
        for name in names:
            first = int(hits[name][0])
            new[name] = old.get(name, IntegerAxis(first, first)).extend_to(hits[name])
        if new == old:
            return
        while math.prod(axis.bin_count for axis in new.values()) > MAX_CELLS:
            if "module" in new and new["module"].bin_count > 1:
                del new["module"]
                self.modules_summed = True
            else:
                name = max(new, key=lambda name: new[name].bin_count)
                new[name] = new[name]._replace(shift=new[name].shift + 1)
        histogram = bh.Histogram(
            *(bh.axis.Integer(0, axis.bin_count, underflow=False, overflow=False) for axis in new.values()),
            storage=bh.storage.Int64(),
        )
        if self.has_hits:
            cells = dict(zip(old, np.nonzero(self._counts), strict=True))
            indices = (_convert_bin_indices(cells[name], old[name], axis) for name, axis in new.items())
            histogram.fill(*indices, weight=self._counts[tuple(cells.values())])
        self._axes, self._histogram = new, histogram


def _convert_bin_indices(indices: Array, old: IntegerAxis, new: IntegerAxis) -> Array:
    """Return the bin of ``new`` that contains each bin ``indices`` of ``old``."""
    distinct, inverse = np.unique(indices, return_inverse=True)
    shift = new.shift - old.shift
    return np.array([((old.first_bin + index) >> shift) - new.first_bin for index in distinct.tolist()])[
        inverse
    ]
