"""Correlation plots of a telescope: a cluster's position in one plane against that in the next plane."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from hitmill.arrays import Array
from hitmill.plots.bins import Axis, HistogramBuilder
from hitmill.plots.categories import escape_label
from hitmill.plots.columns import Columns, iterate_chunks
from hitmill.plots.figures import Figure, format_count, make_heat_map
from hitmill.plots.plot_data import PlotData

MAX_PLANES = 16
MAX_PLANE_CLUSTERS = 50_000
"""The first this many clusters of each plane are used, so time and memory do not grow with the run."""
MAX_PAIRS = 2**20
MAX_BINS = 128


def plot_correlations(data: PlotData) -> Iterator[Figure]:
    """Yield a figure for x and one for y, with each pair of consecutive modules as a choice."""
    if not data.has_several_values("module") or data.spec.sensor_shape:
        return
    planes, window = _sample_planes(data), data.settings.get("time_window")
    if stages := data.settings.get("stages"):
        window = stages[-1]["time_window"]
    texts = data.categories.get("module")
    choices: dict[str, dict[str, Figure]] = {"x": {}, "y": {}}
    for pair in pairwise(planes):
        first, second = (planes[module] for module in pair)
        names = [escape_label(texts[module]) if texts else str(module) for module in pair]
        rows = find_coincidences(first, second, window)
        note = f"{format_count(len(rows[0]), 'pair')} of clusters in the same event"
        note += " and time window." if "time" in first else "."
        if len(rows[0]) == MAX_PAIRS or MAX_PLANE_CLUSTERS in (len(first["x"]), len(second["x"])):
            note += " Only the start of the run is used."
        for coordinate, figures in choices.items() if len(rows[0]) else ():
            values = first[coordinate], second[coordinate]
            builder = HistogramBuilder(*(Axis.from_bounds(v.min(), v.max(), MAX_BINS, 1) for v in values))
            builder.fill(values[0][rows[0]], values[1][rows[1]])
            labels = f"{coordinate} in module {names[0]}", f"{coordinate} in module {names[1]}", "Pairs"
            title = f"Correlation in {coordinate}"
            figure = make_heat_map(f"correlation_{coordinate}", title, builder.build(), labels, log=False)
            figure.notes.insert(0, note)
            figures[" and ".join(texts[m] if texts else str(m) for m in pair)] = figure
    for coordinate, figures in choices.items():
        if figures and data.has_several_values(coordinate):
            (label, figure), *others = figures.items()
            yield replace(figure, choices=[(label, None), *((name, vars(other)) for name, other in others)])


def find_coincidences(first: Columns, second: Columns, window: float | None) -> tuple[Array, Array]:
    """Return the rows of up to ``MAX_PAIRS`` pairs in one ``event`` and, with ``time``, within ``window``.

    It sorts ``second`` by event and time, and finds the range of each row's partners by binary search.
    """
    if "time" in first:
        # Complex numbers sort by their real part and then by their imaginary part.
        events = np.unique(np.concatenate([first["event"], second["event"]]), return_inverse=True)[1]
        times = np.concatenate([first["time"], second["time"]])
        centres, keys = np.split(events + 1j * (times - times.min()), [len(first["time"])])
        lower, upper = centres - 1j * (window or 0), centres + 1j * (window or 0)
    else:
        keys, lower, upper = second["event"], first["event"], first["event"]
    order = np.argsort(keys, kind="stable")
    starts, stops = keys[order].searchsorted(lower, "left"), keys[order].searchsorted(upper, "right")
    ends = np.cumsum(stops - starts).clip(max=MAX_PAIRS)
    counts = np.diff(ends, prepend=0)
    rows = np.repeat(np.arange(len(counts)), counts)
    return rows, order[(starts - ends + counts)[rows] + np.arange(len(rows))]


def _sample_planes(data: PlotData) -> dict[int, Columns]:
    """Return the first clusters of each module, by ascending module, or nothing if there are too many."""
    names = [name for name in ("event", "x", "y", "time") if name in data.clusters.column_names]
    modules = data.clusters["module"].unique()
    if len(modules) > MAX_PLANES:
        return {}
    chunks: dict[int, list[Columns]] = {module: [] for module in sorted(modules.to_pylist())}
    missing_counts = dict.fromkeys(chunks, MAX_PLANE_CLUSTERS)
    for chunk in iterate_chunks(data.clusters, "module", *names):
        for module, missing_count in missing_counts.items():
            if missing_count and len(rows := np.flatnonzero(chunk["module"] == module)[:missing_count]):
                chunks[module].append({name: chunk[name][rows] for name in names})
                missing_counts[module] -= len(rows)
    return {
        module: {name: np.concatenate([chunk[name] for chunk in parts]) for name in names}
        for module, parts in chunks.items()
    }
