"""The histograms of an open stream. Their size is bounded: bins are merged in pairs as a range grows."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import pyarrow as pa

from hitmill.arrays import Array
from hitmill.plots.bins import Axis, Histogram
from hitmill.plots.figures import Figure, lock_aspect_ratio, make_heat_map, make_step_figure

MAP_BIN_COUNT = 256
SPECTRUM_BIN_COUNT = 512
RATE_SECONDS = 300
HEADER_BYTES = 2048
MAP_COLUMNS = {"hit_map": ("x", "y"), "pad_map": ("pad", "row")}
SPECTRA = {
    "size": ("Cluster size", "Cluster size [hits]"),
    "charge": ("Cluster charge", "Cluster charge"),
    "q_tot": ("Total charge", "q_tot [ADC counts]"),
    "tof": ("Time of flight", "Time of flight"),
}


class LiveHistograms:
    """The hit map, the spectra and the recent rate. Each bin's width is a power of two."""

    def __init__(self) -> None:
        self._histograms: dict[str, Histogram] = {}
        self._rates = np.zeros(RATE_SECONDS, np.int64)
        self._last_second = 0

    def extend_histogram(
        self, name: str, bounds: Sequence[tuple[float, float]], min_widths: Sequence[float]
    ) -> Histogram:
        """Return the histogram ``name``, whose contiguous counts the caller increments.

        Args:
            name: A key of ``MAP_COLUMNS`` or ``SPECTRA``.
            bounds: For each axis, the finite minimum and maximum that it must cover.
            min_widths: For each axis, the smallest bin width, which is a power of two.
        """
        old = self._histograms.get(name)
        if old:
            bounds = [
                (min(low, axis.low), max(high, axis.high - axis.width))
                for (low, high), axis in zip(bounds, old.axes, strict=True)
            ]
            min_widths = [axis.width for axis in old.axes]
        axes = [_cover_range(name, *pair, width) for pair, width in zip(bounds, min_widths, strict=True)]
        if old is None or axes != old.axes:
            counts = _rebin(old, axes) if old else np.zeros([axis.bin_count for axis in axes], np.int64)
            self._histograms[name] = Histogram(axes, np.ascontiguousarray(counts))
        return self._histograms[name]

    def record_rate(self, hit_count: int, time_s: float) -> None:
        """Count ``hit_count`` hits towards the second of the Unix time ``time_s``."""
        shift = min(max(int(time_s) - self._last_second, 0), RATE_SECONDS)
        self._rates = np.concatenate([self._rates[shift:], np.zeros(shift, np.int64)])
        self._rates[-1] += hit_count
        self._last_second = max(self._last_second, int(time_s))

    def encode(self) -> bytes:
        """Return a JSON header, followed by all counts as int64. Later releases read this."""
        axes = {
            name: [[axis.low, axis.width, axis.bin_count] for axis in histogram.axes]
            for name, histogram in self._histograms.items()
        }
        counts = [self._rates, *(histogram.counts for histogram in self._histograms.values())]
        header = json.dumps([self._last_second, axes]).encode().ljust(HEADER_BYTES)
        return b"".join([header, *(np.ascontiguousarray(values, "<i8").data for values in counts)])

    @classmethod
    def decode(cls, data: pa.Buffer) -> Self:
        """Return the object whose ``encode`` gave ``data``."""
        live, counts = cls(), np.frombuffer(data, "<i8", offset=HEADER_BYTES).copy()
        live._last_second, all_axes = json.loads(data[:HEADER_BYTES].to_pybytes())
        live._rates, counts = counts[:RATE_SECONDS], counts[RATE_SECONDS:]
        for name, fields in all_axes.items():
            axes = [Axis(*values) for values in fields]
            shape = [axis.bin_count for axis in axes]
            live._histograms[name] = Histogram(axes, counts[: math.prod(shape)].reshape(shape))
            counts = counts[math.prod(shape) :]
        return live

    def build_figures(self, time_s: float) -> Iterator[Figure]:
        """Yield the figures that have data. The rate ends at the Unix time ``time_s``."""
        for name, roles in MAP_COLUMNS.items():
            if histogram := self._histograms.get(name):
                centred = Histogram(list(map(_centre_axis, histogram.axes)), histogram.counts)
                figure = lock_aspect_ratio(make_heat_map(name, "Hit map", centred, (*roles, "Hits")))
                figure.size = "half"
                yield figure
        self.record_rate(0, time_s)
        axis, labels = Axis(-RATE_SECONDS, 1, RATE_SECONDS), ("Time before now [s]", "Hits per second")
        notes = ["The hits that the service has clustered in each second."]
        figure = make_step_figure("rate", "Rate", axis, {"Hits": self._rates}, labels, notes=notes)
        figure.size = "half"
        yield figure
        for name, (title, label) in SPECTRA.items():
            if histogram := self._histograms.get(name):
                axis, series = _centre_axis(histogram.axes[0]), {"Clusters": histogram.counts}
                yield make_step_figure(name, title, axis, series, (label, "Clusters"), log=name != "tof")


def _cover_range(name: str, low: float, high: float, width: float) -> Axis:
    """Return the finest axis from ``low`` to ``high`` whose width is ``width`` times a power of two."""
    max_count = MAP_BIN_COUNT if name in MAP_COLUMNS else SPECTRUM_BIN_COUNT
    while max(-low, high) > width * 2**40 or math.floor(high / width) - math.floor(low / width) >= max_count:
        width *= 2
    first = math.floor(low / width)
    return Axis(first * width, width, math.floor(high / width) - first + 1)


def _rebin(histogram: Histogram, axes: Sequence[Axis]) -> Array:
    """Return the counts of ``histogram`` on ``axes``, whose bins each contain whole bins of it."""
    counts = histogram.counts
    for dimension, (old, new) in enumerate(zip(histogram.axes, axes, strict=True)):
        if old != new:
            edges = old.low + old.width * np.arange(old.bin_count)
            indices = (np.floor(edges / new.width) - new.low / new.width).astype(np.intp)
            rebinned = np.zeros((new.bin_count, *np.delete(counts.shape, dimension)), np.int64)
            starts = np.flatnonzero(np.diff(indices, prepend=-1))
            old_counts = np.moveaxis(counts, dimension, 0)
            merged = old_counts if old.width == new.width else np.add.reduceat(old_counts, starts)
            rebinned[indices[0] : indices[-1] + 1] = merged
            counts = np.moveaxis(rebinned, 0, dimension)
    return counts


def _centre_axis(axis: Axis) -> Axis:
    """Bins of width 1 hold integers, which are drawn at their centres."""
    return Axis(axis.low - 0.5, 1, axis.bin_count) if axis.width == 1 else axis
