"""The event display of a pixel detector, and the extent of its sensor."""

import math
from collections.abc import Iterator
from decimal import Decimal

import numpy as np

from hitmill.arrays import Array
from hitmill.plots.bins import round_up
from hitmill.plots.colours import CLUSTER_COLOURS, GREY, assign_cluster_colours, get_cluster_colour
from hitmill.plots.columns import Columns, round_to_pixels, subtract_origin, take_rows, to_numpy
from hitmill.plots.figures import (
    Figure,
    Json,
    encode_array,
    format_count,
    lock_aspect_ratio,
    make_cell_trace,
    make_map_layout,
    make_marker_trace,
)
from hitmill.plots.paging import ViewKey, ViewOrder
from hitmill.plots.plot_data import PlotData
from hitmill.plots.timing import get_time_unit

SLICE_CLUSTERS = 150
LONG_EVENT_CLUSTERS = 5000
MAX_RINGED_CLUSTERS = 40
"""Rings make a few small clusters easy to find, but would hide many."""
XY_LABELS = ("x [pixel]", "y [pixel]")


class PixelViews:
    """A ``ViewBuilder``: one event and module, or a time slice of it, with hits coloured by cluster."""

    id_columns: tuple[str, ...] = ("event", "module")

    def __init__(self, data: PlotData) -> None:
        self._data = data
        self.slice_width = _choose_slice_width(data)
        self.time_unit = get_time_unit(data)

    def prepare_page(self, order: ViewOrder) -> None:
        """Do nothing: the labels index the cluster table directly."""

    def build_view(self, key: ViewKey, hits: Columns) -> Figure:
        """Return the figure of ``hits``. They are all grey if the result has no labels."""
        labels = hits.get("cluster", np.full(len(hits["x"]), -1))
        cluster_rows = np.unique(labels[labels >= 0])
        centroids = [take_rows(self._data.clusters[name], cluster_rows) for name in "xy"]
        ring = {"symbol": "circle-open", "size": 18, "color": GREY}
        ring_visibility = len(cluster_rows) <= MAX_RINGED_CLUSTERS or "legendonly"
        pixels = {name: round_to_pixels(hits[name]) for name in "xy"}
        colours = assign_cluster_colours(pixels["x"], pixels["y"], labels)
        traces = [
            *_make_hit_traces(hits, labels < 0, colours),
            *_make_hit_traces(hits, labels >= 0, colours),
            make_marker_trace(
                "rings on the centroids", centroids, ring, visible=ring_visibility, hoverinfo="skip"
            ),
            # With only bar traces, Plotly would move the ticks.
            make_marker_trace("", ([None], [None]), {}, showlegend=False),
        ]
        clustered_count = int((labels >= 0).sum())
        notes = [f"{format_count(clustered_count, 'hit')} in {format_count(len(cluster_rows), 'cluster')}."]
        if "cluster" not in hits:
            notes = [f"{format_count(len(labels), 'hit')}, grey because the result has labels=False."]
        elif clustered_count < len(labels):
            notes.append(f"In no cluster, and grey: {len(labels) - clustered_count:,}.")
        edges = [
            get_sensor_edges(self._data, name, int(pixels[name].min()), int(pixels[name].max()))
            for name in "xy"
        ]
        layout = make_map_layout(XY_LABELS, *edges) | {"barmode": "overlay", "showlegend": "cluster" in hits}
        return lock_aspect_ratio(Figure("view", "Hits coloured by cluster", traces, layout, notes, "half"))


def get_sensor_corners(data: PlotData) -> Columns | None:
    """Return the ``x`` and ``y`` of the sensor's first and last pixel, or None if its size is unknown."""
    shape, sizes = data.spec.sensor_shape or {}, data.spec.map_sizes
    if {"x", "y"} <= shape.keys():
        return {name: np.array([0, shape[name] - 1]) for name in "xy"}
    if not sizes:
        return None
    extent = max((centroids.maximum for name in "xy" if (centroids := data.get_range(name))), default=0)
    size = next((size for size in sizes if extent <= size - 1), sizes[-1])
    return {name: np.array([0, size - 1]) for name in "xy"}


def get_sensor_edges(data: PlotData, name: str, *pixels: int) -> tuple[float, float]:
    """Return the range of the coordinate ``name`` that covers the sensor, the centroids and ``pixels``."""
    bounds = list(pixels)
    if centroids := data.get_range(name):
        bounds += [math.floor(centroids.minimum), math.ceil(centroids.maximum)]
    if corners := get_sensor_corners(data):
        bounds += corners[name].tolist()
    return min(bounds) - 0.5, max(bounds) + 0.5


def _make_hit_traces(hits: Columns, mask: Array, colour_indices: Array) -> Iterator[Json]:
    """Yield the hits in ``mask``, which are either all in clusters or all in none."""
    if not len(indices := colour_indices[mask]):
        return
    is_clustered = bool(indices[0] >= 0)
    names = [
        name for name in ("y", "cluster", "charge") if name in hits and (name != "cluster" or is_clustered)
    ]
    lines = ["x: %{x}", *(f"{name}: %{{customdata[{index}]}}" for index, name in enumerate(names))]
    attributes = {"hovertemplate": "<br>".join(lines) + "<extra></extra>", "showlegend": not is_clustered}
    # Plotly draws a trace of one colour several times faster. The rare extra colours share one trace.
    groups = np.minimum(indices, len(CLUSTER_COLOURS))
    rows = np.flatnonzero(mask)[np.argsort(groups, kind="stable")]
    x, y, indices = hits["x"][rows], hits["y"][rows], colour_indices[rows]
    tooltip_values = np.column_stack([hits[name][rows] for name in names])
    start = 0
    for group, hit_count in enumerate(np.bincount(groups + 1).tolist(), -1):
        if not hit_count:
            continue
        row_slice = slice(start, start := start + hit_count)
        colour = (
            get_cluster_colour(group)
            if group < len(CLUSTER_COLOURS)
            else [get_cluster_colour(index) for index in indices[row_slice].tolist()]
        )
        yield make_cell_trace(
            "hits" if is_clustered else "in no cluster",
            x[row_slice],
            y[row_slice],
            # The outline keeps a hit visible when a sensor pixel is smaller than a screen pixel.
            {"color": colour, "line": {"color": colour, "width": 1}},
            customdata=encode_array(tooltip_values[row_slice]),
            **attributes,
        )


def _choose_slice_width(data: PlotData) -> Decimal | None:
    """Return the median duration of about ``SLICE_CLUSTERS`` clusters, or None if events are short."""
    if not (times := data.get_range("time")):
        return None
    sample = data.clusters[: 20 * LONG_EVENT_CLUSTERS]
    events = to_numpy(sample["event"])
    time = np.sort(to_numpy(sample["time"])[events == events[0]])
    if len(time) <= (LONG_EVENT_CLUSTERS if data.has_several_values("event") else SLICE_CLUSTERS):
        return None
    median = float(np.median(subtract_origin(time[SLICE_CLUSTERS:], time[:-SLICE_CLUSTERS])))
    width = max(median / 1.5, 10 * (data.settings.get("time_window") or 0), times.is_integer)
    return round_up(width) if width else None
