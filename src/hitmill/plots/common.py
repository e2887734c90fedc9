"""Figures of the cluster table that any detector can use. Each yields nothing if it has no data."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from hitmill.arrays import Array
from hitmill.plots.bins import Axis, Histogram, HistogramBuilder, compute_histogram
from hitmill.plots.categories import escape_label
from hitmill.plots.columns import iterate_chunks, to_numpy
from hitmill.plots.figures import Figure, format_count, make_step_figure
from hitmill.plots.plot_data import PlotData

SPECTRUM_BINS = 160
MAX_ID_BINS = 4096


def plot_spectrum(data: PlotData, column: str, title: str, x_label: str) -> Iterator[Figure]:
    """Yield the distribution of the cluster column ``column``, on a logarithmic scale."""
    if values := data.get_range(column):
        axis = Axis.from_zero(values, SPECTRUM_BINS)
        histogram = compute_histogram(data.clusters, **{column: axis})
        series, labels = {"clusters": histogram.counts}, (x_label, format_y_label("Clusters", axis))
        notes = describe_tail(histogram, values.maximum)
        yield make_step_figure(column, title, axis, series, labels, log=True, notes=notes)


def plot_clusters_by_id(data: PlotData, column: str) -> Iterator[Figure]:
    """Yield the cluster count of each id in ``column``, if the ids span 2 to ``MAX_ID_BINS`` values."""
    ids = data.get_range(column)
    if ids and 0 < ids.maximum - ids.minimum < MAX_ID_BINS and max(-ids.minimum, ids.maximum) < 2**52:
        axis = Axis.from_range(ids, MAX_ID_BINS)
        series = {"clusters": compute_histogram(data.clusters, **{column: axis}).counts}
        labels = column.title(), "Clusters"
        figure = make_step_figure(f"by_{column}", f"Clusters by {column}", axis, series, labels)
        if texts := data.categories.get(column):
            # An alias replaces a tick's text in the labels and the tooltip, at any zoom.
            aliases = {str(code): escape_label(texts[code]) for code in range(ids.minimum, ids.maximum + 1)}
            figure.layout["xaxis"] |= {"labelalias": aliases, "tickformat": "d"}
        yield figure


def plot_clusters_per_event(data: PlotData) -> Iterator[Figure]:
    """Yield the distribution of the cluster count over the events that have a cluster."""
    if not len(data.clusters):
        return
    frequencies: Counter[int] = Counter()
    for cluster_counts in _count_clusters_per_event(data.clusters):
        values, occurrences = np.unique(cluster_counts, return_counts=True)
        frequencies.update(dict(zip(values.tolist(), occurrences.tolist(), strict=True)))
    axis = Axis.from_bounds(min(frequencies) - 1, max(frequencies) + 1, SPECTRUM_BINS // 2, 1)
    builder = HistogramBuilder(axis)
    builder.fill(np.array(list(frequencies)), weights=np.array(list(frequencies.values())))
    mean = len(data.clusters) / frequencies.total()
    notes = [f"{format_count(frequencies.total(), 'event')} with a cluster; the mean is {mean:,.2f}."]
    series = {"events": builder.build().counts}
    labels = "Clusters in the event", format_y_label("Events", axis)
    yield make_step_figure("per_event", "Clusters per event", axis, series, labels, log=True, notes=notes)


def format_y_label(quantity: str, axis: Axis, unit: str = "") -> str:
    """Return the title of a count axis with the bin width of ``axis``, such as ``Clusters / 5 ns``."""
    return quantity if axis.width == 1 and not unit else f"{quantity} / {axis.width:.6g} {unit}".strip()


def describe_tail(histogram: Histogram, maximum: float) -> list[str]:
    """Return a caption for the clusters outside ``histogram``, whose largest value is ``maximum``."""
    if not histogram.outside_count:
        return []
    return [f"Beyond the axis: {format_count(histogram.outside_count, 'cluster')}, up to {maximum:,.7g}."]


def _count_clusters_per_event(clusters: pa.Table) -> Iterator[Array]:
    """Yield each event's cluster count, in chunks. Memory grows with the events only if they are unsorted."""
    chunks = (chunk["event"] for chunk in iterate_chunks(clusters, "event"))
    summaries = [(events[[0, -1]], (events[1:] >= events[:-1]).all()) for events in chunks]
    bounds = np.concatenate([first_and_last for first_and_last, _ in summaries])
    if not all(is_sorted for _, is_sorted in summaries) or (bounds[1:] < bounds[:-1]).any():
        yield to_numpy(clusters["event"].value_counts().field("counts"))
        return
    last_event, pending_count = bounds[0], 0
    for chunk in iterate_chunks(clusters, "event"):
        events = chunk["event"]
        starts = np.flatnonzero(events != np.append(last_event, events[:-1]))
        counts = np.diff(starts, prepend=-pending_count, append=len(events))
        yield counts[:-1]
        last_event, pending_count = events[-1], int(counts[-1])
    yield np.array([pending_count])
