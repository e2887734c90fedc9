"""Reads the numbers back out of the plots' JSON."""

import base64

import numpy as np

from hitmill.plots.builder import make_page, make_plots
from hitmill.plots.plot_data import PlotData, read_table_hits


def get_plot_data(result):
    return PlotData.from_result(result, read_table_hits(result.load_hits()))


def make_figures(result):
    return {figure["name"]: figure for figure in make_plots(get_plot_data(result))["figures"]}


def decode_array(array):
    values = np.frombuffer(base64.b64decode(array["bdata"]), "<" + array["dtype"])
    return values.reshape([int(size) for size in array["shape"].split(",")]) if "shape" in array else values


def get_traces(figure, name):
    return [trace for trace in figure["data"] if trace.get("name") == name]


def get_trace(figure, name):
    (trace,) = get_traces(figure, name)
    return trace


def get_histogram(figure, name=None):
    """Return the counts and the edges of the series ``name``, or of the first series."""
    line = get_trace(figure, name) if name else figure["data"][0]
    counts = decode_array(line["y"])[1:-1]
    return counts, line["x0"] + line["dx"] * (0.5 + np.arange(len(counts) + 1))


def collect_views(data, backwards=False):
    """Return every view in key order, by following the pages from one end to the other."""
    views, position = [], {}
    while position is not None:
        page = make_page(data, position, backwards)
        views = page["views"] + views if backwards else views + page["views"]
        position = page["previous" if backwards else "next"]
    return views


def get_cells(view, name):
    """Return the (x, y) of each square in the view's traces called ``name``."""
    return [
        (x, y + 0.5)
        for trace in get_traces(view, name)
        for x, y in zip(decode_array(trace["x"]).tolist(), trace["base"], strict=True)
    ]
