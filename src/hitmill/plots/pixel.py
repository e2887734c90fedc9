"""The plots of a pixel detector."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from hitmill.plots.base import DetectorPlots
from hitmill.plots.bins import Axis, Histogram, HistogramBuilder, coarsen_axes
from hitmill.plots.categories import Categories, escape_label
from hitmill.plots.colours import RED
from hitmill.plots.columns import Columns, iterate_chunks, round_to_pixels
from hitmill.plots.common import (
    SPECTRUM_BINS,
    describe_tail,
    format_y_label,
    plot_clusters_by_id,
    plot_clusters_per_event,
    plot_spectrum,
)
from hitmill.plots.correlation import plot_correlations
from hitmill.plots.delay import DelayFigure
from hitmill.plots.figures import (
    Figure,
    format_count,
    lock_aspect_ratio,
    make_heat_map,
    make_marker_trace,
    make_step_figure,
)
from hitmill.plots.occupancy import Occupancy
from hitmill.plots.pixel_views import XY_LABELS, PixelViews, get_sensor_corners, get_sensor_edges
from hitmill.plots.plot_data import PlotData
from hitmill.plots.timing import get_time_unit, plot_rate, plot_time_of_flight
from hitmill.schemas.errors import InputError

MAX_HIT_MAP_CELLS = 280_000
"""Enough for one cell per pixel on a Timepix3 quad with gaps."""
MAX_CENTROID_MAP_CELLS = 5_000_000
"""Enough for 4 x 4 cells per pixel on a quad."""
CHIP_CELLS = 70_000
"""Enough for one cell per pixel on a 256 x 256 chip."""
MAX_MARKED_HOT_PIXELS = 300
SIZE_CLASSES = ("1 hit", "2", "3", "4 or more")


class PixelFigures:
    """A ``FigureBuilder`` for pixel hits."""

    def __init__(self, data: PlotData) -> None:
        self._data, self._delays = data, DelayFigure(data)
        self._occupancy = Occupancy(get_sensor_corners(data))
        self._has_charge = data.hits is None

    def add_hits(self, hits: Columns) -> None:
        """Add a chunk of hits to the hit map and the delay histogram."""
        self._delays.add_hits(hits)
        self._has_charge = "charge" in hits
        if (invalid_module := self._data.spec.invalid_module) is not None and "module" in hits:
            is_valid = hits["module"] != invalid_module  # The other hits have arbitrary coordinates.
            hits = {name: hits[name][is_valid] for name in ("module", "x", "y")}
        if len(hits["x"]):
            self._occupancy.add_hits(hits | {name: round_to_pixels(hits[name]) for name in "xy"})

    def build_figures(self) -> Iterator[Figure]:
        """Yield the figures for which the result has data."""
        data, occupancy = self._data, self._occupancy
        hot_pixels = []
        if occupancy.has_hits:
            hot_pixels = [] if occupancy.pixels_merged else occupancy.find_hot_pixels()
            yield _make_hit_map(occupancy, hot_pixels, data.categories)
        yield from _plot_centroid_map(data, len(hot_pixels))
        size_unit = "clusters of the previous pass" if data.settings.get("stages") else "hits"
        yield from plot_spectrum(data, "size", "Cluster size", f"Cluster size [{size_unit}]")
        if self._has_charge:
            yield from _plot_charge(data)
        yield from plot_rate(data)
        if data.has_several_values("event") or not data.get_range("time"):
            yield from plot_clusters_per_event(data)
        yield from plot_time_of_flight(data)
        yield from self._delays.build_figures()
        yield from plot_clusters_by_id(data, "module")
        yield from plot_correlations(data)


def _make_hit_map(occupancy: Occupancy, hot_pixels: list[dict[str, int]], categories: Categories) -> Figure:
    pixels = occupancy.build_histogram()
    # A sparse map gets larger cells.
    max_cells = min(max(100 * int(np.count_nonzero(pixels.counts)), CHIP_CELLS), MAX_HIT_MAP_CELLS)
    histogram = pixels.coarsen(max_cells)
    figure = make_heat_map(
        "hit_map", "Hit map", histogram, (*XY_LABELS, "Hits"), outlier_count=len(hot_pixels)
    )
    figure.size = "half"
    figure.notes[:0] = [
        _describe_hot_pixels(occupancy, len(hot_pixels)),
        *_describe_map(histogram, occupancy.has_several_modules),
    ]
    if marked := hot_pixels[:MAX_MARKED_HOT_PIXELS]:
        texts = [_format_tooltip(row, categories) for row in marked]
        ring = {"symbol": "circle-open", "size": 12, "color": RED, "line": {"width": 2}}
        points = [[row[name] for row in marked] for name in "xy"]
        figure.data.append(make_marker_trace("hot pixels", points, ring, hovertext=texts, hoverinfo="text"))
        figure.layout["showlegend"] = True
    return lock_aspect_ratio(figure)


def _format_tooltip(row: dict[str, int], categories: Categories) -> str:
    return "<br>".join(
        f"{name}: {escape_label(categories[name][value]) if name in categories else round(value)}"
        for name, value in row.items()
    )


def _describe_hot_pixels(occupancy: Occupancy, hot_pixel_count: int) -> str:
    if occupancy.pixels_merged:
        return "The sensor is too large to search for hot pixels here; use hitmill hot-pixels."
    text = format_count(hot_pixel_count, "hot pixel") if hot_pixel_count else "No hot pixel"
    if occupancy.modules_summed:
        text += " in the sum (hitmill hot-pixels searches each module)"
    if hot_pixel_count > MAX_MARKED_HOT_PIXELS:
        text += f"; the hottest {MAX_MARKED_HOT_PIXELS} are ringed"
    return f"{text}."


def _plot_centroid_map(data: PlotData, hot_pixel_count: int | None = None) -> Iterator[Figure]:
    """If the hot pixels were not counted, the fullest thousandth of the cells may exceed the colour scale."""
    if not len(data.clusters):
        return
    builder, tof_range = HistogramBuilder(*_choose_centroid_axes(data)), data.bins.tof_range
    for chunk in iterate_chunks(data.clusters, "x", "y", *(["tof"] if tof_range else [])):
        rows = (chunk["tof"] >= tof_range[0]) & (chunk["tof"] < tof_range[1]) if tof_range else slice(None)
        builder.fill(chunk["x"][rows], chunk["y"][rows])
    histogram, labels = builder.build(), (*XY_LABELS, "Clusters")
    outlier_count = (
        int(np.count_nonzero(histogram.counts)) // 1000 if hot_pixel_count is None else hot_pixel_count
    )
    figure = make_heat_map("centroid_map", "Centroid map", histogram, labels, outlier_count=outlier_count)
    figure.notes[:0] = _describe_map(histogram, data.has_several_values("module"))
    figure.settings = [{"name": "super_resolution", "label": "Bins per pixel", "example": "auto"}]
    if "tof" in data.clusters.column_names:
        unit = get_time_unit(data)
        figure.settings.append({"name": "tof_range", "label": f"tof [{unit}]", "example": "start:stop"})
        if tof_range:
            count, (start, stop) = format_count(int(histogram.counts.sum()), "cluster"), tof_range
            figure.notes.insert(0, f"{count} with tof from {start:,.12g} to {stop:,.12g} {unit}.")
    yield lock_aspect_ratio(figure)


def _choose_centroid_axes(data: PlotData) -> Sequence[Axis]:
    scale, edges = data.bins.super_resolution or 1, [get_sensor_edges(data, name) for name in "xy"]
    # As in ``Result.image``, the bins are aligned with the outer edge of pixel 0.
    indices = [(math.floor((low + 0.5) * scale), math.ceil((high + 0.5) * scale)) for low, high in edges]
    axes = [Axis(start / scale - 0.5, 1 / scale, max(stop - start, 1)) for start, stop in indices]
    if data.bins.super_resolution is None:  # In a very sparse map, single cells would be hard to see.
        return coarsen_axes(axes, min(max(20 * len(data.clusters), 4096), MAX_HIT_MAP_CELLS))
    if math.prod(axis.bin_count for axis in axes) > MAX_CENTROID_MAP_CELLS:
        raise InputError(
            f"super_resolution={scale:g} gives a centroid map of more than {MAX_CENTROID_MAP_CELLS:,} cells. "
            "Reduce it, or use `hitmill image`."
        )
    return axes


def _describe_map(histogram: Histogram, has_several_modules: bool) -> list[str]:
    x, y = (axis.width for axis in histogram.axes)
    bin_notes = [f"In bins of {x:g} \N{MULTIPLICATION SIGN} {y:g} pixels."] if (x, y) != (1, 1) else []
    return ["Summed over modules."] * has_several_modules + bin_notes


def _plot_charge(data: PlotData) -> Iterator[Figure]:
    if not (charge := data.get_range("charge")):
        return
    axis = Axis.from_zero(charge, SPECTRUM_BINS)
    builder = HistogramBuilder(Axis(0.5, 1, len(SIZE_CLASSES)), axis)
    for chunk in iterate_chunks(data.clusters, "size", "charge"):
        builder.fill(np.minimum(chunk["size"], len(SIZE_CLASSES)), chunk["charge"])
    histogram = builder.build()
    series = {"all": histogram.counts.sum(0), **dict(zip(SIZE_CLASSES, histogram.counts, strict=True))}
    unit = (charge.is_integer and data.spec.charge_unit) or "a.u."
    labels = f"Cluster charge [{unit}]", format_y_label("Clusters", axis)
    notes = describe_tail(histogram, charge.maximum)
    yield make_step_figure("charge", "Cluster charge, by size", axis, series, labels, log=True, notes=notes)


PLOTS = DetectorPlots(
    PixelFigures, PixelViews, {"centroid_map": _plot_centroid_map, "tof": plot_time_of_flight}
)
