"""A histogram of clusters in ``tof``, y and x, by atomic increments."""

from typing import NamedTuple

import numpy as np

from hitmill.kernels.language import Array, atomic_add, kernel
from hitmill.kernels.targets.base import INDEX, Target
from hitmill.kernels.timepix3.time_of_flight import find_next_edge

COUNT = np.int32
"""The type of a cell. It is signed, so that the difference of two images does not wrap."""


class ImageGrid(NamedTuple):
    """The bins of an image. The cell ``[k, y, x]`` has the index ``(k * height + y) * width + x``."""

    super_resolution: float
    width: int
    height: int
    tof_edges: Array
    """Ascending. A bin includes its lower edge and excludes its upper edge."""
    edge_count: int


def count_clusters(target: Target, x: Array, y: Array, tof: Array, grid: ImageGrid, counts: Array) -> None:
    """Add clusters to the flat image ``counts``, which has fewer than 2^31 cells.

    The increments have their own kernel, so that a CPU overlaps their cache misses.
    """
    cells = target.empty(len(x), INDEX)
    target.launch(find_image_cell, len(x), x, y, tof, grid, cells)
    target.launch(increment_cell, len(x), cells, counts)


@kernel
def find_image_cell(i: int, x: Array, y: Array, tof: Array, grid: ImageGrid, cells: Array) -> None:
    """Write the cell of cluster ``i``, or -1. A binary search finds the ``tof`` bin."""
    column = np.floor((x[i] + 0.5) * grid.super_resolution)
    row = np.floor((y[i] + 0.5) * grid.super_resolution)
    next_edge = find_next_edge(grid.tof_edges, 0, grid.edge_count, tof[i])  # 0 for NaN.
    cells[i] = -1
    is_in_frame = column >= 0 and column < grid.width and row >= 0 and row < grid.height
    if is_in_frame and next_edge > 0 and next_edge < grid.edge_count:
        cells[i] = ((next_edge - 1) * grid.height + np.int64(row)) * grid.width + np.int64(column)


@kernel
def increment_cell(i: int, cells: Array, counts: Array) -> None:
    """Count cluster ``i``, if it has a cell."""
    if cells[i] >= 0:
        atomic_add(counts, cells[i], 1)
