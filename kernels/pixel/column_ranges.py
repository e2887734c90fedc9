"""The range of the hits' columns."""

from math import isnan, nan

import numpy as np

from hitmill.kernels.pixel.adjacency import PixelHits, Ranges
from hitmill.kernels.targets.base import Target


def compute_ranges(target: Target, hits: PixelHits, names: list[str]) -> Ranges:
    """Return the minimum and maximum of each named column, or two NaNs if it has one. Synchronises once."""
    ranges: Ranges = {}
    array_names, arrays = [], []
    for name in names:
        column = getattr(hits, name)
        if type(column) is not np.ndarray and isinstance(column, np.generic):
            ranges[name] = (column.item(),) * 2
        else:
            array_names.append(name)
            arrays.append(column)
    if 0 < len(hits.x) <= target.tile_rows // 4:  # This is one sweep, and most calls are small.
        for name, extremes in zip(array_names, target.compute_min_max(arrays)):  # noqa: B905
            ranges[name] = extremes
        return ranges
    partial_ranges = target.map(
        lambda s: target.compute_min_max([a[s] for a in arrays]),
        target.split_into_sweeps(len(hits.x)),
    )
    for index, name in enumerate(array_names):
        ends = [end for partial_range in partial_ranges for end in partial_range[index]] or [0]
        ranges[name] = (nan, nan) if any(map(isnan, ends)) else (min(ends), max(ends))
    return ranges
