"""The plots of a TPC."""

from collections.abc import Iterator
from decimal import Decimal

import numpy as np
import pyarrow as pa

from hitmill.plots.base import DetectorPlots
from hitmill.plots.bins import Axis, compute_histogram
from hitmill.plots.colours import GREY, RED, look_up_colours, make_colour_scale
from hitmill.plots.columns import Columns, count_rows, iterate_chunks
from hitmill.plots.common import format_y_label, plot_clusters_by_id, plot_clusters_per_event, plot_spectrum
from hitmill.plots.figures import (
    Figure,
    Json,
    encode_array,
    format_count,
    make_cell_trace,
    make_colour_bar,
    make_heat_map,
    make_map_layout,
    make_marker_trace,
    make_step_figure,
)
from hitmill.plots.paging import PageSelector, ViewKey, ViewOrder
from hitmill.plots.plot_data import PlotData
from hitmill.plots.timing import get_time_unit

SLICE_BINS = 250
TIME_BINS = 200
MAP_BINS = 256


class TpcFigures:
    """A ``FigureBuilder`` for TPC clusters."""

    def __init__(self, data: PlotData) -> None:
        self._data = data

    def add_hits(self, hits: Columns) -> None:
        """Do nothing: only the views show digits."""

    def build_figures(self) -> Iterator[Figure]:
        """Yield the figures for which the result has data."""
        data, unit = self._data, self._data.spec.charge_unit
        yield from plot_spectrum(data, "q_max", "Peak charge, q_max", f"q<sub>max</sub> [{unit}]")
        yield from plot_spectrum(data, "q_tot", "Total charge, q_tot", f"q<sub>tot</sub> [{unit}]")
        rows, sectors, times = (data.get_range(name) for name in ("row", "sector", "peak_time"))
        if not (rows and sectors and times):
            return
        histogram = compute_histogram(
            data.clusters, row=Axis.from_range(rows, MAP_BINS), sector=Axis.from_range(sectors, MAP_BINS)
        )
        yield make_heat_map(
            "row_sector", "Clusters by row and sector", histogram, ("Row", "Sector", "Clusters"), log=False
        )
        yield from plot_clusters_by_id(data, "row")
        yield from plot_clusters_by_id(data, "sector")
        axis = Axis.from_range(times, TIME_BINS)
        series = {"clusters": compute_histogram(data.clusters, peak_time=axis).counts}
        labels = f"Peak time [{get_time_unit(data)}]", format_y_label("Clusters", axis)
        yield make_step_figure("rate", "Clusters against time", axis, series, labels)
        if data.has_several_values("event"):
            yield from plot_clusters_per_event(data)


class TpcViews:
    """A ``ViewBuilder``: ``SLICE_BINS`` time bins of one row's pad-time plane, with its peaks."""

    id_columns: tuple[str, ...] = ("event", "sector", "row")
    slice_width: Decimal | None = Decimal(SLICE_BINS)

    def __init__(self, data: PlotData) -> None:
        self._data, self.time_unit = data, get_time_unit(data)
        self._clusters: dict[ViewKey, Columns] = {}
        self._peaks: dict[ViewKey, Columns] = {}

    def prepare_page(self, order: ViewOrder) -> None:
        """Select the page's clusters and peaks. Each is on a digit, so they fit in one ``PageSelector``."""
        names = {"peak_pad": "pad", "peak_time": "time", "pad": "mean_pad", "time": "mean_time"}
        clusters = self._data.clusters.rename_columns(names)
        self._clusters = _select_page_rows(clusters, order, *names.values(), "q_max", "q_tot")
        if (peaks := self._data.peaks) is not None:
            self._peaks = _select_page_rows(peaks, order, "pad", "time")

    def build_view(self, key: ViewKey, hits: Columns) -> Figure:
        """Return the figure of the digits ``hits``, with the clusters and peaks of the view ``key``."""
        charge = hits["charge"].astype(np.float32)
        high = max(float(charge.max()), 10)
        digits = make_cell_trace(
            "digits",
            hits["time"],
            hits["pad"],
            {
                "color": look_up_colours(make_colour_scale(1, high, log=True), charge / high),
                "line": {"width": 0},
            },
            customdata=encode_array(np.column_stack([hits["pad"].astype(np.float32), charge])),
            hovertemplate="time: %{x}<br>pad: %{customdata[0]}<br>"
            "charge: %{customdata[1]:.4~g}<extra></extra>",
        )
        traces = [digits, make_colour_bar(1, high, f"Charge [{self._data.spec.charge_unit}]", log=True)]
        if clusters := self._clusters.get(key, {}):
            traces += _make_cluster_traces(clusters)
        if peaks := self._peaks.get(key):
            traces.append(_make_dropped_peak_trace(peaks, clusters))
        start, pad_range = key[-1] * SLICE_BINS - 0.5, (-0.5, int(hits["pad"].max()) // 16 * 16 + 15.5)
        layout = make_map_layout((f"Time [{self.time_unit}]", "Pad"), (start, start + SLICE_BINS), pad_range)
        notes = [f"{format_count(len(charge), 'digit')} and {format_count(count_rows(clusters), 'cluster')}."]
        return Figure(
            "view", "One row's pads against time", traces, layout | {"showlegend": True}, notes, "full"
        )


PLOTS = DetectorPlots(TpcFigures, TpcViews)


def _select_page_rows(table: pa.Table, order: ViewOrder, *names: str) -> dict[ViewKey, Columns]:
    selector = PageSelector(order)
    for chunk in iterate_chunks(table, *order.id_columns, *names):
        selector.add_hits(chunk)
    return selector.group_by_view()


def _make_dropped_peak_trace(peaks: Columns, clusters: Columns) -> Json:
    def get_cells(rows: Columns) -> set[tuple[int, int]]:
        return set(zip(rows["time"].tolist(), rows["pad"].tolist(), strict=True)) if rows else set()

    dropped = np.array(sorted(get_cells(peaks) - get_cells(clusters))).reshape(-1, 2)
    square = {"symbol": "square-open", "size": 16, "color": GREY}
    return make_marker_trace("peaks with no cluster", list(dropped.T), square)


def _make_cluster_traces(clusters: Columns) -> list[Json]:
    ring = {"symbol": "circle-open", "size": 22, "color": RED, "line": {"width": 1.5}}
    cross = {"symbol": "cross-thin", "size": 7, "line": {"width": 1, "color": RED}}
    tooltip = {
        "customdata": encode_array(np.column_stack([clusters["q_max"], clusters["q_tot"]])),
        "hovertemplate": "time: %{x}<br>pad: %{y}<br>q_max: %{customdata[0]:.4~g}<br>"
        "q_tot: %{customdata[1]:.5~g}<extra></extra>",
    }
    centroids = clusters["mean_time"], clusters["mean_pad"]
    return [
        make_marker_trace("peaks", (clusters["time"], clusters["pad"]), ring, **tooltip),
        make_marker_trace("centroids", centroids, cross, visible="legendonly", **tooltip),
    ]
