"""The figures of the clusters' times: the rate and the time of flight."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hitmill.arrays import Array
from hitmill.plots.bins import Axis, HistogramBuilder, compute_histogram
from hitmill.plots.columns import iterate_chunks, subtract_origin
from hitmill.plots.common import format_y_label
from hitmill.plots.figures import LOG_AXIS, Figure, encode_array, format_count, make_step_figure
from hitmill.plots.plot_data import PlotData

TIME_BINS = 400
UNIT_SIZES_NS = {"s": 1e9, "ms": 1e6, "µs": 1e3, "ns": 1.0}


class TimeUnit(NamedTuple):
    """A display unit. ``size`` is its length in the input's unit."""

    name: str
    size: float

    def convert_axis(self, axis: Axis) -> Axis:
        """Return ``axis``, which is in the input's unit, in this unit."""
        return Axis(axis.low / self.size, axis.width / self.size, axis.bin_count)


def get_time_unit(data: PlotData) -> str:
    """Return the name of the unit of the input's times."""
    return data.spec.time_unit or "input units"


def choose_time_unit(data: PlotData, duration: float) -> TimeUnit:
    """Return the largest unit in which ``duration`` is at least 2, or else the input's unit."""
    if input_size := UNIT_SIZES_NS.get(get_time_unit(data)):
        for name, size in UNIT_SIZES_NS.items():
            if duration >= 2 * size / input_size:
                return TimeUnit(name, size / input_size)
    return TimeUnit(get_time_unit(data), 1)


def plot_rate(data: PlotData) -> Iterator[Figure]:
    """Yield the clusters and their hits against time: in Hz for one event with a known time unit."""
    if not (times := data.get_range("time")):
        return
    duration = float(subtract_origin(np.array([times.maximum]), times.minimum)[0])
    axis = Axis.from_bounds(0, duration, TIME_BINS, 1 if times.is_integer else None)
    clusters, hits = HistogramBuilder(axis), HistogramBuilder(axis)
    for chunk in iterate_chunks(data.clusters, "time", "size"):
        time = subtract_origin(chunk["time"], times.minimum)
        clusters.fill(time)
        hits.fill(time, weights=chunk["size"])
    unit = choose_time_unit(data, duration)
    axis = unit.convert_axis(axis)
    series = {"clusters": clusters.build().counts, "their hits": hits.build().counts}
    y_label, notes = format_y_label("Count", axis, unit.name), []
    if data.has_several_values("event"):
        notes = ["Summed over events."]
    elif (width_ns := axis.width * UNIT_SIZES_NS.get(unit.name, 0)) > 1e-3:
        series = {name: counts * (1e9 / width_ns) for name, counts in series.items()}
        y_label, notes = "Rate [Hz]", [f"In bins of {axis.width:g} {unit.name}."]
    labels = f"Time since the first cluster [{unit.name}]", y_label
    yield make_step_figure("rate", "Rate against time", axis, series, labels, notes=notes)


def plot_time_of_flight(data: PlotData) -> Iterator[Figure]:
    """Yield the distribution of the cluster column ``tof``, in ``data.bins.tof_bins`` if those are set."""
    if not (tof := data.get_range("tof")):
        return
    if data.bins.tof_bins:
        edges = np.array(data.bins.tof_bins)
        axis = Axis(float(edges[0]), float(np.ptp(edges)) / (len(edges) - 1), len(edges) - 1)
        cells = np.zeros(len(edges) + 1, np.int64)
        for chunk in iterate_chunks(data.clusters, "tof"):
            cells += np.bincount(edges.searchsorted(chunk["tof"], "right"), minlength=len(cells))
        counts, is_regular = cells[1:-1], np.allclose(np.diff(edges), axis.width, 1e-6, 0)
    else:
        step = 1 if tof.is_integer else None
        axis = Axis.from_bounds(min(tof.minimum, 0), max(tof.tail_start, 0), TIME_BINS, step)
        counts, is_regular = compute_histogram(data.clusters, tof=axis).counts, True
    unit = choose_time_unit(data, axis.high)
    axis = unit.convert_axis(axis)
    nan_count = sum(int(np.isnan(chunk["tof"]).sum()) for chunk in iterate_chunks(data.clusters, "tof"))
    outside_count = len(data.clusters) - int(counts.sum()) - nan_count
    omitted = {"Before the first TDC edge": nan_count, "Beyond the axis": outside_count}
    notes = [f"{reason}: {format_count(count, 'cluster')}." for reason, count in omitted.items() if count]
    y_label = format_y_label("Clusters", axis, unit.name) if is_regular else "Clusters / bin"
    labels, series = (f"Time since the TDC edge [{unit.name}]", y_label), {"clusters": counts}
    figure = make_step_figure("tof", "Time of flight", axis, series, labels, log=True, notes=notes)
    if not is_regular:
        _set_irregular_edges(figure, edges / unit.size, counts)
    label = f"Bins [{get_time_unit(data)}]"
    figure.settings = [{"name": "tof_bins", "label": label, "example": "start:stop:count[:log]"}]
    yield figure


def _set_irregular_edges(figure: Figure, edges: Array, counts: Array) -> None:
    """Draw a step figure at ``edges``, on a logarithmic axis if they are logarithmic."""
    trace = figure.data[0]
    del trace["x0"], trace["dx"]
    trace |= {"x": encode_array(np.append(edges[0], edges)), "y": encode_array(np.pad(counts, 1))}
    trace["line"]["shape"] = "hv"
    if edges[0] > 0 and np.allclose(steps := np.diff(np.log(edges)), steps[0]):
        figure.layout["xaxis"] |= LOG_AXIS | {"range": np.log10(edges[[0, -1]]).tolist(), "dtick": None}
