"""Fills the histograms of a stream's live view."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from hitmill.arrays import Array, ColumnLocation, to_array
from hitmill.detectors.columns import HOST
from hitmill.kernels.imaging.histogram import increment_cell
from hitmill.kernels.imaging.live_cells import BinLayout, find_live_cell
from hitmill.kernels.language import ZEROS
from hitmill.kernels.targets.base import INDEX
from hitmill.plots.live import MAP_COLUMNS, SPECTRA, LiveHistograms

MIN_FLOAT_WIDTH = 2.0**-40


def add_hits(histograms: LiveHistograms, hits: Mapping[str, Array], invalid_module: int | None) -> None:
    """Add host columns to the hit map, except for the hits in ``invalid_module``."""
    is_valid = hits["module"] != invalid_module if invalid_module is not None and "module" in hits else ...
    for name, roles in MAP_COLUMNS.items():
        if all(role in hits for role in roles):
            _add_entries(histograms, name, [hits[role][is_valid] for role in roles])


def add_clusters(histograms: LiveHistograms, clusters: pa.Table) -> None:
    """Add rows of the cluster table to the spectra."""
    for name in SPECTRA.keys() & clusters.column_names:
        for chunk in clusters[name].chunks:
            _add_entries(histograms, name, [to_array(chunk, "number", ColumnLocation(name))])


def _add_entries(histograms: LiveHistograms, name: str, columns: Sequence[Array]) -> None:
    if not len(columns[0]):
        return
    bounds = [(float(low), float(high)) for low, high in HOST.compute_min_max([*columns])]
    if not all(math.isfinite(low) and math.isfinite(high) for low, high in bounds):
        is_finite = np.logical_and.reduce([np.isfinite(column) for column in columns])
        _add_entries(histograms, name, [column[is_finite] for column in columns])
        return
    widths = [MIN_FLOAT_WIDTH if column.dtype.kind == "f" else 1.0 for column in columns]
    histogram = histograms.extend_histogram(name, bounds, widths)
    layouts = [
        BinLayout(1 / axis.width, int(axis.low / axis.width), axis.bin_count) for axis in histogram.axes
    ]
    x, y, *_ = *columns, ZEROS
    x_bins, y_bins, *_ = *layouts, BinLayout(1.0, 0, 1)
    cells = HOST.empty(len(x), INDEX)  # A separate pass is vectorised, which halves the time.
    HOST.launch(find_live_cell, len(x), x, y, x_bins, y_bins, cells)
    HOST.launch(increment_cell, len(x), cells, histogram.counts.reshape(-1))
