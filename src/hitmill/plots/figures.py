"""Converts histograms to Plotly figures, as plain JSON.

Plotly interprets tags in a figure's text, so text from an input must pass through ``escape_label``. The page
sets the backgrounds and the colours of text and axes, because it can be light or dark.
"""

import base64
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from hitmill.arrays import Array
from hitmill.plots.bins import Axis, Histogram
from hitmill.plots.colours import (
    GREY,
    SERIES_COLOURS,
    TRANSPARENT,
    VIRIDIS,
    look_up_colours,
    make_colour_scale,
    make_translucent,
)

Json = dict[str, Any]

LEGEND = {"orientation": "h", "x": 0, "y": 1.01, "yanchor": "bottom"}
LOG_AXIS = {"type": "log", "nticks": 6, "tickformat": ",.9~g"}
"""The ticks are automatic, so the axis has labels at any zoom."""
SPARSE_FRACTION = 0.02
"""A heat map with at most this fraction of its cells filled also gets a marker on each of them."""
MAX_MARKER_AXIS_BINS = 60
"""With at most this many bins on both axes, a cell is at least as large as a marker."""


@dataclass
class Figure:
    """One plot. ``data`` and ``layout`` are Plotly's, and ``notes`` are the sentences of the caption."""

    name: str
    title: str
    data: list[Json]
    layout: Json
    notes: list[str] = field(default_factory=list)
    size: Literal["third", "half", "full"] = "third"
    """The fraction of a wide page that it takes."""
    scales: dict[str, Json] | None = None
    """The ``linear`` and ``log`` y axes, between which the user can switch."""
    settings: list[Json] | None = None
    """The fields of ``PlotBins`` that change this figure, as ``name``, ``label`` and ``example``."""
    choices: list[tuple[str, Json | None]] | None = None
    """The labels and the figures that the user can show in its place. None stands for this figure."""


def encode_array(values: Array) -> Json:
    """Return ``values`` in Plotly's base64 form, in the smallest dtype that holds them."""
    kind, dtype = values.dtype.kind, "f4" if values.dtype == np.float32 else "f8"
    if values.size and (kind == "u" or (kind == "i" and values.min() >= 0)):
        maximum = int(values.max())
        dtype = "u1" if maximum < 2**8 else "u2" if maximum < 2**16 else "u4" if maximum < 2**32 else dtype
    data = base64.b64encode(values.astype(f"<{dtype}", copy=False).tobytes()).decode()
    shape = {"shape": ",".join(map(str, values.shape))} if values.ndim > 1 else {}
    return {"dtype": dtype, "bdata": data, **shape}


def make_step_figure(
    name: str,
    title: str,
    axis: Axis,
    series: Mapping[str, Array],
    labels: tuple[str, str],
    *,
    log: bool = False,
    notes: Sequence[str] = (),
) -> Figure:
    """Return a figure of 1-D histograms, drawn as step lines.

    Args:
        axis: The bins that all series share.
        series: The counts by legend entry. The first series is filled.
        labels: The titles of the x and y axes.
        log: Start with a logarithmic y axis if a count exceeds 100.
    """
    colours = SERIES_COLOURS if len(series) < 3 else (GREY, *SERIES_COLOURS)
    data = [
        _make_step_trace(axis, *item, colour) for item, colour in zip(series.items(), colours, strict=False)
    ]
    data[0] |= {"fill": "tozeroy", "fillcolor": make_translucent(colours[0])}
    values = np.concatenate(list(series.values()))
    scales = _make_y_scales(labels[1], values)
    layout = {
        "xaxis": _make_axis(
            labels[0], axis.low, axis.high, is_integer=axis.width == 1 and axis.low % 1 == 0.5
        ),
        "yaxis": scales["log" if log and values.max() > 100 else "linear"],
        "showlegend": len(series) > 1,
        "legend": LEGEND,
        "hovermode": "x unified",
    }
    return Figure(name, title, data, layout, list(notes), scales=scales)


def make_heat_map(
    name: str,
    title: str,
    histogram: Histogram,
    labels: tuple[str, str, str],
    *,
    log: bool = True,
    outlier_count: int = 0,
) -> Figure:
    """Return a figure of a 2-D ``histogram``. Empty cells are transparent.

    Args:
        labels: The titles of the x axis, the y axis and the colour bar.
        log: Space the colours logarithmically.
        outlier_count: The number of cells that may exceed the top of the colour scale.
    """
    (x, y), counts = histogram.axes, histogram.counts
    filled = np.sort(counts[counts > 0]).tolist() or [1]
    highest_inlier = filled[max(len(filled) - 1 - outlier_count, 0)]
    high = max(highest_inlier if filled[-1] > 3 * highest_inlier else filled[-1], 2)
    low = max(min(filled[0], high // 3), 1)
    scale = make_colour_scale(low, high, log=log)
    zero_stop = min(0.5 / high, scale[1][0] / 2)
    hover_template = "{}: %{{x}}<br>{}: %{{y}}<br>{}: %{{z:,}}<extra></extra>".format(*labels)
    heat_map = {
        "type": "heatmap",
        "z": encode_array(counts.T),
        "x0": x.low + x.width / 2,
        "dx": x.width,
        "y0": y.low + y.width / 2,
        "dy": y.width,
        "zmin": 0,
        "zmax": high,
        "colorscale": [[0, TRANSPARENT], [zero_stop, TRANSPARENT], [zero_stop, VIRIDIS[0]], *scale[1:]],
        "showscale": False,
        "hovertemplate": hover_template,
    }
    data = [heat_map, make_colour_bar(low, high, labels[2], log=log)]
    if len(filled) <= SPARSE_FRACTION * counts.size and max(counts.shape) > MAX_MARKER_AXIS_BINS:
        cells = np.nonzero(counts)
        centres = (axis.low + axis.width * (index + 0.5) for axis, index in zip((x, y), cells, strict=True))
        # The page gives the outline its text colour.
        marker = {
            "symbol": "square",
            "size": 7 if len(filled) <= 300 else 4,
            "color": look_up_colours(scale, counts[cells] / high),
            "line": {"width": 1 if len(filled) <= 300 else 0.5},
        }
        data.append(
            make_marker_trace(
                "filled cells",
                (*centres,),
                marker,
                showlegend=False,
                customdata=encode_array(counts[cells]),
                hovertemplate=hover_template.replace("%{z", "%{customdata"),
            )
        )
    notes = [f"Colours end at {high:,}; the highest count is {filled[-1]:,}."] if filled[-1] > high else []
    return Figure(name, title, data, make_map_layout(labels[:2], (x.low, x.high), (y.low, y.high)), notes)


def make_map_layout(labels: tuple[str, str], x: tuple[float, float], y: tuple[float, float]) -> Json:
    """Return the layout of two integer axes with the titles ``labels`` and the ranges ``x`` and ``y``."""
    options = {"showgrid": False, "constrain": "domain"}
    return {
        "xaxis": _make_axis(labels[0], *x, is_integer=True) | options,
        "yaxis": _make_axis(labels[1], *y, is_integer=True) | options,
        "legend": LEGEND | {"x": 0.5, "xanchor": "center"},
        "hovermode": "closest",
    }


def lock_aspect_ratio(figure: Figure) -> Figure:
    """Make the pixels of ``figure`` square if its two ranges are within 25% of each other. Returns it."""
    width, height = (np.ptp(figure.layout[name]["range"]) for name in ("xaxis", "yaxis"))
    if 0.8 * height <= width <= 1.25 * height:
        figure.layout["yaxis"]["scaleanchor"] = "x"
    return figure


def make_colour_bar(low: float, high: float, title: str, *, log: bool) -> Json:
    """Return an empty trace that shows the colour bar of ``make_colour_scale(low, high, log=log)``."""
    bounds = (math.log10(low), math.log10(high)) if log else (0, high)
    bar: Json = {"title": {"text": title, "side": "right"}, "thickness": 12, "outlinewidth": 0, "ypad": 0}
    marker = {
        "color": list(bounds),
        "cmin": bounds[0],
        "cmax": bounds[1],
        "colorscale": [[index / (len(VIRIDIS) - 1), colour] for index, colour in enumerate(VIRIDIS)],
        "colorbar": bar | (_make_log_ticks(*bounds) if log else {}),
    }
    return make_marker_trace("", ([None], [None]), marker, showlegend=False, hoverinfo="skip")


def make_marker_trace(name: str, points: Sequence[Any], marker: Json, **attributes: Any) -> Json:
    """Return a scatter trace of ``points``, a pair of x and y arrays, with further Plotly ``attributes``."""
    x, y = (encode_array(values) if isinstance(values, np.ndarray) else values for values in points)
    trace = {"type": "scatter", "mode": "markers", "name": name, "x": x, "y": y, "marker": marker}
    return trace | {"showlegend": True} | attributes


def make_cell_trace(name: str, x: Array, y: Array, marker: Json, **attributes: Any) -> Json:
    """Return a trace with a unit square on each point ``x``, ``y``. A heat map would be nearly all zeros."""
    return {
        "type": "bar",
        "name": name,
        "x": encode_array(x),
        "offset": -0.5,
        "width": 1,
        "base": (y - 0.5).tolist(),
        "y": {"dtype": "u1", "bdata": base64.b64encode(b"\x01" * len(x)).decode()},
        "textposition": "none",
        "marker": marker,
        "showlegend": False,
    } | attributes


def format_count(count: int, noun: str) -> str:
    """Return ``count`` and the singular ``noun`` as, for example, ``1,200 hits``."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _make_axis(title: str, low: float, high: float, *, is_integer: bool = False) -> Json:
    axis = {"title": {"text": title}, "exponentformat": "power", "minexponent": 4, "range": [low, high]}
    return axis | ({"dtick": 1} if is_integer and high - low <= 8 else {})


def _make_y_scales(title: str, values: Array) -> dict[str, Json]:
    filled = values[values > 0] if values.any() else np.ones(1)
    minimum, maximum = float(filled.min()), float(filled.max())
    log_low = 10 ** math.floor(math.log10(min(minimum, max(maximum / 30, 1)))) / 2
    return {
        "linear": _make_axis(title, 0, 1.08 * maximum, is_integer=values.dtype.kind == "i")
        | {"type": "linear"},
        "log": _make_axis(title, math.log10(log_low), math.log10(2 * maximum)) | LOG_AXIS,
    }


def _make_step_trace(axis: Axis, name: str, counts: Array, colour: str) -> Json:
    return {
        "type": "scatter",
        "mode": "lines",
        "name": name,
        # An empty bin at each end closes the outline.
        "x0": axis.low - axis.width / 2,
        "dx": axis.width,
        "y": encode_array(np.pad(counts, 1)),
        "line": {"shape": "hvh", "color": colour, "width": 1.5 if axis.bin_count < 180 else 1},
        "hovertemplate": "%{y:,.6~g}",
    }


def _make_log_ticks(low: float, high: float) -> Json:
    digits = (1, 2, 5) if high - low < 2.5 else (1,)
    powers = range(math.floor(low), math.ceil(high) + 1)
    ticks = [(digit, power) for power in powers for digit in digits]
    return {
        "tickvals": [math.log10(digit) + power for digit, power in ticks],
        "ticktext": [
            f"{digit * 10**power:,}" if power < 4 or len(digits) > 1 else f"10<sup>{power}</sup>"
            for digit, power in ticks
        ],
    }
