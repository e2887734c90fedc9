"""The delay of each hit after its cluster's first hit, from which users choose ``time_window``.

The hits of real clusters make a peak at 0, and unrelated neighbours make a floor. The window belongs where
the peak meets the floor.
"""

from collections.abc import Iterator

import numpy as np

from hitmill.arrays import Array
from hitmill.plots.bins import MIN_BIN_COUNT, Axis, Histogram, HistogramBuilder
from hitmill.plots.colours import GREEN, RED
from hitmill.plots.columns import Columns, subtract_origin, take_rows
from hitmill.plots.common import format_y_label
from hitmill.plots.figures import Figure, Json, format_count, make_step_figure
from hitmill.plots.plot_data import PlotData
from hitmill.plots.timing import get_time_unit

FINE_BINS = 2**17
"""Enough for one Timepix3 tick in each bin with a window of 100 µs."""
DISPLAY_BINS = 200
AXIS_PEAK_WIDTHS = 4
"""The axis ends at this multiple of the delay where the peak ends."""
MIN_PEAK_SIGMAS = 5


class DelayFigure:
    """Accumulates the delays up to twice the window: hits link in chains, so a delay can exceed it."""

    def __init__(self, data: PlotData) -> None:
        self._data, self._window = data, data.settings.get("time_window") or 0
        times, settings = data.get_range("time"), data.settings
        # With these settings a cluster's time is not that of its first hit, so delays would mislead.
        is_adjusted = (
            settings.get("stages") or settings.get("time_walk") or settings.get("time_estimator") == "seed"
        )
        self._is_enabled = times is not None and not is_adjusted
        step = 1 if times and times.is_integer else data.spec.time_step
        self._builder = HistogramBuilder(Axis.from_bounds(0, min(2 * self._window, 1e200), FINE_BINS, step))

    def add_hits(self, hits: Columns) -> None:
        """Add the delays of those ``hits`` that have a time and a cluster."""
        if self._is_enabled and {"time", "cluster"} <= hits.keys():
            time, labels = hits["time"], hits["cluster"]
            if labels.min() < 0:
                time, labels = time[labels >= 0], labels[labels >= 0]
            self._builder.fill(subtract_origin(time, take_rows(self._data.clusters["time"], labels)))

    def build_figures(self) -> Iterator[Figure]:
        """Yield the figure, unless no hit had a delay."""
        fine, unit, window = self._builder.build(), get_time_unit(self._data), self._window
        if not fine.counts.any():
            return
        # Each cluster's first hit has the delay 0 by definition, so it is no evidence of a peak.
        later_counts = fine.counts.copy()
        later_counts[0] = max(later_counts[0] - len(self._data.clusters), 0)
        bin_width = fine.axes[0].width
        bin_count = int(np.flatnonzero(fine.counts)[-1]) + 1
        peak_end = None
        if (end_bin := find_peak_end(later_counts, window / bin_width)) is not None:
            peak_end, bin_count = _round_up_to_two_digits(end_bin * bin_width), AXIS_PEAK_WIDTHS * end_bin
        histogram = _merge_bins(fine, max(bin_count, MIN_BIN_COUNT))

        (axis,), notes = histogram.axes, [_describe_window(peak_end, window, unit, bool(later_counts.any()))]
        if histogram.outside_count:
            notes.append(f"Beyond the axis: {format_count(histogram.outside_count, 'hit')}.")
        labels = f"Hit time \N{MINUS SIGN} cluster time [{unit}]", format_y_label("Hits", axis, unit)
        figure = make_step_figure(
            "delay",
            "Hit time minus cluster time",
            axis,
            {"hits": histogram.counts},
            labels,
            log=True,
            notes=notes,
        )
        figure.layout["shapes"] = []
        if window < 2 * axis.high:
            figure.layout["xaxis"]["range"][1] = max(axis.high, 1.1 * window)
            figure.layout["shapes"].append(_make_vertical_line(window, "window", RED, axis, row=1))
        if peak_end is not None:
            text = f"peak meets <br> floor: {peak_end:,.10g} {unit}"
            figure.layout["shapes"].append(_make_vertical_line(peak_end, text, GREEN, axis, row=0))
        yield figure


def find_peak_end(counts: Array, window: float) -> int | None:
    """Find where a peak at delay 0 meets a flat or slowly falling floor.

    The peak's falling edge is where the density falls faster than 1/t². At each occupied bin t, the count in
    [0.8 t, t) is compared with the 1/t² extrapolation of the counts in [t, 1.25 t), which is more local,
    and in [t, 2 t), which is less noisy. The peak ends at the first t after the most significant excess at
    which neither shows an excess.

    Args:
        counts: The histogram of the delays, in equal bins from 0.
        window: ``time_window`` in bins. Longer delays are ignored, because the window itself suppresses them.

    Returns:
        The index of the first bin of the floor, or None if there is no peak or it does not end in the window.
    """
    occupied = np.flatnonzero(counts[: int(window)])
    if not len(occupied):
        return None
    # Interpolating between occupied bins spreads the counts of a coarse clock over its period.
    edges, cumulative = np.append(occupied, window), np.append(0, np.cumsum(counts[occupied]))
    delays = occupied[(occupied > 0) & (1.1 * occupied <= window)]
    starts, stops = 0.8 * delays, np.minimum(np.outer((1.25, 2), delays), window)
    at_starts, at_delays, at_stops = (np.interp(x, edges, cumulative) for x in (starts, delays, stops))
    before, after = at_delays - at_starts, at_stops - at_delays
    ratio = (1 / starts - 1 / delays) / (1 / delays - 1 / stops)
    excess_sigmas = ((before - ratio * after) / np.sqrt(before + ratio**2 * after + 1)).max(axis=0)
    if excess_sigmas.max(initial=0) >= MIN_PEAK_SIGMAS:
        falling_edge = excess_sigmas.argmax()
        if len(floor := delays[falling_edge:][excess_sigmas[falling_edge:] <= 0]):
            return int(floor[0])
    # At a low rate there is no floor, and the peak ends with its last entry.
    has_empty_floor = 2 * occupied[-1] < window and cumulative[-1] >= MIN_PEAK_SIGMAS**2
    return int(occupied[-1]) + 1 if has_empty_floor else None


def _merge_bins(fine: Histogram, bin_count: int) -> Histogram:
    """Return about the first ``bin_count`` bins, merged into at most ``DISPLAY_BINS`` complete ones."""
    factor = 1 << ((bin_count - 1) // DISPLAY_BINS).bit_length()
    return fine.truncate(-(-bin_count // factor) * factor).coarsen(DISPLAY_BINS)


def _round_up_to_two_digits(value: float) -> float:
    step = 10.0 ** (np.floor(np.log10(value)) - 1)
    return float(f"{np.ceil(value / step - 1e-9) * step:.2g}")


def _describe_window(peak_end: float | None, window: float, unit: str, has_later_hits: bool) -> str:
    current = f"time_window is {window:,.10g} {unit}."
    if peak_end is not None:
        return (
            f"The peak meets the floor at about {peak_end:,.10g} {unit}: put the window there. {current} "
            "A wider window adds the floor's hits and merges separate clusters."
        )
    if not has_later_hits:
        return f"Every cluster has one hit, so this plot cannot guide the window. {current}"
    return (
        f"{current} Put the window where the peak at 0 meets the flat floor. No such point was found within "
        "the window; to look for it, run once with a much wider one."
    )


def _make_vertical_line(x: float, text: str, colour: str, axis: Axis, *, row: int) -> Json:
    """Return a line shape at ``x``. Labels with different values of ``row`` do not overlap."""
    label = {
        "text": f" {text} ",
        "textposition": "end",
        "textangle": 0,
        "xanchor": "left" if x < 0.6 * axis.high else "right",
        "yanchor": "top",
        "font": {"color": colour},
    }
    line = {"color": colour, "dash": "dash", "width": 1.5}
    position = {"x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1 - 0.2 * row}
    return {"type": "line", "line": line, "label": label} | position
