"""Finds the histogram cell of each value on the host, for the live view of a stream."""

from typing import NamedTuple

import numpy as np

from hitmill.kernels.language import Array, Number, at, cpu_kernel, device_function


class BinLayout(NamedTuple):
    """A value ``v`` is in the bin ``floor(v * scale) - first_bin``."""

    scale: float
    first_bin: int
    bin_count: int


@device_function
def _find_bin(value: Number, layout: BinLayout) -> Number:
    return np.floor(np.float64(value) * layout.scale) - layout.first_bin


@cpu_kernel
def find_live_cell(i: int, x: Array, y: Array, x_bins: BinLayout, y_bins: BinLayout, cells: Array) -> None:
    """Write the cell of entry ``i``, which must be inside both axes. ``y`` is ``ZEROS`` for one axis."""
    cells[i] = np.int32(_find_bin(x[i], x_bins) * y_bins.bin_count + _find_bin(at(y, i), y_bins))
